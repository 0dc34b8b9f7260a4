"""Documents, records from Python, the hub's layouts, and mixing."""

import io
import logging
import zipfile
from datetime import date

import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.datasets.read import documents, hub
from nbllm.formats.gguf_reader import read_gguf
from nbllm.jobs.finetune import open_run
from nbllm.text.tokenizer import Tokenizer
from tests.support import HARBOUR, LIGHTHOUSE, chat, replies_of

RECORDS = [{"prompt": f"{number} + 1?", "completion": str(number + 1)} for number in range(40)]
WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def text_of(model, source):
    return "".join(nbllm.tokenize(model, source).pieces)


def decoded(model, source):
    return Tokenizer(read_gguf(model)).decode(nbllm.tokenize(model, source).tokens)


def pdf(*pages):
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with PdfPages(content := io.BytesIO()) as document:
        for text in pages:
            figure = Figure()
            figure.text(0.1, 0.5, text)
            document.savefig(figure)
    return content.getvalue()


def docx(body):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f"<w:document {WORD}><w:body>{body}</w:body></w:document>")
    return content.getvalue()


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


@pytest.fixture
def with_the_extra():
    for name in ("pypdf", "mammoth", "inscriptis", "w3lib"):
        pytest.importorskip(name, reason="pip install '.[documents]'")


@pytest.mark.usefixtures("with_the_extra")
class TestDocuments:
    def test_a_pdf_and_its_pages_with_no_text(self, small_model, caplog):
        assert (
            text_of(small_model, io.BytesIO(pdf("High tide.", "", "Low tide."))) == "High tide.\n\nLow tide."
        )
        assert "1 page has no text" in caplog.text
        with pytest.raises(NbllmError, match="needs OCR"):
            text_of(small_model, io.BytesIO(pdf("")))
        with pytest.raises(NbllmError, match="damaged or encrypted PDF"):
            text_of(small_model, io.BytesIO(pdf("High tide.")[:300]))

    @pytest.mark.parametrize(
        ("markup", "text"),
        [
            ("10<sup>3</sup> m<SUP>2</SUP>", "10^3 m^2"),
            ("10<sup>&minus;3</sup> 2<sup><i>n</i>+1</sup>", "10^−3 2^(n+1)"),
            ("1011<sub>2</sub> H<sub>2</sub>O", "1011_2 H2O"),
            ("1<sup>st</sup> Elm<sup>®</sup> 9<sup><a href='#'>[1]</a></sup>", "1st Elm® 9[1]"),
        ],
    )
    def test_raised_and_lowered_text(self, small_model, markup, text):
        page = f"<!doctype html><p>{markup}</p>".encode()
        assert decoded(small_model, io.BytesIO(page)) == text

    def test_a_power_in_a_docx(self, small_model):
        raised = '<w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>3</w:t></w:r>'
        assert (
            text_of(small_model, io.BytesIO(docx(f"<w:p><w:r><w:t>10</w:t></w:r>{raised}</w:p>"))) == "10^3"
        )

    @pytest.mark.parametrize(
        ("head", "encoding"),
        [
            ('<meta charset="windows-1252">', "cp1252"),
            ('<meta http-equiv="Content-Type" content="text/html; charset=iso-8859-1">', "cp1252"),
            ('<meta charset="windows-1252">', "utf-8"),
        ],
    )
    def test_a_page_names_its_own_encoding(self, small_model, tmp_path, head, encoding):
        (tmp_path / "a.html").write_text(f"<html><head>{head}</head><body>Café, 5 €</body></html>", encoding)
        assert decoded(small_model, tmp_path / "a.html") == "Café, 5 €"

    def test_a_docx_keeps_its_tables_in_their_place(self, small_model):
        cells = "".join(f"<w:tc>{paragraph(text)}</w:tc>" for text in ("Elm", "4.2"))
        table = f"<w:tbl><w:tr>{cells}</w:tr></w:tbl>"
        content = docx(paragraph("Tides &amp; winds") + table + paragraph("End."))
        assert text_of(small_model, io.BytesIO(content)).split() == [
            "Tides",
            "&",
            "winds",
            "Elm",
            "4.2",
            "End.",
        ]

    def test_html_loses_its_markup_unless_it_is_asked_for_as_text(self, small_model, tmp_path):
        html = "<html><head><style>p {}</style></head><body><p>A &lt; <b>B</b></p><script>x()</script></body>"
        (tmp_path / "a.html").write_text(html)
        assert text_of(small_model, tmp_path / "a.html") == "A < B"
        raw = nbllm.tokenize(small_model, tmp_path / "a.html", nbllm.TextSettings(data_format="text"))
        assert "".join(raw.pieces) == html

    def test_a_document_that_unpacks_to_too_much_is_refused(self, small_model, monkeypatch):
        monkeypatch.setattr(documents, "LARGEST_MARKUP", 2**12)
        with pytest.raises(NbllmError, match=r"more than 4\.0 KiB of markup"):
            text_of(small_model, io.BytesIO(docx(paragraph("a" * 5000))))


