"""Training on a card, alternating with PyTorch in bf16, on random models. .ci/gpu runs this.

Each case prints its figures as soon as it has them, and the most important come first.
NBLLM_BENCHMARK_MODELS names a folder that keeps the models. In the emulator, tiny cases rehearse the script.
"""

import gc
import io
import math
import os
import statistics
import time
from pathlib import Path

import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from tests.benchmarks.models import MODELS, model_in
from tests.benchmarks.turns import median_step, ratios
from tests.peers.tools import import_peer
from tests.support import LIGHTHOUSE, require_cards

IS_REHEARSAL = "EMULATED_KERNELS" in os.environ
if IS_REHEARSAL:
    CONTEXT, STEPS, MODES = 16, 3, ("eager", "compiled")
    CASES = [("tiny-bf16", 32), ("tiny-q4", 16)]
else:
    CONTEXT, STEPS, MODES = 512, 12, ("eager", "compiled", "compiled and captured")
    #: The model, and the tokens in a step. A quantized model trains with LoRA.
    CASES = [("135m-bf16", 512), ("1b-bf16", 512), ("1b-bf16", 8192), ("1b-q4", 512)]
    CASES += [("135m-bf16", 8192), ("1b-q4", 8192)]
ROUNDS = 2
pytestmark = pytest.mark.cuda


class Finished(Exception):
    """Carries the figures out of a run, before it spends its time on writing gigabytes."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Path(os.environ.get("NBLLM_BENCHMARK_MODELS") or tmp_path_factory.mktemp("models"))


def train(card, model, tokens, job):
    """The median step's tokens/s, and the MiB that the card's free memory fell by."""
    clock, free = [], card.measure_free_memory()

    def on_progress(progress):
        if progress.phase == "train":
            clock.append(time.perf_counter())
        if len(clock) == STEPS:
            raise Finished(tokens / median_step(clock), (free - card.measure_free_memory()) / 2**20)

    method = {"lora_rank": 16} if job == "lora" else {"dtype": "bf16"}
    sizes = {"context": CONTEXT, "batch_size": tokens, "micro_batch_size": tokens, "steps": STEPS}
    settings = nbllm.FinetuneSettings(val_split=0, gpu_layers="all", **sizes, **method)
    text = LIGHTHOUSE.read_text()
    text = io.StringIO(text * math.ceil(STEPS * tokens / len(text) + 1))
    with pytest.raises(Finished) as finished:
        nbllm.finetune(model, text, model.with_name("out.gguf"), settings, on_progress=on_progress)
    return finished.value.args


def train_with_pytorch(preset, tokens, job, mode):
    """Its memory is that of its tensors, without what its allocator holds in reserve."""
    torch = import_peer("torch")
    from tests.benchmarks.pytorch_job import measure

    device, left_over = "cpu" if IS_REHEARSAL else "cuda", torch.cuda.memory_allocated() / 2**20
    if not IS_REHEARSAL:
        torch.cuda.reset_peak_memory_stats()
    result = measure(job, preset, device, CONTEXT, STEPS, "bf16", mode, tokens // CONTEXT)
    return result["tokens_per_s"], result["peak_memory_mib"] - left_over


def free_the_card():
    gc.collect()
    import_peer("torch").cuda.empty_cache()


def listed(results):
    speeds = " and ".join(f"{speed:,.0f}" for speed, _ in results)
    return f"{speeds} tokens/s in {max(memory for _, memory in results):,.0f} MiB"


@pytest.mark.parametrize(("name", "tokens"), CASES)
def test_training_beside_pytorch(benchmark, models, name, tokens):
    card, model, (preset, file_type) = require_cards()[0], model_in(models, name), MODELS[name]
    job = "finetune" if file_type == "bf16" else "lora"
    ours, theirs, failures = [], {mode: [] for mode in MODES}, {}

    def one_round():
        free_the_card()
        ours.append(train(card, model, tokens, job))
        for mode in list(theirs):
            free_the_card()
            try:
                theirs[mode].append(train_with_pytorch(preset, tokens, job, mode))
            except Exception as error:  # the other modes' figures are still wanted
                failures[mode] = repr(error)[:500]
                del theirs[mode]

    benchmark.pedantic(one_round, rounds=ROUNDS)
    benchmark.extra_info.update(card=card.model, nbllm=ours, **theirs)
    lines = [f"{job} of {name}, {tokens:,} tokens a step, on {card.model}", f"  nbllm: {listed(ours)}"]
    if job == "finetune":
        parameters = sum(math.prod(tensor.shape) for tensor in read_gguf(model).tensors.values())
        lines[-1] += f", or {6e-12 * parameters * max(ours)[0]:.0f} TFLOP/s at 6 for each parameter and token"
    for mode, results in theirs.items():
        speed, memory = (
            statistics.median(ratios([x[at] for x in ours], [x[at] for x in results])) for at in (0, 1)
        )
        lines.append(
            f"  PyTorch, {mode}: {listed(results)}; nbllm's speed {speed:.2f}×, memory {memory:.2f}×"
        )
    lines += [f"  PyTorch, {mode}, failed: {error}" for mode, error in failures.items()]
    print("", *(f"figure: {line}" for line in lines), sep="\n", flush=True)
    assert not failures
