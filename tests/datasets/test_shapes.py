"""Records in the shapes that people's data has: each is read rightly, or a message says why not."""

import io
import json
import logging
import shutil

import pytest

import nbllm
from nbllm import NbllmError
from tests.datasets.templates import TEMPLATES
from tests.support import SHAPES, chat, edited, replies_of

WITH_TOOLS = {"chat_template": TEMPLATES["qwen3"], "chat_template_kwargs": {"enable_thinking": False}}
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Elm"}}</tool_call>'


@pytest.fixture(autouse=True)
def with_notices(caplog):
    caplog.set_level(logging.INFO, "nbllm")


def text_of(tokens):
    return "".join(tokens).encode().decode("unicode_escape").encode("latin-1").decode()


def replies(found):
    return [text_of(x).removesuffix("<|im_end|>") for sample in found for x in replies_of(sample)]


def texts(found):
    return [text_of(sample.pieces).removesuffix("<|endoftext|>") for sample in found]


@pytest.mark.parametrize(
    ("name", "expected", "notice"),
    [
        ("alpaca-history.json", ["At ten.", "Closed all day."], "1 sample has a history"),
        ("turn-flags.jsonl", ["42"] * 3, "2 samples have a reply that is marked not to train"),
        ("kto-label-false.jsonl", ["42"], "2 samples are labelled false and left out"),
        ("reasoning-field.jsonl", ["42"], "has reasoning, which the chat template leaves out"),
        ("tools-dropped.jsonl", ["My only tool reads tides."], "has tools, which the chat template leaves"),
        ("per-row-kwargs.jsonl", ["42"], "unused field 'enable_thinking' in chat_template_kwargs"),
        ("answers.jsonl", ['["14 December 1972 UTC", "December 1972"]'], "alternative answers"),
        ("output-object.jsonl", ['{"name": "Mira", "age": 30}'], "written as JSON"),
        (
            "output-list.jsonl",
            [
                '["Elm", "Ash", "Oak"]',
                '[{"text": "Mira", "label": "PERSON"}, {"text": "Elm", "label": "TOWN"}]',
            ],
            "written as JSON",
        ),
        ("columns.json", ["Là, à gauche", "5 €"], "a row for each index"),
        ("commas.jsonl", ["Là, à gauche", "5 €"], "2 × prompt/completion"),
        ("prompt-lists.csv", ["Birch."], "a list of messages in a cell"),
        ("pandas-from-parquet.csv", ["Birch."], "1 × messages"),
        ("nan.jsonl", ["Red"], "2 samples have NaN"),
        ("ragged2.csv", ["Hello"], "it needs quotes (first: ragged2.csv, line 2)"),
        ("title.CSV", ["LÀ, À GAUCHE", "5 €"], "1 line is above the header"),
    ],
)
def test_the_right_replies_train(samples, caplog, monkeypatch, name, expected, notice):
    monkeypatch.chdir(SHAPES)
    found = samples(name)
    assert replies(found) == expected
    assert notice in caplog.text
    assert "NaN" not in "".join(texts(found))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("one-tool-call.jsonl", [CALL]),
        ("openai-legacy-no-content.jsonl", [CALL]),
        ("openai-legacy-function-call.jsonl", [CALL, "4.2 metres."]),
        ("sharegpt-tools.json", [CALL, "4.2 metres."]),
    ],
)
def test_every_dialect_of_tool_call(samples, name, expected):
    found = samples(SHAPES / name, **WITH_TOOLS)
    assert replies(found) == expected
    assert '[{"type": "function", "function": {"name": "tide", "description"' in texts(found)[0]


def test_thinking_before_a_call(samples):
    found = samples(SHAPES / "sharegpt-think-call.json", chat_template=TEMPLATES["qwen3"])
    assert replies(found)[0] == f"<think>\nUse the table.\n</think>\n\n{CALL}"


def test_arrows_padding_does_not_train(samples, caplog):
    pytest.importorskip("pyarrow")
    found = samples(SHAPES / "tool-calls.parquet", **WITH_TOOLS)
    assert "<tool_call>" in replies(found)[0]
    assert "null" not in "".join(texts(found))
    assert "Arrow's padding" in caplog.text


