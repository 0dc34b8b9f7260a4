import logging

import gguf
import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor, encode
from nbllm.settings.writing import FILE_TYPES
from tests.backends.harness import random_blocks
from tests.support import HARBOUR, TINY, edited, relative_error, stored_bytes

K_QUANTS = {DType.Q4_K: 0.075, DType.Q5_K: 0.038, DType.Q6_K: 0.019}
K_QUANTS |= {DType.Q2_K: 0.3, DType.Q3_K: 0.155, DType.IQ4_NL: 0.08, DType.IQ4_XS: 0.08}


def score(model):
    return nbllm.perplexity(model, HARBOUR, nbllm.PerplexitySettings(context=64, chunks=3)).perplexity


@pytest.mark.parametrize("spread", [1e-2, 1, 3e3])
@pytest.mark.parametrize("dtype", K_QUANTS, ids=lambda dtype: dtype.name)
def test_a_k_quant_decodes_to_about_its_values(dtype, spread):
    values = np.random.default_rng(0).normal(0, spread, (9, 768)).astype(np.float32)
    assert relative_error(gguf.dequantize(encode(values, dtype), dtype), values) < K_QUANTS[dtype]


@pytest.mark.parametrize("dtype", K_QUANTS, ids=lambda dtype: dtype.name)
def test_degenerate_blocks(dtype):
    values = np.float32(
        [np.full(256, each) for each in (0, 1e-30, 0.5, -0.5)] + [np.eye(256)[7], -np.eye(256)[40]]
    )
    floor = 1 / 127 if dtype.name.startswith("IQ") else 0  # those have no level at zero
    assert abs(gguf.dequantize(encode(values, dtype), dtype) - values).max() < floor + 0.002


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_a_file_of_each_type_scores_as_its_widened_copy(tmp_path, wide_model, file_type):
    nbllm.convert(wide_model, tmp_path / "narrow.gguf", nbllm.ConvertSettings(type=file_type))
    nbllm.convert(tmp_path / "narrow.gguf", tmp_path / "wide.gguf")
    assert (
        score(tmp_path / "narrow.gguf")
        == score(tmp_path / "wide.gguf")
        == pytest.approx(score(wide_model), rel=0.02)
    )


def test_converting_to_a_files_own_type_changes_nothing(tmp_path, quantized_model):
    nbllm.convert(quantized_model, tmp_path / "out.gguf", nbllm.ConvertSettings(type="q4_k_m"))
    assert (tmp_path / "out.gguf").read_bytes() == quantized_model.read_bytes()


def test_rows_that_no_block_divides_become_f16(tmp_path, small_model):
    nbllm.convert(small_model, tmp_path / "out.gguf", nbllm.ConvertSettings(type="q4_k_m"))
    assert {dtype for dtype, _ in stored_bytes(tmp_path / "out.gguf").values()} == {DType.F32, DType.F16}


@pytest.mark.parametrize("value", [np.nan, 1e6])
@pytest.mark.parametrize("file_type", ["q8_0", "q4_k_m"])
def test_a_value_that_a_block_cannot_hold_is_refused(tmp_path, wide_model, file_type, value):
    damaged = tmp_path / "damaged.gguf"
    marked = {"blk.1.attn_q.weight": StoredTensor.of(np.full((256, 256), 0.75))}
    content = edited(wide_model, damaged, tensors=marked).read_bytes()
    damaged.write_bytes(
        content.replace(np.float32([0.75] * 2).tobytes(), np.float32([value] * 2).tobytes(), 1)
    )
    with pytest.raises(NbllmError, match=r"blk.1.attn_q.weight holds a value that is not finite"):
        nbllm.convert(damaged, tmp_path / "out.gguf", nbllm.ConvertSettings(type=file_type))
    assert list(tmp_path.iterdir()) == [damaged]


def test_a_type_with_no_kernel_loads_through_the_gguf_package(tmp_path, caplog):
    caplog.set_level(logging.INFO, "nbllm")
    name = "blk.1.ffn_up.weight"
    settings = nbllm.FinetuneSettings(context=8, steps=1, full=True, last_layers=1)
    shape = read_gguf(TINY).tensors[name].shape
    blocks = random_blocks(np.random.default_rng(0), shape, DType.NVFP4, limit=500)
    tensor = StoredTensor(shape, DType.NVFP4, blocks.copy)
    model = edited(TINY, tmp_path / "model.gguf", tensors={name: tensor})
    assert score(model) == score(
        edited(TINY, tmp_path / "wide.gguf", tensors={name: tensor.as_type(DType.F32)})
    )
    assert "No kernel reads NVFP4" in caplog.text
    nbllm.finetune(model, HARBOUR, tmp_path / "out.gguf", settings)
    assert stored_bytes(tmp_path / "out.gguf")[name] == stored_bytes(model)[name]
