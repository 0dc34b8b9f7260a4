"""A server that is given no flags builds the prompts that training had."""

import os
import re
from pathlib import Path

import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.inference.prompts import prompt_tokens
from nbllm.jobs.finetune import open_run
from nbllm.text.tokenizer import Tokenizer
from tests.peers.test_published_templates import CHATML, model_with
from tests.peers.tools import llama_server, needs_llama_cpp
from tests.support import chat, edited, pasted, public_data

#: It has all that a string in a template could trip over.
SYSTEM = 'Say "aye" \\n {{ or }} {% not %} {# é #}\'.\nBriefly.'
TEMPLATES = sorted(x.stem for x in Path(os.environ.get("NBLLM_TEST_DATA", "")).glob("templates/*.jinja"))
ONLY_WITH_TOOLS = (
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "fireworks-ai-llama-3-firefunction-v2",
)
WITHOUT_SYSTEM = ("google-gemma-2-2b-it", "trl-gemma")


def source_of(name):
    return public_data(f"templates/{name}.jinja").read_text("utf-8")


def with_template(model, path, name):
    changes = {"tokenizer.chat_template": source_of(name), "tokenizer.ggml.padding_token_id": None}
    return edited(model, path, changes)


def cases():
    """Reasoning is tried with every template that could show it."""
    for name in TEMPLATES:
        yield pytest.param(name, False, id=f"{name}-plain")
        if re.search("reason|think|thought", source_of(name), re.IGNORECASE):
            yield pytest.param(name, True, id=f"{name}-reasoning")


def record(has_reasoning):
    messages = chat("Wind?", "West.")
    if has_reasoning:
        messages[1]["reasoning_content"] = "Look up."
    return messages


def tuned(base, data, folder, **settings):
    """The merged file, and the tokens that trained before the reply."""
    quick = {
        "steps": 1,
        "lora_rank": 1,
        "val_split": 0,
        "general_check": False,
        "replay": 0,
        "merged": folder / "one.gguf",
    }
    settings = nbllm.FinetuneSettings(context=8192, **quick | settings)
    training, *_ = open_run(base, data, folder / "adapter.gguf", settings, None)
    segment = training.data.training.segment(training.data.training.table[0])
    prompt = segment.tokens[: segment.scored.argmax() + 1].tolist()
    return nbllm.finetune(base, data, folder / "adapter.gguf", settings), prompt


def served_tokens(ask, messages):
    prompt = ask("apply-template", messages=messages)["prompt"]
    return ask("tokenize", content=prompt, add_special=True)["tokens"]


@needs_llama_cpp
@pytest.mark.parametrize("system", [None, SYSTEM], ids=["bare", "sys"])
@pytest.mark.parametrize(("name", "has_reasoning"), list(cases()))
def test_llama_server_builds_the_prompt_that_trained(tmp_path, chat_model, name, system, has_reasoning):
    base = with_template(chat_model, tmp_path / "base.gguf", name)
    if name in ONLY_WITH_TOOLS or (system and name in WITHOUT_SYSTEM):
        with pytest.raises(nbllm.NbllmError, match="the chat template refuses it"):
            tuned(base, [record(has_reasoning)], tmp_path, system_prompt=system)
        return
    result, trained = tuned(base, [record(has_reasoning)], tmp_path, system_prompt=system)
    with llama_server("-m", result.merged, "-np", 1, "-t", 1, "--no-warmup") as ask:
        served = served_tokens(ask, chat("Wind?"))
    spell = Tokenizer(read_gguf(base)).spell
    assert b"".join(map(spell, served)) == b"".join(map(spell, trained))
    assert served == trained


@needs_llama_cpp
def test_the_printed_command_serves_an_adapter_and_a_callers_system_prompt_wins(tmp_path, chat_model):
    base = with_template(chat_model, tmp_path / "base.gguf", "Qwen3.5-4B")
    variables = {"enable_thinking": False}
    result, trained = tuned(
        base, [record(False)], tmp_path, system_prompt=SYSTEM, chat_template_kwargs=variables, merged=None
    )
    with llama_server(*pasted(result.server_command)[1:]) as ask:
        assert served_tokens(ask, chat("Wind?")) == trained
        own = ask("apply-template", messages=[{"role": "system", "content": "Mine."}, *chat("Wind?")])
    assert own["prompt"].startswith("<|im_start|>system\nMine.<|im_end|>\n<|im_start|>user\n")


@needs_llama_cpp
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}, {"enable_thinking": None}], ids=str)
@pytest.mark.parametrize("name", ["trl-qwen3_5_nothink", "ollama-gemma4_e2b", "google-gemma-4-31B-it"])
def test_llama_server_gives_the_replies_that_were_scored(tmp_path, name, variables):
    markers = "<turn|> <|turn> <|channel> <channel|> <|think|>" if "gemma" in name else CHATML
    base = model_with(tmp_path, "llama", name, markers)
    chats = [chat("Wind?", "West."), chat("Tide?", "Ebb.")]
    training = {"steps": 150, "learning_rate": 3e-3, "val_split": 0, "general_check": False}
    settings = nbllm.FinetuneSettings(**training, system_prompt="Aye.", chat_template_kwargs=variables)
    model = nbllm.finetune(base, chats, tmp_path / "tuned.gguf", settings).output
    assert nbllm.evaluate(model, chats).score == 1
    with llama_server("-m", model, "-np", 1, "-t", 1) as ask:
        served = [ask(messages=each[:1], temperature=0, max_tokens=40) for each in chats]
    assert [each["message"]["content"] for each in served] == ["West.", "Ebb."]


@pytest.mark.parametrize("system", [None, SYSTEM], ids=["bare", "sys"])
@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen2.5-7B-Instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "trl-qwen3_5_nothink",
        "ollama-gemma4_e2b",
        "trl-gemma3",
        "microsoft-Phi-4-mini",
    ],
)
def test_ollama_builds_the_prompt_that_trained(tmp_path, chat_model, ollama, name, system):
    base = with_template(chat_model, tmp_path / "base.gguf", name)
    _, trained = tuned(
        base, [record(False)], tmp_path, system_prompt=system, modelfile=tmp_path / "Modelfile"
    )
    ollama.create("tuned", tmp_path / "Modelfile")
    served = ollama.ask("chat", model="tuned", messages=chat("Wind?"), _debug_render_only=True, keep_alive=0)
    prompt = served["_debug_info"]["rendered_template"]
    assert prompt_tokens(prompt, Tokenizer(read_gguf(base)), parse_special=True) == trained
