"""With default settings, data is read as it was meant, or the command stops and names the cause."""

import json
import shutil
from datetime import date

import pytest

import nbllm
from nbllm import NbllmError
from nbllm.datasets.chat.replies import unmarked
from nbllm.datasets.pack import corpus
from nbllm.datasets.pack.preparation import prepare_data
from nbllm.datasets.read import documents
from nbllm.datasets.read.sources import opened
from nbllm.formats.gguf_reader import read_gguf
from nbllm.jobs.finetune import open_run
from tests.datasets.conftest import samples  # noqa: F401  (a fixture)
from tests.formats.test_hub import command, environment, hub  # noqa: F401  (fixtures)
from tests.support import SHAPES, TINY, chat, edited, json_lines, replies_of, stored_bytes

# Fixtures that are imported are also the names of arguments.
# ruff: noqa: F811

LABELS = ["shipping", "billing", "account"] * 2
FORMATTED = "<|im_start|>user\nName a tree.<|im_end|>\n<|im_start|>assistant\nBirch.<|im_end|>\n"


def exchange(prompt, reply):
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{reply}<|im_end|>\n"


def text_of(sample):
    return "".join(sample.pieces)


def prepared(model, source, is_earlier=False, **settings):
    """The tokens, as text, and the context."""
    settings = nbllm.TextSettings(**settings)
    with opened(source, settings) as files:
        (read,), reader, context = prepare_data(
            read_gguf(model), [files], settings, None, date.today(), is_earlier=is_earlier
        )
    tokens = unmarked(read.read(0, len(read))).tolist()
    return [reader.tokenizer.spell(token).decode() for token in tokens], context


class TestLabelledTexts:
    def test_the_text_is_the_prompt_and_the_label_the_reply(self, samples):
        found = samples(SHAPES / "text-label.csv")
        assert text_of(found[0]).strip() == exchange("My parcel is three days late.", "shipping").strip()
        assert [replies_of(each) for each in found] == [[f"{label}<|im_end|>"] for label in LABELS]

    @pytest.mark.parametrize(
        ("fields", "reply"),
        [
            ({"label": "late"}, "late"),
            ({"label": 0}, "0"),
            ({"label": False}, "false"),
            ({"id": 7, "Intent": "late", "source": "mail"}, "late"),
            ({"ticket_id": 7, "idx": 1, "category": "late"}, "late"),
            ({"label": 2, "label_text": "late"}, "late"),
            ({"label": False, "label_text": "late"}, "late"),
            ({"summary": "late"}, "late"),
        ],
    )
    def test_other_names_and_further_fields(self, samples, fields, reply):
        (found,) = samples([{"text": "Where is it?"} | fields])
        assert text_of(found).strip() == exchange("Where is it?", reply).strip()

    @pytest.mark.parametrize(
        "table",
        [",label,text\n0,late,Where?\n", "id\ttext\tclass\n1\tWhere?\tlate\n", "label,sms\nlate,Where?\n"],
    )
    def test_the_order_of_columns_does_not_matter(self, samples, tmp_path, table):
        (tmp_path / "a.csv").write_text(table)
        (found,) = samples(tmp_path / "a.csv")
        assert text_of(found).strip() == exchange("Where?", "late").strip()

    @pytest.mark.parametrize(
        ("fields", "settings"),
        [
            ({"category": "news", "url": "a.html"}, {}),
            ({"input_ids": [1], "labels": [1]}, {}),
            ({"label": "late"}, {"data_kind": "text"}),
        ],
    )
    def test_a_document_stays_one(self, samples, fields, settings):
        (found,) = samples([{"text": "High tide."} | fields], **settings)
        assert text_of(found) == "High tide.<|endoftext|>"

    def test_evaluate_expects_the_labels(self, chat_model, tmp_path):
        data = json_lines(tmp_path / "a.jsonl", [{"id": 1, "text": "Where?", "label": "late"}])
        nbllm.evaluate(chat_model, data, nbllm.EvaluateSettings(answers=tmp_path / "out.jsonl", max_tokens=2))
        assert json.loads((tmp_path / "out.jsonl").read_text())["expected"] == "late"


