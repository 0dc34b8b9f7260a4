"""Teachers, and --steps after rounding: pytest -s tests/benchmarks/test_distilling.py

It takes about an hour on two cores.
"""

import functools
import re

import pytest

from tests.benchmarks.models import command, model_in
from tests.benchmarks.test_answers import banking
from tests.benchmarks.test_quantizing import timed
from tests.peers.tools import llama_output, llama_program
from tests.support import json_lines, public_data, run, tensor_bytes

#: The model, the type, the windows to round with, and the steps.
FILES = [("f32", "q4_0", 64, 240), ("gpt2", "q2_k", 32, 120), ("gpt2", "q3_k_m", 32, 120)]


@pytest.fixture(scope="module")
def texts(folder):
    """The run chooses its best step on check.txt, and the figures are from the other two held-out texts."""
    wiki, plays = (public_data(name).read_text() for name in ("wiki.test.raw", "shakespeare.txt"))
    parts = {"train": wiki[:590_000], "check": wiki[700_000:712_000]}
    parts |= {"like": wiki[600_000:640_000], "other": plays[500_000:530_000]}
    for name, text in parts.items():
        (folder / f"{name}.txt").write_text(text)
    return folder


@pytest.fixture(scope="module")
def imatrix(texts):
    @functools.cache
    def imatrix(model, windows):
        path = texts / f"{model}.imatrix.gguf"
        flags = f"-f train.txt -c 512 --chunks {windows} --no-ppl -o {path}".split()
        run(llama_program("llama-imatrix"), "-m", model_in(texts, model), *flags, cwd=texts)
        return path

    return imatrix


def divergences(texts, model, kind, *files):
    flags = f"-f {kind}.txt --chunks 8 --ppl-stride 512" + "".join(f" --compare {name}" for name in files)
    return [each["kl_divergence"] for each in command(texts, "perplexity", model, flags)["comparisons"]]


def llama_divergences(texts, model, kind, *files):
    common = "-c", 512, "--kl-divergence-base", texts / "logits"
    llama_output("Final", "-m", model_in(texts, model), "-f", texts / f"{kind}.txt", "--chunks", 8, *common)
    outputs = (llama_output("Mean    KLD", "-m", texts / name, *common, "--kl-divergence") for name in files)
    return [float(re.search(r"Mean    KLD: +([\d.]+)", output)[1]) for output in outputs]


@pytest.mark.parametrize(("model", "file_type", "windows", "steps"), FILES)
def test_against_llama_quantize(texts, imatrix, model, file_type, windows, steps):
    exact, theirs = model_in(texts, model), texts / "theirs.gguf"
    run(llama_program("llama-quantize"), "--imatrix", imatrix(model, windows), exact, theirs, file_type)
    flags = f"-f train.txt --val-file check.txt --type {file_type} --chunks {windows} --steps {steps}"
    ours, seconds = timed(texts, "quantize", model, f"{flags} -ngl 0 -o ours.gguf")
    print(f"\n{model} as {file_type}: {ours['size_bytes']:,} bytes against {theirs.stat().st_size:,}")
    print(f"  {seconds:.0f} s; {ours['distillation']}")
    is_first_row, shares = model == "f32", {"like": [], "other": []}
    for measure in (divergences, llama_divergences) if is_first_row else (divergences,):
        for kind, found in shares.items():
            own, other = measure(texts, model, kind, "ours.gguf", "theirs.gguf")
            print(f"  {measure.__name__} on {kind} text: {own:.4f} against {other:.4f}, {own / other:.2f}")
            found.append(own / other)
    assert ours["size_bytes"] <= 1.005 * theirs.stat().st_size
    assert seconds <= 30 * 60
    assert max(shares["like"]) <= 0.5
    assert max(shares["other"]) <= 0.75


def test_a_merged_banking77_adapter(folder):
    json_lines(folder / "train.jsonl", seen := banking("train", 20))
    json_lines(folder / "test.jsonl", banking("test", 10))
    json_lines(folder / "check.jsonl", [row for row in banking("train", 22) if row not in seen])
    data = "-f train.jsonl --val-file check.jsonl"
    command(folder, "finetune", "instruct-q4_0", f"{data} --eval-every 0 --no-general-check -o lora.gguf")
    flags = f"--lora lora.gguf {data} --steps 100 -o one.gguf"
    merged, seconds = timed(folder, "merge", "instruct-q4_0", flags)
    print(f"\n{seconds:.0f} s; {merged['distillation']}", *merged["findings"], sep="\n")
    scores = command(folder, "evaluate", "instruct-q4_0", "--lora lora.gguf -f test.jsonl --compare one.gguf")
    adapted, one_file = scores["score"], scores["comparisons"][0]["score"]
    print(f"Right answers of the adapter: {adapted:.1%}. Of the merged file: {one_file:.1%}.")
    assert tensor_bytes(folder / merged["output"]) == tensor_bytes(model_in(folder, "instruct-q4_0"))
    assert one_file >= adapted - 0.01


def test_distilgpt2_taught_by_gpt2(texts):
    flags = "-f train.txt --val-file check.txt --steps 40 --eval-every 0"
    taught = command(
        texts, "finetune", "distilgpt2", f"{flags} --teacher {model_in(texts, 'gpt2')} -o taught.gguf"
    )
    command(texts, "finetune", "distilgpt2", f"{flags} -o plain.gguf")
    print("", *taught["findings"], sep="\n")
    compared = " ".join(f"--compare {name}.gguf" for name in ("distilgpt2", "taught", "plain"))
    scores = command(texts, "perplexity", "gpt2", f"-f like.txt --chunks 8 --ppl-stride 512 {compared}")
    print(f"GPT-2: perplexity {scores['perplexity']:.2f}")
    for each in scores["comparisons"]:
        print(f"{each['model']}: KL {each['kl_divergence']:.4f}, perplexity {each['perplexity']:.2f}")
    _, with_teacher, plain = (each["kl_divergence"] for each in scores["comparisons"])
    assert with_teacher < plain


def test_memory_beside_training_every_weight(texts):
    """The peaks are those of the whole commands, with the rounding and the teacher."""
    (texts / "little.txt").write_text((texts / "check.txt").read_text()[:2000])
    flags = "-f train.txt --val-file little.txt --steps 3 -ngl 0 -o out.gguf"
    distilling = command(texts, "quantize", "f32", f"{flags} --type q4_0 --chunks 64")["distillation"]
    full = command(texts, "finetune", "f32", flags)
    peaks = [each["peak_memory_mib"] for each in (distilling, full)]
    planned = distilling["planned_memory_mib"]
    print(f"\n{peaks[0]:,.0f} MiB, with {planned:,.0f} planned, against {peaks[1]:,.0f}")
    assert peaks[0] <= 0.6 * peaks[1]
