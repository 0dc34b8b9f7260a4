"""Answers every row of a file of prompts, and writes the answers as records to train on."""

import json
import logging
import time
from dataclasses import dataclass, fields
from datetime import date
from pathlib import Path
from typing import Any

from nbllm import custody
from nbllm.datasets.files import name_of
from nbllm.datasets.notices import Tally
from nbllm.datasets.preparation import model_length, require_fields_applied
from nbllm.datasets.questions import Question, read_questions
from nbllm.datasets.samples import SampleReader
from nbllm.datasets.sources import listed, opened
from nbllm.errors import SettingError
from nbllm.evaluation.candidates import open_candidates
from nbllm.formats.output import atomic_write, claim_outputs
from nbllm.generation.answering import write_replies
from nbllm.generation.sampling import samplers_for
from nbllm.generation.streaming import TextStream
from nbllm.progress import OnProgress
from nbllm.settings import DataSource, GenerateSettings, PathLike, TextSettings
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class WrittenReplies:
    output: str
    count: int
    #: The replies that reached `max_tokens` before they ended.
    cut_short: int
    #: The tokens that were written, over all the time in the model.
    tokens_per_s: float


class _PromptSettings(TextSettings):
    @property
    def asks_for(self) -> str:
        return "next reply"


def _record(question: Question, reply: str, has_template: bool) -> dict[str, Any]:
    if not has_template:
        system = {"system": question.messages[0]["content"]} if len(question.messages) > 1 else {}
        return system | {"prompt": question.text, "completion": reply}
    messages = [*question.messages, {"role": "assistant", "content": reply}]
    for turn in messages[:-1]:  # the prompt's own replies were not asked for
        if turn["role"] == "assistant":
            turn["weight"] = 0
    return {"messages": messages} | ({"tools": question.tools} if question.tools else {})


@custody.job()
def generate_replies(
    model: PathLike,
    prompts: DataSource,
    output: PathLike,
    settings: GenerateSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> WrittenReplies:
    """`prompts` is read as data is, but needs no replies. A plain text has a prompt on each line."""
    settings, sources = settings or GenerateSettings(), listed(prompts)
    for name in ("compare", "prompt_cache"):
        if getattr(settings, name):
            raise SettingError(name, "does not apply to a file of prompts")
    shared = {each.name for each in fields(TextSettings)} & vars(settings).keys()
    reading = _PromptSettings(**{name: getattr(settings, name) for name in shared})
    claim_outputs([output], [model, *sources, settings.chat_template], sources)
    with opened(prompts, reading) as files:
        (given,) = open_candidates(model, settings)
        claim_outputs([output], [*given.paths, *(file.path for file in files)])
        served, tally = given.served, Tally()
        reader = SampleReader(served, reading, settings.context or model_length(served), date.today())
        questions = read_questions(reader, files, tally)
    tally.report(name_of(files), bool(questions), reader.settings)
    require_fields_applied([tally], reading)
    if replaced := sum(question.expected is not None for question in questions):
        log.info("%s rows have a reply already, which is written anew.", f"{replaced:,}")

    tokenizer, started = reader.tokenizer, time.perf_counter()
    limit = LONGEST_DEFAULT_CONTEXT if settings.max_tokens == -1 else settings.max_tokens
    asked, samplers = [each.prompt for each in questions], samplers_for(settings, len(questions), tokenizer)
    written = write_replies(given, asked, limit, tokenizer, settings, samplers, on_progress, False)
    seconds, cut_short = time.perf_counter() - started, 0
    with atomic_write(Path(output)) as temporary, temporary.open("w", encoding="utf-8") as file:
        for question, tokens in zip(questions, written, strict=True):
            stream = TextStream(settings.stop)
            stream.add(question.answer_in(tokens, tokenizer).encode(), is_last=True)
            cut_short += not stream.is_stopped and tokens[-1] not in tokenizer.end_ids
            record = _record(question, stream.text, reader.template.exists)
            print(json.dumps(record, ensure_ascii=False, default=str), file=file)
    if cut_short:
        log.warning(
            "%s replies were cut off at the limit on tokens, and would teach a model to stop early. "
            "Raise -n.",
            f"{cut_short:,}",
        )
    speed = sum(map(len, written)) / seconds
    return WrittenReplies(output=str(output), count=len(questions), cut_short=cut_short, tokens_per_s=speed)
