"""Answers every row of a file of prompts, and writes the answers as records to train on."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from nbllm import file_guards
from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.preparation import model_length, questions_in
from nbllm.datasets.read.files import name_of
from nbllm.datasets.read.sources import listed, opened
from nbllm.errors import SettingError
from nbllm.formats.output import claim_outputs, unused_sibling, write_json_lines
from nbllm.inference.kept_replies import KeptReplies
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.opening import Model, open_models
from nbllm.inference.sampling import samplers_for
from nbllm.inference.streaming import TextStream
from nbllm.progress import OnProgress
from nbllm.settings import DataSource, GenerateSettings, PathLike, TextSettings
from nbllm.settings.base import options_of
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FIRST_ROUND_TOKENS = 256
#: The settings that change which token is drawn.
_SAMPLING = [
    "ignore_eos",
    *(name for name, x in options_of(GenerateSettings).items() if x.heading == "Sampling"),
]


@dataclass(frozen=True, kw_only=True)
class WrittenReplies:
    output: str
    #: The replies in `output`, all of which have ended.
    count: int
    #: The replies that reached `max_tokens` or the end of the context, and the file that has them instead.
    cut_short: int
    cut_short_output: str | None
    #: The tokens that were written, over all the time in the model.
    tokens_per_s: float
    #: With `compare`: a table of the prompts and each model's replies, whose first row has the titles.
    side_by_side: list[list[str]]


class _PromptSettings(TextSettings):
    @property
    def asks_for(self) -> str:
        return "next reply"


def _record(question: Question, reply: str | None, has_template: bool) -> dict[str, Any]:
    """Nothing in the record trains if it has no reply."""
    if not has_template:
        system = {"system": question.messages[0]["content"]} if len(question.messages) > 1 else {}
        return system | {"prompt": question.text} | ({} if reply is None else {"completion": reply})
    messages = list(question.messages)
    for turn in messages:  # the prompt's own replies were not asked for
        if turn["role"] == "assistant":
            turn["weight"] = 0
    if reply is not None:
        messages.append({"role": "assistant", "content": reply})
    return {"messages": messages} | ({"tools": question.tools} if question.tools else {})


def _reply(
    question: Question, tokens: Sequence[int], tokenizer: Tokenizer, settings: GenerateSettings
) -> tuple[str, bool]:
    """Gives a reply's text, and whether it has ended with an end marker or a stop string."""
    stream = TextStream(settings.stop)
    stream.add(question.answer_in(tokens, tokenizer).encode(), is_last=True)
    return stream.text, stream.is_stopped or tokens[-1] in tokenizer.end_ids


def _write_to_the_end(
    model: LoadedModel,
    questions: Sequence[Question],
    settings: GenerateSettings,
    kept: KeptReplies,
    on_progress: OnProgress | None,
) -> tuple[list[list[int]], int]:
    """The replies, and the number of tokens that the model wrote for them.

    Room for the longest possible reply would leave few sequences in a batch. So all begin with little room,
    and those that have not ended go on in further rounds, each with more.
    """
    tokenizer = model.tokenizer
    context = settings.context or model_length(model.file)
    limit = settings.max_tokens
    if limit == -1:
        limit = LONGEST_DEFAULT_CONTEXT if settings.context is None else context
    rooms = [min(limit, context - len(question.prompt) + 1) for question in questions]
    sampling = [getattr(settings, name) for name in _SAMPLING]
    written = [list[int]() for _ in questions]
    waiting = list(range(len(questions)))
    length = streams = tokens_written = 0
    while waiting and length < limit:
        more = min(limit, max(FIRST_ROUND_TOKENS, 4 * length)) - length
        if length:
            log.info("%s replies go on beyond %s tokens.", f"{len(waiting):,}", f"{length:,}")
        prompts = [questions[number].prompt + written[number] for number in waiting]
        # Each round has random streams of its own, so a kept reply needs no sampler's state.
        samplers = samplers_for(settings, streams + len(prompts), tokenizer)[streams:]
        found = model.write_replies(prompts, more, samplers, on_progress, length > 0, kept, sampling)
        for number, tokens in zip(waiting, found, strict=True):
            written[number] = (written[number] + tokens)[: rooms[number]]
            tokens_written += len(tokens)
        length += more
        streams += len(prompts)
        waiting = [
            number
            for number in waiting
            if len(written[number]) < rooms[number]
            and not _reply(questions[number], written[number], tokenizer, settings)[1]
        ]
    return written, tokens_written


