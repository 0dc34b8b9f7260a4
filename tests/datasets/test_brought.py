"""Workbooks, compressed files, classes and preferences, as people bring them."""

import bz2
import csv
import datetime
import importlib
import io
import logging
import lzma

import openpyxl
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.datasets.notices import RecordError, Tally
from nbllm.datasets.read.layouts import format_of, records_of
from nbllm.datasets.read.sources import opened, opened_with_held_out
from nbllm.text import reading
from tests.support import ROOT, SHAPES, chat, json_lines, replies_of

ROWS = [["prompt", "completion"], ["Q?", "A"]]


def records(source, settings=None):
    settings = settings or nbllm.TextSettings()
    with opened(source, settings) as files:
        return [
            (schema, record)
            for file in files
            for schema, found in [records_of(file, format_of(file, settings), settings, Tally())]
            for _, record in found
        ]


def contents(source, settings):
    return [schema.read(record, lambda _: None)[1] for schema, record in records(source, settings)]


def replies(model, source, **settings):
    samples = nbllm.tokenize(model, source, nbllm.TextSettings(**settings)).samples
    return ["".join(replies_of(each)).removesuffix("<|im_end|>") for each in samples]


def workbook(path, hidden=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


class TestWorkbooks:
    def test_a_sheet_gives_the_records_of_its_csv(self, tmp_path):
        cells = {
            "2026-03-04": datetime.date(2026, 3, 4),
            "2026-03-04 09:30:00": datetime.datetime(2026, 3, 4, 9, 30),
            "09:30:00": datetime.time(9, 30),
            "26:00:00": datetime.timedelta(hours=26),
            "7": 7,
            "4006381333931": 4006381333931,
            "0.3": 0.1 + 0.2,
            "TRUE": True,
            "007": "007",
            'two\nlines; "é"': 'two\nlines; "é"',
        }
        top = [["Orders, week 12"], [], [None, "Question", "Answer"]]
        sheet = workbook(
            tmp_path / "a.xlsx", one=[*top, *(row for x in cells.values() for row in ([None, "Q?", x], []))]
        )
        with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([*top, *([None, "Q?", text] for text in cells)])
        found = [record for _, record in records(sheet)]
        assert found == [record for _, record in records(tmp_path / "a.csv")]
        assert [record["answer"] for record in found] == list(cells)

    @pytest.mark.parametrize("name", ["orders.xls", "orders.ods"])
    def test_the_other_formats(self, name):
        """xlwt and odfpy wrote these, with a title row, empty rows, a date and a whole number."""
        found = [record["answer"] for _, record in records(ROOT / "tests/datasets/workbooks" / name)]
        assert found == ["2026-03-04", "7", "007", "café"]

    def test_a_recorded_one_from_a_file_or_a_pipe(self, chat_model):
        for source in (SHAPES / "sheet.xlsx", io.BytesIO((SHAPES / "sheet.xlsx").read_bytes())):
            assert replies(chat_model, source) == ["shipping", "billing", "account"] * 2

    def test_notes_and_hidden_sheets_do_not_train(self, chat_model, tmp_path, caplog):
        legend = [["code", "meaning"], ["A", "right"]]
        path = workbook(tmp_path / "a.xlsx", hidden=["old"], legend=legend, old=ROWS, data=ROWS)
        assert replies(chat_model, path) == ["A"]
        assert "Skipped the sheets legend" in caplog.text
        with pytest.raises(NbllmError, match="has the sheets one, two"):
            records(workbook(tmp_path / "b.xlsx", one=legend, two=legend))

    def test_sheets_may_be_splits(self, tmp_path):
        path = workbook(tmp_path / "a.xlsx", Train=ROWS, Validation=ROWS, Test=ROWS)
        with opened_with_held_out(path, None, None, nbllm.TextSettings()) as groups:
            assert [[file.name.split()[-1] for file in each] for each in groups] == [
                ["Train"],
                ["Validation"],
            ]

    def test_a_truncated_one(self, tmp_path):
        (tmp_path / "a.xlsx").write_bytes((SHAPES / "sheet.xlsx").read_bytes()[:900])
        with pytest.raises(NbllmError, match="damaged, encrypted or oversized workbook"):
            records(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("suffix", "library"),
    [("zst", importlib.import_module(reading.COMPRESSIONS["Zstandard"][1])), ("bz2", bz2), ("xz", lzma)],
)
def test_a_compressed_file(chat_model, tmp_path, suffix, library):
    packed = library.compress(b"prompt,completion\nQ?,A\n") + library.compress(b"R?,B\n")
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv.{suffix}").write_bytes(packed)
    assert replies(chat_model, tmp_path) == replies(chat_model, io.BytesIO(packed)) == ["A", "B"]
    for damaged in (packed[:-4], packed[:12] + bytes(40)):
        with pytest.raises(NbllmError, match="truncated or damaged"):
            replies(chat_model, io.BytesIO(damaged))


def test_a_class_trains_by_its_name(chat_model, caplog):
    pytest.importorskip("pyarrow", reason="pip install '.[parquet]'")
    caplog.set_level(logging.INFO, "nbllm")
    assert set(replies(chat_model, SHAPES / "class-labels.parquet")) == {"shipping", "billing", "account"}
    assert "the class -1, which stands for no label" in caplog.text
    assert "left out" in caplog.text


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"messages": chat("Q?", "good"), "rejected_response": "bad"}, {}),
        ({"messages": chat("Q?", "good"), "rejected_messages": chat("Q?", "bad")}, {}),
        ({"prompt": "Q?", "response": "good", "rejected_response": "bad"}, {}),
        ({"instruction": "Q?", "chosen_response": "good", "rejected_response": "bad"}, {}),
        ({"q": "Q?", "A": "good", "B": "bad"}, {"prompt": "q", "chosen": "A", "rejected": "B"}),
        ({"prompt": "Q?", "output": "good", "draft": "bad"}, {"rejected": "draft"}),
    ],
)
def test_a_pair_under_other_names(record, fields):
    (pair,) = contents([record], nbllm.FinetuneSettings(objective="dpo", fields=fields))
    assert [side.messages for side in pair.sides] == [chat("Q?", "good"), chat("Q?", "bad")]


