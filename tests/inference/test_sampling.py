import numpy as np
import pytest

from nbllm import GenerateSettings
from nbllm.inference.sampling import Sampler
from nbllm.inference.streaming import TextStream

LOGITS = np.log([0.1, 0.4, 0.2, 0.25, 0.05]) + 2
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0.2, 0.25, 0.05]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0.2, 0.25, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0.2, 0.25, 0]),
        ({"temperature": 0.5, "top_p": 0.5}, [0, 0.16, 0, 0.0625, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"presence_penalty": np.log(2)}, [0.05, 0.2, 0.2, 0.25, 0.05]),
        ({"frequency_penalty": np.log(2)}, [0.05, 0.1, 0.2, 0.25, 0.05]),
        ({"frequency_penalty": np.log(2), "repeat_last_n": 1}, [0.1, 0.2, 0.2, 0.25, 0.05]),
        ({"repeat_penalty": 2}, np.exp(LOGITS * [2, 0.5, 1, 1, 1])),
    ],
    ids=str,
)
def test_each_flag_shapes_the_distribution(settings, weights):
    tokens, shares = Sampler(GenerateSettings(**PLAIN | settings)).distribution(LOGITS, [1, 0, 1])
    assert np.bincount(tokens, shares, 5) == pytest.approx(np.divide(weights, sum(weights)))


def test_draws_follow_the_distribution():
    sampler = Sampler(GenerateSettings(**PLAIN))
    draws = [sampler.choose(LOGITS, []) for _ in range(2000)]
    assert np.bincount(draws) / 2000 == pytest.approx([0.1, 0.4, 0.2, 0.25, 0.05], abs=0.03)


def test_half_a_character_or_stop_string_is_held_back():
    pieces = []
    stream = TextStream(["END"], pieces.append)
    for byte in "海EN.END more".encode():
        stream.add(bytes([byte]))
    assert pieces == ["海", "EN."]
