"""Every architecture that transformers has, against PyTorch, PEFT and llama.cpp."""

import json
import logging
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import nbllm
from nbllm.graph import ops
from nbllm.models import architectures
from nbllm.models.body import Body
from nbllm.models.loading import _AssumedWeights, open_model
from tests.backends import reference
from tests.backends.cases import REFERENCES
from tests.models.running import Passes
from tests.peers.families import (
    FAMILIES,
    VOCABULARY,
    YARN,
    edit_experts,
    edit_json,
    load_model,
    logits_of,
    pack_experts,
    save_model,
    token_losses,
    torch,
    transformers,
)
from tests.peers.tools import import_peer, llama_agrees, our_perplexity
from tests.support import HARBOUR, ROOT, relative_error, stored_bytes, weights_of

SAMPLES = [np.random.default_rng(length).integers(VOCABULARY, size=length) for length in (12, 102, 45)]
TO_HF = nbllm.ConvertSettings(to="hf")
JOINS_GATE_AND_UP = ("qwen3_5_moe_text", "qwen3_vl_moe", "gpt_oss", "lfm2_moe")
JOINS_GATE_AND_UP += ("granitemoe", "granitemoeshared", "granitemoehybrid")
FUSED_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(family):
        if family not in folders:
            folders[family] = tmp_path_factory.mktemp("model")
            save_model(folders[family], family)
        return folders[family]

    return folder_of


def their_logits(model):
    return torch.cat([logits_of(model, sample) for sample in SAMPLES]).detach().numpy()


def with_values(model, values_of, like, folder):
    """Other values for the parameters, in GGUF's layout. Equal logits have shown that layout to be right."""
    for parameter in model.parameters():
        if (values := values_of(parameter)) is not None:
            parameter.data = values
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes((like / "tokenizer.json").read_bytes())
    return {name: tensor.floats().astype(np.float64) for name, tensor in open_model(folder).tensors.items()}


@each_family
def test_logits_and_every_gradient(tmp_path, saved, family, record_property):
    theirs, ours = load_model(saved(family)), Passes(open_model(saved(family)), SAMPLES, context=101)
    losses = torch.cat([token_losses(theirs, sample) for sample in SAMPLES])
    (losses * torch.tensor(ours.upstream)).sum().backward()
    logits_error = relative_error(ours.logits, their_logits(theirs))
    assert logits_error < 1e-4
    assert relative_error(ours.losses, losses.detach().numpy()) < 1e-6

    count = sum(parameter.numel() for name, parameter in theirs.named_parameters() if ".visual." not in name)
    assert sum(gradient.size for gradient in ours.gradients.values()) == count
    expected = with_values(theirs, lambda parameter: parameter.grad, saved(family), tmp_path / "gradients")
    offsets = with_values(theirs, torch.zeros_like, saved(family), tmp_path / "zeros")  # Gemma's norms
    for name in (name for name in expected if name.endswith("ssm_a")):  # the import takes −exp of it
        expected[name], offsets[name] = np.log(-expected[name]), 0
    worst = max(
        relative_error(each.ravel(), (expected[name] - offsets[name]).ravel())
        for name, each in ours.gradients.items()
    )
    record_property("errors", f"{logits_error:.1e} {worst:.1e}")
    assert worst < 1e-4


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
        "gemma2",
        "gpt_oss",
        "lfm2",
        "lfm2_moe",
        "granitemoe",
        "granitemoehybrid",
        "nemotron_h",
        "olmo3",
        "glm4",
        "gemma3n_text",
    ],
)
def test_one_sgd_step_is_pytorchs_on_every_tensor(tmp_path, saved, family, record_property):
    settings = nbllm.FinetuneSettings(
        context=32, steps=1, val_split=0, shuffle=False, optimizer="sgd", learning_rate=1
    )
    ours = weights_of(nbllm.finetune(saved(family), HARBOUR, tmp_path / "tuned.gguf", settings).output)
    theirs = load_model(saved(family))
    token_losses(theirs, nbllm.tokenize(saved(family), HARBOUR).tokens[:33]).mean().backward()
    torch.optim.SGD(theirs.parameters(), lr=1).step()
    expected = with_values(theirs, lambda _: None, saved(family), tmp_path / "stepped")
    before = {name: tensor.floats() for name, tensor in open_model(saved(family)).tensors.items()}
    trained = {name: x for name, x in before.items() if not name.endswith("exp_probs_b.bias")}
    assert all((ours[name] == before[name]).all() for name in before.keys() - trained.keys())
    worst = max(relative_error(ours[name] - x, expected[name] - x) for name, x in trained.items())
    record_property("worst", f"{worst:.1e}")
    assert worst < 1e-4


