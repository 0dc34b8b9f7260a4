"""PEFT adapters that are more than pairs: DoRA, saved modules, trainable tokens and changed rows."""

import json

import numpy as np
import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.loading import open_model
from tests.models.running import Passes
from tests.peers.families import VOCABULARY, edit_json, save_model, torch
from tests.peers.test_families import SAMPLES, merged_logits, their_logits
from tests.peers.tools import import_peer, llama_output, llama_perplexity, our_perplexity
from tests.support import HARBOUR, edited, relative_error, stored_bytes, weights_of

peft = import_peer("peft")
BOTH_ENDS = ["embed_tokens", "lm_head"]
TOKENS = [int(token) for token in SAMPLES[0][:3]]


def save_adapter(folder, base, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "target_modules": ["q_proj", "down_proj"]} | options)
    theirs = peft.get_peft_model(base, config).eval()
    for parameter in (each for each in theirs.parameters() if each.requires_grad):
        parameter.data += torch.randn_like(parameter) * 0.1
    theirs.save_pretrained(folder)
    return theirs


def perplexity(model, lora=()):
    return our_perplexity(model, lora, 32)[-1]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama-biased", {"use_dora": True, "target_modules": "all-linear", "alpha_pattern": {"v_proj": 9}}),
        ("llama", {"use_dora": True, "target_modules": BOTH_ENDS}),
        ("gpt2", {"use_dora": True, "target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("falcon-40b", {"use_dora": True, "target_modules": "all-linear"}),
        ("llama", {"modules_to_save": BOTH_ENDS}),
        ("gemma3_text", {"modules_to_save": ["input_layernorm", "k_proj"]}),
        ("llama-biased", {"bias": "all"}),
        ("llama-tied", {"modules_to_save": ["lm_head"]}),
        ("llama-tied", {"modules_to_save": ["embed_tokens"]}),
        ("llama-tied", {"modules_to_save": BOTH_ENDS}),
        ("llama-tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama-tied", {"target_modules": ["lm_head", "v_proj"]}),
        ("llama-tied", {"target_modules": ["embed_tokens"]}),
        ("llama", {"trainable_token_indices": TOKENS}),
        ("llama", {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [7, 5]}}),
        ("llama-tied", {"trainable_token_indices": TOKENS}),
    ],
    ids=str,
)
def test_the_merged_file_has_pefts_logits_and_the_score_of_the_adapter(tmp_path, family, options):
    base, folder = tmp_path / "hf", tmp_path / "peft"
    expected = their_logits(save_adapter(folder, save_model(base, family), **options))
    assert relative_error(merged_logits(tmp_path, base, folder), expected) < 1e-4
    assert perplexity(base, [folder]) == pytest.approx(perplexity(tmp_path / "merged.gguf"), rel=1e-4)
    stays_tied = "trainable_token_indices" in options or "ensure_weight_tying" in options
    if family == "llama-tied":
        assert ("output.weight" not in read_gguf(tmp_path / "merged.gguf").tensors) == stays_tied


def test_llama_cpp_runs_a_tied_model_that_has_gained_a_head(tmp_path):
    save_adapter(tmp_path / "peft", save_model(tmp_path / "hf", "llama-tied"), modules_to_save=["lm_head"])
    merged = nbllm.merge(tmp_path / "hf", tmp_path / "peft", tmp_path / "merged.gguf").output
    assert llama_perplexity(merged, HARBOUR, 32, "--chunks", 4)[0][-1] == pytest.approx(
        perplexity(merged), rel=1e-3
    )


def test_dora_on_a_base_that_stacks_its_matrices(tmp_path):
    theirs = save_adapter(tmp_path / "peft", save_model(tmp_path / "hf", "qwen2"), use_dora=True)
    nbllm.convert(tmp_path / "hf", apart := tmp_path / "apart.gguf")
    tensors, changes = weights_of(apart), {}
    for block in range(3):
        for ending in ("weight", "bias"):
            names = [f"blk.{block}.attn_{kind}.{ending}" for kind in "qkv"]
            changes |= dict.fromkeys(names)
            changes[f"blk.{block}.attn_qkv.{ending}"] = StoredTensor.of(
                np.concatenate([tensors[name] for name in names])
            )
    stacked = edited(apart, tmp_path / "stacked.gguf", tensors=changes)
    assert relative_error(merged_logits(tmp_path, stacked, tmp_path / "peft"), their_logits(theirs)) < 1e-4


def test_a_scale_takes_that_share_of_all_that_the_adapter_changes(tmp_path):
    base, folder = tmp_path / "hf", tmp_path / "peft"
    save_adapter(folder, save_model(base), use_dora=True, modules_to_save=["lm_head"])
    nbllm.convert(base, tmp_path / "base.gguf")
    before, whole, part = (
        weights_of(nbllm.merge(base, [(folder, scale)], tmp_path / f"{scale}.gguf").output)
        for scale in (0.0, 1.0, 0.25)
    )
    np.testing.assert_allclose(before["output.weight"], weights_of(tmp_path / "base.gguf")["output.weight"])
    for name in ("output.weight", "blk.1.attn_q.weight"):
        assert relative_error(part[name] - before[name], (whole[name] - before[name]) / 4) < 1e-4


