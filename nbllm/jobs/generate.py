"""Lets a model continue a prompt."""

import io
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from nbllm import host
from nbllm.datasets.preparation import model_length, note_long_context
from nbllm.datasets.sources import opened
from nbllm.errors import Cancel, NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_output
from nbllm.formats.snapshot import content_digest, digest
from nbllm.generation.generator import load_generator
from nbllm.generation.prompt_cache import PromptCache
from nbllm.generation.prompts import as_chat, prompt_tokens, turns_for
from nbllm.generation.sampling import Sampler
from nbllm.generation.streaming import TextStream
from nbllm.models.body import Body
from nbllm.models.loading import open_adapters, open_model
from nbllm.models.lora import chat_format_of
from nbllm.models.weights import Tuning, Weights, note_widened_types
from nbllm.settings import GenerateSettings, PathLike, TextSettings, TextSource
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT
from nbllm.text.reading import expand_escapes
from nbllm.text.tokenizer import Tokenizer

Ending = Literal["end", "stop", "length", "context", "cancelled"]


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


def generate(
    model: PathLike,
    prompt: str | TextSource | Sequence[Mapping[str, Any]],
    settings: GenerateSettings | None = None,
    *,
    on_text: Callable[[str], object] | None = None,
) -> GenerateResult:
    """Continues `prompt`, which is the text itself, a `pathlib.Path` or a stream; or replies to messages.

    `on_text` gets each new piece of the text, and may raise `Cancel` to end it there.
    """
    settings, cache_path = settings or GenerateSettings(), settings and settings.prompt_cache
    if cache_path:
        check_output(Path(cache_path), [model, None if isinstance(prompt, str) else prompt])
    is_messages = isinstance(prompt, Sequence) and not isinstance(prompt, str)
    asked = cast(Any, prompt) if is_messages else _read(cast(TextSource, prompt), settings)
    file = open_model(model, settings.offline)
    weights = Weights(file, Tuning(open_adapters(file, settings.lora)))
    tokenizer = Tokenizer(file)
    is_chat = settings.is_chat or is_messages
    if is_chat:
        served = chat_format_of(weights.tuning.adapters).applied_to(file)
        if (asked := as_chat(turns_for(asked, settings.system_prompt), served, tokenizer, settings)) is None:
            raise file.error("it has no chat template. Leave out --chat, or give --chat-template.")
    given = prompt_tokens(asked, tokenizer, settings.parse_special or is_chat)
    room = _room(file, len(given), settings)
    note_long_context(file, context := len(given) + room - 1)
    note_widened_types(file)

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
    sampler = Sampler(settings, tokenizer.end_ids if settings.ignore_eos else ())
    tokens, stream = list[int](), TextStream(settings.stop, on_text)
    ending: Ending = "cancelled"
    continuation = generator.continuation(given, sampler, cached, save if saves_early else None)
    with suppress(Cancel):
        for token in itertools.islice(continuation, room):
            tokens.append(token)
            stream.add(tokenizer.spell_text(token))
            if token in tokenizer.end_ids or stream.is_stopped:
                break
        stream.add(b"", is_last=True)
        ending = "length" if len(tokens) == settings.max_tokens else "context"
        ending = "stop" if stream.is_stopped else "end" if tokens[-1] in tokenizer.end_ids else ending
    if not saves_early:
        save()
    first, *later = generator.seconds
    return GenerateResult(
        text=stream.text,
        tokens=tokens,
        ending=ending,
        prompt_tokens=len(given),
        cached_tokens=cached,
        prompt_tokens_per_s=(len(given) - cached) / first,
        tokens_per_s=len(later) / sum(later) if later else 0.0,
        peak_memory_mib=host.peak_memory() / 2**20,
    )
