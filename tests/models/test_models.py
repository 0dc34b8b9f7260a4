import math

import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.body import Body
from nbllm.models.random_model import random_model
from nbllm.models.weights import Weights
from tests.support import HARBOUR, SMALL, TINY, edited, relative_error, weights_of

QUANTIZED = StoredTensor((2, 32), DType.Q8_1, lambda: np.zeros((2, 40), np.uint8))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is unknown. Known: .*llama"),
        ({"general.type": "adapter"}, {}, "an adapter"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer 'rwkv' is unknown"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel' is unknown. Known: .*smollm"),
        ({"tokenizer.ggml.merges": ["x y"]}, {}, "merge of 'x' and 'y'"),
        ({"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 261}, {}, "BOS token 261"),
        ({"llama.block_count": None}, {}, "has no llama.block_count"),
        ({"llama.block_count": 3}, {}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 2**30}, {}, "llama.block_count is 1073741824"),
        ({"llama.block_count": "two"}, {}, "llama.block_count is 'two'"),
        ({"llama.attention.head_count": 0}, {}, "must be positive"),
        ({"llama.attention.head_count_kv": 3}, {}, "cannot be grouped"),
        ({"llama.feed_forward_length": 38}, {}, r"ffn_gate.weight has the shape \[37, 24\]"),
        ({"llama.expert_count": 8}, {}, "blk.0.ffn_gate_inp.weight is missing"),
        ({"split.count": 2}, {}, "one of 2 parts"),
        ({}, {"output_norm.bias": StoredTensor.of(np.ones(24))}, "no use for the tensor output_norm.bias"),
        ({}, {"blk.0.attn_q.weight": QUANTIZED}, "stored as Q8_1"),
    ],
)
def test_a_model_that_cannot_run_as_meant_is_refused(tmp_path, small_model, metadata, tensors, message):
    with pytest.raises(NbllmError, match=message):
        nbllm.perplexity(edited(small_model, tmp_path / "model.gguf", metadata, tensors), HARBOUR)


def fuse(weights):
    for layer in {name.rpartition("attn_q")[0] for name in weights if "attn_q" in name}:
        weights[f"{layer}attn_qkv.weight"] = np.vstack(
            [weights.pop(f"{layer}attn_{x}.weight") for x in "qkv"]
        )
    return weights


def test_a_fused_qkv_matrix_trains_like_its_parts(tmp_path):
    fused = {name: StoredTensor.of(values) for name, values in fuse(weights_of(TINY)).items()}
    fused_path = edited(TINY, tmp_path / "fused.gguf", tensors=dict.fromkeys(weights_of(TINY)) | fused)
    settings = nbllm.FinetuneSettings(
        context=64, steps=2, optimizer="sgd", learning_rate=0.1, val_split=0, out_type="f32"
    )
    nbllm.finetune(TINY, HARBOUR, tmp_path / "a.gguf", settings)
    nbllm.finetune(fused_path, HARBOUR, tmp_path / "b.gguf", settings)
    expected = fuse(weights_of(tmp_path / "a.gguf"))
    actual = weights_of(tmp_path / "b.gguf")
    for name, before in weights_of(fused_path).items():
        assert relative_error(actual[name] - before, expected[name] - before) < 1e-3


@pytest.mark.parametrize(
    ("preset", "parameters"), [("135m", 134_515_008), ("1b", 1_235_814_400), ("9b", 9_120_821_248)]
)
def test_presets_have_their_models_sizes(preset, parameters):
    weights = Body(Weights(random_model(nbllm.InitSettings(preset=preset)))).weights
    assert sum(math.prod(weight.shape) for weight in weights.values()) == parameters


def test_init_repeats_for_a_seed(tmp_path, small_model):
    for seed in (0, 1):
        nbllm.init(tmp_path / "model.gguf", nbllm.InitSettings(**SMALL, seed=seed))
        assert ((tmp_path / "model.gguf").read_bytes() == small_model.read_bytes()) == (seed == 0)


def test_init_learns_a_vocabulary(tmp_path):
    nbllm.init(
        tmp_path / "model.gguf", nbllm.InitSettings(vocabulary_text=HARBOUR, vocabulary=400, tied=False)
    )
    assert " harbour" in nbllm.tokenize(tmp_path / "model.gguf", HARBOUR).pieces
    assert read_gguf(tmp_path / "model.gguf").tensors["output.weight"].shape == (400, 128)
