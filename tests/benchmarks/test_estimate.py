"""The time that --dry-run gives, beside a real run's: pytest -s tests/benchmarks/test_estimate.py"""

import time

import pytest

from tests.benchmarks.models import command
from tests.benchmarks.test_answers import banking
from tests.support import json_lines, public_data

RUNS = {"text": ("f32", "-f text.txt"), "chats": ("instruct-q4", "-f chats.jsonl")}


@pytest.mark.parametrize("kind", RUNS)
def test_the_estimate_is_within_a_fifth_of_the_whole_commands_time(tmp_path, kind):
    (tmp_path / "text.txt").write_text(public_data("wiki.test.raw").read_text("utf-8")[:120_000], "utf-8")
    json_lines(tmp_path / "chats.jsonl", banking("train", 20))
    model, data = RUNS[kind]
    flags = f"{data} -epochs 1 -o out.gguf"
    command(
        tmp_path, "finetune", model, f"{flags} --steps 1 -val-split 0.01 --no-general-check"
    )  # which compiles the kernels
    estimate = command(tmp_path, "finetune", model, f"{flags} --dry-run")["estimated_seconds"]
    started = time.monotonic()
    command(tmp_path, "finetune", model, flags)
    seconds = time.monotonic() - started
    print(f"\n{kind}: estimated {estimate:.0f} s, took {seconds:.0f} s, a ratio of {estimate / seconds:.2f}")
    assert estimate == pytest.approx(seconds, rel=0.2)
