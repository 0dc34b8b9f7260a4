"""A model learns chats through its own template, and llama-server serves what was learnt."""

import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from tests.models.zoo import random_gguf
from tests.peers.tools import llama_server, needs_llama_cpp
from tests.support import chat, edited, public_data, replies_of

CHATML = "<|im_end|> <|im_start|>"
HARMONY = "<|return|> <|start|> <|end|> <|message|> <|channel|> <|call|> <|constrain|>"
#: A template, and its markers with the end of a reply first.
FAMILIES = {
    "gpt-oss": ("openai-gpt-oss-120b", HARMONY),
    "lfm2": ("LFM2.5-Instruct", CHATML),
    "gemma2": ("google-gemma-2-2b-it", "<end_of_turn> <start_of_turn>"),
    "qwen2vl": ("trl-qwen2_5_vl", CHATML),
    "qwen3vl": ("trl-qwen3_vl", CHATML),
    "qwen3vlmoe": ("trl-qwen3_vl", CHATML),
    "qwen35moe": ("Qwen3.5-4B", CHATML),
}


def chat_model(tmp_path, name):
    return model_with(tmp_path, name, *FAMILIES[name])


def model_with(tmp_path, name, template, spellings):
    markers = spellings.split()
    # A window of 7 would hide the question from half of the blocks, and a cap of 4 keep the logits flat.
    wider = {"attention.sliding_window": 64} if name in ("gpt-oss", "gemma2") else {}
    wider |= {"final_logit_softcapping": 30.0} if name == "gemma2" else {}
    path = random_gguf(tmp_path / "base.gguf", name, vocabulary=261 + len(markers), **wider)
    tokens, kinds = (read_gguf(path).get(f"tokenizer.ggml.{x}", list)[:261] for x in ("tokens", "token_type"))
    metadata = {
        "tokenizer.ggml.tokens": tokens + markers,
        "tokenizer.ggml.token_type": kinds + [3] * len(markers),
        "tokenizer.chat_template": public_data(f"templates/{template}.jinja").read_text("utf-8"),
    }
    ending = nbllm.ConvertSettings(override_kv="tokenizer.ggml.eos_token_id=int:261")
    return nbllm.convert(edited(path, path, metadata), tmp_path / "chat.gguf", ending).output


@needs_llama_cpp
@pytest.mark.parametrize("name", FAMILIES)
def test_the_tuned_model_answers_here_and_in_llama_server(tmp_path, name):
    chats = [chat("Wind?", "West."), chat("Tide?", "Ebb.")]
    if name == "gpt-oss":
        chats[1][1]["reasoning_content"] = "Low."
    settings = nbllm.FinetuneSettings(steps=120, learning_rate=3e-3, val_split=0, general_check=False)
    tuned = nbllm.finetune(chat_model(tmp_path, name), chats, tmp_path / "tuned.gguf", settings).output
    assert nbllm.evaluate(tuned, chats).score == 1
    with llama_server("-m", tuned, "-np", 1, "-t", 1) as ask:
        served = [ask(messages=each[:1], temperature=0, max_tokens=40) for each in chats]
    assert [(x["message"]["content"], x["finish_reason"]) for x in served] == [
        ("West.", "stop"),
        ("Ebb.", "stop"),
    ]
    if name == "gpt-oss":
        assert served[1]["message"]["reasoning_content"] == "Low."


def test_each_reply_of_gpt_oss_trains_in_its_channels_and_ends_as_a_last_one_does(tmp_path):
    messages = chat("Wind?", "West.", "Tide?", "Ebb.")
    messages[1]["reasoning_content"] = "Look up."
    samples = nbllm.tokenize(chat_model(tmp_path, "gpt-oss"), [messages]).samples
    assert [reply for sample in samples for reply in replies_of(sample)] == [
        "<|channel|>analysis<|message|>Look up.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>West.<|return|>",
        "<|channel|>final<|message|>Ebb.<|return|>",
    ]
