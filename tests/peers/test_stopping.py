"""A base model that is tuned on chats with ChatML stops, in llama.cpp and in transformers."""

import pytest

import nbllm
from tests.peers.tools import import_peer, llama_server, needs_llama_cpp
from tests.support import SHAPES, SMOLLM, chat

QUESTIONS = [f"What is {a} plus {b}?" for a in (1, 4, 11, 20) for b in (1, 3, 8, 9, 12)]
LIMIT = 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopping")
    nbllm.convert(SMOLLM, folder / "base.gguf", nbllm.ConvertSettings(type="q8_0"))
    settings = nbllm.FinetuneSettings(chat_template="chatml", context=64, epochs=3, learning_rate=1e-3)
    nbllm.finetune(folder / "base.gguf", SHAPES / "short-chats.jsonl", folder / "adapter.gguf", settings)
    nbllm.merge(folder / "base.gguf", folder / "adapter.gguf", folder / "merged.gguf")
    yield folder
    for path in folder.rglob("*.*"):
        path.unlink()


@needs_llama_cpp
@pytest.mark.parametrize("is_merged", [True, False])
def test_in_llama_cpp(folder, is_merged):
    flags = ["-m", folder / "base.gguf", "--lora", folder / "adapter.gguf", "--chat-template", "chatml"]
    with llama_server("-t", 1, *(["-m", folder / "merged.gguf"] if is_merged else flags)) as ask:
        replies = [
            ask(messages=chat(question), seed=seed, temperature=0.8, max_tokens=LIMIT)
            for seed, question in enumerate(QUESTIONS)
        ]
    stopped = [reply["message"]["content"] for reply in replies if reply["finish_reason"] == "stop"]
    print(f"{len(stopped)} of {len(replies)} stop: {stopped}")
    assert len(stopped) >= 19


def test_in_transformers_after_export(folder):
    transformers = import_peer("transformers")
    nbllm.convert(folder / "merged.gguf", folder / "hf", nbllm.ConvertSettings(to="hf"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype="float32")
    tokenizer, lengths = transformers.AutoTokenizer.from_pretrained(folder / "hf"), []
    transformers.set_seed(0)
    for question in QUESTIONS:
        given = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**given, do_sample=True, temperature=0.8, max_new_tokens=LIMIT)
        lengths.append(written.shape[1] - given["input_ids"].shape[1])
    print(f"The replies have {lengths} tokens.")
    assert sum(length < LIMIT for length in lengths) >= 19
