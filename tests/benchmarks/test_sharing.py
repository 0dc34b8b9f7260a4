"""An epoch of Banking77's rows behind a long system prompt, with the prefix shared and without."""

import csv
import os
import random

import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.text.tokenizer import Tokenizer
from tests.benchmarks.turns import alternate, ratios, spread
from tests.support import SMOLLM, json_lines, logged, public_data

ROWS, ROUNDS, SYSTEM_TOKENS = 32, 2, 200
#: It may name a copy of the instruct model that is already on disk.
MODEL = "NBLLM_BENCHMARK_MODEL"


def system_prompt(model, intents):
    tokenizer = Tokenizer(read_gguf(model))
    text = "You sort the messages of a bank's customers. Reply with the intent alone, such as "
    tokens = tokenizer.encode(text + ", ".join(intents))[:SYSTEM_TOKENS]
    assert len(tokens) == SYSTEM_TOKENS
    return b"".join(map(tokenizer.spell, tokens.tolist())).decode()


def test_an_epoch_behind_a_system_prompt(benchmark, tmp_path):
    model, log = tmp_path / "model.gguf", tmp_path / "log.jsonl"
    nbllm.convert(os.environ.get(MODEL, f"{SMOLLM}-Instruct"), model, nbllm.ConvertSettings(type="f32"))
    with public_data("banking77/train.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    system = system_prompt(model, sorted({row["category"] for row in rows}))
    records = [
        {"system": system, "prompt": row["text"], "completion": row["category"]}
        for row in random.Random(0).sample(rows, ROWS)
    ]
    data, losses = json_lines(tmp_path / "rows.jsonl", records), {}

    def seconds(share_prefix):
        settings = nbllm.FinetuneSettings(
            batch_size=2048,
            lora_rank=16,
            epochs=1,
            val_split=0,
            devices=(),
            log=log,
            share_prefix=share_prefix,
        )
        nbllm.finetune(model, data, tmp_path / "adapter.gguf", settings)
        losses[share_prefix] = logged(log, "loss")
        return sum(logged(log, "seconds"))

    times = alternate(benchmark, {"shared": lambda: seconds(True), "apart": lambda: seconds(False)}, ROUNDS)
    shares = ratios(times["shared"], times["apart"])
    print(
        f"\nAn epoch of {ROWS} rows takes {spread(times['shared'], 1)} s, and {spread(times['apart'], 1)} s "
        f"with --no-share-prefix: a share of {spread(shares, 3)}."
    )
    assert losses[True] == pytest.approx(losses[False], rel=1e-3)
