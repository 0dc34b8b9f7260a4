"""Conversations, beside transformers' apply_chat_template."""

import pytest

import nbllm
from tests.datasets.templates import TEMPLATES
from tests.peers.tools import import_peer
from tests.support import SMOLLM, chat, json_lines, replies_of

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
    assert (
        found[-1].tokens == theirs.apply_chat_template(MESSAGES, chat_template=TEMPLATES[name])["input_ids"]
    )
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
    assert list(map(theirs.decode, before_replies)) == [theirs.decode(each["input_ids"]) for each in served]