def perplexity_with_ggmls_gelu(model, lora, context):
    """ggml looks GELU up in a float16 table, whose error can send a token to another expert.

    This runs our graph through the reference ops, with that rounding.
    """

    def activation(x, up=1, *, curve, limit):
        if curve.name != "GELU":
            return reference.activation(x, up, curve=curve, limit=limit)
        (value,) = reference.activation(np.float64(np.float16(x)), curve=curve, limit=limit)
        return (np.where(x >= 10, x, np.float16(value)) * up,)

    if lora:
        model = nbllm.merge(model, lora, model.with_name("merged.gguf")).output
    chunks = np.reshape(nbllm.tokenize(model, HARBOUR).tokens[: 4 * context], (4, context))
    with mock.patch.dict(REFERENCES, {ops.Activation: activation}):
        _, losses = Passes(open_model(model), chunks, context).slope({})
    return np.exp(losses.reshape(4, -1)[:, context // 2 :].mean(axis=1).cumsum() / [1, 2, 3, 4])


# Build 9222 no longer runs the first, and does not yet know the key for the second.
@pytest.mark.parametrize("family", [x for x in FAMILIES if x not in ("persimmon", "qwen3_5_text-irregular")])
def test_llama_cpp_scores_the_import_the_tuned_file_and_the_adapter_alike(
    tmp_path, saved, family, record_property
):
    nbllm.convert(saved(family), tmp_path / "base.gguf")
    perplexity = perplexity_with_ggmls_gelu if family == "gemma4_text-experts" else our_perplexity
    record_property("worst", llama_agrees(tmp_path / "base.gguf", 101, perplexity))


@each_family
def test_an_export_computes_the_same_and_imports_the_same(tmp_path, saved, family):
    nbllm.convert(saved(family), tmp_path / "first.gguf")
    nbllm.convert(tmp_path / "first.gguf", tmp_path / "hf", TO_HF)
    assert (
        relative_error(their_logits(load_model(tmp_path / "hf")), their_logits(load_model(saved(family))))
        < 1e-5
    )
    nbllm.convert(tmp_path / "hf", tmp_path / "second.gguf")
    assert stored_bytes(tmp_path / "second.gguf") == stored_bytes(tmp_path / "first.gguf")
    settings = nbllm.PerplexitySettings(context=64, chunks=2)
    first, second = (nbllm.perplexity(tmp_path / f"{x}.gguf", HARBOUR, settings) for x in ("first", "second"))
    assert first.perplexity == pytest.approx(second.perplexity, rel=1e-6)


def merged_logits(tmp_path, base, adapter):
    nbllm.merge(base, adapter, tmp_path / "merged.gguf")
    return Passes(open_model(tmp_path / "merged.gguf"), SAMPLES, context=101).logits


@pytest.mark.parametrize(
    ("family", "choice"),
    [
        *(
            (name, {})
            for name in FAMILIES
            if ("-" not in name and name != "nemotron_h") or name in ("falcon-40b", "gemma4_text-experts")
        ),
        ("nemotron_h", {"lora_targets": ("ssm_in", "attn_", "ffn_")}),  # PEFT refuses one on ssm_out
        *((name, {"last_layers": 2}) for name in ("qwen3_moe", "mixtral", "gpt2")),
        ("gpt_oss", {"lora_targets": ("0.ffn_up_exps", "1.ffn_down_exps")}),
        ("llama", {"lora_targets": ("token_embd", "0.attn_q", "1.ffn_up")}),
    ],
)
def test_peft_loads_our_adapter_and_it_comes_back_the_same(tmp_path, saved, family, choice):
    settings = nbllm.FinetuneSettings(
        context=32, steps=2, val_split=0, lora_rank=3, learning_rate=0.02, **choice
    )
    adapter = nbllm.finetune(saved(family), HARBOUR, tmp_path / "adapter.gguf", settings).output
    nbllm.convert(adapter, tmp_path / "peft", TO_HF)
    base = load_model(saved(family))
    untuned = their_logits(base)
    expected = their_logits(import_peer("peft").PeftModel.from_pretrained(base, tmp_path / "peft"))
    assert relative_error(expected, untuned) > 0.05
    assert relative_error(merged_logits(tmp_path, saved(family), adapter), expected) < 1e-4
    nbllm.convert(saved(family), tmp_path / "back.gguf", nbllm.ConvertSettings(lora=tmp_path / "peft"))
    if family in JOINS_GATE_AND_UP:  # their two pairs become one of twice the rank
        assert relative_error(merged_logits(tmp_path, saved(family), tmp_path / "back.gguf"), expected) < 1e-4
    else:
        assert stored_bytes(tmp_path / "back.gguf") == stored_bytes(adapter)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {
                "use_rslora": True,
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {"layers.1.mlp.up_proj": 20},
            },
        ),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("falcon-40b", {}),
        ("mixtral", {}),
        ("qwen3_moe", {}),
        ("gemma3_text", {}),
        ("qwen3_5_text", {}),
        *((name, {}) for name in ("gemma2", "lfm2", "qwen2_5_vl", "qwen3_vl")),
        *((name, FUSED_EXPERTS) for name in (*JOINS_GATE_AND_UP, "gemma4_text-experts")),
    ],
)
def test_pefts_adapter_gives_its_logits(tmp_path, saved, family, options):
    peft = import_peer("peft")
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "target_modules": "all-linear"} | options)
    theirs = peft.get_peft_model(load_model(saved(family)), config).eval()
    for parameter in (each for each in theirs.parameters() if each.requires_grad):
        parameter.data = torch.randn_like(parameter) * 0.1
    theirs.save_pretrained(tmp_path / "peft")
    expected = their_logits(theirs)
    assert relative_error(merged_logits(tmp_path, saved(family), tmp_path / "peft"), expected) < 1e-4
    nbllm.convert(saved(family), tmp_path / "again", nbllm.ConvertSettings(to="hf", lora=tmp_path / "peft"))
    again = peft.PeftModel.from_pretrained(load_model(saved(family)), tmp_path / "again")
    assert relative_error(their_logits(again), expected) < 1e-5
    if "target_modules" not in options:  # the folder names its base, which is enough
        nbllm.convert(tmp_path / "peft", tmp_path / "alone.gguf")
        assert (
            relative_error(merged_logits(tmp_path, saved(family), tmp_path / "alone.gguf"), expected) < 1e-4
        )


