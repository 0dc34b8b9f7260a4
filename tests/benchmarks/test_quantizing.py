"""Rounding with data, beside llama-quantize and in merges: pytest -s tests/benchmarks/test_quantizing.py"""

import functools
import json
import sys
import time

import pytest

import nbllm
from tests.benchmarks.models import command, model_in, timed
from tests.benchmarks.test_answers import banking
from tests.peers.conftest import ollama  # noqa: F401  (a fixture)
from tests.peers.tools import llama_program, llama_server
from tests.support import chat, public_data, run

WINDOWS = 32
#: The model, the type, and the most of llama-quantize's KL divergence that is allowed on like text.
TARGETS = [("f32", "q4_0", 0.65), ("f32", "iq4_nl", 0.65)]
TARGETS += [("gpt2", file_type, 0.75) for file_type in ("q4_k_m", "q3_k_m", "q2_k")]
TARGETS += [("smol-1.7B-f16", "q4_k_m", 0.5)]


@pytest.fixture(scope="module")
def texts(folder):
    """Both tools get the same 32 windows of WikiText-2, to within a token at the end of each."""
    wiki, plays = (public_data(name).read_text() for name in ("wiki.test.raw", "shakespeare.txt"))
    parts = {"check": wiki[70_000:73_500], "like": wiki[600_000:640_000], "other": plays[500_000:530_000]}
    for name, text in (parts | {"all": wiki[:90_000]}).items():
        (folder / f"{name}.txt").write_text(text)
    return folder


@pytest.fixture(scope="module")
def calibration(texts):
    @functools.cache
    def calibration(model):
        pieces = nbllm.tokenize(model_in(texts, model), texts / "all.txt").pieces
        (text := texts / f"{model}.txt").write_text("".join(pieces[: WINDOWS * 512 + 1]))
        flags = f"-f {text} -c 512 --no-ppl -o {model}.imatrix.gguf".split()
        _, seconds = timed(
            run, llama_program("llama-imatrix"), "-m", model_in(texts, model), *flags, cwd=texts
        )
        return text, texts / f"{model}.imatrix.gguf", seconds

    return calibration


@pytest.mark.parametrize(("model", "file_type", "most"), TARGETS)
def test_against_llama_quantize(texts, calibration, model, file_type, most):
    text, imatrix, their_seconds = calibration(model)
    exact = model_in(texts, model)
    theirs = texts / "theirs.gguf"
    their_seconds += timed(
        run, llama_program("llama-quantize"), "--imatrix", imatrix, exact, theirs, file_type
    )[1]
    flags = f"-f {text} --val-file check.txt --type {file_type} -o ours.gguf"
    ours, seconds = timed(command, texts, "quantize", model, flags)
    sizes = f"{ours['size_bytes']:,} bytes against {theirs.stat().st_size:,}"
    print(f"\n{model} as {file_type}: {sizes}; {seconds:.0f} s against {their_seconds:.0f}")
    shares = []
    for kind in ("like", "other"):
        flags = f"-f {kind}.txt --chunks 8 --ppl-stride 512 --compare ours.gguf --compare theirs.gguf"
        own, other = (x["kl_divergence"] for x in command(texts, "perplexity", model, flags)["comparisons"])
        print(f"  KL on {kind} text: {own:.4f} against {other:.4f}, which is {own / other:.2f}")
        shares.append(own / other)
    assert ours["size_bytes"] <= 1.005 * theirs.stat().st_size
    assert shares[0] <= most
    assert shares[1] <= 0.9
    assert seconds <= 2 * their_seconds


def test_the_1b_preset(texts):
    """Its tokens are bytes."""
    model, text = texts / "1b.gguf", texts / "bytes.txt"
    nbllm.init(model, nbllm.InitSettings(preset="1b"))
    text.write_bytes((texts / "all.txt").read_bytes()[:17_000].decode(errors="ignore").encode())
    script = f"import nbllm.host; nbllm.quantize({str(model)!r}, {str(text)!r}, 'ours.gguf'); "
    started = time.perf_counter()
    peak = int(run(sys.executable, "-c", f"{script}print(nbllm.host.peak_memory())", cwd=texts))
    seconds = time.perf_counter() - started
    print(f"\n{seconds:.0f} s, and {peak / 2**20:,.0f} MiB for a file of {model.stat().st_size / 2**20:,.0f}")
    assert peak < model.stat().st_size


def right_in_llama_cpp(rows, *flags):
    with llama_server(*flags, "-np", 1, "--cache-ram", 0) as ask:
        replies = [ask(messages=chat(row["prompt"]), temperature=0, max_tokens=24) for row in rows]
    return share_right(rows, replies)


def share_right(rows, replies):
    pairs = zip(rows, replies, strict=True)
    return sum(reply["message"]["content"].strip() == row["completion"] for row, reply in pairs) / len(rows)


@pytest.mark.parametrize("model", ["instruct-q4_0", "instruct-q4"])
def test_a_merged_banking77_adapter(folder, request, model):
    base, rows = model_in(folder, model), banking("test", 10)
    outputs = {"merged": folder / "one.gguf", "modelfile": folder / "Modelfile"}
    settings = nbllm.FinetuneSettings(
        val_file=banking("test", 1), eval_every=0, general_check=False, **outputs
    )
    result = nbllm.finetune(base, banking("train", 20), folder / "adapter.gguf", settings)
    sizes = outputs["merged"].stat().st_size, base.stat().st_size
    print(f"\n{model}: {sizes[0]:,} bytes against {sizes[1]:,}", *result.findings, sep="\n")
    adapted = right_in_llama_cpp(rows, "-m", base, "--lora", result.output)
    merged = {"llama.cpp": right_in_llama_cpp(rows, "-m", result.merged)}
    if model == "instruct-q4":
        (server := request.getfixturevalue("ollama")).create("tuned", outputs["modelfile"])
        greedy = {"temperature": 0, "num_predict": 24, "repeat_penalty": 1}
        replies = [
            server.ask("chat", model="tuned", messages=chat(x["prompt"]), options=greedy) for x in rows
        ]
        merged["Ollama"] = share_right(rows, replies)
    print(f"The adapter in llama.cpp: {adapted:.1%}. Merged: {json.dumps(merged)}")
    assert sizes[0] == pytest.approx(sizes[1], rel=0.005)
    assert min(merged.values()) >= adapted - 0.02


def test_a_merged_adapter_on_a_text(folder):
    (folder / "next.txt").write_bytes(public_data("shakespeare.txt").read_bytes()[100_000:112_000])
    flags = "-f 100kB.txt --val-file next.txt -epochs 1 --eval-every 0 -o adapter.gguf --merged one.gguf"
    result = command(folder, "finetune", "q4", flags)
    print("", *result["findings"], sep="\n")
    assert result["merged_gain_kept"] >= 0.9
