"""A model that stays in memory."""

import os
import shutil
from collections import Counter
from dataclasses import replace

import pytest

import nbllm
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.formats.mapped import MappedFile
from nbllm.planning.budget import Budget
from nbllm.runtime.program import Program
from nbllm.text.tokenizer import Tokenizer
from tests.models.zoo import random_gguf
from tests.support import HARBOUR, TINY, chat, random_adapter

GREEDY = nbllm.GenerateSettings(temperature=0, max_tokens=4)
TEXT = HARBOUR.read_text("utf-8")


@pytest.fixture
def counts(monkeypatch):
    """How often a file is mapped, a program is planned, a tokenizer is built and a template is opened."""
    found = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counting(*arguments, **options):
            found[owner.__name__] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counting)

    count(Budget, "choose")
    for owner in (MappedFile, Program, Tokenizer, ChatTemplate):
        count(owner, "__init__")
    return found


def test_a_hundred_calls_read_the_file_and_plan_once(counts):
    model = nbllm.load(TINY)
    prompts = [TEXT[7 * at : 10 * at + 1] for at in range(100)]
    written = [nbllm.generate(model, prompt, GREEDY).tokens for prompt in prompts]
    assert counts == {"MappedFile": 1, "Budget": 1, "Program": 1, "Tokenizer": 1}
    assert written[::11] == [nbllm.generate(TINY, prompt, GREEDY).tokens for prompt in prompts[::11]]


def test_a_chat_opens_its_template_once_and_reads_only_what_is_new(chat_model, counts):
    model = nbllm.load(chat_model)
    first = nbllm.generate(model, chat("Hello?"), GREEDY)
    second = nbllm.generate(model, chat("Hello?", "Yes.", "And?"), GREEDY)
    assert (counts["ChatTemplate"], first.cached_tokens) == (1, 0)
    assert second.cached_tokens >= first.prompt_tokens
    assert second.tokens == nbllm.generate(chat_model, chat("Hello?", "Yes.", "And?"), GREEDY).tokens


def test_other_devices_or_a_longer_text_get_a_new_plan(counts, monkeypatch):
    monkeypatch.setattr("nbllm.inference.loaded.RESIDENT_CONTEXT", 16)
    model = nbllm.load(TINY)
    nbllm.generate(model, "The", GREEDY)
    assert nbllm.generate(model, TEXT[:200], GREEDY).tokens
    nbllm.generate(model, "The", GREEDY)
    assert counts["Program"] == 2
    nbllm.generate(model, "The", replace(GREEDY, threads=3))
    assert counts["Program"] == 3


@pytest.mark.parametrize("architecture", ["qwen35", "gemma3", "phi3"])
def test_an_earlier_call_leaves_nothing_behind(tmp_path, architecture):
    path = random_gguf(tmp_path / "model.gguf", architecture)
    model = nbllm.load(path)
    for prompt in (TEXT[:40], TEXT[:20] + "xyz", "A", TEXT[:40]):
        assert nbllm.generate(model, prompt, GREEDY).tokens == nbllm.generate(path, prompt, GREEDY).tokens


def test_every_job_takes_it_in_place_of_the_path_and_its_adapter(tmp_path, counts):
    adapter = random_adapter(tmp_path / "lora.gguf", TINY, ["blk.0.ffn_down.weight"], spread=0.3)
    rows = [{"prompt": "The keeper", "completion": " climbed"}]
    tasks = [{"question": "The keeper", "choices": ["climbed", "zzz"], "answer": 0}]

    def results(model, **lora):
        writing = replace(GREEDY, stop="e", max_tokens=32, **lora)
        nbllm.generate_replies(model, rows, tmp_path / "replies.jsonl", writing)
        return [
            nbllm.perplexity(
                model, HARBOUR, nbllm.PerplexitySettings(context=64, chunks=2, **lora)
            ).perplexity,
            nbllm.evaluate(model, rows, nbllm.EvaluateSettings(**lora)).wrong,
            nbllm.choice_accuracy(model, tasks, nbllm.ChoiceSettings(**lora)).chosen,
            [each.tokens for each in nbllm.generate(model, ["The", "A gale"], writing)],
            (tmp_path / "replies.jsonl").read_text(),
        ]

    assert results(nbllm.load(TINY, lora=adapter)) == results(TINY, lora=adapter) != results(TINY)


def test_a_setting_that_would_change_it_is_refused():
    with pytest.raises(nbllm.NbllmError, match=r"lora cannot change .* Give it to nbllm\.load"):
        nbllm.generate(nbllm.load(TINY), "The", replace(GREEDY, lora="other.gguf"))


def test_its_file_is_not_overwritten(tmp_path):
    path = shutil.copy(TINY, tmp_path / "model.gguf")
    with pytest.raises(nbllm.NbllmError, match="would overwrite"):
        nbllm.perplexity(nbllm.load(path), HARBOUR, nbllm.PerplexitySettings(token_losses=path))
    with pytest.raises(nbllm.NbllmError, match="would overwrite"):
        nbllm.generate(nbllm.load(path), "The", replace(GREEDY, prompt_cache=path))


@pytest.mark.skipif(os.name != "posix", reason="Windows lets nobody change a mapped file")
def test_a_file_that_changes_between_calls_is_named(tmp_path):
    model = nbllm.load(path := shutil.copy(TINY, tmp_path / "model.gguf"))
    nbllm.generate(model, "The", GREEDY)
    os.truncate(path, 1000)
    with pytest.raises(nbllm.NbllmError, match=r"model\.gguf was changed"):
        nbllm.generate(model, "The", GREEDY)