class TestLongSamples:
    @pytest.fixture
    def model(self, chat_model, tmp_path):
        return edited(chat_model, tmp_path / "long.gguf", {"llama.context_length": 8192})

    @pytest.fixture
    def data(self, tmp_path):
        chats = [chat("Short?", "Yes."), chat("x" * 4200, "Long.")]
        return json_lines(tmp_path / "a.jsonl", [{"messages": each} for each in chats])

    def test_finetune_trains_on_it(self, model, data, tmp_path):
        settings = nbllm.FinetuneSettings(val_split=0, replay=0)
        training, *_ = open_run(model, data, tmp_path / "out.gguf", settings, None)
        assert training.data.training.targets.sum() == len("Yes.") + len("Long.") + 2
        assert 4200 < training.data.context < 4300

    def test_evaluate_asks_it(self, model, data, tmp_path):
        nbllm.evaluate(model, data, nbllm.EvaluateSettings(answers=tmp_path / "out.jsonl", max_tokens=2))
        lines = (tmp_path / "out.jsonl").read_text().splitlines()
        assert [json.loads(line)["expected"] for line in lines] == ["Yes.", "Long."]

    def test_too_little_memory_stops_the_run_and_the_sample_is_named(self, model, data, tmp_path, caplog):
        settings = nbllm.FinetuneSettings(val_split=0, replay=0, max_memory=2**20)
        with pytest.raises(NbllmError, match=r"needs at least.*-c"):
            nbllm.finetune(model, data, tmp_path / "out.gguf", settings)
        assert f"-c 4096 cuts such samples or leaves them out (first: {data}, line 2)" in caplog.text

    def test_a_long_document_is_split_and_takes_no_longer_window(self, model, tmp_path):
        pieces, context = prepared(model, json_lines(tmp_path / "a.jsonl", [{"text": "x" * 6000}]))
        assert (pieces.count("x"), context) == (6000, 4096)

    def test_an_earlier_checkpoint_still_leaves_it_out(self, model, data):
        pieces, context = prepared(model, data, is_earlier=True)
        assert (pieces.count("x"), context) == (0, 512)


class TestMarkers:
    def test_a_formatted_text_has_the_tokens_of_its_chat(self, samples, chat_model, tmp_path):
        (expected,) = samples([{"messages": chat("Name a tree.", "Birch.")}])
        (record,) = samples([{"text": FORMATTED}])
        assert record.tokens[: len(expected.tokens)] == expected.tokens
        (tmp_path / "a.txt").write_text(FORMATTED)
        assert nbllm.tokenize(chat_model, tmp_path / "a.txt").tokens == record.tokens[:-1]

    def test_a_text_that_ends_with_eos_gets_no_second_one(self, samples):
        (found,) = samples([{"text": "a<|endoftext|>"}])
        assert found.pieces == ["a", "<|endoftext|>"]

    @pytest.mark.parametrize(
        ("record", "cause"),
        [
            ({"text": "<s>[INST] Name a tree. [/INST] Birch.</s>"}, "another model.* no marker </s>"),
            ({"text": "<|turn>user\nName a tree."}, r"another model.* no marker <\|turn>"),
            ({"text": "It ends with <|im_end|>, they say."}, "inside it. Give --parse-special"),
            ({"prompt": "<|im_start|>user\nA tree?", "completion": "Birch."}, "--chat-template none"),
        ],
    )
    def test_what_cannot_be_read_rightly_stops(self, samples, record, cause):
        with pytest.raises(NbllmError, match=f"line 1: .*{cause}"):
            samples([record])

    def test_the_ways_out(self, samples, chat_model, tmp_path):
        text = "a<|im_end|>b"
        assert samples([{"text": text}], parse_special=True)[0].pieces[:3] == ["a", "<|im_end|>", "b"]
        assert samples([{"text": text}], data_kind="text")[0].pieces[:-1] == list(text)
        (tmp_path / "a.txt").write_text(text)
        with pytest.raises(NbllmError, match="--data-format text"):
            prepared(chat_model, tmp_path / "a.txt")
        assert prepared(chat_model, tmp_path / "a.txt", data_format="text")[0][: len(text)] == list(text)

    def test_a_formatted_prompt_trains_with_no_template_and_its_markers_as_tokens(self, samples):
        record = {"prompt": "<|im_start|>A?<|im_end|>", "completion": "B"}
        with pytest.raises(NbllmError, match="--parse-special"):
            samples([record], chat_template="none")
        (found,) = samples([record], chat_template="none", parse_special=True)
        assert found.pieces == ["<|im_start|>", "A", "?", "<|im_end|>", "B", "<|endoftext|>"]


@pytest.fixture
def without_extra(monkeypatch):
    monkeypatch.setattr(documents, "_LIBRARIES", dict.fromkeys(("PDF", "HTML"), ("not_installed",)))


def folder_of(tmp_path, files):
    folder = tmp_path / "data"
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content)
    return folder


