"""Activations that wait for the backward pass in bf16."""

from pathlib import Path

import numpy as np
import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.runtime.precision import BF16, EXACT
from tests.models.running import Passes
from tests.models.zoo import ZOO, random_gguf
from tests.support import LIGHTHOUSE, TINY, relative_error


@pytest.fixture(autouse=True)
def any_processor_has_bf16(monkeypatch):
    """One without the instruction makes exact products, and narrows its activations all the same."""
    monkeypatch.setattr("nbllm.planning.placement.has_products", lambda _: True)


@pytest.mark.parametrize("name", ZOO)
def test_the_losses_stay_and_the_gradients_move_by_a_rounding(tmp_path, name, monkeypatch):
    monkeypatch.setattr("nbllm.backends.cpu.gemm.micro_kernels.MICRO_KERNELS", {})  # so no product is rounded
    model, random = read_gguf(random_gguf(tmp_path / "model.gguf", name)), np.random.default_rng(0)
    samples = [random.integers(261, size=x) for x in (5, 14)]
    exact, narrow = (Passes(model, samples, 13, precision) for precision in (EXACT, BF16))
    assert (narrow.losses == exact.losses).all()
    actual, expected = (np.concatenate([*each.gradients.values()], axis=None) for each in (narrow, exact))
    assert 0 < relative_error(actual, expected) < 2**-7


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}, {"train": ["ffn_down"]}], ids=str)
def test_recomputation_gives_the_same_bytes(tune, settings):
    common = {"steps": 2, "context": 64, "learning_rate": 1e-3, "matmul": "bf16"} | settings
    outputs = [Path(tune(TINY, recompute=each, **common).output).read_bytes() for each in (False, True)]
    assert outputs[0] == outputs[1]


def test_they_take_little_more_than_half_the_memory(plan, tmp_path):
    nbllm.init(model := tmp_path / "deep.gguf", nbllm.InitSettings(layers=16))
    exact, narrow = (plan(model, LIGHTHOUSE, context=512, matmul=x).buffers["CPU"] for x in ("f32", "bf16"))
    assert narrow["activations"] < 0.6 * exact["activations"]
