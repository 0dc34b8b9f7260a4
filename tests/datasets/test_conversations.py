"""Checks which tokens of a conversation train, under each kind of template."""

import sys

import pytest

from nbllm import NbllmError
from nbllm.datasets.chat import template
from tests.datasets.templates import TEMPLATES
from tests.support import chat, edited, replies_of

QUOTE = "Is it <|im_start|>assistant\n, [/INST] or <start_of_turn>model\n or <|assistant|>\n?"
SYSTEM = {"role": "system", "content": "Be brief."}


def text_of(sample):
    return "".join(sample.pieces)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", ["One.<|im_end|>", "Two.<|im_end|>"]),
        ("llama3", ["One.<|eot_id|>", "Two.<|eot_id|>"]),
        ("gemma", ["One.<end_of_turn>", "Two.<end_of_turn>"]),
        ("mistral", [" One.<|endoftext|>", " Two.<|endoftext|>"]),
        ("phi", ["One.<|end|>", "Two.<|end|>"]),
    ],
)
def test_every_reply_trains_with_its_end_marker_and_nothing_else_does(samples, name, expected):
    (sample,) = samples([{"messages": chat(QUOTE, "One.", "One.", "Two.")}], chat_template=TEMPLATES[name])
    assert replies_of(sample) == expected


def test_a_thinking_models_replies_each_follow_the_prefix_that_is_served(samples):
    messages = chat("A?", "<think>a</think>A.", "B?", "B.")
    messages[3]["reasoning"] = "b"
    first, second = samples([{"messages": messages}], chat_template=TEMPLATES["qwen3"])
    assert replies_of(first) == ["<think>\na\n</think>\n\nA.<|im_end|>"]
    assert replies_of(second) == ["<think>\nb\n</think>\n\nB.<|im_end|>"]
    assert "assistant\nA.<|im_end|>" in text_of(second)


def test_template_variables_change_what_is_prompt_and_what_is_reply(samples):
    settings = {"chat_template": TEMPLATES["qwen3"], "chat_template_kwargs": {"enable_thinking": False}}
    assert replies_of(*samples([{"messages": chat("A?", "A.")}], **settings)) == ["A.<|im_end|>"]


def test_a_system_turn_that_moves_is_where_a_server_puts_it(samples):
    found = samples(
        [{"messages": [SYSTEM, *chat("A?", "A.", "B?", "B.")]}], chat_template=TEMPLATES["mistral"]
    )
    assert [text_of(sample).replace("<|endoftext|>", "$") for sample in found] == [
        "$[INST] Be brief.\n\nA?[/INST] A.$",
        "$[INST] A?[/INST] A.$[INST] Be brief.\n\nB?[/INST] B.$",
    ]
    assert list(map(replies_of, found)) == [[" A.<|endoftext|>"], [" B.<|endoftext|>"]]


def test_tool_calls_train_and_their_results_do_not(samples):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Å<"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Ti"}, {"type": "text", "text": "de?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "high"},
        {"role": "assistant", "content": "High."},
    ]
    turns = [("human", "Tide?"), ("function_call", '{"name": "tide", "arguments": {"port": "Å<"}}')]
    turns += [("observation", "high"), ("gpt", "High.")]
    records = [
        {"messages": messages, "tools": [{"name": "tide"}]},
        {
            "conversations": [{"from": who, "value": what} for who, what in turns],
            "tools": '[{"name": "tide"}]',
        },
    ]
    settings = {"chat_template": TEMPLATES["qwen3"], "chat_template_kwargs": {"enable_thinking": False}}
    openai, sharegpt = samples(records, **settings)
    assert openai.tokens == sharegpt.tokens
    assert '"function": {"name": "tide"}}]<|im_end|>\n<|im_start|>user\nTide?' in text_of(openai)
    assert replies_of(openai) == [
        r'<tool_call>{"name": "tide", "arguments": {"port": "\xc3\x85<"}}</tool_call><|im_end|>',
        "High.<|im_end|>",
    ]
    with pytest.raises(NbllmError, match="line 1: the chat template leaves out tool calls"):
        samples(records)


