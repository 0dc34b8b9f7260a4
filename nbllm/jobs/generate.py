"""Lets a model continue a prompt."""

import io
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

from nbllm import custody, host
from nbllm.datasets.pack.preparation import model_length, note_long_context
from nbllm.datasets.read.sources import opened
from nbllm.errors import Cancel, NbllmError
from nbllm.evaluation.candidates import Candidate, open_candidates
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_output
from nbllm.formats.snapshot import content_digest, digest
from nbllm.inference.answering import write_replies
from nbllm.inference.generator import load_generator
from nbllm.inference.prompt_cache import PromptCache
from nbllm.inference.prompts import as_chat, prompt_tokens, turns_for
from nbllm.inference.sampling import samplers_for
from nbllm.inference.streaming import TextStream
from nbllm.models.body import Body
from nbllm.models.weights import Weights, note_widened_types
from nbllm.settings import GenerateSettings, PathLike, TextSettings, TextSource
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT
from nbllm.text.pieces import is_far_too_long
from nbllm.text.reading import expand_escapes
from nbllm.text.tokenizer import Tokenizer

Ending = Literal["end", "stop", "length", "context", "cancelled"]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | TextSource | Messages
OnText: TypeAlias = Callable[[str], object]


@dataclass(frozen=True, kw_only=True)
class GenerateResult:
    #: The continuation alone. The text leaves out control tokens and any stop string.
    text: str
    tokens: list[int]
    #: The model's end token came, or a stop string; `max_tokens` were written; or the context was full.
    ending: Ending
    prompt_tokens: int
    #: Those of the prompt's tokens that came from the prompt cache.
    cached_tokens: int
    prompt_tokens_per_s: float
    #: After the first token, which comes with the prompt. 0 if there was no second.
    tokens_per_s: float
    peak_memory_mib: float
    model: str = ""
    #: What each model of `compare` wrote for the same prompt.
    comparisons: tuple["GenerateResult", ...] = ()


def _read(prompt: str | TextSource, settings: GenerateSettings) -> str:
    reading = TextSettings(encoding=settings.encoding, data_format="text")
    with opened(io.StringIO(prompt) if isinstance(prompt, str) else prompt, reading) as files:
        if len(files) > 1:
            raise NbllmError(f"{prompt} is a folder, and a prompt is one text.")
        text = "".join(files[0].chunks(keep_final_newline=False))
    return expand_escapes(text, "The prompt") if settings.escape else text


def _room(model: ModelFile, prompt: int, settings: GenerateSettings) -> int:
    """The most tokens that can be written. The last of them takes no place in the context."""
    context = settings.context or model_length(model)
    if prompt > context:
        raise NbllmError(f"The prompt has {prompt:,} tokens, and the context is {context:,}. Shorten it.")
    room = context - prompt + 1
    if settings.max_tokens != -1:
        return min(room, settings.max_tokens)
    return min(room, LONGEST_DEFAULT_CONTEXT) if settings.context is None else room


def _identity(weights: Weights, context: int) -> str:
    """Of all that the keys and values depend on. With LongRoPE, the context changes some constants."""
    constants = list(Body(weights, 1, context).blocks.constants)
    return digest(content_digest(weights.model), weights.tuning.adapter_digests(), constants)


@overload
def generate(
    model: PathLike,
    prompt: Prompt,
    settings: GenerateSettings | None = None,
    *,
    on_text: OnText | None = None,
) -> GenerateResult: ...


@overload
def generate(
    model: PathLike, prompt: list[str] | list[Messages], settings: GenerateSettings | None = None
) -> list[GenerateResult]: ...


@custody.job()
def generate(
    model: PathLike, prompt: Any, settings: GenerateSettings | None = None, *, on_text: OnText | None = None
) -> GenerateResult | list[GenerateResult]:
    """Continues `prompt`, which is the text itself, a `pathlib.Path` or a stream; or replies to messages.

    A list of texts or of chats is answered in batches, and gives a list of results. For one prompt,
    `on_text` gets each new piece of the text, and may raise `Cancel` to end it there.
    """
    settings = settings or GenerateSettings()
    is_many = isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], Mapping))
    if is_many and (settings.prompt_cache or on_text):
        raise NbllmError("A prompt cache and on_text are for one prompt, and not for a list of them.")
    if settings.prompt_cache:
        check_output(Path(settings.prompt_cache), [model, None if isinstance(prompt, str) else prompt])
    asked = [
        x if isinstance(x, list | tuple) else _read(x, settings) for x in (prompt if is_many else [prompt])
    ]
    given, *others = open_candidates(model, settings, pairs_tokens=False)
    results = (
        _continue_all(given, asked, settings) if is_many else [_continue(given, asked[0], settings, on_text)]
    )
    for other in others:
        compared = _continue_all(other, asked, settings)
        results = [
            replace(x, comparisons=(*x.comparisons, y)) for x, y in zip(results, compared, strict=True)
        ]
    return results if is_many else results[0]


