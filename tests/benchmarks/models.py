"""The real models that benchmarks run, and commands on them."""

import json
import time

import nbllm
from nbllm.settings.writing import PRESETS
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
MODELS |= {"distilgpt2": ("distilbert/distilgpt2", "f32")}
MODELS |= {"135m-bf16": ("135m", "bf16"), "1b-bf16": ("1b", "bf16")}
MODELS |= {"tiny-bf16": ("tiny", "bf16"), "tiny-q4": ("tiny", "q4_0")}


def model_in(folder, name):
    if not (path := folder / f"{name}.gguf").exists():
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