@pytest.mark.parametrize(
    ("family", "within"),
    [
        ("gemma3_text", "gemma3"),
        ("gemma4_text", "gemma4"),
        ("gemma4_text-experts", "gemma4"),
        ("ministral3", "mistral3"),
        ("qwen3_5_text", "qwen3_5"),
        ("qwen3_5_moe_text", "qwen3_5_moe"),
    ],
)
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_an_adapter_of_a_gguf_changes_the_class_with_vision_as_it_changes_ours(tmp_path, family, within):
    # Gemma 3's class has no cap, and Gemma 4's needs a token for padding.
    changes = {"final_logit_softcapping": None} if within == "gemma3" else {"pad_token_id": 0}
    base = save_model(tmp_path / "hf", family, within=within, **changes)
    nbllm.convert(tmp_path / "hf", model := tmp_path / "base.gguf")
    settings = nbllm.FinetuneSettings(context=32, steps=2, val_split=0, lora_rank=3, learning_rate=0.02)
    adapter = nbllm.finetune(model, HARBOUR, tmp_path / "adapter.gguf", settings).output
    nbllm.convert(adapter, tmp_path / "peft", TO_HF)
    untuned = their_logits(base)
    change = their_logits(import_peer("peft").PeftModel.from_pretrained(base, tmp_path / "peft")) - untuned
    ours = merged_logits(tmp_path, model, adapter) - Passes(open_model(model), SAMPLES, context=101).logits
    assert relative_error(ours, change) < 1e-4


