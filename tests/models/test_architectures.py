"""Every architecture with every method, and its gradients against finite differences."""

import re

import numpy as np
import pytest

import nbllm
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.architectures import architectures
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.scheduler import Placement, schedule
from tests.models.running import Passes
from tests.models.zoo import ZOO, architecture_in, random_gguf
from tests.support import HARBOUR, changes, edited, relative_error, stored_bytes
from tests.training.steps import adamw_step

each_model = pytest.mark.parametrize("name", ZOO)
SCORING = {"context": 32, "chunks": 2}
#: transformers stores these less one, or as a logarithm.
RESPELT = r"(gemma[23]|qwen35|qwen35moe) .*norm|.*ssm_a$"
TRAINING = {"context": 32, "steps": 3, "val_split": 0, "shuffle": False, "learning_rate": 2e-3}


def score(model, **more):
    return nbllm.perplexity(model, HARBOUR, nbllm.PerplexitySettings(**SCORING | more)).perplexity


def tune(model, output, **more):
    return nbllm.finetune(model, HARBOUR, model.with_name(output), nbllm.FinetuneSettings(**TRAINING | more))


def test_the_zoo_has_every_architecture():
    assert set(map(architecture_in, ZOO)) == set(architectures())


@each_model
def test_gradients_equal_finite_differences(tmp_path, name, record_property):
    random = np.random.default_rng(0)
    passes = Passes(
        read_gguf(random_gguf(tmp_path / "model.gguf", name)),
        [random.integers(261, size=x) for x in (5, 14)],
        context=13,
    )
    # One kind of tensor at a time. Without RoPE, a key's bias shifts all scores alike and has no gradient.
    kinds = {re.sub(r"^blk\.\d+", "", each) for each in passes.gradients} - {".attn_k_norm.bias"}
    kinds -= {".attn_k.bias"} if name in ("granitehybrid", "nemotron_h") else set()
    errors = []
    for kind in sorted(kinds):
        gradients = {x: each for x, each in passes.gradients.items() if re.sub(r"^blk\.\d+", "", x) == kind}
        directions = {x: random.normal(size=each.shape) for x, each in gradients.items()}
        slope, losses = passes.slope(directions)
        ours = sum((each * directions[x]).sum() for x, each in gradients.items())
        errors.append(abs(ours - slope) / np.linalg.norm(np.concatenate(list(gradients.values()), axis=None)))
    record_property("worst", float(max(errors)))
    assert relative_error(passes.losses, losses) < 1e-6
    assert max(errors) < 1e-4


@each_model
def test_every_method_trains(tmp_path, name):
    base = random_gguf(tmp_path / "base.gguf", name)
    full = tune(base, "full.gguf")
    assert all(
        each.any()
        for x, each in changes(full, base).items()
        if not re.search("^rope|output_scale|exp_probs_b", x)
    )
    assert stored_bytes(tune(base, "again.gguf", recompute=True).output) == stored_bytes(full.output)

    last = tune(base, "last.gguf", last_layers=1, dtype="bf16", optimizer="adamw8bit")
    block = f"blk.{ZOO[name][0].get('block_count', 2) - 1}."
    assert all(
        x.startswith(
            (block, "output", "altup_unembd", "token_embd_norm" if name.startswith("lfm2") else block)
        )
        for x, each in changes(last, base).items()
        if each.any()
    )
    assert max(score(full.output), score(last.output)) < score(base)

    quantized = tmp_path / "q4_0.gguf"
    merged = tmp_path / "merged.gguf"
    nbllm.convert(base, quantized, nbllm.ConvertSettings(type="q4_0"))
    adapter = tune(quantized, "adapter.gguf").output
    nbllm.merge(quantized, adapter, merged, nbllm.MergeSettings(type="f32"))
    assert score(quantized, lora=adapter) < score(quantized)
    assert score(quantized, lora=adapter) == pytest.approx(score(merged), rel=1e-5)


