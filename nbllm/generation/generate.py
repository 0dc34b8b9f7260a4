"""A whole job of generation: from a prompt to its continuation."""

import io
import itertools
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal

from nbllm import host
from nbllm.datasets.records import RecordError
from nbllm.datasets.sources import opened
from nbllm.datasets.template import ChatTemplate
from nbllm.errors import Cancel, NbllmError
from nbllm.evaluation.preparation import model_length, note_long_context, note_widened_types
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_output
from nbllm.formats.snapshot import content_digest, digest
from nbllm.generation.prompt_cache import PromptCache
from nbllm.generation.sampling import Sampler
from nbllm.generation.streaming import TextStream
from nbllm.generation.writer import Writer
from nbllm.models.loading import open_adapters, open_model
from nbllm.models.network import Network
from nbllm.models.weights import Tuning
from nbllm.settings import GenerateSettings, PathLike, ReadingSettings, TextSettings, TextSource
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT
from nbllm.text.reading import expand_escapes
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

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
    reading = TextSettings(encoding=settings.encoding)
    with opened(io.StringIO(prompt) if isinstance(prompt, str) else prompt, reading) as files:
        if len(files) > 1:
            raise NbllmError(f"{prompt} is a folder, and a prompt is one text.")
        text = "".join(files[0].chunks(keep_final_newline=False))
    return expand_escapes(text, "The prompt") if settings.escape else text


def as_chat(
    text: str, model: ModelFile, tokenizer: Tokenizer, settings: ReadingSettings, system: str | None = None
) -> str | None:
    """`text` as a user's turn that awaits a reply. None if there is no template."""
    turns = [
        {"role": role, "content": x} for role, x in (("system", system), ("user", text)) if x is not None
    ]
    with closing(ChatTemplate(model, tokenizer, settings, date.today())) as template:
        try:
            return template.render(turns, None, prompt=True) if template.exists else None
        except RecordError as error:
            raise NbllmError(f"The prompt cannot be used: {error}.") from None


def prompt_tokens(text: str, tokenizer: Tokenizer, parse_special: bool) -> list[int]:
    try:
        tokens: list[int] = tokenizer.encode(text, parse_special).tolist()
    except UnicodeError:
        raise NbllmError("The prompt is not valid UTF-8.") from None
    first = tokenizer.bos if tokens else tokenizer.named_id("bos")
    if first is None and not tokens:
        raise NbllmError("The prompt is empty, and this model has no token to begin a text with.")
    return tokens if first is None or tokens[:1] == [first] else [first, *tokens]


def _room(model: ModelFile, prompt: int, settings: GenerateSettings) -> int:
    """The most tokens that can be written. The last of them takes no place in the context."""
    context = settings.context or model_length(model)
    if prompt > context:
        raise NbllmError(f"The prompt has {prompt:,} tokens, and the context is {context:,}. Shorten it.")
    room = context - prompt + 1
    if settings.max_tokens != -1:
        return min(room, settings.max_tokens)
    return min(room, LONGEST_DEFAULT_CONTEXT) if settings.context is None else room


def _identity(model: ModelFile, tuning: Tuning, context: int) -> str:
    """Of all that the keys and values depend on. With LongRoPE, the context changes some constants."""
    adapters = [(content_digest(x.file), [pair.scale for pair in x.pairs.values()]) for x in tuning.adapters]
    return digest(content_digest(model), adapters, list(Network(model, 1, tuning, context).constants))


def generate(
    model: PathLike,
    prompt: str | TextSource,
    settings: GenerateSettings | None = None,
    *,
    on_text: Callable[[str], object] | None = None,
) -> GenerateResult:
    """Continues `prompt`, which is the text itself, a `pathlib.Path` or a stream.

    `on_text` gets each new piece of the text, and may raise `Cancel` to end it there.
    """
    settings, cache_path = settings or GenerateSettings(), settings and settings.prompt_cache
    if cache_path:
        check_output(Path(cache_path), [model, None if isinstance(prompt, str) else prompt])
    text, file = _read(prompt, settings), open_model(model, settings.offline)
    tuning, tokenizer = Tuning(open_adapters(file, settings.lora)), Tokenizer(file)
    if settings.is_chat:
        if (chat := as_chat(text, file, tokenizer, settings, settings.system_prompt)) is None:
            raise file.error("it has no chat template. Leave out --chat, or give --chat-template.")
        text = chat
    given = prompt_tokens(text, tokenizer, settings.parse_special or settings.is_chat)
    room = _room(file, len(given), settings)
    note_long_context(file, context := len(given) + room - 1)
    note_widened_types(file)

    cache = PromptCache(Path(cache_path), _identity(file, tuning, context)) if cache_path else None
    cached = cache.usable_for(given) if cache else 0
    writer = Writer(file, tuning, context, len(given) - cached, settings)
    if cache:
        cache.restore(writer.program, writer.cache, cached)

    def save() -> None:
        if cache:
            cache.save(writer.program, writer.cache, writer.tokens)

    # A recurrent state cannot be wound back, so it is saved where the same prompt would need it.
    saves_early = bool(cache and writer.cache.states)
    sampler = Sampler(settings, tokenizer.end_ids if settings.ignore_eos else ())
    tokens, stream = list[int](), TextStream(settings.stop, on_text)
    ending: Ending = "cancelled"
    with suppress(Cancel):
        for token in itertools.islice(
            writer.continuation(given, sampler, cached, save if saves_early else None), room
        ):
            tokens.append(token)
            stream.add(tokenizer.spell_text(token))
            if token in tokenizer.end_ids or stream.is_stopped:
                break
        stream.add(b"", is_last=True)
        ending = "length" if len(tokens) == settings.max_tokens else "context"
        ending = "stop" if stream.is_stopped else "end" if tokens[-1] in tokenizer.end_ids else ending
    if not saves_early:
        save()
    first, *later = writer.seconds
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