def test_the_pairs_of_a_vision_tower_are_left_out_with_a_warning(tmp_path, caplog):
    peft = import_peer("peft")
    base = save_model(tmp_path / "hf", "gemma3_text", within="gemma3", final_logit_softcapping=None)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (theirs := peft.get_peft_model(base, config).eval()).save_pretrained(tmp_path / "peft")
    ours = merged_logits(tmp_path, tmp_path / "hf", tmp_path / "peft")
    assert relative_error(ours, their_logits(theirs)) < 1e-4
    assert "4 of its tensors are for images or sound" in caplog.text


def test_qwen3_vls_experts_import_as_they_were_published(tmp_path, saved):
    folder = edited_config(tmp_path, saved("qwen3_vl_moe"), {})
    edit_experts(folder, lambda name, values: {name: values.swapaxes(1, 2).copy()})
    np.testing.assert_equal(*(Passes(open_model(x), SAMPLES).losses for x in (folder, saved("qwen3_vl_moe"))))


def test_gpt_oss_imports_in_mxfp4_as_it_was_published(tmp_path):
    unpack = import_peer("transformers.integrations.mxfp4").convert_moe_packed_tensors
    theirs = save_model(tmp_path, "gpt_oss", hidden_size=96, intermediate_size=64)
    for name, parts in pack_experts(tmp_path).items():
        theirs.get_parameter(name).data = unpack(*map(torch.tensor, parts)).float()
    model = open_model(tmp_path)
    assert model.tensors["blk.0.ffn_up_exps.weight"].dtype.name == "MXFP4"
    assert relative_error(Passes(model, SAMPLES).logits, their_logits(theirs)) < 1e-4


@each_family
def test_the_check_before_a_download_passes_a_sound_configuration(saved, family):
    Body(_AssumedWeights(open_model(saved(family), weights=False)))


def test_baichuan_with_rope_is_a_llama_with_one_matrix_for_q_k_and_v(tmp_path):
    theirs = save_model(tmp_path, num_hidden_layers=32, num_key_value_heads=6, rms_norm_eps=3.0)
    expected, tensors = their_logits(theirs), safetensors.numpy.load_file(tmp_path / "model.safetensors")
    for layer in (f"model.layers.{number}.self_attn" for number in range(32)):
        tensors[f"{layer}.W_pack.weight"] = np.vstack(
            [tensors.pop(f"{layer}.{x}_proj.weight") for x in "qkv"]
        )
    del theirs
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", model_type="baichuan")
    assert relative_error(Passes(open_model(tmp_path), SAMPLES).logits, expected) < 1e-4


def test_the_text_model_of_a_gemma_with_vision_imports(tmp_path, saved, caplog):
    text = transformers.AutoConfig.from_pretrained(saved("gemma3_text"))
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )
    whole.model.language_model.load_state_dict(load_model(saved("gemma3_text")).model.state_dict())
    whole.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((saved("gemma3_text") / "tokenizer.json").read_bytes())
    np.testing.assert_equal(
        *(Passes(open_model(x), SAMPLES).losses for x in (tmp_path, saved("gemma3_text")))
    )
    assert "takes the text model alone" in caplog.text


@pytest.mark.parametrize(
    ("family", "whole", "other"),
    [
        ("gemma4_text", "gemma4", "model.audio_tower.x"),
        ("qwen3_5_text", "qwen3_5", "mtp.fc.weight"),
        ("gemma4_unified_text", "gemma4_unified", "model.vision_embedder.x"),
        ("ministral3", "mistral3", "vision_tower.x"),
    ],
)
def test_the_text_model_within_a_released_layout_imports(tmp_path, saved, family, whole, other):
    folder = edited_config(tmp_path, saved(family), {})
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": whole, "text_config": text}))
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    safetensors.numpy.save_file(tensors | {other: np.ones(3, np.float32)}, folder / "model.safetensors")
    np.testing.assert_equal(*(Passes(open_model(x), SAMPLES).losses for x in (folder, saved(family))))


def edited_config(tmp_path, folder, changes):
    for path in folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    edit_json(tmp_path / "config.json", **changes)
    return tmp_path


