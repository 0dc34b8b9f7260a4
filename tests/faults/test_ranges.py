"""Every number on the command line has a range, and nothing within it or beyond it ends in a traceback."""

import re

import click
import pytest

from nbllm_cli.main import main

MODEL = "-m model.gguf -f text.txt -c 32"
LINES = {
    "finetune": f"{MODEL} --steps 1 -o out.gguf",
    "perplexity": MODEL,
    "quantize": f"{MODEL} --type q8_0 -o out.gguf",
    "generate": "-m model.gguf -p a -n 2 -c 16",
    "evaluate": "-m model.gguf -f rows.jsonl -n 2",
    "init": "-o out.gguf --width 8 --feed-forward 8 --layers 1 --heads 1 --kv-heads 1 --vocab-size 258",
}
#: A run of that length is within the range, and would not end.
LENGTHS = ("--steps", "-epochs", "--layers", "--width", "--feed-forward", "--vocab-size", "--lora-rank", "-t")


def numeric_flags():
    for command in LINES:
        for option in main.commands[command].params:
            is_written_as_number = re.search(r"SIZE|TIME|RATE|^N\|", option.metavar or "")
            is_used = option.expose_value  # some of llama.cpp's flags are only accepted
            if is_used and (option.type in (click.INT, click.FLOAT) or is_written_as_number):
                yield command, option


@pytest.mark.parametrize(
    ("command", "option"), list(numeric_flags()), ids=lambda x: x if isinstance(x, str) else x.opts[0]
)
def test_a_huge_number_works_or_is_refused_with_the_range(nbllm, tmp_path, command, option):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    flag, line = option.opts[0], f"{command} {LINES[command]}"
    for number in ("9" * 23, "9" * 400, "-" + "9" * 23, "nan"):
        run = nbllm(f"{line} {flag}={number}" if flag[1] == "-" else f"{line} {flag} {number}", code=None)
        assert run.exit_code in (0, 3) or "Error: " in run.stderr
    if option.type is click.INT:
        refusal = nbllm(f"{line} {flag} {'9' * 400}", code=2).stderr
        most = re.search(r"(?:to|at most) ([\d,]+\d|2\^256)", " ".join(refusal.split()))[1]
        if flag not in LENGTHS:
            most = 2**256 if most == "2^256" else most.replace(",", "")
            run = nbllm(f"{line} {flag} {most}", code=None)
            assert run.exit_code == 0 or "Error: " in run.stderr


def test_a_hundred_million_layers_are_refused(nbllm):
    assert "from 1 to 16,384" in nbllm("init -o out.gguf --layers 100000000", code=2).stderr


@pytest.mark.parametrize("flags", ["--steps 1000000000000", "-epochs 1000000000"])
def test_the_longest_run_can_be_planned_and_cut_short(nbllm, flags):
    nbllm(f"finetune {MODEL} {flags} --dry-run")
    assert "--max-time left room for" in nbllm(f"finetune {MODEL} {flags} --max-time 1").stderr
