"""Scoring with adapters, merging them, and refusing those that do not belong."""

import gguf
import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from tests.support import (
    HARBOUR,
    SMALL,
    TINY,
    edited,
    metadata_of,
    random_adapter,
    relative_error,
    stored_bytes,
    weights_of,
)

Q = "blk.0.attn_q.weight"
DOWN = "blk.1.ffn_down.weight"


def score(model, lora=()):
    return nbllm.perplexity(
        model, HARBOUR, nbllm.PerplexitySettings(context=64, chunks=4, lora=lora)
    ).perplexity


def merge(model, lora, output, file_type=None):
    return nbllm.merge(model, lora, output, nbllm.MergeSettings(type=file_type))


@pytest.mark.parametrize("name", [Q, DOWN, "token_embd.weight", "output.weight"])
def test_an_f32_merge_is_the_sum_and_scores_like_base_plus_adapter(tmp_path, quantized_model, name):
    adapters = [
        random_adapter(tmp_path / "a.gguf", quantized_model, [name], spread=0.1),
        (random_adapter(tmp_path / "b.gguf", quantized_model, [name], rank=7, alpha=0.0), -0.5),
    ]
    result = merge(quantized_model, adapters, tmp_path / "out.gguf", "f32")
    expected = weights_of(quantized_model)[name].astype(np.float64)
    for file, scale in (("a.gguf", 5 / 3), ("b.gguf", -0.5)):
        a, b = weights_of(tmp_path / file).values()
        expected += scale * (a @ b.T if "token_embd" in name else b @ a)
    assert relative_error(weights_of(result.output)[name], expected) < 1e-6
    assert (result.tuning_lost, result.rounding_error) == (0, 0)
    assert score(result.output) == pytest.approx(score(quantized_model, adapters), rel=1e-5)
    assert score(result.output) != pytest.approx(score(quantized_model), rel=1e-3)


def test_only_the_changed_tensors_get_a_new_type(tmp_path, quantized_model, monkeypatch):
    monkeypatch.setattr("nbllm.jobs.merge.MOST_NOISE", 0)  # as for a tuning that is too large to dither
    for base, expected in ((quantized_model, DType.Q8_0), (TINY, DType.F16)):
        adapter = random_adapter(tmp_path / "a.gguf", base, [Q, DOWN], spread=0.008)
        result = merge(base, adapter, tmp_path / "out.gguf")
        before = stored_bytes(base)
        after = stored_bytes(result.output)
        assert {name: after[name][0] for name in before if before[name] != after[name]} == {
            Q: expected,
            DOWN: expected,
        }
        assert metadata_of(tmp_path / "out.gguf", "nbllm.merged_adapters") == metadata_of(base)


def test_the_file_type_names_what_most_of_a_merge_has(tmp_path, quantized_model, monkeypatch):
    monkeypatch.setattr("nbllm.jobs.merge.MOST_NOISE", 0)
    names = [name for name, each in weights_of(quantized_model).items() if "blk" in name and each.ndim == 2]
    adapter = random_adapter(tmp_path / "a.gguf", quantized_model, names, spread=0.01)
    merge(quantized_model, adapter, tmp_path / "out.gguf")
    assert read_gguf(tmp_path / "out.gguf").get("general.file_type", int) == gguf.LlamaFileType.MOSTLY_Q6_K


def test_a_merge_reports_the_tuning_that_rounding_loses(tmp_path, wide_model, caplog):
    base = tmp_path / "q4_0.gguf"
    nbllm.convert(wide_model, base, nbllm.ConvertSettings(type="q4_0"))
    adapter = random_adapter(tmp_path / "a.gguf", base, [Q], spread=0.008)
    tuning = weights_of(merge(base, adapter, tmp_path / "out.gguf", "f32").output)[Q] - weights_of(base)[Q]
    for file_type, is_lost in (("q8_0", False), ("q4_0", True)):
        result = merge(base, adapter, tmp_path / "out.gguf", file_type)
        kept = weights_of(result.output)[Q] - weights_of(base)[Q]
        assert 1 - result.tuning_lost == pytest.approx(
            min(1, (kept * tuning).sum() / (tuning**2).sum()), abs=1e-3
        )
        assert result.rounding_error == pytest.approx(relative_error(kept, tuning), rel=1e-3)
        assert (result.tuning_lost > 0.8) == ("loses most of the tuning" in caplog.text) == is_lost