@pytest.mark.parametrize("name", ["qwen35", "lfm2", "nemotron_h"])
def test_a_recurrent_sample_has_the_same_losses_alone_and_packed(tmp_path, name):
    model = read_gguf(random_gguf(tmp_path / "model.gguf", name))
    random = np.random.default_rng(0)
    samples = [random.integers(261, size=length) for length in (3, 90, 2, 38, 70)]
    alone = np.concatenate([Passes(model, [sample]).losses for sample in samples])
    np.testing.assert_allclose(Passes(model, samples).losses, alone, rtol=2e-6)


def test_a_recurrent_models_memory_is_linear_in_the_context(tmp_path):
    model = random_gguf(tmp_path / "model.gguf", "qwen35", context_length=2**14)
    sizes = []
    for rows in 2**12, 2**13, 2**14:
        step = adamw_step(read_gguf(model), rows, train="blk.0.ssm_a$")
        sizes.append(plan_memory(schedule(step.graphs, Placement([CpuBackend(2)]))).total)
    assert sizes[2] - sizes[1] == pytest.approx(2 * (sizes[1] - sizes[0]), rel=0.02)


def test_a_mixture_resumes_to_the_same_bytes(tmp_path):
    base = random_gguf(tmp_path / "base.gguf", "qwen3moe")
    tune(base, "parts.gguf", steps=1, checkpoint_every=1)
    assert stored_bytes(tune(base, "parts.gguf", resume=True).output) == stored_bytes(
        tune(base, "whole.gguf").output
    )


def test_merging_crosses_from_expert_to_expert_within_a_piece(tmp_path, monkeypatch):
    base = random_gguf(tmp_path / "base.gguf", "qwen3moe")
    adapter = tune(base, "adapter.gguf", lora_rank=2, lora_targets=("exps", "gate_inp")).output
    monkeypatch.setattr("nbllm.formats.stored_tensor.PIECE_ELEMENTS", 64 * 23)
    nbllm.merge(base, adapter, tmp_path / "merged.gguf")
    assert score(tmp_path / "merged.gguf") == pytest.approx(score(base, lora=adapter), rel=1e-6)


@each_model
def test_a_round_trip_through_transformers_keeps_every_tensor(tmp_path, name):
    # Where transformers derives the feed-forward's size from the width, it must be that size.
    width = {"gpt-oss": 96, "nemotron_h": [0, 96, 0]}.get(name, 256)
    base = random_gguf(tmp_path / "base.gguf", name, feed_forward_length=width)
    if name in (
        "llama-experts",
        "qwen3",
        "qwen3moe",
        "qwen3vl",
        "qwen3vlmoe",
        "lfm2",
        "gemma2",
        "gemma3",
        "phi3",
        "smollm3",
        "mistral3",
        "lfm2moe",
        "nemotron_h",
    ):  # biases that only llama.cpp allows
        biases = [x for x in read_gguf(base).tensors if re.search(r"(attn|ffn)_\w+\.bias", x)]
        base = edited(base, base, tensors=dict.fromkeys(biases))
    nbllm.convert(base, tmp_path / "hf", nbllm.ConvertSettings(to="hf"))
    nbllm.convert(tmp_path / "hf", tmp_path / "back.gguf")
    before = stored_bytes(base)
    after = stored_bytes(tmp_path / "back.gguf")
    assert before.keys() == after.keys()
    assert [x for x in before if before[x] != after[x] and not re.match(RESPELT, f"{name} {x}")] == []
    assert score(tmp_path / "back.gguf") == pytest.approx(score(base), rel=1e-6)


@pytest.mark.parametrize("name", ["refact", "baichuan-rope"])
def test_an_adapter_on_matrices_that_transformers_stacks_survives_peft(tmp_path, name):
    base = random_gguf(tmp_path / "base.gguf", name)
    adapter = tune(base, "adapter.gguf", lora_rank=2).output
    nbllm.convert(adapter, tmp_path / "peft", nbllm.ConvertSettings(to="hf"))
    assert score(base, lora=tmp_path / "peft") == pytest.approx(score(base, lora=adapter), rel=1e-5)


