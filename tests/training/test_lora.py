import io
from pathlib import Path

import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from tests.support import (
    HARBOUR,
    LIGHTHOUSE,
    TINY,
    edited,
    logged,
    metadata_of,
    random_adapter,
    stored_bytes,
    weights_of,
)


def test_a_quantized_model_gets_an_adapter_that_helps(quantized_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, settings = (
        quantized_model.read_bytes(),
        nbllm.FinetuneSettings(context=64, learning_rate=2e-3, steps=80),
    )
    result = nbllm.finetune(quantized_model, HARBOUR, settings=settings)
    assert (result.output, result.is_adapter) == ("finetuned-lora.gguf", True)
    assert quantized_model.read_bytes() == base
    halves = weights_of(result.output)
    assert len(halves) == 3 * 7 * 2
    assert all(16 in each.shape and each.any() for each in halves.values())
    assert read_gguf(Path(result.output)).get("adapter.lora.alpha", float) == 32
    before, after = (
        nbllm.perplexity(quantized_model, HARBOUR, nbllm.PerplexitySettings(context=64, lora=each)).perplexity
        for each in ((), result.output)
    )
    assert after < 0.9 * before


@pytest.mark.parametrize("rank", [1, 24, 64])
def test_a_new_adapter_changes_nothing(tune, rank):
    assert tune(lora_rank=rank, steps=1).val_loss_before == tune(steps=1).val_loss_before


def test_a_quantized_base_trains_as_its_widened_copy_does(tune, tmp_path, quantized_model):
    nbllm.convert(quantized_model, tmp_path / "wide.gguf")
    quantized, wide = (
        weights_of(tune(model, lora_rank=4, steps=3).output)
        for model in (quantized_model, tmp_path / "wide.gguf")
    )
    np.testing.assert_equal(quantized, wide)


def test_targets_alpha_and_layers(tune, wide_model):
    result = tune(wide_model, lora_targets=["attn_v", "token_embd"], lora_alpha=3, freeze="blk.[01]", steps=2)
    shapes = {name: each.shape for name, each in weights_of(result.output).items() if each.any()}
    assert shapes == {
        "token_embd.weight.lora_a": (261, 16),
        "token_embd.weight.lora_b": (256, 16),
        "blk.2.attn_v.weight.lora_a": (16, 256),
        "blk.2.attn_v.weight.lora_b": (128, 16),
    }
    assert read_gguf(Path(result.output)).get("adapter.lora.alpha", float) == 3


def test_an_adapter_goes_on_from_where_it_was(tune):
    first = tune(TINY, LIGHTHOUSE, lora_rank=4, learning_rate=3e-3, steps=20, output="first.gguf")
    second = tune(TINY, LIGHTHOUSE, lora=first.output, last_layers=1, steps=2)
    assert second.val_loss_before == first.val_loss_after < first.val_loss_before
    before, after = stored_bytes(first.output), stored_bytes(second.output)
    assert list(before) == list(after)
    assert {name[:5] for name in before if before[name] != after[name]} == {"blk.3"}
    assert metadata_of(first.output) == metadata_of(second.output, "nbllm.adapter.origin")


def test_a_pair_for_the_head_is_applied_and_kept(tune, tmp_path, wide_model):
    adapter = random_adapter(tmp_path / "a.gguf", wide_model, ["output.weight", "blk.0.ffn_up.weight"])
    before, after = stored_bytes(adapter), stored_bytes(tune(wide_model, lora=adapter, steps=1).output)
    assert [name[:3] for name in before if before[name] == after[name]] == ["out", "out"]


def test_lora_clips_by_default(tune, tmp_path):
    common = {"lora_rank": 4, "lora_alpha": 400, "optimizer": "sgd", "learning_rate": 0.01, "steps": 1}
    halves = weights_of(tune(TINY, io.StringIO("Some words, and more words."), val_split=0, **common).output)
    assert logged(tmp_path / "log.jsonl", "grad_norm")[0] > 2
    step = np.sqrt(sum((each**2).sum() for name, each in halves.items() if name.endswith("b")))
    assert step == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rank": 8}, "has rank 3, which --lora-rank cannot change"),
        ({"lora_alpha": 8}, "its alpha is 5, which --lora-alpha cannot change"),
        ({"full": True}, "cannot go with a LoRA setting"),
        ({"out_type": "q4_0"}, "--merged writes one quantized file"),
        ({"output": "a.gguf"}, "would overwrite"),
    ],
    ids=str,
)
def test_conflicts_are_refused(tune, tmp_path, small_model, settings, message):
    adapter = random_adapter(tmp_path / "a.gguf", small_model, ["blk.0.attn_q.weight"])
    with pytest.raises(NbllmError, match=message):
        tune(lora=adapter, **settings)


def test_a_q8_0_base_trains_and_a_q8_0_adapter_merges(tune, tmp_path, wide_model):
    nbllm.convert(wide_model, base := tmp_path / "base.gguf", nbllm.ConvertSettings(type="q8_0"))
    result = tune(base, HARBOUR, lora_rank=32, steps=40, learning_rate=1e-3)
    halves = {name: x.as_type(DType.Q8_0) for name, x in read_gguf(Path(result.output)).tensors.items()}
    adapter = edited(Path(result.output), tmp_path / "q8_0.gguf", tensors=halves)
    nbllm.merge(base, adapter, merged := tmp_path / "merged.gguf", nbllm.MergeSettings(type="f32"))
    plain, adapted, folded = (
        nbllm.perplexity(model, HARBOUR, nbllm.PerplexitySettings(context=32, chunks=9, lora=lora)).perplexity
        for model, lora in ((base, ()), (base, adapter), (merged, ()))
    )
    assert folded == pytest.approx(adapted, rel=1e-4)
    assert adapted < 0.95 * plain
