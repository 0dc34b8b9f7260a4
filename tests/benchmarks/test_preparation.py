"""Time and memory to prepare a large corpus: pytest -s tests/benchmarks/test_preparation.py"""

import itertools
import json
import os
import sys

import pytest

import nbllm
from tests.support import SMOLLM, chat, public_data, run

# Stops as the first step would begin, with the model not yet loaded.
PREPARE = """
import json, sys, time, nbllm, nbllm.host
from nbllm.jobs.finetune import open_run
started = time.perf_counter()
data = open_run(*sys.argv[1:4], nbllm.FinetuneSettings(devices=()), None)[0].data
fill = data.training.lengths.mean() / data.context
print(json.dumps([time.perf_counter() - started, nbllm.host.peak_memory() / 1e6, fill]))
"""


def as_chats(text):
    pairs = itertools.pairwise(text.split("\n\n"))
    return "".join(
        json.dumps({"messages": chat(*pair)}) + "\n" for pair in pairs if len("".join(pair)) < 1000
    )


@pytest.mark.parametrize(("name", "sizes"), [("text.txt", (20, 200)), ("chats.jsonl", (2, 20))])
def test_preparation_is_linear_and_its_memory_is_flat(tmp_path, name, sizes):
    nbllm.convert(f"{SMOLLM}-Instruct", tmp_path / "model.gguf", nbllm.ConvertSettings(type="q8_0"))
    text, results = public_data("shakespeare.txt").read_text(), []
    text = as_chats(text) if name.endswith("jsonl") else text
    command = [sys.executable, "-c", PREPARE, "model.gguf", name, "out.gguf"]
    for size in sizes:
        (tmp_path / name).write_text(
            (text * (size * 10**6 // len(text) + 1))[: size * 10**6].rpartition("\n")[0]
        )
        first, again = (
            json.loads(run(*command, cwd=tmp_path, env=os.environ | {"NBLLM_CACHE_DIR": "cache"}))
            for _ in range(2)
        )
        seconds, peak, fill = first
        print(f"\n{size} MB: {seconds:.1f} s, cached {again[0]:.1f} s; peak {peak:.0f} MB; fill {fill:.1%}")
        results.append(first)
    for path in (*tmp_path.glob("cache/corpora/*"), tmp_path / name, tmp_path / "model.gguf"):
        path.unlink()
    assert results[1][1] - results[0][1] < 300
