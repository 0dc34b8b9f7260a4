"""Merging into IQ1 to IQ3, checked against the gguf package's decoders."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import nbllm
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import CODEBOOK_TYPES, DType
from nbllm.formats.file_types import file_type_of, labelled
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.quantizing.codebook_moves import with_entries_moved
from tests.backends.harness import random_blocks
from tests.support import HARBOUR, random_adapter

every_type = pytest.mark.parametrize("dtype", CODEBOOK_TYPES, ids=lambda dtype: dtype.name)


def blocks_of_like_size(shape, dtype):
    blocks = random_blocks(np.random.default_rng(0), (1000, 256), dtype, limit=0.2)
    large = blocks[abs(gguf.dequantize(blocks, dtype)).max(axis=1) > 0.04]
    return np.random.default_rng(1).choice(large, np.prod(shape) // 256).reshape(shape[0], -1)


@every_type
def test_an_update_is_kept_on_average_by_short_moves(dtype):
    blocks = blocks_of_like_size((2000, 1024), dtype)
    before = gguf.dequantize(blocks, dtype)
    steps = np.repeat(abs(before).reshape(-1, 16).mean(axis=1), 16).reshape(before.shape)
    update = np.float32(np.random.default_rng(0).normal(size=before.shape) * steps * 0.02)
    moved, sums = with_entries_moved(blocks, update, dtype, 0, CpuBackend(1))
    change = np.float64(gguf.dequantize(moved, dtype) - before)
    assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.06)
    # A wrong bit would change a scale, or lead to any entry at all.
    assert np.square(change).sum() < 0.06 * np.square(before).sum()
    assert sums[:3] == pytest.approx(
        [np.vdot(x, y) for x, y in [(update,) * 2, (update, change), (change,) * 2]], 1e-3
    )
    assert (with_entries_moved(blocks, update, dtype, 0, CpuBackend(3))[0] == moved).all()
    assert (with_entries_moved(blocks, 0 * update, dtype, 0, CpuBackend())[0] == blocks).all()


@pytest.fixture
def merged(tmp_path, wide_model):
    model = read_gguf(wide_model)
    names = [name for name, each in model.tensors.items() if len(each.shape) == 2 and "blk" in name]
    tensors = {
        name: StoredTensor(shape, DType.IQ2_XS, blocks_of_like_size(shape, DType.IQ2_XS).copy)
        for name, shape in ((name, model.tensors[name].shape) for name in names)
    }
    write_gguf(
        labelled(replace(model, tensors=model.tensors | tensors), "iq2_xs"), base := tmp_path / "base.gguf"
    )

    def merged(spread, **data):
        adapter = random_adapter(tmp_path / "a.gguf", base, names, rank=1, alpha=1.0, spread=spread)
        result = nbllm.merge(base, adapter, tmp_path / "out.gguf", **data)
        written = read_gguf(tmp_path / "out.gguf")
        assert file_type_of(written) == result.type
        return result.type, {written.tensors[name].dtype.name for name in names}, result.rounding

    return merged


def test_a_usual_tuning_keeps_the_types(merged):
    assert merged(0.01) == ("iq2_xs", {"IQ2_XS"}, "dithering")


def test_a_large_tuning_gets_two_more_bits_as_its_weights_are_rounded_again(merged):
    assert merged(0.2) == ("q4_k_m", {"Q4_K"}, "nearest")


def test_with_data_a_large_tuning_gets_the_next_type_and_the_file_says_so(merged, monkeypatch):
    monkeypatch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 2)
    assert merged(0.2, text=HARBOUR) == ("q2_k", {"Q2_K"}, "error feedback")
