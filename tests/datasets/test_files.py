"""The same records, in every format and as people save them, give the same tokens."""

import csv
import gzip
import io
import json
import logging
import os

import pytest

import nbllm
from nbllm import NbllmError
from nbllm.datasets.read.json_records import json_values
from nbllm.datasets.read.records import Schema
from nbllm.text.reading import TextFile
from tests.support import chat, json_lines, replies_of

PAIRS = [('Why, "friend"?', "Déjà vu;\ntwice."), ("When?", "Now"), ("a|b\tc", "42")]
NOTED = [(*pair, "1,5") for pair in PAIRS]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(header=("prompt", "completion"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def as_lines(make):
    return "\n".join(json.dumps(make(*pair)) for pair in PAIRS)


def sharegpt(prompt, completion):
    return {"conversations": [{"from": " Human", "value": prompt}, {"From": "GPT ", "Value": completion}]}


FILES = {
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "joined.jsonl": LINES.replace("\n{", "\n\ufeff{"),
    "lines.json": LINES,
    "no-suffix": LINES,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "array.txt": json.dumps(RECORDS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "last-comma.json": json.dumps(RECORDS, indent=2).removesuffix("\n]") + ",\n]\x1a",
    "joined.json": json.dumps(RECORDS[:1], indent=2) + "\ufeff" + json.dumps(RECORDS[1:]),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "keys.jsonl": as_lines(lambda a, b: {" Prompt": a, "COMPLETION ": b, "id": 7}),
    "question.jsonl": as_lines(lambda a, b: {"question": a, "answer": b}),
    "input.jsonl": as_lines(lambda a, b: {"input": a, "output": b}),
    "messages.jsonl": as_lines(lambda a, b: {"messages": chat(a, b)}),
    "bare-turns.jsonl": as_lines(chat),
    "sharegpt.jsonl": as_lines(sharegpt),
    "alpaca.jsonl": as_lines(lambda a, b: {"instruction": a, "input": "", "output": b, "text": "unused"}),
    "plain.csv": table(),
    "table.txt": table(),
    "semicolons.CSV": table(delimiter=";"),
    "bars.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "comma-in-header.csv": table(["prompt", "completion", "Price, net"], NOTED, delimiter=";"),
    "comma-in-header.tsv": table(["prompt", "completion", "Notes; a, b"], NOTED, delimiter="\t"),
    "quoted-header.csv": table(["prompt", "completion", "Notes; a, b"], NOTED),
    "title.csv": "sep=,\nMy prompts, exported\n,\n" + table([" PROMPT", "Completion "]) + ",\n\n",
    "index.csv": table(["", "completion", "prompt", ""], [[0, b, a, ""] for a, b in PAIRS]),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "json-cells.csv": table(["messages"], [[json.dumps(chat(*pair))] for pair in PAIRS]),
    "pandas-cells.csv": table(["id", "messages"], [[1, chat(*pair)] for pair in PAIRS]),
}
SAVED = ("lines.json", "array.jsonl", "title.csv", "semicolons.CSV", "tabs.tsv")
SAVINGS = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def tokens(found):
    return [(sample.tokens, sample.trained) for sample in found]


@pytest.fixture(scope="module")
def expected(chat_model):
    found = nbllm.tokenize(chat_model, io.StringIO(LINES)).samples
    assert replies_of(found[1]) == ["Now<|im_end|>"]
    return tokens(found)


@pytest.mark.parametrize(
    ("name", "saving"),
    [(name, "clean") for name in FILES] + [(name, saving) for name in SAVED for saving in list(SAVINGS)[1:]],
)
def test_every_form_gives_the_same_tokens(samples, tmp_path, monkeypatch, expected, name, saving):
    monkeypatch.setattr("nbllm.text.reading.CHUNK_SIZE", 300 if saving == "clean" else 199)
    path = tmp_path / (name + ".gz" * (saving == "gzip"))
    path.write_bytes(SAVINGS[saving](FILES[name]))
    assert tokens(samples(path)) == expected


@pytest.mark.parametrize("chunk", [1, 7, 1000])
@pytest.mark.parametrize(
    "value",
    [
        "[NaN, Infinity, -Infinity, 1e999, -0.0, 0.1, 1E2, 1" + "0" * 30 + "]",
        r'["NaN, ]", "\"-Infinity\\", "\ud83d", "\ude00", "\ud83e\udd99", "\u0000NaN", "\\ud", "\u0000"]',
        '{"\\ud83d": "\ufeff", "a": 1, "a": [[], {}]}',
    ],
)
def test_a_json_array_holds_what_pythons_json_reads(tmp_path, monkeypatch, value, chunk):
    monkeypatch.setattr("nbllm.text.reading.CHUNK_SIZE", chunk)
    (tmp_path / "a.json").write_bytes(f'[\n{{"text": {value}}}]'.encode())
    found = list(json_values(TextFile("a.json", tmp_path / "a.json"), Schema(nbllm.TextSettings())))
    assert repr(found) == repr([("line 2, record 1", {"text": json.loads(value)})])


def test_a_wrapping_object_may_be_longer_than_a_record(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"text": "a" * 2**20}] * 30}))
    assert len(list(json_values(TextFile("a.json", tmp_path / "a.json"), Schema(nbllm.TextSettings())))) == 30


