"""Inputs that change while a job reads them, and inputs that are far too large."""

import json
import os
import random
import shlex
import shutil
import string
import subprocess
import sys
from pathlib import Path

import pytest

import nbllm as api
from nbllm.formats.gguf_reader import read_gguf
from nbllm.text.pieces import is_far_too_long
from nbllm.text.tokenizer import Tokenizer
from tests.support import NBLLM

LORA = "finetune -m model.gguf -f text.txt -c 32 -ngl 0 --steps 6 --lora-rank 2 --checkpoint-every 2"
REWRITE = "f = open('model.gguf', 'r+b', 0); f.seek(-9999, 2); f.write(bytes(9000))"
#: Runs a command, and changes the model after the third step or batch.
CHANGING = """
import os, nbllm_cli.progress, nbllm_cli.main
def change(_, progress):
    if progress.phase in ("train", "score") and progress.done == 3:
        {}
nbllm_cli.progress._Lines.__call__ = change
nbllm_cli.main.main()
"""
CHANGED = "model.gguf was changed while it was being read"
posix = pytest.mark.skipif(os.name != "posix", reason="Windows lets nobody change a mapped file")


def run_and_change(line, change):
    command = [sys.executable, "-c", CHANGING.format(change), *shlex.split(line)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@posix
def test_a_changed_model_ends_a_run_with_its_last_sound_checkpoint(nbllm, small_model):
    nbllm(f"{LORA} -o whole.gguf")
    run = run_and_change(f"{LORA} -t 2 -o out.gguf", REWRITE)
    assert (run.returncode, run.stdout, Path("out.gguf").exists()) == (1, "", False), run.stderr
    assert CHANGED in run.stderr
    assert "The checkpoint of step 2 in out.gguf.checkpoints is intact." in run.stderr
    shutil.copy(small_model, "model.gguf")
    nbllm(f"{LORA} -o out.gguf --resume")
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()


@posix
def test_a_changed_model_gives_no_perplexity(nbllm):
    run = run_and_change("perplexity -m model.gguf -f text.txt -c 32 -b 32 -ngl 0", REWRITE)
    assert (run.returncode, run.stdout, CHANGED in run.stderr) == (1, "", True), run.stderr


@posix
def test_a_truncated_model_leaves_the_last_checkpoint(nbllm, small_model):
    nbllm(f"{LORA} -o whole.gguf")
    assert run_and_change(f"{LORA} -o out.gguf", "os.truncate('model.gguf', 1000)").returncode
    assert not Path("out.gguf").exists()
    shutil.copy(small_model, "model.gguf")
    assert "Resuming after step 2" in nbllm(f"{LORA} -o out.gguf --resume").stderr
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()


@posix
def test_a_new_file_under_the_models_name_is_no_change(nbllm):
    def replace(_):
        Path("new").write_text("another file")
        Path("new").replace("model.gguf")

    settings = api.PerplexitySettings(context=32, micro_batch_size=32)
    expected = api.perplexity("model.gguf", "text.txt", settings).perplexity
    assert api.perplexity("model.gguf", "text.txt", settings, on_progress=replace).perplexity == expected


def test_a_text_that_changes_while_it_is_read_is_named(nbllm, monkeypatch):
    encode = Tokenizer.encode

    def appending(*arguments):
        with Path("text.txt").open("a") as file:
            file.write("More.")
        return encode(*arguments)

    monkeypatch.setattr(Tokenizer, "encode", appending)
    assert "text.txt was changed while it was being read" in nbllm(LORA, code=1).stderr


def chats(*extra):
    pairs = [(f"What follows {n}?", str(n + 1)) for n in range(40)] + list(extra)
    rows = [[{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in pairs]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))


def letters(count, alphabet=string.ascii_lowercase):
    return "".join(random.Random(0).choices(alphabet, k=count))


def run_measured(line):
    """With the peak memory in MiB."""
    measuring = (
        "import atexit, nbllm.host, nbllm_cli.main; "
        "atexit.register(lambda: print(nbllm.host.peak_memory() >> 20)); nbllm_cli.main.main()"
    )
    run = subprocess.run(
        [NBLLM[0], "-c", measuring, *shlex.split(line)], capture_output=True, text=True, check=False
    )
    return run, int(run.stdout.splitlines()[-1])


@pytest.mark.parametrize("role", [0, 1], ids=["prompt", "reply"])
def test_one_huge_message_is_left_out_in_little_memory(nbllm, chat_model, role):
    line = f"finetune -m '{chat_model}' -f chats.jsonl --steps 2 -ngl 0 --no-general-check -o out.gguf"
    chats()
    nbllm(line)  # which compiles the kernels
    pair = ["Hello.", "Hello."]
    pair[role] = letters(8_000_000, string.ascii_lowercase + "     ")
    chats(pair)
    run, peak = run_measured(f"{line} --max-memory 500M")
    assert run.returncode == 0, run.stderr
    assert "does not fit a window" in run.stderr
    assert peak < 500


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("finetune", "with no end of a word"),
        ("tokenize", "with no end of a word"),
        ("generate", "Shorten it"),
    ],
)
def test_one_huge_word_is_refused_in_little_memory(nbllm, command, message):
    Path("word.txt").write_text(letters(10_000_000))
    run, peak = run_measured(f"{command} -m model.gguf -f word.txt")
    assert (run.returncode, message in run.stderr) == (1, True), run.stderr
    assert peak < 500


def test_a_template_that_makes_megabytes_is_refused_before_anything_is_tokenized(nbllm, chat_model):
    chats()
    Path("t.jinja").write_text("{% for x in messages %}{{ x.content }}{% endfor %}{{ 'word ' * 6000000 }}")
    run, peak = run_measured(f"finetune -m '{chat_model}' -f chats.jsonl --chat-template t.jinja")
    assert (run.returncode, "it makes far too much text" in run.stderr) == (1, True)
    assert peak < 500


def test_a_text_of_long_tokens_is_not_taken_for_too_long(chat_model):
    tokenizer = Tokenizer(read_gguf(chat_model))
    assert not is_far_too_long(tokenizer, "<|im_start|>" * 100, 100, parse_special=True)
    assert is_far_too_long(tokenizer, "<|im_start|>" * 101, 100, parse_special=True)


def test_max_memory_holds_while_the_data_is_read(nbllm, monkeypatch, tmp_path):
    sizes = iter([2**28])
    monkeypatch.setattr("nbllm.host.resident_memory", lambda: next(sizes, 2**30))
    monkeypatch.setattr("nbllm.datasets.pack.corpus.LARGE_BYTES", 1)
    monkeypatch.setattr("nbllm.datasets.pack.corpus._cache_folder", lambda: tmp_path)
    assert (
        "Reading the data takes more than the 500.0 MiB" in nbllm(f"{LORA} --max-memory 500M", code=1).stderr
    )