#: The files, what the refusal says, and what an earlier checkpoint was trained on.
DOUBTFUL = [
    ({"a.html": "<p>A"}, r"a\.html is an HTML document.*\[documents\].*--data-format text", "<p>A"),
    ({"a.txt": "Tide", "b.pdf": "%PDF-1.4"}, r"b\.pdf is a PDF.*\[documents\].*--skip-invalid", "Tide"),
    ({"a.txt": "Tide", "b.csv": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer", "Tide"),
    ({"a.txt": '{"q": 1}\n{"q": 2}'}, "looks like JSON Lines", '{"q": 1}\n{"q": 2}'),
    ({"a.jsonl": '{"text": "A"}', "test.jsonl": '{"text": "B"}'}, r"test\.jsonl would be trained on", "AB"),
]


@pytest.mark.parametrize(("files", "cause", "earlier"), DOUBTFUL)
def test_files_that_would_be_misread_lost_or_leaked_stop_a_new_run_only(
    chat_model, tmp_path, without_extra, files, cause, earlier
):
    folder = folder_of(tmp_path, files)
    with pytest.raises(NbllmError, match=cause):
        prepared(chat_model, folder)
    pieces, _ = prepared(chat_model, folder, is_earlier=True)
    assert "".join(pieces).replace("<|endoftext|>", "") == earlier


@pytest.mark.parametrize("record", [{"text": "Where?", "label": "late"}, {"text": FORMATTED}])
def test_the_cache_keeps_an_earlier_checkpoints_tokens_apart(chat_model, tmp_path, monkeypatch, record):
    monkeypatch.setattr(corpus, "LARGE_BYTES", 0)
    monkeypatch.setattr("nbllm.host.cache_folder", lambda: tmp_path / "cache")
    data = json_lines(tmp_path / "a.jsonl", [record])
    assert prepared(chat_model, data, is_earlier=True)[0] == [*record["text"], "<|endoftext|>"]
    assert prepared(chat_model, data)[0][0] == "<|im_start|>"
    assert len(list((tmp_path / "cache" / "corpora").iterdir())) == 2


class TestChangesOnTheHub:
    @pytest.mark.parametrize("flag", ["-hf", "-m"])
    def test_a_model_is_checked_when_the_hub_answers(self, hub, command, tmp_path, monkeypatch, flag):
        folder = hub.root / "owner" / tmp_path.name

        def publish(model):
            shutil.rmtree(folder, ignore_errors=True)
            if flag == "-m":
                nbllm.convert(model, folder, nbllm.ConvertSettings(to="hf"))
            else:
                folder.mkdir()
                shutil.copy(model, folder / "tiny-Q4_K_M.gguf")

        def norm_used(*flags):
            done = command("convert", flag, f"owner/{folder.name}", "-o", "out.gguf", *flags)
            assert done.returncode == 0, done.stderr
            return stored_bytes(tmp_path / "out.gguf")["output_norm.weight"]

        other_norm = read_gguf(TINY).tensors["blk.0.attn_norm.weight"]
        changed = edited(TINY, tmp_path / "changed.gguf", tensors={"output_norm.weight": other_norm})
        old, new = (stored_bytes(each)["output_norm.weight"] for each in (TINY, changed))
        assert old != new
        publish(TINY)
        assert norm_used() == old
        assert norm_used() == old
        assert [x for x in hub.requests if folder.name in x] == [
            f"api/models/owner/{folder.name}/revision/main"
        ]

        publish(changed)
        monkeypatch.setattr(hub, "commit", "d" * 40)
        assert (norm_used("--offline"), hub.requests) == (old, [])
        with monkeypatch.context() as outage:
            outage.setattr(hub, "is_down", True)
            assert norm_used() == old
        assert norm_used() == new
        assert norm_used("--offline") == new

    def test_a_data_set_is_checked_when_the_hub_answers(self, hub, command, tmp_path, monkeypatch):
        folder = hub.root / "owner" / tmp_path.name
        folder.mkdir()

        def samples_read(*flags):
            done = command("tokenize", "-m", TINY, "-f", f"hf:owner/{folder.name}", *flags)
            assert done.returncode == 0, done.stderr
            return done.stdout.count("rows.jsonl, line")

        json_lines(folder / "rows.jsonl", [{"text": "a"}])
        assert samples_read() == 1
        json_lines(folder / "rows.jsonl", [{"text": "a"}, {"text": "b"}])
        monkeypatch.setattr(hub, "commit", "e" * 40)
        assert samples_read("--offline") == 1
        with monkeypatch.context() as outage:
            outage.setattr(hub, "is_down", True)
            assert samples_read() == 1
        assert samples_read() == 2

        json_lines(folder / "test.jsonl", [{"text": "c"}])
        monkeypatch.setattr(hub, "commit", "f" * 40)
        done = command("tokenize", "-m", TINY, "-f", f"hf:owner/{folder.name}")
        assert (done.returncode, "test.jsonl would be trained on" in done.stderr) == (1, True)
