import io
import itertools

import numpy as np
import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.inference.decoder import Decoder
from nbllm.inference.generator import load_generator
from nbllm.inference.sampling import Sampler
from nbllm.models.weights import Weights
from nbllm.planning.budget import Budget
from tests.models.running import Passes
from tests.models.zoo import ZOO, random_gguf
from tests.support import HARBOUR, TINY, edited, random_adapter

PROMPT = "The keeper climbed the stairs and lit the lamp"


def generate(model=TINY, prompt=PROMPT, on_text=None, **settings):
    settings = nbllm.GenerateSettings(**{"temperature": 0, "max_tokens": 12} | settings)
    return nbllm.generate(model, prompt, settings, on_text=on_text)


@pytest.mark.parametrize("name", ZOO)
def test_the_cache_gives_the_choices_of_a_whole_pass(tmp_path, name):
    """The prompt goes in as stretches, of which the last is short."""
    model = random_gguf(tmp_path / "model.gguf", name)
    written = generate(model, micro_batch_size=16, ignore_eos=True).tokens
    tokens = np.int32([*nbllm.tokenize(model, io.StringIO(PROMPT)).tokens, *written])
    logits = Passes(read_gguf(model), [tokens], len(tokens)).logits[-12:]
    logits[:, read_gguf(model).get("tokenizer.ggml.eos_token_id", int)] = -np.inf
    assert written == logits.argmax(axis=1).tolist()


@pytest.mark.parametrize("name", ZOO)
def test_many_sequences_at_once_are_what_each_is_alone(tmp_path, name):
    """There are more prompts than slots, and they end by their end token, their limit and a full slot."""
    model, random = read_gguf(random_gguf(tmp_path / "model.gguf", name)), np.random.default_rng(0)
    prompts = [random.integers(256, size=length).tolist() for length in (5, 1, 30, 9, 17, 2, 26)]
    settings = nbllm.GenerateSettings(temperature=0, micro_batch_size=8)
    greedy, alone = Sampler(settings), load_generator(Weights(model), 32, 30, Budget(settings))
    expected = [list(itertools.islice(alone.continuation(x, greedy), min(12, 33 - len(x)))) for x in prompts]
    end = expected[0][3]
    expected = [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in expected]
    together = load_generator(Weights(model), 32, 30, Budget(settings), slots=3)
    assert together.continuations(prompts, [greedy] * len(prompts), 12, {end}) == expected


@pytest.mark.parametrize("name", ZOO)
def test_a_beginning_that_all_prompts_share_is_read_once(tmp_path, name, monkeypatch):
    model = read_gguf(random_gguf(tmp_path / "model.gguf", name))
    random = np.random.default_rng(0)
    start = random.integers(256, size=21).tolist()
    prompts = [start + random.integers(256, size=more).tolist() for more in (3, 0, 5, 1)]
    settings = nbllm.GenerateSettings(temperature=0)
    greedy = Sampler(settings)
    alone = load_generator(Weights(model), 32, 26, Budget(settings))
    expected = [list(itertools.islice(alone.continuation(x, greedy), 4)) for x in prompts]
    together = load_generator(Weights(model), 32, 26, Budget(settings), slots=3)
    positions = []
    decode = Decoder.decode

    def noting(self, program, rows, wanted):
        positions.extend(row.position for row in rows)
        return decode(self, program, rows, wanted)

    monkeypatch.setattr(Decoder, "decode", noting)
    assert together.continuations(prompts, [greedy] * 4, 4) == expected
    assert positions.count(10) == (0 if together.cache.states else 1)


def test_long_prompts_that_begin_alike_are_what_each_is_alone(small_model):
    """A slot keeps what its next prompt shares with its last, and long stretches are read by themselves."""
    model, random = read_gguf(small_model), np.random.default_rng(0)
    start = random.integers(256, size=150).tolist()
    prompts = [
        start[:cut] + random.integers(256, size=more).tolist() for cut in (150, 20) for more in (0, 3, 140)
    ]
    settings = nbllm.GenerateSettings(temperature=0)
    greedy, alone = Sampler(settings), load_generator(Weights(model), 300, 290, Budget(settings))
    expected = [list(itertools.islice(alone.continuation(x, greedy), 6)) for x in prompts]
    together = load_generator(Weights(model), 300, 290, Budget(settings), slots=2)
    assert together.continuations(prompts * 2, [greedy] * 12, 6) == expected * 2


def test_a_passage_that_neighbouring_prompts_share_is_read_once(small_model, monkeypatch):
    model = read_gguf(small_model)
    random = np.random.default_rng(0)
    passages = random.integers(256, size=(3, 140)).tolist()
    prompts = [each + random.integers(256, size=more).tolist() for each in passages for more in range(1, 6)]
    settings = nbllm.GenerateSettings(temperature=0)
    greedy = Sampler(settings)
    alone = load_generator(Weights(model), 160, 150, Budget(settings))
    expected = [list(itertools.islice(alone.continuation(x, greedy), 4)) for x in prompts]
    together = load_generator(Weights(model), 160, 150, Budget(settings), slots=4)
    starts = []
    read = Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda *given: starts.append(given[3]) or read(*given))
    assert together.continuations(prompts, [greedy] * len(prompts), 4) == expected
    assert starts.count(0) == len(passages)