@pytest.mark.parametrize(
    ("family", "changes", "notice"),
    [
        ("falcon", {"activation": "gelu"}, "exact GELU"),
        ("mpt", {}, "exact GELU"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "ignores alibi"),
        ("phi3", {"sliding_window": 20}, "window of 20 tokens"),
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": False}}, "whole pair"),
        ("qwen3", {"mrope_section": [24, 20, 20]}, "leaves 2 slow ones still"),
        ("phi3", {}, "long factors"),
        ("mistral", {"sliding_window": 20}, "window of 20 tokens"),
        ("qwen2", {"sliding_window": 20, "use_sliding_window": True}, "window of 20 tokens"),
        ("qwen2", {"sliding_window": 20}, None),
        ("gemma3_text", {}, None),
    ],
)
def test_an_import_reports_where_a_gguf_differs(tmp_path, saved, caplog, family, changes, notice):
    folder = edited_config(tmp_path, saved(family), changes)
    caplog.clear()
    with caplog.at_level(logging.INFO, "nbllm"):
        open_model(folder)
    assert notice in caplog.text if notice else not caplog.text


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"quantization_config": {"bits": 4}}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16}}),
        ("qwen2", {"rope_parameters": {"rope_type": "llama3", "factor": 8}}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"mlp_only_layers": [1]}),
        ("gemma3_text", {"query_pre_attn_scalar": 256}),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"layer_types": ["full_attention"] + ["sliding_attention"] * 6}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1]}),
        ("qwen3_5_text", {"linear_value_head_dim": 8}),
        ("gemma2", {"query_pre_attn_scalar": 256}),
        ("gpt_oss", {"swiglu_limit": 5.0}),
        ("lfm2", {"conv_bias": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 8}}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"activation_function": "relu"}),
        ("bloom", {"apply_residual_connection_post_layernorm": True}),
        ("falcon", {"alibi": True}),
        ("falcon", {"parallel_attn": False}),
        ("mpt", {"attn_config": {"softmax_scale": 0.5}}),
    ],
)
def test_a_setting_that_a_gguf_cannot_express_is_named(tmp_path, saved, family, changes):
    named = "|".join(key for key in json.dumps(changes).split('"')[1::2]).replace(
        "quantization_config", "quantized"
    )
    with pytest.raises(nbllm.NbllmError, match=named):
        open_model(edited_config(tmp_path, saved(family), changes))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_an_export_keeps_the_tokenizer_the_template_and_16_bit_weights(tmp_path, sentencepiece, dtype):
    (tmp_path / "source").mkdir()
    save_model(tmp_path / "source", sentencepiece=sentencepiece)
    (tmp_path / "source" / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    nbllm.convert(tmp_path / "source", tmp_path / "first.gguf", nbllm.ConvertSettings(type=dtype))
    nbllm.convert(tmp_path / "first.gguf", tmp_path / "hf", nbllm.ConvertSettings(to="hf", type=dtype))
    nbllm.convert(tmp_path / "hf", tmp_path / "second.gguf")
    np.testing.assert_equal(weights_of(tmp_path / "second.gguf"), weights_of(tmp_path / "first.gguf"))
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf").dtype.itemsize == 2

    theirs, tokens = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"),
        nbllm.tokenize(tmp_path / "first.gguf", HARBOUR).tokens,
    )
    assert theirs.encode(HARBOUR.read_text()) == [1] * sentencepiece + tokens
    assert theirs.decode(tokens) == HARBOUR.read_text()
    assert theirs.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<s>a"
    assert nbllm.tokenize(tmp_path / "second.gguf", HARBOUR).tokens == tokens


def test_the_docs_example_is_a_whole_architecture(tmp_path, monkeypatch):
    source = (
        (ROOT / "docs/internals/adding-an-architecture.md").read_text().split("```python")[1].split("```")[0]
    )
    (tmp_path / "arcee.py").write_text(source)
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    monkeypatch.setitem(FAMILIES, "arcee", FAMILIES["llama"])
    save_model(folder := tmp_path / "model", "arcee")
    test_logits_and_every_gradient(tmp_path, lambda _: folder, "arcee", lambda *_: None)
    nbllm.convert(folder, tmp_path / "base.gguf")
    llama_agrees(tmp_path / "base.gguf", 101)
