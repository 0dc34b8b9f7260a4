"""Checks what converters and quantizers put into the files that people download."""

import json
import sys

import gguf
import numpy as np
import pytest

import nbllm
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.loading import open_model
from nbllm.quantizing.stream import Stream, body_for, stages_of
from nbllm.text.batches import Batch, Segment
from tests.backends.harness import random_blocks
from tests.models.test_architectures import score, tune
from tests.models.zoo import random_gguf
from tests.support import HARBOUR, LIGHTHOUSE, NBLLM, TINY, edited, run, stored_bytes, weights_of


def test_a_flag_for_each_block_overrules_the_period(tmp_path):
    plain = random_gguf(tmp_path / "plain.gguf", "qwen35")
    keys = {"attention.recurrent_layers": [True, False, True, False], "full_attention_interval": 4}
    keys |= {"block_count": 4, "nextn_predict_layers": 1}
    model = edited(plain, tmp_path / "model.gguf", {f"qwen35.{key}": value for key, value in keys.items()})
    assert score(model) == score(plain)
    nbllm.convert(model, tmp_path / "alone.gguf", nbllm.ConvertSettings(text_only=True))
    nbllm.convert(model, tmp_path / "hf", nbllm.ConvertSettings(to="hf"))
    assert score(tmp_path / "alone.gguf") == score(plain) == pytest.approx(score(tmp_path / "hf"), rel=1e-6)


def stacked(source, target, stacks):
    """Each block that has all the parts of a stack gets the stack in their place."""
    tensors = weights_of(source)
    changes = {}
    for block in range(4):
        for stack, kinds in stacks.items():
            parts = [f"blk.{block}.{kind}.weight" for kind in kinds]
            if all(part in tensors for part in parts):
                whole = np.concatenate([tensors[part] for part in parts], axis=-2)
                changes |= dict.fromkeys(parts) | {f"blk.{block}.{stack}.weight": StoredTensor.of(whole)}
    assert changes
    return edited(source, target, tensors=changes)


QKV = {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}
DELTA_NET = {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}


@pytest.mark.parametrize(
    ("name", "stacks"),
    [
        ("qwen35", DELTA_NET),
        ("gemma4", QKV),
        ("qwen35moe", QKV | {"ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"]}),
    ],
)
def test_stacked_matrices_score_train_and_go_through_transformers_and_peft(tmp_path, name, stacks):
    plain = random_gguf(tmp_path / "plain.gguf", name)
    model = stacked(plain, tmp_path / "model.gguf", stacks)
    nbllm.convert(model, tmp_path / "hf", nbllm.ConvertSettings(to="hf"))
    assert [score(model), score(tmp_path / "hf")] == pytest.approx([score(plain)] * 2, rel=1e-5)
    adapter = tune(model, "adapter.gguf", lora_rank=2, learning_rate=0.02).output
    nbllm.convert(model, tmp_path / "peft", nbllm.ConvertSettings(to="hf", lora=adapter))
    tuned = score(model, lora=adapter)
    assert tuned < 0.95 * score(model)
    assert [score(x, lora=tmp_path / "peft") for x in (plain, model)] == pytest.approx([tuned] * 2, rel=1e-5)


def test_the_shared_experts_gate_may_be_a_vector(tmp_path):
    plain = random_gguf(tmp_path / "plain.gguf", "qwen35moe")
    name = "blk.0.ffn_gate_inp_shexp.weight"
    model = edited(
        plain, tmp_path / "model.gguf", tensors={name: StoredTensor.of(weights_of(plain)[name][0])}
    )
    assert score(model) == score(plain)


def decays(path):
    return np.concatenate([values for name, values in weights_of(path).items() if name.endswith("ssm_a")])


def with_decays(tmp_path, value):
    model = random_gguf(tmp_path / "model.gguf", "qwen35")
    return edited(
        model, model, tensors={f"blk.{x}.ssm_a": StoredTensor.of(np.full(4, value)) for x in (0, 2)}
    )


def test_a_decay_never_changes_its_sign(tmp_path):
    """Adam moves its logarithm by about the rate in each step."""
    tuned = tune(with_decays(tmp_path, -0.001), "tuned.gguf", steps=20).output
    assert (
        (decays(tuned) > -0.00105) & (decays(tuned) < -0.00095) & (decays(tuned) != np.float32(-0.001))
    ).all()


def test_a_decay_that_has_changed_its_sign_already_still_trains(tmp_path):
    assert (decays(tune(with_decays(tmp_path, 0.001), "tuned.gguf").output) != np.float32(0.001)).all()