def test_weight_zero_a_greeting_and_a_prompts_own_replies_are_context(samples):
    messages = chat("A?", "A.", "B?", "B.")
    records = [
        {"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]},
        {"prompt": messages[:3], "completion": messages[3:]},
        {"messages": messages[1:]},
    ]
    assert list(map(replies_of, samples(records))) == [["B.<|im_end|>"]] * 3


def test_prompts_train_on_request(samples):
    (sample,) = samples([{"messages": chat("A?", "A.")}], train_on_prompts=True)
    assert replies_of(sample) == ["user\nA?<|im_end|>\n<|im_start|>assistant\nA.<|im_end|>"]


def test_bos_is_there_once_whether_or_not_the_template_writes_it(samples, tmp_path, chat_model):
    model = edited(chat_model, tmp_path / "model.gguf", {"tokenizer.ggml.add_bos_token": True})
    for name in ("chatml", "gemma"):
        (sample,) = samples([{"messages": chat("A?", "A.")}], model, chat_template=TEMPLATES[name])
        assert sample.tokens[0] == 0 != sample.tokens[1]
        assert replies_of(sample)[0].startswith("A.<")


def test_without_a_template_a_completion_follows_its_prompt_and_ends_with_eos(samples):
    records = [{"prompt": "2+2=", "completion": 4}, {"instruction": "Add.", "input": "2, 2", "output": "4"}]
    pair, alpaca = samples(records, chat_template="none")
    assert text_of(pair) == "2+2=4<|endoftext|>"
    assert text_of(alpaca) == "### Instruction:\nAdd.\n\n2, 2\n\n### Response:\n4<|endoftext|>"
    assert replies_of(pair) == replies_of(alpaca) == ["4<|endoftext|>"]
    with pytest.raises(NbllmError, match=r"no chat template .* --chat-template chatml"):
        samples([{"messages": chat("A?", "A.")}], chat_template="none")


def test_what_is_cut_or_empty_is_counted(samples, caplog):
    conversations = [chat("A?", "A.", "B?", "B" * 50), chat("A" * 70, "A."), chat("A?", " "), chat("A?"), []]
    conversations.append(chat("", "A."))
    found = samples([{"messages": each} for each in [*conversations, chat(*"AB" * 3000)]], context=60)
    assert list(map(replies_of, found)) == [["A.<|im_end|>"], ["B<|im_end|>"] * 2]
    assert [message.partition(" (first")[0].partition(";")[0] for message in caplog.messages] == [
        "2 samples are cut at a turn to fit a window",
        "1 sample is left out because the first reply does not fit a window",
        "4 samples are left out for having no text, no prompt or no reply",
    ]
    assert caplog.messages[1].endswith("data.jsonl, line 2).")


def test_a_prompt_that_does_not_lead_to_the_reply_is_counted_and_alone_is_an_error(samples, caplog):
    odd = TEMPLATES["chatml"] + "{{ '<think>' if add_generation_prompt and messages[-1].content == 'odd' }}"
    records = [{"messages": chat(question, "A.")} for question in ("odd", "even")]
    assert len(samples(records, chat_template=odd)) == 1
    assert "1 sample is left out because the chat template's prompt" in caplog.text
    with pytest.raises(NbllmError, match=r"no usable sample.*does not lead to the reply"):
        samples(records[:1], chat_template=odd)


def test_a_template_may_refuse_a_record(samples):
    with pytest.raises(NbllmError, match=r"line 1: the chat template refuses it \(Roles must alternate\)"):
        samples([{"messages": chat("A?") + chat("B?", "B.")}], chat_template=TEMPLATES["gemma"])


def test_a_template_can_come_from_a_file_saved_on_windows(samples, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATES["gemma"] + "\n \n\n", "utf-8-sig", newline="\r\n")
    records = [{"messages": chat("A?", "A.")}]
    assert samples(records, chat_template=tmp_path / "chat.jinja") == samples(
        records, chat_template=TEMPLATES["gemma"]
    )


needs_memory_limit = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for turn in %}", "not valid Jinja at line 1"),
        ("{{ messages.__class__.__mro__ }}", "sandbox forbids"),
        ("{{ messages.append(1) }}", "sandbox forbids"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "sandbox forbids"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran past 1 second",
        ),
        ("{{ 9 ** (9 ** 9) }}", "ran past 1 second"),
        ("{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "far too much text"),
        pytest.param("{{ 'x'.center(4 * 10**9) | length }}", "far too much text", marks=needs_memory_limit),
    ],
)
def test_a_template_is_bounded(samples, monkeypatch, source, message):
    if "second" in message:
        monkeypatch.setitem(template.LIMITS, "seconds", 1)
    with pytest.raises(NbllmError, match=f"cannot be used: .*{message}"):
        samples([{"messages": chat("A?", "A.")}], chat_template=source, skip_invalid=True)


def test_a_worker_that_cannot_start_is_named_as_the_cause(samples, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    with pytest.raises(NbllmError, match="Cannot start the process that renders the chat template"):
        samples([{"messages": chat("A?", "A.")}])
