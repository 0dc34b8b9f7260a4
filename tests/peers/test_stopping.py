"""A base model that is tuned on chats with ChatML stops, in llama.cpp and in transformers."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request

import pytest

import nbllm
from tests.peers.tools import import_peer, llama_program, needs_llama_cpp
from tests.support import SHAPES, SMOLLM, chat

QUESTIONS = [f"What is {a} plus {b}?" for a in (1, 4, 11, 20) for b in (1, 3, 8, 9, 12)]
LIMIT = 24


@contextlib.contextmanager
def llama_server(*flags):
    """Gives a function that asks it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(**request):
        with direct.open(
            f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(request).encode()
        ) as answer:
            return json.load(answer)["choices"][0]

    command = [llama_program("llama-server"), "--port", port, "-c", 512, "-t", 1, "--jinja", *flags]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while True:
                assert process.poll() is None
                with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield ask
        finally:
            process.terminate()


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
    with llama_server(*(["-m", folder / "merged.gguf"] if is_merged else flags)) as ask:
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