def test_rejected_responses_choose_dpo(chat_model, tmp_path):
    settings = nbllm.FinetuneSettings(steps=1, val_split=0, general_check=False, replay=0)
    assert (
        nbllm.finetune(chat_model, SHAPES / "rejected-response.jsonl", tmp_path / "a", settings).objective
        == "dpo"
    )


@pytest.mark.parametrize("labels", [("1.0", "0.0"), ("Yes", "no"), (1, -1), ("+1", "-1"), (1.0, 0.0)])
def test_the_ways_to_write_a_label(labels):
    rows = [{"prompt": "Q?", "completion": "A", "label": label} for label in labels]
    assert [each.is_good for each in contents(rows, nbllm.FinetuneSettings(objective="kto"))] == [True, False]


def test_three_labels_are_unclear():
    rows = [{"prompt": "Q?", "completion": "A", "label": label} for label in (1, 0, -1)]
    with pytest.raises(RecordError, match="both 0 and -1"):
        contents(rows, nbllm.FinetuneSettings(objective="kto"))


def test_tokenize_reads_whole_texts_and_lone_prompts(chat_model):
    found = replies(chat_model, SHAPES / "whole-text-pairs.jsonl")
    assert [each.split("<")[0] for each in found] == [" At nine.", " Yes, on weekdays."]
    for record in ({"prompt": "Q?", "level": 1}, {"messages": chat("Q?")}):
        (sample,) = nbllm.tokenize(chat_model, [record]).samples
        assert "".join(sample.pieces).endswith("Q?<|im_end|>\n<|im_start|>assistant\n")
        assert not any(sample.trained)


@pytest.mark.parametrize("kind", ["prompts", "texts"])
def test_merge_and_quantize_read_what_finetune_has_read(chat_model, tmp_path, kind):
    rows = [{"prompt": f"Q{number}?"} for number in range(12)]
    if kind == "texts":
        rows = [{"chosen": f"Q{number}? Yes.", "rejected": f"Q{number}? No."} for number in range(12)]
    data = json_lines(tmp_path / "rows.jsonl", rows)
    base = tmp_path / "base.gguf"
    assert nbllm.quantize(chat_model, data, base, nbllm.QuantizeSettings(type="q8_0")).kl_divergence < 0.1
    method = {"reward": ["regex:a"], "generations": 2, "max_tokens": 4} if kind == "prompts" else {}
    settings = nbllm.FinetuneSettings(steps=2, lora_rank=4, general_check=False, replay=0, **method)
    adapter = nbllm.finetune(base, data, tmp_path / "adapter.gguf", settings).output
    merged = nbllm.merge(base, adapter, tmp_path / "merged.gguf", text=data)
    assert merged.size_bytes == pytest.approx(base.stat().st_size, abs=2048)
