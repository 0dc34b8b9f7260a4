"""The real models that benchmarks run, and commands on them."""

import json
import time
from unittest import mock

import numpy as np

import nbllm
from nbllm.dtypes import DType
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.settings.writing import PRESETS
from tests.models import zoo
from tests.support import GPT2, NBLLM, SMOLLM, run

MODELS = {"f32": (SMOLLM, "f32"), "q8": (SMOLLM, "q8_0"), "q4": (SMOLLM, "q4_k_m"), "gpt2": (GPT2, "f32")}
MODELS |= {"instruct-f32": (f"{SMOLLM}-Instruct", "f32"), "instruct-q4": (f"{SMOLLM}-Instruct", "q4_k_m")}
MODELS |= {"instruct-q4_0": (f"{SMOLLM}-Instruct", "q4_0"), "1b-q4": ("1b", "q4_k_m")}
MODELS |= {
    f"smol-{size}-{file_type}": (f"HuggingFaceTB/SmolLM2-{size}-Instruct", file_type)
    for size in ("135M", "360M", "1.7B")
    for file_type in ("f16", "q4_k_m", "q4_0")
}
MODELS |= {"granite-experts-q4": ("ibm-granite/granite-3.1-1b-a400m-instruct", "q4_k_m")}
MODELS |= {"granite-350M-q4": ("ibm-granite/granite-4.0-350m", "q4_k_m")}
MODELS |= {"distilgpt2": ("distilbert/distilgpt2", "f32")}
MODELS |= {"135m-bf16": ("135m", "bf16"), "1b-bf16": ("1b", "bf16")}
MODELS |= {"tiny-bf16": ("tiny", "bf16"), "tiny-q4": ("tiny", "q4_0")}


def _write_layers_of_qwen3_30b(path):
    """Three of its 48 layers, with random weights. The vocabulary is cut in the same ratio."""

    def random_tensor(name, shape):
        if len(shape) == 1 or name.endswith("ffn_gate_inp.weight"):
            return StoredTensor.of(zoo.random_values(name, shape))
        matrix = StoredTensor.of(zoo.random_values(name, shape[-2:])).as_type(DType.Q4_K).load()
        blocks = np.broadcast_to(matrix, (*shape[:-1], matrix.shape[1]))
        return StoredTensor(shape, DType.Q4_K, lambda: np.ascontiguousarray(blocks))

    sizes = {"block_count": 3, "attention.head_count": 32, "attention.head_count_kv": 4}
    sizes |= {"attention.key_length": 128, "attention.value_length": 128}
    sizes |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    with mock.patch.object(zoo, "random_tensor", random_tensor):
        zoo.random_gguf(path, "qwen3moe", 2048, 9496, **sizes)


def model_in(folder, name):
    path = folder / f"{name}.gguf"
    if name == "30b-a3b-layers-q4" and not path.exists():
        _write_layers_of_qwen3_30b(path)
    if not path.exists():
        source, file_type = MODELS[name]
        if source in PRESETS:
            nbllm.init(path, nbllm.InitSettings(preset=source, type=file_type))
        else:
            nbllm.convert(source, path, nbllm.ConvertSettings(type=file_type))
    return path


def timed(job, *arguments, **named):
    started = time.perf_counter()
    result = job(*arguments, **named)
    return result, time.perf_counter() - started


def command(folder, job, model, flags):
    line = f"{flags} {'' if job == 'quantize' else '-ngl 0'} --json".split()
    return json.loads(run(*NBLLM, job, "-m", model_in(folder, model), *line, cwd=folder))
