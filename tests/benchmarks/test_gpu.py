"""Work on a card, on random models. Training alternates with PyTorch in bf16. .ci/gpu runs this.

Each case prints its figures as soon as it has them, and the most important come first.
NBLLM_BENCHMARK_MODELS names a folder that keeps the models. In the emulator, tiny cases rehearse the script.
"""

import gc
import io
import json
import math
import os
import statistics
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from tests.benchmarks.models import MODELS, model_in
from tests.benchmarks.turns import median_step, ratios
from tests.peers.tools import import_peer
from tests.support import LIGHTHOUSE, NBLLM, json_lines, require_cards, run

IS_REHEARSAL = "EMULATED_KERNELS" in os.environ
if IS_REHEARSAL:
    CONTEXT, STEPS, MODES = 16, 4, ("eager",)
    CASES = [("tiny-bf16", 32), ("tiny-q4", 16)]
else:
    CONTEXT, STEPS, MODES = 512, 24, ("compiled and captured",)
    #: The model, and the tokens in a step. A quantized model trains with LoRA.
    CASES = [(name, tokens) for name in ("1b-q4", "1b-bf16", "135m-bf16") for tokens in (512, 8192)]
ROUNDS = 2
QUANTIZED = next(name for name, _ in CASES if "q4" in name)
pytestmark = pytest.mark.cuda


class Finished(Exception):
    """Carries the figures out of a run, before it spends its time on writing gigabytes."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Path(os.environ.get("NBLLM_BENCHMARK_MODELS") or tmp_path_factory.mktemp("models"))


def train(card, model, tokens, job, on_step=lambda: None):
    """The median step's tokens/s, and the MiB that the card's free memory fell by."""
    clock, free = [], card.measure_free_memory()

    def on_progress(progress):
        if progress.phase == "train":
            clock.append(time.perf_counter())
            on_step()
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


def show(*lines):
    print("", *(f"figure: {line}" for line in lines), sep="\n", flush=True)


def listed(results):
    speeds = " and ".join(f"{speed:,.0f}" for speed, _ in results)
    return f"{speeds} tokens/s in {max(memory for _, memory in results):,.0f} MiB"


def kernel_times(work, warm_up, count):
    """The microseconds and launches of each kernel in one of the last `count` turns of `work(on_turn)`."""
    profiler = import_peer("torch").profiler
    turns = profiler.schedule(wait=warm_up - 1, warmup=1, active=count, repeat=1)
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA], schedule=turns) as profile:
        work(profile.step)
    events = [each for each in profile.events() if each.device_type.name == "CUDA"]
    times, launches = Counter(), Counter()
    for event in events:
        times[event.name] += event.device_time / count
        launches[event.name] += 1 / count
    lines = [f"  {name:34} {launches[name]:6.0f} {each:9,.0f} µs" for name, each in times.most_common(18)]
    return [
        *lines,
        f"  {'all':34} {launches.total():6.0f} {times.total():9,.0f} µs, some of them side by side",
    ]


@pytest.mark.skipif(IS_REHEARSAL, reason="the profiler needs a real card")
@pytest.mark.parametrize(("name", "tokens"), CASES)
def test_the_profile_of_a_step(models, name, tokens):
    card, job = require_cards()[0], "lora" if name == QUANTIZED else "finetune"
    free_the_card()
    lines = kernel_times(
        lambda on_step: train(card, model_in(models, name), tokens, job, on_step), STEPS - 5, 4
    )
    show(f"The kernels of a step of {name}, at {tokens:,} tokens", *lines)
    assert any("mma" in line for line in lines)


def command(line, **options):
    """Its JSON, and its seconds from start to end."""
    started = time.perf_counter()
    output = run(*NBLLM, *line.split(), "--json", **options)
    return json.loads(output), time.perf_counter() - started


def test_generation(models):
    tokens = 4 if IS_REHEARSAL else 256
    line = f"generate -m {model_in(models, QUANTIZED)} -p Once -n {tokens} --ignore-eos -ngl all"
    greedy, sampled = (command(f"{line} {flags}")[0] for flags in ("--temp 0", ""))
    show(
        f"Generation from {QUANTIZED}: {greedy['tokens_per_s']:.0f} tokens/s, "
        f"and {sampled['tokens_per_s']:.0f} with sampling"
    )
    assert len(greedy["tokens"]) == tokens


def test_scoring(models, tmp_path):
    (text := tmp_path / "text.txt").write_text(LIGHTHOUSE.read_text() * (1 if IS_REHEARSAL else 4))
    results = {}
    for matmul in ("f32", "auto", "bf16"):
        settings = nbllm.PerplexitySettings(
            context=CONTEXT, gpu_layers="all", matmul=matmul, chunks=2 if IS_REHEARSAL else None
        )
        free_the_card()
        results[matmul] = result = nbllm.perplexity(model_in(models, QUANTIZED), text, settings)
        show(
            f"Scoring {QUANTIZED} with --matmul {matmul}: {result.tokens_per_s:,.0f} tokens/s, "
            f"perplexity {result.perplexity:.2f}"
        )
    assert results["auto"].perplexity == pytest.approx(results["f32"].perplexity, rel=1e-5)


@pytest.mark.parametrize(("name", "tokens"), CASES)
def test_training_beside_pytorch(benchmark, models, name, tokens):
    card, model, (preset, file_type) = require_cards()[0], model_in(models, name), MODELS[name]
    job = "finetune" if file_type == "bf16" else "lora"
    ours, portable, theirs, failures = [], [], {mode: [] for mode in MODES}, {}

    def one_round():
        free_the_card()
        ours.append(train(card, model, tokens, job))
        if card.uses_wgmma and job == "lora":
            free_the_card()
            with mock.patch.object(card, "allows_wgmma", False):
                portable.append(train(card, model, tokens, job))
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
        if portable:
            speed = statistics.median(ratios([x[0] for x in portable], [x[0] for x in results]))
            lines.append(f"  nbllm without wgmma: {listed(portable)}; its speed {speed:.2f}×")
    lines += [f"  PyTorch, {mode}, failed: {error}" for mode, error in failures.items()]
    show(*lines)
    assert not failures


@pytest.mark.parametrize("flags", ["", "--merged merged.gguf"])
def test_the_whole_job(models, tmp_path, flags):
    """With default flags, from the command's start to its end."""
    count = 12 if IS_REHEARSAL else 400
    rows = [
        {"prompt": f"Which digit ends {7 * at}? ", "completion": f"It is {7 * at % 10}."}
        for at in range(count)
    ]
    data = json_lines(tmp_path / "rows.jsonl", rows)
    result, seconds = command(f"finetune -m {model_in(models, QUANTIZED)} -f {data} {flags}", cwd=tmp_path)
    show(f"The whole job on {QUANTIZED}, {count} rows{' and --merged' * bool(flags)}: {seconds:.1f} s")
    assert result["val_loss_after"] < result["val_loss_before"]
