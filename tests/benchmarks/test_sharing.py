"""An epoch of Banking77's rows behind a long system prompt, with the prefix shared and without."""

import csv
import random

import numpy as np
import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.text.tokenizer import Tokenizer
from tests.benchmarks.models import model_in
from tests.benchmarks.turns import alternate, ratios, spread
from tests.support import json_lines, logged, public_data

ROWS, ROUNDS, SYSTEM_TOKENS = 96, 3, 200


def system_prompt(model, intents):
    tokenizer = Tokenizer(read_gguf(model))
    text = "You sort the messages of a bank's customers. Reply with the intent alone, such as "
    tokens = tokenizer.encode(text + ", ".join(intents))[:SYSTEM_TOKENS]
    assert len(tokens) == SYSTEM_TOKENS
    return b"".join(map(tokenizer.spell, tokens.tolist())).decode()


@pytest.fixture(scope="module")
def train(folder):
    model = model_in(folder, "instruct-q4")
    with public_data("banking77/train.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    system = system_prompt(model, sorted({row["category"] for row in rows}))
    records = [
        {"system": system, "prompt": row["text"], "completion": row["category"]}
        for row in random.Random(0).sample(rows, ROWS)
    ]
    data = json_lines(folder / "rows.jsonl", records)

    def train(**more):
        settings = nbllm.FinetuneSettings(batch_size=2048, val_split=0, devices=(), **more)
        nbllm.finetune(model, data, folder / "adapter.gguf", settings)
        return folder / "adapter.gguf"

    return train


def test_an_epoch_behind_a_system_prompt(benchmark, train, tmp_path):
    def seconds(share_prefix):
        train(epochs=1, log=tmp_path / "log.jsonl", share_prefix=share_prefix)
        return sum(logged(tmp_path / "log.jsonl", "seconds"))

    times = alternate(benchmark, {"shared": lambda: seconds(True), "apart": lambda: seconds(False)}, ROUNDS)
    shares = ratios(times["shared"], times["apart"])
    print(
        f"\nAn epoch of {ROWS} rows takes {spread(times['shared'], 1)} s, and {spread(times['apart'], 1)} s "
        f"with --no-share-prefix: a share of {spread(shares, 3)}."
    )
    assert len(shares) == ROUNDS


def test_the_update_agrees_in_f32(train):
    """The halves that start at zero hold the update itself after one step of SGD."""

    def update(share_prefix):
        adapter = read_gguf(train(steps=1, optimizer="sgd", matmul="f32", share_prefix=share_prefix))
        return np.concatenate([x.floats().ravel() for name, x in adapter.tensors.items() if name[-1] == "b"])

    shared, apart = update(True), update(False)
    difference = np.linalg.norm(shared - apart) / np.linalg.norm(apart)
    print(f"\nThe updates differ by {difference:.1e} of their norm.")
    assert difference < 1e-5
