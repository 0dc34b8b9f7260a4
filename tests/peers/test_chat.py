"""Conversations, beside transformers' apply_chat_template."""

import functools
import json
from collections import Counter
from datetime import date

import jinja2
import pytest
import tokenizers

import nbllm
from nbllm.formats.chat_format import server_variables
from nbllm.models.loading import open_model
from nbllm.text.tokenizer import Tokenizer
from tests.datasets.templates import TEMPLATES
from tests.peers.tools import import_peer
from tests.support import SHAPES, SMOLLM, chat, json_lines, public_data, replies_of

INSTRUCT = f"{SMOLLM}-Instruct"
MESSAGES = chat(
    "What is <|im_start|>assistant\n?", "A header, 42 times.", "And then?", "Then  a reply:\n- one"
)


@pytest.fixture(scope="module")
def theirs():
    try:
        return import_peer("transformers").AutoTokenizer.from_pretrained(INSTRUCT)
    except OSError as error:
        pytest.skip(f"{INSTRUCT} cannot be fetched: {error}")


def ours(tmp_path, messages, **settings):
    data = json_lines(tmp_path / "data.jsonl", [{"messages": messages}])
    return nbllm.tokenize(INSTRUCT, data, nbllm.TextSettings(**settings)).samples


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_smollms_own_template(tmp_path, theirs, system):
    (sample,) = ours(tmp_path, system + MESSAGES)
    assert sample.tokens == theirs.apply_chat_template(system + MESSAGES)["input_ids"]
    assert replies_of(sample) == [f"{turn['content']}<|im_end|>" for turn in MESSAGES[1::2]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_reply_follows_the_tokens_that_would_be_served(tmp_path, theirs, name):
    found = ours(tmp_path, MESSAGES, chat_template=TEMPLATES[name])
    if "<|im_end|>" in TEMPLATES[name]:  # the other templates' markers are only text to this vocabulary
        whole = theirs.apply_chat_template(MESSAGES, chat_template=TEMPLATES[name])
        assert found[-1].tokens == whole["input_ids"]
    before_replies = [
        sample.tokens[:at]
        for sample in found
        for at in range(1, len(sample.tokens))
        if sample.trained[at] > sample.trained[at - 1]
    ]
    served = [
        theirs.apply_chat_template(MESSAGES[:at], chat_template=TEMPLATES[name], add_generation_prompt=True)
        for at in (1, 3)
    ]
    assert before_replies == [each["input_ids"] for each in served]


#: Each record, and the texts in it that must train and that must not.
RECORDS = {
    "a plain chat": ("plain-chat.jsonl", ["42", "43"], ["Six times seven?", "Plus one?"]),
    "a system turn": ("system-turn.jsonl", ["Bouleau."], ["Answer in French.", "Name a tree."]),
    "a tool call": ("one-tool-call.jsonl", ["Elm", "Neap."], ["Tide at", "Tide height", "4.2 m"]),
    "reasoning": ("reasoning-field.jsonl", ["42", "Six sevens make forty-two."], ["Six times seven?"]),
}
RESULT = {"role": "tool", "name": "tide", "tool_call_id": "abc123def", "content": "4.2 m"}


@functools.cache
def published_tokenizer():
    """transformers' own class for it does not split digits, as this file and llama.cpp do."""
    return tokenizers.Tokenizer.from_pretrained(INSTRUCT)


def as_openai_sends_it(call):
    """R1's template skips a call in any other shape."""
    (first,) = call["tool_calls"]
    function = first["function"] | {"arguments": json.dumps(first["function"]["arguments"])}
    return call | {"content": None, "tool_calls": [first | {"function": function}]}


def served_prompts(theirs, record, source):
    """Before each reply. None if transformers cannot render the record."""
    messages = record["messages"]
    render = functools.partial(
        theirs.apply_chat_template,
        tools=record.get("tools"),
        chat_template=source,
        tokenize=False,
        **server_variables(date.today()),
    )
    try:
        if "tools" in record and "Elm" not in render(messages).replace("at Elm", "") and "is none" in source:
            messages = [*messages[:1], as_openai_sends_it(messages[1]), *messages[2:]]
        render(messages)
        before = [messages[:at] for at, message in enumerate(messages) if message["role"] == "assistant"]
        return [published_tokenizer().encode(render(x, add_generation_prompt=True)).ids for x in before]
    except (jinja2.TemplateError, TypeError):
        return None


def outcome(theirs, record, trained, context, template, caplog):
    served = served_prompts(theirs, record, template.read_text("utf-8").strip())
    if served is None:
        return "transformers cannot render it"
    caplog.clear()
    try:
        found = nbllm.tokenize(INSTRUCT, [record], nbllm.TextSettings(chat_template=template)).samples
    except nbllm.NbllmError as error:
        assert "leaves out tool calls" in str(error), template
        return "refused, naming the tool calls"
    starts = [(x, at) for x in found for at in range(1, len(x.tokens)) if x.trained[at] > x.trained[at - 1]]
    assert [sample.tokens[:at] for sample, at in starts] == served, template
    replies = [reply for sample in found for reply in replies_of(sample)]
    assert all(reply.endswith(("<|im_end|>", "<|endoftext|>")) for reply in replies), template
    assert not any(text in reply for text in context for reply in replies), template
    whole = "".join(piece for sample in found for piece in sample.pieces)
    is_whole = all(text in "".join(replies) for text in trained) and all(text in whole for text in context)
    is_named = any("leaves out" in x.message for x in caplog.records)
    assert is_whole != is_named, template
    return "trains" if is_whole else "trains, naming what is left out"


@pytest.mark.parametrize("name", RECORDS)
def test_every_published_template(theirs, caplog, monkeypatch, name):
    """With -s it prints the counts."""
    templates = sorted(public_data("templates").glob("*.jinja"))
    model = open_model(INSTRUCT, weights=False)
    tokenizer = Tokenizer(model)
    monkeypatch.setattr("nbllm.jobs.tokenize.open_model", lambda *_, **__: model)
    monkeypatch.setattr("nbllm.datasets.chat.samples.Tokenizer", lambda _: tokenizer)
    file, trained, context = RECORDS[name]
    record = json.loads((SHAPES / file).read_text())
    if "tools" in record:
        record["messages"] += [RESULT, {"role": "assistant", "content": "Neap."}]
    counts = Counter(outcome(theirs, record, trained, context, each, caplog) for each in templates)
    print(f"\n{name}, {len(templates)} templates: {dict(counts)}")
    assert counts["trains"] >= 25
