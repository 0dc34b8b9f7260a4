import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.training.optimizers.schedule import Schedule
from nbllm.training.resolving import with_rates
from tests.support import TINY, logged


def rates(steps, steps_per_epoch=1, lora=False, **settings):
    settings = with_rates(nbllm.FinetuneSettings(**settings, lora_rank=4 if lora else None), read_gguf(TINY))
    return [Schedule(settings, steps_per_epoch).rate(done, steps) for done in range(steps)]


@pytest.mark.parametrize(
    ("least", "decay_epochs", "expected"),
    [
        (-1, 2, [1e-4] * 4),
        (1e-6, -1, [1e-4, 3.162e-5, 1e-5, 3.162e-6]),
        (1e-6, 2, [1e-4, 1e-5, 1e-6, 1e-6]),
        (1e-3, 1.5, [1e-4, 1e-4, 1e-3, 1e-3]),
    ],
)
def test_the_default_follows_llama_finetune(least, decay_epochs, expected):
    actual = rates(8, 2, learning_rate=1e-4, learning_rate_min=least, decay_epochs=decay_epochs)
    assert actual[::2] == actual[1::2] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup": 3}, [1, 2, 3, 4]),
        ({"schedule": "linear"}, [4, 3, 2, 1]),
        ({"schedule": "linear", "warmup": 0.5}, [4 / 3, 8 / 3, 4, 2]),
        ({"schedule": "linear", "learning_rate_min": 2, "decay_epochs": 2}, [4, 3, 2, 2]),
        ({"schedule": "cosine"}, [4, 2 + 2**0.5, 2, 2 - 2**0.5]),
    ],
    ids=str,
)
def test_schedules(settings, expected):
    assert rates(4, learning_rate=4, **settings) == pytest.approx(expected)


def test_lora_warms_up_and_decays(tune, tmp_path):
    rate = tune(lora_rank=2, steps=100, val_split=0).learning_rate
    actual = logged(tmp_path / "log.jsonl", "lr")
    assert [actual[at] for at in (0, 3, 99)] == pytest.approx([rate / 4, rate, rate / 97])