def test_without_the_extra_its_name_is_given(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_LIBRARIES", dict.fromkeys(("PDF", "HTML"), ("not_installed",)))
    with pytest.raises(NbllmError, match=r"\.\[documents\]"):
        text_of(small_model, io.BytesIO(b"%PDF-1.4"))
    (tmp_path / "a.html").write_text("<p>A")
    with pytest.raises(NbllmError, match=r"\.\[documents\]"):
        text_of(small_model, tmp_path / "a.html")


class Dataset:
    """A stand-in for datasets.Dataset: no list, with features, and with the keys of every row in each."""

    features = None

    def __iter__(self):
        yield {"prompt": "A?", "completion": {"a": 1, "b": None}}


def test_records_from_python_give_the_tokens_of_their_file(samples, chat_model):
    expected = [sample.tokens for sample in samples(RECORDS)]
    turns = [chat(*record.values()) for record in RECORDS]
    columns = {key: np.array([record[key] for record in RECORDS]) for key in RECORDS[0]}
    for source in (RECORDS, tuple(RECORDS), iter(RECORDS), turns, columns):
        assert [sample.tokens for sample in nbllm.tokenize(chat_model, source).samples] == expected
    assert replies_of(*nbllm.tokenize(chat_model, Dataset()).samples) == ['{"a": 1}<|im_end|>']
    dated = [{"prompt": "When?", "completion": date(2026, 1, 2)}]
    assert replies_of(*nbllm.tokenize(chat_model, dated).samples) == ["2026-01-02<|im_end|>"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([RECORDS[0], {"prompt": "a", "completion": b"b"}], "record 2 cannot be read: .* type bytes"),
        ([RECORDS[0], {"prompt": "a"}], "record 2: its fields"),
        ({"train": Dataset()}, r"data\['train'\]"),
        (7, "this is int"),
    ],
)
def test_what_is_no_record_is_named(chat_model, source, message):
    with pytest.raises(NbllmError, match=message):
        nbllm.tokenize(chat_model, source)


def test_a_generator_trains_and_a_list_is_held_out(chat_model, tmp_path):
    settings = nbllm.FinetuneSettings(
        epochs=1, replay=0, val_file=RECORDS[30:], report=tmp_path / "report.html"
    )
    result = nbllm.finetune(chat_model, iter(RECORDS[:30]), tmp_path / "out.gguf", settings)
    assert result.tokens_trained == sum(len(record["completion"]) + 1 for record in RECORDS[:30])
    assert "10 records" in (tmp_path / "report.html").read_text("utf-8")


SHARD = "-00000-of-00001.parquet"
GSM8K = [f"{subset}/{split}{SHARD}" for subset in ("main", "socratic") for split in ("train", "test")]
CHATS = [f"data/{split}{SHARD}" for split in ("train_sft", "test_sft", "train_gen")]


@pytest.fixture
def download(monkeypatch):
    def download(files, split=""):
        monkeypatch.setattr(hub, "_listing", lambda *_: files)
        monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, name, **__: name)
        return [path.as_posix() for path in hub.download(f"hf:a/b{split}", ("train",), True, []).paths]

    return download