def test_a_yarn_factor_that_llama_cpp_ignores_is_mentioned(tmp_path, caplog):
    caplog.set_level("INFO")
    plain = random_gguf(tmp_path / "plain.gguf", "qwen3")
    model = edited(plain, tmp_path / "model.gguf", {"qwen3.rope.scaling.yarn_attn_factor": 0.5})
    assert score(model) == score(plain)
    assert "records rope.scaling.yarn_attn_factor as 0.5, which is ignored, as in llama.cpp" in caplog.text


def test_suppressed_tokens_are_never_written_and_survive_an_export(tmp_path):
    plain = random_gguf(tmp_path / "plain.gguf", "gemma4")
    greedy = nbllm.GenerateSettings(temperature=0, max_tokens=6)
    usual = sorted(set(nbllm.generate(plain, "The", greedy).tokens))
    model = edited(plain, tmp_path / "model.gguf", {"tokenizer.ggml.suppress_tokens": [*usual, 10**6]})
    nbllm.convert(model, tmp_path / "hf", nbllm.ConvertSettings(to="hf"))
    written = nbllm.generate(model, "The", greedy).tokens
    assert set(written).isdisjoint(usual)
    assert nbllm.generate(tmp_path / "hf", "The", greedy).tokens == written
    assert score(model) == score(plain)


@pytest.fixture
def nvfp4(tmp_path):
    """A model with two such tensors, and the same with their values as floats."""
    source = random_gguf(tmp_path / "source.gguf", "qwen3moe")
    random = np.random.default_rng(0)
    quantized = {}
    floats = {}
    for module in ("blk.0.attn_q", "blk.1.ffn_up_exps"):
        shape = read_gguf(source).tensors[f"{module}.weight"].shape
        blocks = random_blocks(random, shape, DType.NVFP4, limit=2000).reshape(*shape[:-1], -1)
        scales = np.float32(random.uniform(2e-4, 8e-4, shape[0] if len(shape) == 3 else 1))
        quantized[f"{module}.weight"] = StoredTensor(shape, DType.NVFP4, blocks.copy)
        quantized |= {f"{module}.{kind}": StoredTensor.of(scales) for kind in ("scale", "input_scale")}
        values = gguf.dequantize(blocks, DType.NVFP4) * scales.reshape(-1, *[1] * (len(shape) - 1))
        floats[f"{module}.weight"] = StoredTensor.of(values)
    return [
        edited(source, tmp_path / f"{x}.gguf", tensors=each) for x, each in enumerate((quantized, floats))
    ]


def test_nvfp4s_scales_are_part_of_their_weights(tmp_path, nvfp4):
    model, floats = nvfp4
    assert score(model) == score(floats)
    tuned, expected = (
        tune(x, f"tuned-{x.name}", full=True, train=["attn_q"], out_type="f32").output for x in nvfp4
    )
    assert score(tuned) == score(expected)
    kept = {name: each for name, each in stored_bytes(model).items() if name.startswith("blk.1.ffn_up_exps")}
    assert len(kept) == 3
    assert kept.items() <= stored_bytes(tuned).items()
    assert "blk.0.attn_q.scale" not in stored_bytes(tuned)


def test_nvfp4_quantizes_as_its_values_do(tmp_path, nvfp4):
    settings = nbllm.QuantizeSettings(type="q8_0", chunks=1, context=32)
    outputs = [nbllm.quantize(x, HARBOUR, x.with_suffix(".q8_0"), settings).output for x in nvfp4]
    assert stored_bytes(outputs[0]) == stored_bytes(outputs[1])


NEW_KEYS = {"llama.attention.novelty": 3, "llama.other": "x"}
IGNORING = {"ignore_keys": list(NEW_KEYS)}


def test_the_refusal_of_new_keys_gives_the_flag_that_gets_past_it(tmp_path):
    model = edited(TINY, tmp_path / "model.gguf", NEW_KEYS)
    with pytest.raises(nbllm.NbllmError, match=r"add --ignore-key llama\.attention\.novelty,llama\.other\. "):
        score(model)
    line = "perplexity", "-m", model, "-f", HARBOUR, "-c", 32, "--chunks", 2, "--json"
    result = json.loads(run(*NBLLM, *line, "--ignore-key", ",".join(NEW_KEYS)))
    assert result["perplexity"] == pytest.approx(score(TINY), rel=1e-6)