def test_a_template_that_needs_text_arguments_and_refuses_an_empty_turn_gets_its_calls(samples):
    template = """{% for turn in messages %}{{ turn.content or '' }}
{%- if not (turn.content or turn.tool_calls) %}{{ raise_exception('Empty') }}{% endif %}
{%- for call in turn.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}<|im_end|>
{%- endfor %}"""
    assert replies(samples(SHAPES / "one-tool-call.jsonl", chat_template=template)) == ['tide{"port": "Elm"}']


def test_a_system_turn_that_the_template_drops_is_counted_though_its_words_occur_elsewhere(samples, caplog):
    template = TEMPLATES["chatml"].replace("in messages", "in messages if turn.role != 'system'")
    samples(
        [{"system": "tree", "prompt": "Name a tree.", "completion": "Birch."}] * 3, chat_template=template
    )
    assert "3 samples have a system turn, which the chat template leaves out" in caplog.text


def test_a_rows_own_template_variables_are_used(samples):
    assert replies(samples(SHAPES / "per-row-kwargs.jsonl", chat_template=TEMPLATES["qwen3"])) == ["42"]


def test_columns_of_texts_and_of_a_data_frame(samples):
    assert texts(samples(SHAPES / "textcols.json")) == ["First document.", "Second document."]
    frame = {"prompt": {"0": "A?", "1": "B?"}, "completion": {"0": "a", "1": "b"}}
    assert replies(samples([frame])) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "expected"), [("dpo-sharegpt.json", ["42", "48"]), ("dpo-lists.jsonl", ["42"])]
)
def test_outside_preference_training_only_the_chosen_replies_are_used(samples, name, expected, caplog):
    assert replies(samples(SHAPES / name)) == expected
    assert "only the chosen one is used" in caplog.text
    found = samples(SHAPES / name, fields={"completion": "chosen"})
    assert replies(found) == expected
    assert texts(found)[0].count("Six times seven?") == 1


def test_a_whole_conversation_beside_a_pair_trains_as_it_is(samples, caplog):
    record = {"messages": chat("A?", "a"), "chosen": chat("A?", "a"), "rejected": chat("A?", "b")}
    assert replies(samples([record])) == ["a"]
    assert "unused fields 'chosen', 'rejected'" in caplog.text


def test_markers_that_are_read_as_prose_are_warned_about(samples, caplog):
    samples(SHAPES / "text-with-chat-markers.jsonl", parse_special=True)
    assert "--parse-special" not in caplog.text
    samples(SHAPES / "text-with-chat-markers.jsonl", data_kind="text")
    assert "has the marker <|im_end|>" in caplog.text
    assert "--parse-special" in caplog.text


def test_a_text_with_its_own_bos_and_eos_gets_no_second_ones(samples, tmp_path, chat_model):
    ids = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 261}
    model = edited(chat_model, tmp_path / "model.gguf", ids)
    own, bare = samples([{"text": "<|im_start|>a<|endoftext|>"}, {"text": "a"}], model, parse_special=True)
    assert own.tokens == bare.tokens
    assert own.pieces == ["<|im_start|>", "a", "<|endoftext|>"]


def test_a_table_on_standard_input_is_read_as_by_name(samples):
    piped = samples(io.BytesIO((SHAPES / "title.CSV").read_bytes()))
    assert replies(piped) == replies(samples(SHAPES / "title.CSV"))


def test_prose_under_a_heading_with_a_comma_is_text(samples, caplog):
    assert samples(SHAPES / "faq.txt") is None
    assert "If it is a table, give --data-format csv" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (r"{\rtf1\ansi Hello}", "Rich Text Format"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    ],
)
def test_what_only_looks_like_text_is_named(samples, tmp_path, content, message):
    (tmp_path / "data.jsonl").write_text(content)
    with pytest.raises(NbllmError, match=message):
        samples(tmp_path / "data.jsonl")