def test_an_adapter_writes_as_its_merge_does(tmp_path):
    adapter = random_adapter(tmp_path / "lora.gguf", TINY, ["blk.0.attn_v.weight"], spread=0.3)
    nbllm.merge(TINY, adapter, tmp_path / "merged.gguf", nbllm.MergeSettings(type="f32"))
    assert generate(lora=adapter).tokens == generate(tmp_path / "merged.gguf").tokens != generate().tokens


def test_a_seed_repeats_a_sample():
    first, again, other = (generate(temperature=1, seed=seed).tokens for seed in (1, 1, 2))
    assert first == again != other


def test_the_pieces_come_as_they_are_written_and_end_before_a_stop():
    whole, pieces = generate().text, []
    stopped = generate(stop=whole[9:15], on_text=pieces.append)
    assert (stopped.ending, stopped.text) == ("stop", whole[: whole.index(whole[9:15])])
    assert "".join(pieces) == stopped.text
    assert len(pieces) > 1


def test_each_way_to_end(tmp_path):
    def cancel(_):
        raise nbllm.Cancel

    whole = generate()
    ends_early = edited(TINY, tmp_path / "m.gguf", {"tokenizer.ggml.eos_token_id": whole.tokens[0]})
    results = [
        whole,
        generate(ends_early),
        generate(context=whole.prompt_tokens + 2),
        generate(on_text=cancel),
    ]
    endings = [(each.ending, len(each.tokens)) for each in results]
    assert endings == [("length", 12), ("end", 1), ("context", 3), ("cancelled", 1)]
    with pytest.raises(nbllm.NbllmError, match="context is 4"):
        generate(context=4)


def test_a_chat_goes_through_the_template(chat_model):
    rendered = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    chat, plain = generate(chat_model, "Hi", system_prompt="Be brief."), generate(chat_model, rendered)
    assert (chat.prompt_tokens, chat.tokens) == (plain.prompt_tokens, plain.tokens)
    with pytest.raises(nbllm.NbllmError, match="no chat template"):
        generate(chat=True)


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT + " at sunset", "The keeper slept", "Fog"])
def test_a_restored_cache_changes_nothing_but_the_work(tmp_path, prompt):
    assert generate(prompt_cache=tmp_path / "cache").cached_tokens == 0
    restored = generate(prompt=prompt, prompt_cache=tmp_path / "cache")
    assert restored.tokens == generate(prompt=prompt).tokens
    assert (restored.cached_tokens > 0) == (prompt != "Fog")


@pytest.mark.parametrize(
    ("prompt", "is_used"), [(PROMPT, True), (PROMPT + " at sunset", True), (PROMPT[:-5], False)]
)
def test_a_recurrent_state_serves_the_same_prompt_or_a_longer_one(tmp_path, prompt, is_used):
    model = random_gguf(tmp_path / "model.gguf", "qwen35")
    first, restored = (generate(model, each, prompt_cache=tmp_path / "cache") for each in (PROMPT, prompt))
    assert restored.tokens == generate(model, prompt).tokens
    assert restored.cached_tokens == (first.prompt_tokens - 1) * is_used


def test_a_recurrent_state_is_cleared_between_prompts(tmp_path):
    model = random_gguf(tmp_path / "model.gguf", "qwen35")
    generator = load_generator(Weights(read_gguf(model)), 30, 2, Budget(nbllm.GenerateSettings()))
    greedy = Sampler(nbllm.GenerateSettings(temperature=0), ())
    first, second = (list(itertools.islice(generator.continuation([5, 6], greedy), 20)) for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda raw: raw[: len(raw) // 2], "truncated"),
        (lambda raw: raw[:-500] + bytes(500), "damaged"),
        (lambda raw: b"nsgg" + raw[4:], "llama.cpp's"),
        (lambda raw: TINY.read_bytes(), "not an nbllm prompt cache"),
        (lambda raw: HARBOUR.read_bytes(), "not a"),
    ],
)
def test_a_bad_cache_is_named_and_left_alone(tmp_path, spoil, cause):
    generate(prompt_cache=(path := tmp_path / "cache"))
    path.write_bytes(spoilt := spoil(path.read_bytes()))
    with pytest.raises(nbllm.NbllmError, match=cause):
        generate(prompt_cache=path)
    assert path.read_bytes() == spoilt


def test_a_cache_serves_only_its_own_model_and_adapters(tmp_path, small_model):
    generate(prompt_cache=(path := tmp_path / "cache"))
    adapter = random_adapter(tmp_path / "lora.gguf", TINY, ["blk.0.attn_v.weight"])
    for other in ({"model": small_model}, {"lora": adapter}):
        with pytest.raises(nbllm.NbllmError, match="belongs to another model"):
            generate(prompt_cache=path, **other)