def test_parquet(samples, tmp_path, expected):
    pyarrow, parquet = (pytest.importorskip(name) for name in ("pyarrow", "pyarrow.parquet"))
    records = [{"messages": [a, b | {"name": "x"}]} for a, b in (chat(*pair) for pair in PAIRS)]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "data")
    assert tokens(samples(tmp_path / "data")) == expected
    (tmp_path / "data").write_bytes((tmp_path / "data").read_bytes()[:-20])
    with pytest.raises(NbllmError, match="damaged Parquet"):
        samples(tmp_path / "data")


def test_streams_and_pipes(samples, chat_model, expected):
    assert tokens(samples(io.BytesIO(gzip.compress(table().encode("utf-16"))))) == expected
    if os.name == "posix":
        reading, writing = os.pipe()
        os.write(writing, LINES.encode())
        os.close(writing)
        assert tokens(samples(f"/dev/fd/{reading}")) == expected
        os.close(reading)


def test_flags_override_format_kind_and_fields(samples, tmp_path, expected):
    (tmp_path / "data").write_text(table(["Query Text", "sql"]), "utf-8")
    assert samples(tmp_path / "data") is None
    assert (
        tokens(samples(tmp_path / "data", fields={"prompt": "query text", "completion": "SQL"})) == expected
    )
    assert replies_of(samples(tmp_path / "data", data_format="csv", fields={"text": "sql"})[1]) == [
        "ow<|endoftext|>"
    ]
    assert samples(RECORDS, data_format="text") is None
    assert "".join(samples([RECORDS[0] | {"text": "T"}], data_kind="text")[0].pieces) == "T<|endoftext|>"


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("one-column.csv", 'text\nOne, two\n"Three\nfour"\n', ["One, two", "Three\nfour"]),
        ("raw.tsv", 'id\ttext\n1\t"Hi," she said\n2\t"Bye"\n', ['"Hi," she said', '"Bye"']),
        ("open-quote.tsv", 'id\ttext\n1\t"It was dark\n2\tA 12" nail\n', ['"It was dark', 'A 12" nail']),
        ("spaced.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("strings.json", '["a", "b\\u2028c"]', ["a", r"b\xe2\x80\xa8c"]),
    ],
)
def test_documents_end_with_eos(samples, tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    assert ["".join(x.pieces) for x in samples(tmp_path / name)] == [f"{x}<|endoftext|>" for x in texts]


@pytest.mark.parametrize(
    "text", ["[Chapter 1]\nIt began.", '{"a": 1}\n{"a": 2}', "text\nmore", "Text, as we know it well, is old"]
)
def test_prose_is_not_taken_for_data(samples, text):
    assert samples(io.StringIO(text)) is None


def test_a_folder_is_read_in_order_without_its_hidden_and_binary_files(samples, tmp_path, caplog):
    caplog.set_level(logging.INFO, "nbllm")
    contents = {
        "b.txt": b"B\n",
        "a/z.md": b"Z",
        ".git/x": b"X",
        ".env": b"E",
        "c.png": b"\x89PNG\0",
        "d.txt": b"",
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    json_lines(tmp_path / "e.jsonl", [{"text": "J"}])
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert ["".join(sample.pieces) for sample in samples(tmp_path)] == [f"{x}<|endoftext|>" for x in "BJZ"]
    skipped, kinds, empty = (message.replace(f"{tmp_path}{os.sep}", "") for message in caplog.messages)
    assert skipped == "Skipped .env (hidden), .git (hidden), c.png (binary)."
    assert kinds.endswith("3 × plain text; 1 × text in JSON Lines.")
    assert "d.txt" in empty


def test_a_text_file_that_a_folder_leaves_out_with_skip_invalid_is_warned_about(samples, tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes("Some text".encode("utf-16-le"))
    json_lines(tmp_path / "b.jsonl", [{"text": "J"}])
    assert len(samples(tmp_path, skip_invalid=True)) == 1
    assert "a.txt is a binary file, or UTF-16 with no byte-order mark" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", "completion": "b"', "not valid JSON"),
        pytest.param("[" * 1_000_000, "too deep", id="too deep to parse"),
        pytest.param('{"a":' * 1001 + "1" + "}" * 1001, "too deep", id="too deep to use"),
        ("17", "should be an object"),
        ('{"prompt": "a"}', r"its fields are \['prompt'\].*--field"),
        ('{"text": {"a": 1}}', "text should be text"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"messages": "hello"}', "messages should be a list"),
        ('{"messages": [3]}', "message 1 should be an object"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "the role 'narrator'"),
        ('{"messages": [{"role": "user", "said": "a"}]}', "message 1 has no content"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "a part that is not text"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "no function name"),
    ],
    ids=lambda each: each[:30],
)
def test_a_bad_record_gives_its_file_line_and_cause(samples, tmp_path, caplog, line, cause):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n{{"text": "b"}}\n')
    with pytest.raises(NbllmError, match=f"data.jsonl, line 3: .*{cause}.*--skip-invalid"):
        samples(tmp_path / "data.jsonl")
    assert len(samples(tmp_path / "data.jsonl", skip_invalid=True)) == 2
    assert "1 sample is invalid and skipped" in caplog.text


def test_a_record_may_have_many_brackets_and_be_a_thousand_deep(samples, tmp_path):
    deep = "[" * 999 + "]" * 999
    (tmp_path / "data.jsonl").write_text(f'{{"text": "a", "wide": {[[1]] * 2000}, "deep": {deep}}}\n')
    assert len(samples(tmp_path / "data.jsonl")) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells and the header 2"),
        ("a.csv", "prompt,completion\na\n", "line 2: it has 1 cells"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: a quote is never closed"),
        ("a.csv", "name,age,town\na,1,b\n", "begins with 'name,age,town', and its header needs .*--field"),
        ("a.csv", "prompt,completion\ra,b\r", "ends its lines with a carriage return alone"),
        ("a.jsonl", '{"text": "a"}\r{"text": "b"}\r', "ends its lines with a carriage return alone"),
        ("a.csv", "prompt,completion,a;b\nc,d,e\n", "line 2: .*The header is split at ';'.*rename"),
        ("a.csv", "prompt,completion,a;b;c\nd,e,f\n", "header needs .*The header is split at ';'.*rename"),
        ("a.csv", "text,Text\na,b\n", "two columns named 'text'"),
        ("a.csv", "prompt,completion\n", "is empty"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3: it is not valid JSON"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: a comma is missing"),
        ("a.json", '[\n{"text": "a"},\n{"txt": "b"}]', "line 3, record 2: its fields"),
        ("a.json", '[{"text": "a"},', "probably truncated"),
        ("a.json", '{\n"text": "a"}\n"b', "line 3: .*probably truncated"),
        ("a.json", '[\n{"text": "a\nb"}]', "line 2: it is not valid JSON"),
        ("a.json", '[{"text": "\\ud83d"}]', "line 1, record 1: .*surrogate"),
        pytest.param("a.json", "[" * 5000, "too deep", id="deep"),
        ("a.csv", 'prompt,completion\na,b\n"c"d,e', "line 3: its quotes are out of place"),
        ("a.jsonl", '{"text": ""}', "no usable sample"),
    ],
)
def test_a_bad_file_is_explained(samples, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(NbllmError, match=message):
        samples(tmp_path / name)


@pytest.mark.parametrize(
    ("suffix", "start"), [("jsonl", '{"text": "'), ("json", '[{"text": "'), ("csv", "text\n")]
)
def test_an_endless_record_is_refused_without_reading_it_all(samples, tmp_path, suffix, start):
    path = tmp_path / f"data.{suffix}.gz"
    path.write_bytes(gzip.compress(start.encode()) + gzip.compress(b"a " * 2**23) * 3 + b"never reached")
    with pytest.raises(NbllmError, match="passes the limit of 16,777,216 characters"):
        samples(path)


def test_an_endless_cell_of_many_lines_is_refused(samples, tmp_path):
    (tmp_path / "data.csv").write_text('text\nfirst\n"' + ("a" * 1023 + "\n") * (2**14 + 1))
    with pytest.raises(NbllmError, match="line 3: this record passes the limit"):
        samples(tmp_path / "data.csv")