def test_an_encoding_can_name_one_file_and_otherwise_says_which_it_is_applied_to(samples, caplog):
    found = samples(SHAPES / "mixed-encodings", encoding="a.txt=cp1252")
    assert texts(found) == ["Le café est fermé.", "Le café est ouvert."]
    assert "--encoding" not in caplog.text
    samples(SHAPES / "mixed-encodings", encoding="cp1252")
    assert "b.txt. To apply it to one file only" in caplog.text


@pytest.mark.parametrize(
    "header", ["Query,SQL", "My queries, 2026\n,Query,SQL", "answer;topic", "query, sql"]
)
def test_a_table_of_two_columns_needs_no_flag(samples, tmp_path, caplog, header):
    row = {"Q": "Why?,So", "M": "0,Why?,So", "a": "So;Why?", "q": "Why?, So"}[header[0]]
    (tmp_path / "a.csv").write_text(f"{header}\n{row}\n")
    assert replies(samples(tmp_path / "a.csv")) == ["So"]
    assert "has two columns" in caplog.text


def test_a_field_applies_only_to_the_files_that_it_fits(chat_model, tmp_path):
    (tmp_path / "a.csv").write_text("text,category,id\nLost my card,card_lost,1\n")
    files = [tmp_path / "a.csv", SHAPES / "plain-chat.jsonl", SHAPES / "textcols.json"]

    def read(**fields):
        return nbllm.tokenize(chat_model, files, nbllm.TextSettings(fields=fields)).samples

    found = read(prompt="text", completion="category")
    assert replies(found)[:3] == ["card_lost", "42", "43"]
    assert texts(found)[2:] == ["First document.", "Second document."]
    with pytest.raises(NbllmError, match=r"completion=catgory fits none.*'text', 'category', 'id'"):
        read(prompt="text", completion="catgory")


def test_an_unknown_column_beside_a_text_is_pointed_out(samples, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("text,queue\nLost my card,card_lost\n")
    assert texts(samples(tmp_path / "a.csv")) == ["Lost my card"]
    assert "--field prompt=text --field completion=queue" in caplog.text


def test_sys_is_the_system_turn_of_the_records_that_have_none(samples):
    records = [json.loads((SHAPES / name).read_text()) for name in ("plain-chat.jsonl", "system-turn.jsonl")]
    plain, own = texts(samples(records, system_prompt="Be brief."))
    assert plain.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert "Be brief" not in own


def test_a_folder_with_splits(samples, tmp_path, caplog, small_model):
    folder = shutil.copytree(SHAPES / "split-folder", tmp_path / "data")
    for name in ("README.md", "desktop.ini"):
        (folder / name).write_text("No data.")
    assert all("train row" in text for text in texts(samples(folder)))
    assert all(name in caplog.messages[0] for name in ("README.md", "desktop.ini", "test.jsonl"))
    settings = nbllm.FinetuneSettings(steps=1)
    whole = nbllm.finetune(small_model, folder, tmp_path / "a.gguf", settings)
    settings = nbllm.FinetuneSettings(steps=1, val_file=folder / "valid.jsonl")
    by_name = nbllm.finetune(small_model, folder / "train.jsonl", tmp_path / "b.gguf", settings)
    assert whole.val_loss_after == by_name.val_loss_after
    assert (
        nbllm.perplexity(small_model, folder).perplexity
        == nbllm.perplexity(small_model, folder / "valid.jsonl").perplexity
    )


def test_texts_about_trains_and_tests_are_no_splits(samples, tmp_path):
    for name in ("the-night-train.txt", "a test.md", "README.md"):
        (tmp_path / name).write_text("Text.")
    assert len(samples(tmp_path)) == 3


def test_quotes_that_may_join_the_rows_of_a_tab_separated_file_stop_the_reading(samples):
    with pytest.raises(NbllmError, match=r"line 2: a quote either joins.*Save it as CSV"):
        samples(SHAPES / "ditto.tsv")


def test_quotes_that_join_the_rows_of_a_csv_file_are_warned_about(samples, tmp_path, caplog):
    (tmp_path / "a.csv").write_text('prompt,completion\nFirst?,"It was dark\nWide?,About 12"\n')
    assert replies(samples(tmp_path / "a.csv")) == ["It was dark\nWide?,About 12"]
    assert "has quotes that join rows" in caplog.text