def test_baichuan_2s_head_is_normalized_on_import(tmp_path, monkeypatch):
    nbllm.convert(
        random_gguf(tmp_path / "base.gguf", "baichuan-rope"), tmp_path / "hf", nbllm.ConvertSettings(to="hf")
    )
    monkeypatch.setattr("nbllm.models.architectures.baichuan._SECOND_VOCABULARY", 261)
    nbllm.convert(tmp_path / "hf", tmp_path / "back.gguf")
    head = read_gguf(tmp_path / "back.gguf").tensors["output.weight"].floats()
    np.testing.assert_allclose(np.linalg.norm(head, axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "metadata", "tensor", "message"),
    [
        ("llama", {"llama.attn_logit_softcapping": 50.0}, None, "setting llama.attn_logit_softcapping"),
        ("qwen2", {"qwen2.rope.scaling.yarn_beta_fast": 16.0}, None, "yarn_beta_fast is 16"),
        ("qwen2", {"qwen2.rope.scaling.type": "dynamic"}, None, "knows none, linear, yarn"),
        ("qwen2", {}, "rope_freqs.weight", "tensor rope_freqs.weight"),
        ("qwen2", {}, "output.bias", "tensor output.bias"),
        ("qwen3moe", {"qwen3moe.expert_used_count": 6}, None, "only 5 experts"),
        ("qwen3moe", {"qwen3moe.expert_weights_scale": 2.5}, None, "setting qwen3moe.expert_weights_scale"),
        ("gpt2", {"gpt2.rope.scaling.factor": 2.0}, None, "setting gpt2.rope.scaling.factor"),
        ("falcon", {}, "blk.0.ffn_up.bias", "tensor blk.0.ffn_up.bias"),
        ("mpt", {}, "blk.0.ffn.act.scales", "tensor blk.0.ffn.act.scales"),
        ("qwen35", {"qwen35.ssm.group_count": 3}, None, "does not divide the 4 heads"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 1}, None, "shared_kv_layers is 1"),
        ("gemma4", {"gemma4.feed_forward_length": [32, 32]}, None, "2 entries, where 4"),
        ("bloom", {"general.architecture": "rwkv6"}, None, "Known: baichuan, bloom, falcon"),
    ],
)
def test_nothing_is_silently_ignored(tmp_path, name, metadata, tensor, message):
    path = random_gguf(tmp_path / "model.gguf", name)
    with pytest.raises(nbllm.NbllmError, match=message):
        score(edited(path, path, metadata, {tensor: StoredTensor.of(np.ones(8))} if tensor else None))


def test_a_window_that_llama_cpp_ignores_is_mentioned(tmp_path, caplog):
    caplog.set_level("INFO")
    plain = score(random_gguf(tmp_path / "plain.gguf", "phi3"))
    assert score(random_gguf(tmp_path / "model.gguf", "phi3", **{"attention.sliding_window": 4})) == plain
    assert caplog.text.count("sliding window of 4 tokens") == 1


def test_learnt_positions_limit_the_context(tmp_path):
    model = random_gguf(tmp_path / "model.gguf", "gpt2", context_length=31)
    for job in (lambda: score(model), lambda: tune(model, "out.gguf")):
        with pytest.raises(nbllm.NbllmError, match="Use -c 31"):
            job()


def test_an_export_refuses_what_transformers_cannot_express(tmp_path):
    with pytest.raises(nbllm.NbllmError, match=r"bloom.feed_forward_length is 96.*only 256"):
        nbllm.convert(
            random_gguf(tmp_path / "model.gguf", "bloom"), tmp_path / "hf", nbllm.ConvertSettings(to="hf")
        )
    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]