@pytest.fixture(params=["q8_0", "q4_0"])
def on_quantized(tmp_path, request):
    """A quantized base, and PEFT's model whose base has the same values except in its head."""
    theirs = save_model(tmp_path / "hf", hidden_size=96, intermediate_size=64)
    nbllm.convert(tmp_path / "hf", base := tmp_path / "base.gguf", nbllm.ConvertSettings(type=request.param))
    nbllm.convert(base, tmp_path / "rounded", nbllm.ConvertSettings(to="hf"))
    rounded = type(theirs).from_pretrained(tmp_path / "rounded")
    rounded.lm_head.weight.data = theirs.lm_head.weight.data
    return base, rounded


def test_a_few_changed_rows_of_the_head_count_on_a_quantized_base(tmp_path, on_quantized):
    base, theirs = on_quantized
    theirs.lm_head.weight.data[TOKENS] *= -1
    theirs = save_adapter(folder := tmp_path / "peft", theirs, target_modules=["lm_head", "v_proj"])
    nbllm.merge(base, folder, exact := tmp_path / "exact.gguf", nbllm.MergeSettings(type="f32"))
    assert relative_error(Passes(open_model(exact), SAMPLES, context=101).logits, their_logits(theirs)) < 1e-4
    assert perplexity(base, [folder]) == pytest.approx(perplexity(exact), rel=1e-4)
    by_default = nbllm.merge(base, folder, tmp_path / "merged.gguf").output
    assert relative_error(*(weights_of(x)["output.weight"][TOKENS] for x in (by_default, exact))) < 0.1


def test_a_copy_of_the_head_that_only_rounding_has_changed_is_left_out(tmp_path, on_quantized):
    base, theirs = on_quantized
    save_adapter(tmp_path / "peft", theirs, target_modules=["lm_head"])
    adapter = nbllm.convert(base, tmp_path / "a.gguf", nbllm.ConvertSettings(lora=tmp_path / "peft")).output
    assert set(stored_bytes(adapter)) == {"output.weight.lora_a", "output.weight.lora_b"}


def test_pairs_beside_a_saved_head_are_dithered_into_their_own_types(tmp_path, on_quantized, monkeypatch):
    monkeypatch.setattr("nbllm.jobs.merge.MOST_NOISE", np.inf)
    base, theirs = on_quantized
    save_adapter(folder := tmp_path / "peft", theirs, modules_to_save=["lm_head"], lora_alpha=0.3)
    result = nbllm.merge(base, folder, tmp_path / "merged.gguf")
    before, after = (read_gguf(path).tensors for path in (base, tmp_path / "merged.gguf"))
    assert result.rounding in ("dithering", "noise shaping")
    assert all(after[name].dtype is tensor.dtype for name, tensor in before.items() if "blk" in name)
    head = theirs.lm_head.modules_to_save["default"].weight.detach().numpy()
    assert relative_error(after["output.weight"].floats(), head) < 0.1


def test_what_needs_a_gguf_adapter_says_to_merge_first(tmp_path):
    base, folder = tmp_path / "hf", tmp_path / "peft"
    save_adapter(folder, save_model(base), use_dora=True)
    with pytest.raises(nbllm.NbllmError, match=r"cannot be converted.*nbllm merge"):
        nbllm.convert(base, tmp_path / "a.gguf", nbllm.ConvertSettings(lora=folder))
    with pytest.raises(nbllm.NbllmError, match=r"cannot be trained further.*nbllm merge"):
        nbllm.finetune(base, HARBOUR, tmp_path / "a.gguf", nbllm.FinetuneSettings(lora=folder, context=32))
    with pytest.raises(nbllm.NbllmError, match="give its base too"):
        nbllm.convert(folder, tmp_path / "a.gguf")


def test_new_tokens_are_refused_whether_they_add_rows_or_take_spare_ones(tmp_path):
    base, folder = tmp_path / "hf", tmp_path / "peft"
    (grown := save_model(base)).resize_token_embeddings(VOCABULARY + 2)
    save_adapter(folder, grown, modules_to_save=BOTH_ENDS)
    with pytest.raises(nbllm.NbllmError, match=r"413 tokens, and the base has 411.*merge_and_unload"):
        perplexity(base, [folder])
    save_adapter(folder, save_model(base), trainable_token_indices=[VOCABULARY - 1])
    (folder / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes())
    assert perplexity(base, [folder]) > 1
    added = json.loads((base / "tokenizer.json").read_text())["added_tokens"]
    edit_json(
        folder / "tokenizer.json",
        added_tokens=[*added, {"id": VOCABULARY - 1, "content": "<new>", "special": True}],
    )
    with pytest.raises(nbllm.NbllmError, match="adds the token '<new>'"):
        perplexity(base, [folder])


def test_a_head_of_its_own_is_refused_where_llama_cpp_has_none(tmp_path):
    save_adapter(tmp_path / "peft", save_model(tmp_path / "hf", "gemma2"), modules_to_save=["lm_head"])
    with pytest.raises(nbllm.NbllmError, match="gemma2 cannot run"):
        nbllm.merge(tmp_path / "hf", tmp_path / "peft", tmp_path / "merged.gguf")
    nbllm.convert(tmp_path / "hf", tied := tmp_path / "tied.gguf")
    untied = edited(
        tied,
        tmp_path / "untied.gguf",
        tensors={"output.weight": read_gguf(tied).tensors["token_embd.weight"]},
    )
    llama_output("wrong number of tensors", "-m", untied, "-f", HARBOUR, "-c", 32, "--chunks", 1, fails=True)