def test_every_job_keeps_an_ignored_key_in_what_it_writes(tmp_path):
    model = edited(TINY, tmp_path / "model.gguf", NEW_KEYS)
    checked = IGNORING | {"val_split": 0.2}
    rounding = nbllm.QuantizeSettings(type="q8_0", chunks=1, context=32, **IGNORING)
    quantized = tmp_path / "q8_0.gguf"
    outputs = [
        nbllm.quantize(model, LIGHTHOUSE, quantized, rounding).output,
        nbllm.convert(model, tmp_path / "f16.gguf", nbllm.ConvertSettings(type="f16", **IGNORING)).output,
        tune(model, "full.gguf", out_type="f16", **checked).output,
        tune(quantized, "adapter.gguf", merged=tmp_path / "merged.gguf", **checked).merged,
    ]
    for output in outputs:
        metadata = read_gguf(tmp_path / output).metadata
        assert {key: metadata[key].value for key in NEW_KEYS} == NEW_KEYS
    assert score(model, compare=outputs[2], **IGNORING) == score(TINY)


def test_an_override_is_what_trains_and_what_is_written(tmp_path):
    values = {"llama.rope.freq_base": 50.0, "tokenizer.ggml.add_bos_token": True, "general.name": "a,b"}
    texts = [
        "llama.rope.freq_base=float:50",
        "tokenizer.ggml.add_bos_token=bool:true",
        "general.name=str:a,b",
    ]
    model = edited(TINY, tmp_path / "model.gguf")
    changed = edited(TINY, tmp_path / "changed.gguf", values)
    assert score(model, override_kv=texts) == score(changed) != score(model)
    flags = "-o", tmp_path / "copy.gguf", "--type", "f16", "--override-kv", ",".join(texts)
    run(*NBLLM, "convert", "-m", model, *flags)
    assert read_gguf(tmp_path / "copy.gguf").metadata == read_gguf(changed).metadata
    tuned = tune(model, "tuned.gguf", override_kv=texts).output
    assert score(tuned) == score(tune(changed, "expected.gguf").output)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llama.block_count=4", "must be KEY=int:N"),
        ("llama.block_count=int:four", "must be KEY=int:N"),
        ("llama.rope.freq_base=float:nan", "must be KEY=int:N"),
        ("tokenizer.ggml.add_bos_token=bool:1", "must be KEY=int:N"),
        ("llama.block_count=float:4", "of the type int"),
        ("tokenizer.ggml.tokens=str:a", "and no list"),
        ("llama.block_count=int:-1", "UINT32, which cannot hold -1"),
        ("llama.rope.freq_bass=float:5", "no use for the setting llama.rope.freq_bass"),
    ],
)
def test_a_bad_override_is_named(text, message):
    with pytest.raises(nbllm.NbllmError, match=message):
        score(TINY, override_kv=text)


def test_a_key_that_is_not_there_to_ignore_is_mentioned(caplog):
    score(TINY, ignore_keys="llama.absent")
    assert "has no key llama.absent to ignore" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a file system with sparse files")
def test_a_table_of_more_than_2_to_the_31_elements_gives_the_right_rows(tmp_path):
    """The last tokens' rows of Gemma 4's per-layer table lie beyond 2³¹ elements and 2³² bytes."""
    sizes = {"width": 32, "embedding_length_per_layer_input": 2176}
    small = random_gguf(tmp_path / "small.gguf", "gemma4", **sizes)
    large = with_padded_vocabulary(small, tmp_path / "large.gguf", 2**18)
    first = 2**18 - 261
    assert first * 4 * 2176 > 2**31
    tokens = np.random.default_rng(0).integers(261, size=20)
    np.testing.assert_array_equal(hidden_states(large, tokens + first), hidden_states(small, tokens))


def with_padded_vocabulary(source, target, size):
    """The model's own tokens come last. In both files the tables become float16, and the rest is a hole."""
    tables = {
        x: each.as_type(DType.F16) for x, each in read_gguf(source).tensors.items() if "token_embd" in x
    }
    model = read_gguf(edited(source, source, tensors=tables))
    writer = gguf.GGUFWriter(target, "gemma4")
    writer.kv_data[0] |= {key: each for key, each in model.metadata.items() if key.startswith("gemma4.")}
    writer.add_token_list([""] * size)
    for name, tensor in model.tensors.items():
        shape = (size, tensor.shape[1]) if name in tables else tensor.shape
        nbytes = tensor.nbytes // tensor.shape[0] * shape[0]
        writer.add_tensor_info(name, shape, np.float32, nbytes, tensor.dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    (file,) = writer.fout
    for name, tensor in model.tensors.items():
        file.seek(-file.tell() % 32 + writer.tensors[0][name].nbytes - tensor.nbytes, 1)
        file.write(tensor.load().tobytes())
    writer.close()
    return target


def hidden_states(path, tokens):
    body = body_for(open_model(path), len(tokens))
    batch = Batch([Segment(tokens, np.ones(len(tokens) - 1, bool))], int(body.rows))
    stream = Stream(body, [batch], CpuBackend())
    for stage in stages_of(body):
        stream.advance(stage, {})
    return stream.values[0][body.hidden]
