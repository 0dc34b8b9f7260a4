"""The rows that nbllm reads, beside those that the `datasets` library gives."""

import csv
import json
import subprocess
import sys

import pytest

import nbllm
from nbllm import NbllmError
from tests.formats.test_hub import command, environment, hub  # noqa: F401  (fixtures)
from tests.support import replies_of

datasets = pytest.importorskip("datasets")
NAMES = ["shipping", "billing", "account"]
CARD = """---
configs:
- config_name: shop
  default: true
  data_files:
  - split: train
    path: [shop/part-*.parquet]
  - split: evaluation
    path: shop/held.parquet
- config_name: bank
  data_dir: bank
  data_files:
  - split: train
    path: "**/rows.parquet"
  - split: test
    path: other.parquet
dataset_info:
- config_name: bank
  features:
  - name: text
    dtype: string
  - name: label
    dtype:
      class_label:
        names:
          '0': card
          '1': loan
          '2': fee
---
Model-written rows.
"""
#: Reads each name with both libraries, in a process that knows only the stand-in for the hub.
READ = """
import json, sys, datasets, nbllm
from tests.support import replies_of
found = []
for ours, configuration, split in json.loads(sys.argv[2]):
    rows = datasets.load_dataset(sys.argv[3], configuration, split=split)
    theirs = [[x["text"], rows.features["label"].int2str(x["label"])] for x in rows if x["label"] >= 0]
    samples = nbllm.tokenize(sys.argv[1], "hf:owner/intents" + ours).samples
    found.append([theirs, [["".join(x.pieces), replies_of(x)[0]] for x in samples]])
print(json.dumps(found))
"""


def rows(name, count):
    return [{"text": f"{name} {number}.", "label": number % 4 - 1} for number in range(count)]


def labelled(name, count):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=NAMES))
    return datasets.Dataset.from_list(rows(name, count), features)


def labels_in(model, source):
    return [replies_of(each)[0].removesuffix("<|im_end|>") for each in nbllm.tokenize(model, source).samples]


@pytest.fixture(scope="module")
def repository(hub):  # noqa: F811
    folder = hub.root / "owner" / "intents"
    for name in ("shop", "bank/deep"):
        (folder / name).mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    for name in ("part-0", "part-1", "part-2", "held", "unlisted"):
        labelled(name, 7).to_parquet(folder / "shop" / f"{name}.parquet")
    for name in ("deep/rows", "other"):
        datasets.Dataset.from_list(rows(name, 6)).to_parquet(folder / "bank" / f"{name}.parquet")
    return folder


def test_a_card_decides_the_rows(repository, chat_model, environment):  # noqa: F811
    names = [
        ("", None, "train"),
        (":evaluation", None, "evaluation"),
        (":bank", "bank", "train"),
        ("@main:bank/test", "bank", "test"),
        *((f":train[{x}]", None, f"train[{x}]") for x in (":9", "5:16", "-4:", "25%:75%", "15:")),
    ]
    line = [sys.executable, "-c", READ, chat_model, json.dumps(names), repository]
    done = subprocess.run(line, capture_output=True, encoding="utf-8", env=environment)
    assert done.returncode == 0, done.stderr
    for (name, _, _), (theirs, ours) in zip(names, json.loads(done.stdout), strict=True):
        assert len(ours) == len(theirs) > 0, name
        for (text, label), (whole, reply) in zip(theirs, ours, strict=True):
            assert (f"\n{text}<" in whole, reply) == (True, f"{label}<|im_end|>"), name


def test_only_the_files_that_are_needed_are_fetched(repository, chat_model, hub, command):  # noqa: F811
    done = command("tokenize", "-m", chat_model, "-f", "hf:owner/intents@v2:train[:3]")
    assert (done.returncode, hub.downloads) == (0, ["README.md", "part-0.parquet"]), done.stderr
    assert any("resolve/v2/" in request for request in hub.requests)
    done = command("tokenize", "-m", chat_model, "-f", "hf:owner/intents:bank/dev")
    assert "shop/train, shop/evaluation, bank/train, bank/test" in done.stderr


def test_a_clone_is_read_by_its_card_too(repository, chat_model):
    assert labels_in(chat_model, repository) == [*NAMES, *NAMES[:2]] * 3


def test_a_saved_data_set_and_one_in_memory(chat_model, tmp_path):
    splits = datasets.DatasetDict(train=labelled("a", 4), test=labelled("b", 8))
    splits.save_to_disk(tmp_path / "saved")
    # This leaves a cache file in the folder.
    datasets.load_from_disk(tmp_path / "saved")["train"].map(lambda row: {"label": 0})
    for source in (tmp_path / "saved", tmp_path / "saved" / "train", splits["train"]):
        assert labels_in(chat_model, source) == NAMES


def test_a_list_of_classes(chat_model, tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), labels=datasets.List(datasets.ClassLabel(names=NAMES))
    )
    datasets.Dataset.from_list([{"text": "a", "labels": [0, 2]}], features).to_parquet(tmp_path / "a.parquet")
    assert labels_in(chat_model, tmp_path / "a.parquet") == ['["shipping", "account"]']


def test_a_card_names_the_classes_of_a_table(chat_model, tmp_path):
    (tmp_path / "README.md").write_text(
        "---\ndataset_info: {features: [{name: label, dtype: {class_label: {names: [a, b]}}}]}\n---\n"
    )
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "label"], ["x", 1], ["y", 0], ["z", 2]])
    with pytest.raises(NbllmError, match=r"line 4: its class is 2, and the data set has only 2"):
        labels_in(chat_model, tmp_path)
    found = nbllm.tokenize(chat_model, tmp_path, nbllm.TextSettings(skip_invalid=True)).samples
    assert [replies_of(each)[0][0] for each in found] == ["b", "a"]