def _replies_by_origin(
    model: LoadedModel,
    questions: Sequence[Question],
    settings: GenerateSettings,
    kept: KeptReplies,
    on_progress: OnProgress | None,
) -> dict[str, str]:
    log.info("Asking %s too.", model.name)
    written, _ = _write_to_the_end(model, questions, settings, kept, on_progress)
    pairs = zip(questions, written, strict=True)
    return {each.origin: _reply(each, tokens, model.tokenizer, settings)[0] for each, tokens in pairs}


def _set_aside(records: Sequence[dict[str, Any]], output: Path) -> str:
    path = unused_sibling(output, "cut-short")
    write_json_lines(path, records, like=output)
    log.warning(
        "%s replies reached the limit on tokens, and would teach a model to stop early. They are in %s, and "
        "not in %s. To answer them again, give that file to --prompts with a higher -n or -c.",
        f"{len(records):,}",
        path,
        output,
    )
    return str(path)


@file_guards.job()
def generate_replies(
    model: Model,
    prompts: DataSource,
    output: PathLike,
    settings: GenerateSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> WrittenReplies:
    """`prompts` is read as data is, but needs no replies. A plain text has a prompt on each line."""
    settings = settings or GenerateSettings(max_tokens=-1)
    sources = listed(prompts)
    if settings.prompt_cache:
        raise SettingError("prompt_cache", "does not apply to a file of prompts")
    shared = {each.name for each in fields(TextSettings)} & vars(settings).keys()
    reading = _PromptSettings(**{name: getattr(settings, name) for name in shared})
    claim_outputs([output], [model, *settings.compare, *sources, settings.chat_template], sources)
    with opened(prompts, reading) as files:
        given, *others = open_models(model, settings, pairs_tokens=False)
        paths = [*(path for each in (given, *others) for path in each.paths), *(file.path for file in files)]
        claim_outputs([output], paths)
        kept = KeptReplies(Path(output), [given.name, name_of(files)], paths)
        questions, reader = questions_in(files, given.served, reading, kept.today)
        given.tokenizer = reader.tokenizer  # which saves building it again
        asked = [(x, questions_in(files, x.served, reading, kept.today, reports=False)[0]) for x in others]
    if replaced := sum(question.expected is not None for question in questions):
        log.info("%s rows have a reply already, which is written anew.", f"{replaced:,}")

    started = time.perf_counter()
    with kept.reassuring():
        written, tokens_written = _write_to_the_end(given, questions, settings, kept, on_progress)
        speed = (tokens_written - kept.reused_tokens) / (time.perf_counter() - started)
        compared = [(x.name, _replies_by_origin(x, own, settings, kept, on_progress)) for x, own in asked]
        side_by_side = [["Prompt", given.name, *(name for name, _ in compared)]]
        records = []
        unfinished = []
        for question, tokens in zip(questions, written, strict=True):
            reply, has_ended = _reply(question, tokens, reader.tokenizer, settings)
            record = _record(question, reply if has_ended else None, reader.template.exists)
            if compared:
                theirs = [
                    {"model": name, "reply": found.get(question.origin, "")} for name, found in compared
                ]
                record["compared"] = theirs
                side_by_side.append([question.text, reply, *(each["reply"] for each in theirs)])
            if has_ended:
                records.append(record)
            else:
                unfinished.append(record | {"cut_short": reply})
        set_aside = _set_aside(unfinished, Path(output)) if unfinished else None
        write_json_lines(Path(output), records)
    kept.remove()
    return WrittenReplies(
        output=str(output),
        count=len(records),
        cut_short=len(unfinished),
        cut_short_output=set_aside,
        tokens_per_s=speed,
        side_by_side=side_by_side if compared else [],
    )
