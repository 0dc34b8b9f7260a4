"""Checks that a reply trains as it follows the served prompt, up to a token on which servers stop."""

import json
import logging

import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.formats.chat_format import CHATML, TEMPLATE_KEY, with_defaults
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from tests.datasets.templates import MARKERS, TEMPLATES
from tests.support import SHAPES, TINY, chat, edited, replies_of, weights_of

IM_START, IM_END = (261 + MARKERS.index(name) for name in ("<|im_start|>", "<|im_end|>"))
PLAIN = {"messages": chat("Q?", "42")}
REASONED = json.loads((SHAPES / "reasoning-field.jsonl").read_text())
THOUGHT = "Six sevens make forty-two."
CLOSED = TEMPLATES["chatml"] + (
    "{{ '<|channel>thought\\n<channel|>' if add_generation_prompt and not enable_thinking }}"
)


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (TEMPLATES["r1"], PLAIN, "\n</think>\n\n42<|endoftext|>"),
        (TEMPLATES["r1"], REASONED, f"{THOUGHT}\n</think>\n\n42<|endoftext|>"),
        (TEMPLATES["r1"], {"messages": chat("Q?", "<think>a</think>42")}, "a\n</think>\n\n42<|endoftext|>"),
        (CLOSED, PLAIN, "42<|im_end|>"),
        (
            CLOSED,
            REASONED | {"chat_template_kwargs": {"enable_thinking": True}},
            f"<|channel>thought\n{THOUGHT}\n<channel|>42<|im_end|>",
        ),
        (TEMPLATES["chatml"] + "{# [THINK] [/THINK] #}", REASONED, f"[THINK]{THOUGHT}[/THINK]42<|im_end|>"),
    ],
)
def test_a_reply_continues_the_prompts_thought_block(samples, caplog, template, record, expected):
    assert replies_of(*samples([record], chat_template=template)) == [expected]
    assert not caplog.text


def test_reasoning_under_a_prompt_that_closes_the_block_names_the_cure(samples, caplog):
    closed = {"chat_template": CLOSED, "chat_template_kwargs": {"enable_thinking": False}}
    assert replies_of(*samples([REASONED], **closed)) == ["42<|im_end|>"]
    assert """--chat-template-kwargs '{"enable_thinking": true}'""" in caplog.text


def test_a_thinking_part_is_reasoning(samples):
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "42"}]
    records = [{"messages": chat("Six times seven?", parts)}, REASONED]
    in_parts, in_field = samples(records, chat_template=TEMPLATES["qwen3"])
    assert in_parts.tokens == in_field.tokens


def test_no_token_spans_the_border_of_prompt_and_reply(samples):
    (whole,) = samples([{"text": "the keeper"}], TINY)
    (sample,) = samples([{"prompt": "the kee", "completion": "per"}], TINY)
    (prompt,) = samples([{"text": "the kee"}], TINY)
    assert sample.tokens != whole.tokens
    assert sample.tokens[: sample.trained.index(True)] == prompt.tokens[:-1]
    assert replies_of(sample) == ["per<|endoftext|>"]


def test_a_reply_ends_with_the_marker_that_the_template_writes_only_before_the_next_turn(samples):
    template = "{% for turn in messages %}{{ turn.content }}{{ '<|end|>' if not loop.last }}{% endfor %}"
    template += "{{ '<|end|>' if add_generation_prompt }}"
    assert replies_of(*samples([PLAIN], chat_template=template)) == ["42<|end|>"]


def test_a_reply_ends_with_eos_where_the_templates_ending_is_only_text(samples, caplog):
    template = "{% for turn in messages %}{{ turn.content }} END {% endfor %}"
    assert replies_of(*samples([PLAIN], chat_template=template)) == ["42<|endoftext|>"]
    assert "no token on which servers stop" in caplog.text


def test_an_end_marker_within_a_reply_is_warned_about(samples, caplog):
    assert replies_of(*samples([{"messages": chat("Q?", "a<|im_end|>b")}])) == ["a<|im_end|>b<|im_end|>"]
    assert "end marker inside it" in caplog.text


def with_untrained(model, path, rows):
    embedding = weights_of(model)["token_embd.weight"]
    noise = np.random.default_rng(0).normal(1, 0.005, (len(rows), embedding.shape[1]))
    embedding[rows] = embedding[IM_START] * noise
    return edited(model, path, {TEMPLATE_KEY: None}, {"token_embd.weight": StoredTensor.of(embedding)})


def tune(model, path, **settings):
    settings = nbllm.FinetuneSettings(steps=2, learning_rate=0.02, chat_template="chatml", **settings)
    return nbllm.finetune(model, SHAPES / "short-chats.jsonl", path, settings)


def test_a_marker_that_was_never_trained_gives_way_to_eos_also_after_tuning(
    samples, tmp_path, chat_model, caplog
):
    caplog.set_level(logging.INFO, "nbllm")
    base = with_untrained(chat_model, tmp_path / "base.gguf", [IM_END])
    assert replies_of(*samples([PLAIN], base, chat_template="chatml")) == ["42<|endoftext|>"]
    assert "<|im_end|> was never trained" in caplog.text
    tuned = tune(base, tmp_path / "tuned.gguf").output
    assert replies_of(*samples([PLAIN], tuned)) == ["42<|endoftext|>"]


def test_an_adapter_that_could_never_stop_is_refused_before_training(tmp_path, chat_model):
    base = with_untrained(chat_model, tmp_path / "base.gguf", [0, *range(IM_END, 261 + len(MARKERS))])
    with pytest.raises(NbllmError, match=r"could never stop.*--full"):
        tune(base, tmp_path / "adapter.gguf", lora_rank=2)
    assert tune(base, tmp_path / "tuned.gguf").steps == 2


def test_the_template_and_the_stop_tokens_travel_with_an_adapter(tmp_path, chat_model):
    base = edited(chat_model, tmp_path / "base.gguf", {TEMPLATE_KEY: None})
    adapter = tune(base, tmp_path / "adapter.gguf", lora_rank=2, system_prompt="Be brief.").output
    nbllm.convert(adapter, tmp_path / "peft", nbllm.ConvertSettings(to="hf"))
    assert IM_END in json.loads((tmp_path / "peft/generation_config.json").read_text())["eos_token_id"]
    for given in (tmp_path / "peft", adapter):
        settings = nbllm.MergeSettings(modelfile=tmp_path / "Modelfile")
        merged = nbllm.merge(base, given, tmp_path / "merged.gguf", settings).output
        template = read_gguf(tmp_path / "merged.gguf").get(TEMPLATE_KEY, str)
        assert template == with_defaults(CHATML, "Be brief.", {})
    modelfile = (tmp_path / "Modelfile").read_text()
    assert all(
        x in modelfile for x in ('TEMPLATE """{{ if .System }}', 'SYSTEM "Be brief."', 'stop "<|im_end|>"')
    )
    nbllm.convert(merged, tmp_path / "hf", nbllm.ConvertSettings(to="hf"))
    stops = json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"]
    assert stops[:2] == [0, IM_END]

    apart, folded = (
        nbllm.generate(model, chat("Q?"), nbllm.GenerateSettings(max_tokens=2, temperature=0, lora=lora))
        for model, lora in ((base, adapter), (merged, ()))
    )
    assert (apart.prompt_tokens, apart.tokens) == (folded.prompt_tokens, folded.tokens)
    scoring = nbllm.PerplexitySettings(lora=adapter)
    assert nbllm.perplexity(base, [PLAIN], scoring).tokens_scored == 3