@pytest.mark.parametrize(
    ("files", "split", "expected"),
    [
        (["alpaca_data.json"], "", ["alpaca_data.json"]),
        (["alpaca_data.json"], ":train", ["alpaca_data.json"]),
        (GSM8K, ":main", GSM8K[:1]),
        (GSM8K, ":socratic/test", GSM8K[3:]),
        (CHATS, ":train_sft", CHATS[:1]),
        ([f"all/train{SHARD}", f"data/train{SHARD}"], "", [f"data/train{SHARD}"]),
        ([f"all/train{SHARD}", f"data/train{SHARD}"], ":train", [f"data/train{SHARD}"]),
        ([f"all/train{SHARD}", f"data/train{SHARD}"], ":all", [f"all/train{SHARD}"]),
        (["train.jsonl", "evaluation.jsonl"], "", ["train.jsonl"]),
        (["default/train/0000.parquet", "default/test/0000.parquet"], ":test", ["default/test/0000.parquet"]),
    ],
)
def test_the_hubs_layouts(download, files, split, expected):
    assert download(files, split) == expected


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        (GSM8K, "", "several sets of data.*main/test, main/train, socratic/test"),
        (CHATS, "", "several sets of data.*train_gen, train_sft"),
        (CHATS, ":dev", "no split 'dev'"),
        (["load.py"], "", "runs no loading script"),
    ],
)
def test_an_unclear_layout_lists_the_choices(download, files, split, message):
    with pytest.raises(NbllmError, match=message):
        download(files, split)


def test_a_slip_in_a_path_does_not_go_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["data/trian", "dta/train.jsonl", "a/b/c", "owner/name", "owner/Qwen2.5-data:test", "hf:data/x"]
    assert list(filter(hub.is_on_hub, names)) == names[3:]


def mixed_data(model, tmp_path, data, mix):
    settings = nbllm.FinetuneSettings(context=64, val_split=0.25, mix=mix, replay=0)
    return open_run(model, data, tmp_path / "out.gguf", settings, None)[0].data


@pytest.mark.parametrize("other", [HARBOUR, [{"prompt": "Hi", "completion": "Hello"}]], ids=["text", "row"])
def test_mix_draws_its_share_of_the_tokens_and_none_of_it_is_held_out(chat_model, tmp_path, other):
    plain, mixed = (mixed_data(chat_model, tmp_path, RECORDS, mix) for mix in ((), [(other, 0.4)]))
    assert 1 - plain.training.lengths.sum() / mixed.training.lengths.sum() == pytest.approx(0.4, abs=0.02)
    assert (plain.held_out.table == mixed.held_out.table).all()
    own = {each.tokens.tobytes() for each in plain.training.segments(range(len(plain.training)))}
    assert own < {each.tokens.tobytes() for each in mixed.training.segments(range(len(mixed.training)))}


def test_held_out_samples_are_not_mixed_in(chat_model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "nbllm")
    data = mixed_data(chat_model, tmp_path, RECORDS, [(RECORDS[::-1], 0.5)])
    training, held_out = (
        {each.tokens.tobytes() for each in windows.segments(range(len(windows)))}
        for windows in (data.training, data.held_out)
    )
    assert not training & held_out
    assert "10 samples of The data are held out" in caplog.text


def test_a_resumed_run_notices_another_mix(small_model, tmp_path):
    def run(share):
        settings = nbllm.FinetuneSettings(
            context=32, steps=1, mix=[(HARBOUR, share)], checkpoint_every=1, resume=True
        )
        return nbllm.finetune(small_model, LIGHTHOUSE, tmp_path / "out.gguf", settings)

    assert run(0.2).steps == run(0.2).steps == 1
    with pytest.raises(NbllmError, match="the --mix data differs"):
        run(0.3)


@pytest.mark.parametrize("mix", [[("a", 0)], [("a", 0.5), ("b", 0.5)], ["a:0.2"], [("a", float("nan"))]])
def test_shares_must_leave_room(mix):
    with pytest.raises(NbllmError, match="shares adding up to at most"):
        nbllm.FinetuneSettings(mix=mix)


def test_the_hubs_other_files_are_listed_and_a_newer_file_is_fetched(monkeypatch):
    monkeypatch.setattr(hub, "_listing", lambda *_: [".gitattributes", "LICENSE", "more.zip", "rows.csv"])
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: "old")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "new")
    for offline, expected in ((True, "old"), (False, "new")):
        (path,) = hub.download("hf:a/b", ("train",), offline, skipped := []).paths
        assert (path.name, skipped) == (expected, ["a/b/more.zip (not Parquet, JSON or CSV)"])
