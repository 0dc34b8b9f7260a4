"""Lets a model continue a prompt."""

import functools
import io
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, overload

from nbllm import file_guards, host
from nbllm.datasets.pack.preparation import model_length, note_long_context
from nbllm.datasets.read.sources import opened
from nbllm.errors import Cancel, NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_output
from nbllm.formats.snapshot import digest
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.opening import Model, open_models
from nbllm.inference.prompt_cache import PromptCache
from nbllm.inference.prompts import as_chat, prompt_tokens, turns_for
from nbllm.inference.sampling import Recorder, samplers_for
from nbllm.inference.streaming import TextStream
from nbllm.models.body import Body
from nbllm.models.weights import note_widened_types
from nbllm.settings import GenerateSettings, TextSettings, TextSource
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT
from nbllm.text.pieces import is_far_too_long
from nbllm.text.reading import expand_escapes
from nbllm.text.tokenizer import Tokenizer

Ending = Literal["end", "stop", "length", "context", "cancelled"]
type Messages = Sequence[Mapping[str, Any]]
type Prompt = str | TextSource | Messages
type OnText = Callable[[str], object]


@dataclass(frozen=True, kw_only=True)
class GenerateResult:
    #: The continuation alone. The text leaves out control tokens and any stop string.
    text: str
    tokens: list[int]
    #: The model's end token came, or a stop string; `max_tokens` were written; or the context was full.
    ending: Ending
    #: The probability that the model gave to those tokens, before any sampling setting.
    confidence: float | None = None
    prompt_tokens: int
    #: The prompt's tokens that came from the prompt cache, or from a loaded model's last call.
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


def _identity(model: LoadedModel, context: int) -> str:
    """Digests all that the keys and values depend on. With LongRoPE, the context changes some constants."""
    constants = list(Body(model.new_weights(), 1, context).blocks.constants)
    return digest(model.file_digest, model.tuning.adapter_digests(), constants)


@overload
def generate(
    model: Model,
    prompt: Prompt,
    settings: GenerateSettings | None = None,
    *,
    on_text: OnText | None = None,
) -> GenerateResult: ...


@overload
def generate(
    model: Model, prompt: list[str] | list[Messages], settings: GenerateSettings | None = None
) -> list[GenerateResult]: ...


@file_guards.job()
def generate(
    model: Model, prompt: Any, settings: GenerateSettings | None = None, *, on_text: OnText | None = None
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
        paths = model.paths if isinstance(model, LoadedModel) else [model]
        check_output(Path(settings.prompt_cache), [*paths, None if isinstance(prompt, str) else prompt])
    asked = [
        x if isinstance(x, list | tuple) else _read(x, settings) for x in (prompt if is_many else [prompt])
    ]
    given, *others = open_models(model, settings, pairs_tokens=False)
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
    asked: Sequence[str | Messages], model: LoadedModel, settings: GenerateSettings
) -> list[list[int]]:
    context = settings.context or model_length(model.file)

    def encoded(text: str | None, parse_special: bool) -> list[int]:
        if text is None:
            raise model.file.error("it has no chat template. Leave out --chat, or give --chat-template.")
        if is_far_too_long(model.tokenizer, text, context, parse_special):
            raise NbllmError(
                f"The prompt has {len(text):,} characters, and the context is {context:,} tokens. Shorten it."
            )
        return prompt_tokens(text, model.tokenizer, parse_special)

    with ExitStack() as stack:
        template = functools.cache(lambda: stack.enter_context(model.chat_template(settings)))
        return [
            encoded(each, settings.parse_special)
            if isinstance(each, str) and not settings.is_chat
            else encoded(as_chat(turns_for(each, settings.system_prompt), template()), parse_special=True)
            for each in asked
        ]


def _taken(
    continuation: Iterable[int],
    recorder: Recorder,
    tokenizer: Tokenizer,
    settings: GenerateSettings,
    on_text: OnText | None = None,
) -> dict[str, Any]:
    """Takes tokens up to an end marker or a stop string. Gives those fields of the result."""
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
    confidence = recorder.confidence(stop=len(tokens))
    return {"text": stream.text, "tokens": tokens, "ending": ending, "confidence": confidence}


def _continue_all(
    model: LoadedModel, asked: Sequence[str | Messages], settings: GenerateSettings
) -> list[GenerateResult]:
    """Prompts are read while others are answered, so both speeds are those of the whole batch."""
    tokenizer = model.tokenizer
    started = time.perf_counter()
    prompts = _tokens(asked, model, settings)
    rooms = [_room(model.file, len(prompt), settings) for prompt in prompts]
    samplers = list(map(Recorder, samplers_for(settings, len(prompts), tokenizer)))
    written = model.write_replies(prompts, max(rooms, default=1), samplers)
    seconds = time.perf_counter() - started
    reading, writing = (sum(map(len, each)) / seconds for each in (prompts, written))
    return [
        GenerateResult(
            **_taken(tokens[:room], sampler, tokenizer, settings),
            prompt_tokens=len(prompt),
            cached_tokens=0,
            prompt_tokens_per_s=reading,
            tokens_per_s=writing,
            peak_memory_mib=host.peak_memory() / 2**20,
            model=model.name,
        )
        for prompt, tokens, room, sampler in zip(prompts, written, rooms, samplers, strict=True)
    ]


def _continue(
    model: LoadedModel, asked: str | Messages, settings: GenerateSettings, on_text: OnText | None
) -> GenerateResult:
    file = model.file
    tokenizer = model.tokenizer
    (given,) = _tokens([asked], model, settings)
    room = _room(file, len(given), settings)
    note_long_context(file, context := len(given) + room - 1)
    note_widened_types(file)

    cache_path = settings.prompt_cache
    cache = PromptCache(Path(cache_path), _identity(model, context)) if cache_path else None
    cached = cache.usable_for(given) if cache else 0
    with model.generator(context, len(given) - cached) as generator:

        def save() -> None:
            if cache:
                cache.save(generator.program, generator.cache, generator.tokens)

        if cache:
            cache.restore(generator.program, generator.cache, cached)
        else:
            cached = generator.usable_for(given)
        # A recurrent state cannot be wound back, so it is saved where the same prompt would need it.
        saves_early = bool(cache and generator.cache.states)
        sampler = Recorder(*samplers_for(settings, 1, tokenizer))
        continuation = generator.continuation(given, sampler, cached, save if saves_early else None)
        taken = _taken(itertools.islice(continuation, room), sampler, tokenizer, settings, on_text)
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