def test_an_adapter_knows_its_base_in_any_quantization(tmp_path, wide_model, quantized_model, caplog):
    adapter = tmp_path / "a.gguf"
    other = tmp_path / "other.gguf"
    nbllm.finetune(quantized_model, HARBOUR, adapter, nbllm.FinetuneSettings(context=8, steps=1))
    score(wide_model, adapter)
    assert caplog.text == ""
    nbllm.finetune(wide_model, HARBOUR, other, nbllm.FinetuneSettings(context=8, steps=1))
    score(other, adapter)
    assert "trained on a relative of" in caplog.text
    nbllm.init(other, nbllm.InitSettings(**SMALL | {"width": 256, "feed_forward": 512, "layers": 3}, seed=1))
    with pytest.raises(
        NbllmError, match=r"another model .* unrelated weights. It names its base as 'nbllm tiny'"
    ):
        score(other, adapter)


def zeros(*shape):
    return StoredTensor.of(np.zeros(shape))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.type": "model"}, {}, "not an adapter"),
        ({"general.architecture": "gpt2"}, {}, "another model .* architecture is gpt2"),
        ({"adapter.type": "control"}, {}, "applies only 'lora'"),
        ({"adapter.lora.alpha": "16"}, {}, "one float was expected"),
        ({"adapter.alora.invocation_tokens": [1]}, {}, "activated LoRA"),
        ({"nbllm.adapter.version": 2}, {}, "later nbllm"),
        ({"nbllm.adapter.base_sample": [1.0]}, {}, "unrelated weights"),
        ({}, {f"{Q}.lora_a": None}, "not one half"),
        ({}, {f"{Q}.lora_a": None, f"{Q}.lora_b": None}, "changes no tensor"),
        ({}, {"output.weight": zeros(2, 2)}, "not one half"),
        ({}, {f"{Q}.lora_a": zeros(3, 64)}, "another model .* do not fit"),
        ({}, {f"{Q}.lora_a": zeros(4, 128)}, "do not fit"),
        ({}, {f"{Q}.lora_b": zeros(3)}, "do not fit"),
        ({}, {f"blk.9.attn_q.weight.lora_{x}": zeros(1, 1) for x in "ab"}, "no such matrix"),
        (
            {},
            {"token_embd.weight.lora_a": zeros(1024, 1), "token_embd.weight.lora_b": zeros(128, 1)},
            "also .* head",
        ),
    ],
)
def test_a_bad_adapter_is_refused(tmp_path, metadata, tensors, message):
    adapter = edited(random_adapter(tmp_path / "a.gguf", TINY, [Q]), tmp_path / "bad.gguf", metadata, tensors)
    for job in (lambda: score(TINY, adapter), lambda: merge(TINY, adapter, tmp_path / "out.gguf")):
        with pytest.raises(NbllmError, match=message):
            job()
    assert not (tmp_path / "out.gguf").exists()


def test_an_adapter_is_neither_a_model_nor_an_output(tmp_path):
    adapter = random_adapter(tmp_path / "a.gguf", TINY, [Q])
    output = tmp_path / "out.gguf"
    for job in (
        lambda: score(adapter),
        lambda: merge(adapter, TINY, output),
        lambda: nbllm.finetune(adapter, HARBOUR, output),
        lambda: nbllm.tokenize(adapter, HARBOUR),
    ):
        with pytest.raises(NbllmError, match=r"this is an adapter.*--lora"):
            job()
    with pytest.raises(NbllmError, match="would overwrite"):
        merge(TINY, adapter, adapter)
