"""Merging by moving codes at random, checked against the gguf package's decoders."""

import functools
import itertools
import math
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import nbllm
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.grid import LAYOUTS
from nbllm.models.loading import open_adapters, open_model
from nbllm.quantizing.dithering import Dithering
from tests.support import HARBOUR, LIGHTHOUSE, TINY, edited, random_adapter, stored_bytes, weights_of

NAME = "blk.0.ffn_down.weight"


def floats(tensor):
    return gguf.dequantize(tensor.load(), tensor.dtype).astype(np.float64)


@pytest.fixture
def dithered(tmp_path, wide_model):
    """Gives a weight before and after, its update, and the merge's own measure of its loss."""

    def dithered(dtype, share_of_step, threads=1):
        tensor = read_gguf(wide_model).tensors[NAME].as_type(dtype)
        base = open_model(edited(wide_model, tmp_path / "base.gguf", tensors={NAME: tensor}))
        before = floats(base.tensors[NAME])
        step = math.sqrt(12) * np.std(before - weights_of(wide_model)[NAME])
        path = random_adapter(tmp_path / "lora.gguf", wide_model, [NAME], rank=1, alpha=1.0, spread=1.0)
        halves = weights_of(path)
        strength = float(share_of_step * step)
        update = strength * halves[f"{NAME}.lora_b"].astype(np.float64) @ halves[f"{NAME}.lora_a"]
        dithering = Dithering(base, open_adapters(base, [(path, strength)]), threads, seed=0)
        return base.tensors[NAME], dithering.model().tensors[NAME], update, dithering

    return dithered


@pytest.mark.parametrize("dtype", LAYOUTS, ids=lambda dtype: dtype.name)
def test_a_small_update_is_kept_on_average_and_the_scales_stay(dithered, dtype):
    base, merged, update, dithering = dithered(dtype, 0.1)
    change = floats(merged) - floats(base)
    kept = (change * update).sum() / np.square(update).sum()
    # A weight at the end of its range cannot move outwards, and Q2_K has only four levels.
    assert (0.7 if dtype is DType.Q2_K else 0.85) < kept < 1.03
    assert 0.03 < np.mean(change != 0) < 0.1
    assert dithering.loss.tuning_lost == pytest.approx(max(0, 1 - kept), abs=2e-3)
    error = np.linalg.norm(change - update) / np.linalg.norm(update)
    assert dithering.loss.rounding_error == pytest.approx(error, rel=2e-3)
    assert (change * update >= 0).all()


@pytest.mark.parametrize("dtype", [DType.Q8_0, DType.Q6_K, DType.IQ4_NL], ids=lambda dtype: dtype.name)
def test_an_update_of_several_steps_is_followed(dithered, dtype):
    base, merged, update, _ = dithered(dtype, 1.5)
    assert np.corrcoef((floats(merged) - floats(base)).ravel(), update.ravel())[0, 1] > 0.85


def test_no_code_of_q8_0_becomes_minus_128(dithered):
    blocks = dithered(DType.Q8_0, 100)[1].load().reshape(-1, 34)
    assert blocks[:, 2:].view(np.int8).min() == -127


def test_the_noise_is_the_added_error_over_that_of_quantizing(dithered, wide_model):
    base, merged, update, dithering = dithered(DType.Q8_0, 0.05)
    added = np.square(floats(merged) - floats(base) - update).sum()
    own = np.square(floats(base) - weights_of(wide_model)[NAME]).sum()
    assert dithering.loss.noise == pytest.approx(added / own, rel=0.06)


def test_the_threads_change_no_byte(dithered):
    one, three = (dithered(DType.Q4_K, 0.1, threads)[1].load().tobytes() for threads in (1, 3))
    assert one == three


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("dithering") / "base.gguf"
    nbllm.convert(TINY, path, nbllm.ConvertSettings(type="q4_0"))
    return path


@pytest.fixture
def merged_run(tune, base, tmp_path, monkeypatch):
    monkeypatch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 2)
    settings = {"context": 128, "steps": 20, "learning_rate": 1e-4, "val_file": HARBOUR}
    return functools.partial(tune, base, LIGHTHOUSE, **settings, merged=tmp_path / "one.gguf")


def test_a_small_tuning_is_dithered_and_merge_gives_the_same_file_without_data(merged_run, base, tmp_path):
    result = merged_run()
    assert (result.merged_rounding, result.merged_gain_kept >= 0.97) == ("dithering", True)
    again = nbllm.merge(base, result.output, tmp_path / "again.gguf")
    assert (again.rounding, again.type, again.loses_tuning) == ("dithering", "q4_0", False)
    assert stored_bytes(again.output) == stored_bytes(result.merged) != stored_bytes(base)


def test_a_dithered_file_that_loses_something_is_made_again_and_scored_again(merged_run, monkeypatch):
    quick = merged_run()
    monkeypatch.setattr("nbllm.quantizing.merging.LEAST_GAIN_KEPT", 2.0)
    slow = merged_run()
    assert slow.merged_rounding == "error feedback"
    assert slow.val_loss_after != quick.val_loss_after
    scoring = nbllm.PerplexitySettings(context=128, stride=128)
    assert math.log(nbllm.perplexity(slow.merged, HARBOUR, scoring).perplexity) == pytest.approx(
        slow.val_loss_after
    )


def test_a_large_tuning_goes_straight_to_error_feedback(merged_run, caplog):
    with caplog.at_level("INFO", "nbllm"):
        assert merged_run(learning_rate=1e-2, keep_best=False).merged_rounding == "error feedback"
    assert "made again" not in caplog.text


def test_the_phases_add_up_to_the_runs_time(merged_run, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("nbllm.progress.time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    phases = merged_run().seconds_by_phase
    assert list(phases) == ["prepare", "train", "merge", "check"]
    assert min(phases.values()) > 0
    assert sum(phases.values()) == next(ticks) - 1