def _tokens(
    asked: str | Messages, model: Candidate, tokenizer: Tokenizer, settings: GenerateSettings
) -> list[int]:
    if isinstance(asked, str) and not settings.is_chat:
        text = asked
        parse_special = settings.parse_special
    elif (
        chat := as_chat(turns_for(asked, settings.system_prompt), model.served, tokenizer, settings)
    ) is None:
        raise model.file.error("it has no chat template. Leave out --chat, or give --chat-template.")
    else:
        text = chat
        parse_special = True
    if is_far_too_long(
        tokenizer, text, context := settings.context or model_length(model.file), parse_special
    ):
        raise NbllmError(
            f"The prompt has {len(text):,} characters, and the context is {context:,} tokens. Shorten it."
        )
    return prompt_tokens(text, tokenizer, parse_special)


def _taken(
    continuation: Iterable[int],
    tokenizer: Tokenizer,
    settings: GenerateSettings,
    on_text: OnText | None = None,
) -> dict[str, Any]:
    """Up to an end marker or a stop string: the result's text, tokens and ending."""
    tokens = list[int]()
    stream = TextStream(settings.stop, on_text)
    ending: Ending = "cancelled"
    with suppress(Cancel):
        for token in continuation:
            tokens.append(token)
            stream.add(tokenizer.spell_text(token))
            if token in tokenizer.end_ids or stream.is_stopped:
                break
        stream.add(b"", is_last=True)
        ending = "length" if len(tokens) == settings.max_tokens else "context"
        ending = "stop" if stream.is_stopped else "end" if tokens[-1] in tokenizer.end_ids else ending
    return {"text": stream.text, "tokens": tokens, "ending": ending}


def _continue_all(
    model: Candidate, asked: Sequence[str | Messages], settings: GenerateSettings
) -> list[GenerateResult]:
    """Prompts are read while others are answered, so both speeds are those of the whole batch."""
    tokenizer = Tokenizer(model.file)
    started = time.perf_counter()
    prompts = [_tokens(each, model, tokenizer, settings) for each in asked]
    rooms = [_room(model.file, len(prompt), settings) for prompt in prompts]
    samplers = samplers_for(settings, len(prompts), tokenizer)
    written = write_replies(model, prompts, max(rooms, default=1), tokenizer, settings, samplers)
    seconds = time.perf_counter() - started
    reading, writing = (sum(map(len, each)) / seconds for each in (prompts, written))
    return [
        GenerateResult(
            **_taken(tokens[:room], tokenizer, settings),
            prompt_tokens=len(prompt),
            cached_tokens=0,
            prompt_tokens_per_s=reading,
            tokens_per_s=writing,
            peak_memory_mib=host.peak_memory() / 2**20,
            model=model.name,
        )
        for prompt, tokens, room in zip(prompts, written, rooms, strict=True)
    ]


def _continue(
    model: Candidate, asked: str | Messages, settings: GenerateSettings, on_text: OnText | None
) -> GenerateResult:
    file = model.file
    weights = Weights(model.file, model.tuning)
    tokenizer = Tokenizer(model.file)
    given = _tokens(asked, model, tokenizer, settings)
    room = _room(file, len(given), settings)
    note_long_context(file, context := len(given) + room - 1)
    note_widened_types(file)

    cache_path = settings.prompt_cache
    cache = PromptCache(Path(cache_path), _identity(weights, context)) if cache_path else None
    cached = cache.usable_for(given) if cache else 0
    generator = load_generator(weights, context, len(given) - cached, settings)
    if cache:
        cache.restore(generator.program, generator.cache, cached)

    def save() -> None:
        if cache:
            cache.save(generator.program, generator.cache, generator.tokens)

    # A recurrent state cannot be wound back, so it is saved where the same prompt would need it.
    saves_early = bool(cache and generator.cache.states)
    (sampler,) = samplers_for(settings, 1, tokenizer)
    continuation = generator.continuation(given, sampler, cached, save if saves_early else None)
    taken = _taken(itertools.islice(continuation, room), tokenizer, settings, on_text)
    if not saves_early:
        save()
    first, *later = generator.seconds
    return GenerateResult(
        **taken,
        prompt_tokens=len(given),
        cached_tokens=cached,
        prompt_tokens_per_s=(len(given) - cached) / first,
        tokens_per_s=len(later) / sum(later) if later else 0.0,
        peak_memory_mib=host.peak_memory() / 2**20,
        model=model.name,
    )
