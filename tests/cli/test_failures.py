"""A failure is one message and an exit code. It comes before the long work, and leaves no file behind."""

import collections
import errno
import os
from pathlib import Path

import pytest

TUNE = "finetune -m model.gguf -f text.txt"


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune -m absent.gguf -f text.txt", "absent.gguf does not exist"),
        ("finetune -m models/absent.gguf -f text.txt", "absent.gguf does not exist"),
        ("finetune -m folder/absent -f text.txt", "not taken for a hub id"),
        ("finetune -m nobody/nothing -f text.txt --offline", "is not downloaded"),
        ("finetune -m folder -f text.txt", "no config.json"),
        ("finetune -m cut.gguf -f text.txt", "truncated"),
        ("finetune -m text.txt -f text.txt", "not a GGUF file"),
        ("finetune -m model.gguf -f absent.txt", "Cannot read absent.txt"),
        ("finetune -m model.gguf -f folder", "folder holds no text"),
        ("finetune -m model.gguf -f model.gguf", "binary file"),
        ("finetune -m model.gguf -f empty.txt --log log.jsonl", "empty.txt is empty"),
        (f"{TUNE} --val-file empty.txt", "empty.txt is empty"),
        (f"{TUNE} -val-split 0.9999", "nothing to train on"),
        (f"{TUNE} -o absent/out.gguf", "does not exist"),
        (f"{TUNE} -o text.txt/out.gguf", "Cannot write"),
        (f"{TUNE} -o folder", "it is a folder"),
        (f"{TUNE} -o {'x' * 300}", "Cannot write"),
        (f"{TUNE} -o ./model.gguf", "would overwrite model.gguf"),
        (f"{TUNE} -o link.gguf", "would overwrite model.gguf"),
        (f"{TUNE} --log text.txt", "would overwrite text.txt"),
        (f"{TUNE} -o same --log same", "would overwrite same"),
        ("perplexity -m model.gguf -f text.txt --kl-divergence-base x", "has 600 tokens"),
        ("perplexity -m model.gguf -f empty.txt", "empty.txt is empty"),
        ("convert -m model.gguf -o model.gguf", "would overwrite"),
        ("perplexity -m model.gguf -f text.txt -c 64 --lora absent.gguf", "Cannot read absent.gguf"),
        ("merge -m model.gguf --lora folder -o out.gguf", "a GGUF file or a PEFT folder"),
        (f"{TUNE} --lora model.gguf", "not an adapter"),
        (f"{TUNE} --freeze q_proj", "matches no tensor"),
        ("perplexity -m model.gguf -f text.txt -c 64 --max-memory 10M", "--max-memory is 10.0 MiB"),
        (f"{TUNE} --keep-best -val-split 0", "need held-out data"),
        (f"{TUNE} --checkpoint-dir text.txt", "not a folder"),
        (f"{TUNE} --chat-template absent.jinja", "not a file, a Jinja template"),
        ("finetune -m model.gguf -f . --log log.jsonl", "keep it outside"),
        ("init -f text.txt -o text.txt", "would overwrite"),
    ],
)
def test_bad_input(nbllm, line, message):
    Path("folder").mkdir()
    Path("empty.txt").touch()
    Path("cut.gguf").write_bytes(Path("model.gguf").read_bytes()[:-100])
    Path("link.gguf").hardlink_to("model.gguf")
    before = snapshot()
    result = nbllm(line, code=1)
    (error,) = result.stderr.splitlines()
    assert message in error
    assert result.stdout == ""
    assert snapshot() == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TUNE} -val-split 1", "-val-split"),
        (f"{TUNE} -val-split -0.1", "-val-split"),
        (f"{TUNE} -val-split nan", "-val-split"),
        (f"{TUNE} -lr 0", "-lr"),
        (f"{TUNE} -lr inf", "-lr"),
        (f"{TUNE} -wd 2", "-wd"),
        (f"{TUNE} -epochs 0", "-epochs"),
        (f"{TUNE} -c -1", "--ctx-size"),
        (f"{TUNE} -opt adam", "adamw"),
        (f"{TUNE} --momentum 0.9", "is for sgd"),
        (f"{TUNE} --lora-rank 0", "--lora-rank"),
        (f"{TUNE} --lora-rank 4 --full", "--full"),
        (f"{TUNE} --lora-rank 4 --out-type q8_0", "--out-type"),
        (f"{TUNE} --grad-clip nan", "--grad-clip"),
        (f"{TUNE} --schedule exponential", "needs a minimum"),
        (f"{TUNE} --max-memory 8", "such as 24G"),
        ("merge -m model.gguf -o out.gguf", "Give an adapter"),
        ("merge -m model.gguf --lora-scaled a.gguf -o out.gguf", "FILE:SCALE"),
        (f"{TUNE} -mg 0", "No such option"),
        (f"{TUNE} -bf text.txt", "either all with -f"),
        (f"{TUNE} --encoding klingon", "--encoding"),
        (f"{TUNE} --field answer=a", "--field"),
        (f"{TUNE} --field prompt", "FIELD=NAME"),
        (f"{TUNE} --chat-template-kwargs [1]", "JSON object"),
        (f"{TUNE} --chat-template-kwargs nothing", "JSON object"),
        (f"{TUNE} --max-time soon", "such as 8h"),
        (f"{TUNE} --eval-every often", "--eval-every"),
        (f"{TUNE} -opt lbfgs -lr 0.1", "does not apply to lbfgs"),
        (f"{TUNE} --line-search armijo", "does not apply to adamw"),
        (f"{TUNE} -opt lbfgs --lbfgs-wolfe 1e-5", "--lbfgs-wolfe"),
        ("finetune -m model.gguf", "Give a text"),
        ("perplexity -m model.gguf -f text.txt -c 2", "at least 3"),
        ("perplexity -m model.gguf -f text.txt --chunks 0", "--chunks"),
        ("init -o out.gguf --heads 3", "--width"),
        ("init -o out.gguf --kv-heads 3", "--kv-heads"),
    ],
)
def test_bad_flags(nbllm, line, message):
    assert message in nbllm(line, code=2).stderr.splitlines()[-1]


def test_too_little_disk_is_found_before_training(nbllm, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: collections.namedtuple("Usage", "free")(1000))
    notices = nbllm(TUNE, code=1).stderr
    assert "1000 B is free" in notices
    assert "loss" not in notices


def test_a_disk_that_fills_up_leaves_no_partial_file(nbllm, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    before = snapshot()
    assert "Cannot write finetuned-model.gguf: No space left" in nbllm(TUNE, code=1).stderr
    assert snapshot() == before
