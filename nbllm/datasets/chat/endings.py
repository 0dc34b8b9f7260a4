"""Finds where a reply ends. Every reply that trains ends with a token on which servers stop."""

import functools
import itertools
import json
import logging
import re
from contextlib import suppress

import numpy as np
from gguf import TokenType

from nbllm.datasets.chat import probes
from nbllm.datasets.chat.probes import QUESTION, CallShape
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.notices import Note, Notice, RecordError, reinterpreted
from nbllm.datasets.read.messages import ANSWER, Message, plain_reply
from nbllm.dtypes import DType, byte_size, is_readable, to_float32
from nbllm.formats.chat_format import UNTRAINED_KEY
from nbllm.formats.model_file import EMBEDDING, HEAD, ModelFile
from nbllm.text.special import token_types
from nbllm.text.tokenizer import Tokenizer

MOST_ROWS_COMPARED = 1024
CANNOT_STOP = Notice("is trained to end with a marker that was never trained, as this model has no other")
_QUOTED = Notice("has a reply with an end marker inside it, at which a server would stop")


def _twin_distance(dtype: DType) -> float:
    """Returns how far apart two untrained rows may be, as a share of their length.

    Rows that training never had for a target all get the same updates, and end up nearly equal. Quantizing
    parts them further. SmolLM2's <|im_end|> is 0.01 from such rows in the base model and 0.14 in the instruct
    model; as Q4_0, 0.08 and 0.2.
    """
    bits = 8 * byte_size((256,), dtype) / 256
    return float(0.05 + 2 * 2**-bits)


def untrained_end_ids(model: ModelFile, tokenizer: Tokenizer) -> set[int]:
    """Finds the end markers that the output head cannot tell from a token that does not end the text."""
    recorded = set(model.get_list(UNTRAINED_KEY, int)) if UNTRAINED_KEY in model.metadata else set()
    head = model.tensors.get(HEAD) or model.tensors.get(EMBEDDING)
    ends = sorted(tokenizer.end_ids)
    count = len(tokenizer.tokens)
    if head is None or len(head.shape) != 2 or head.shape[0] < count or not is_readable(head.dtype):
        return recorded
    kinds = enumerate(token_types(model, count))
    rare = [at for at, kind in kinds if kind != TokenType.NORMAL and at not in tokenizer.end_ids]
    rare = [*rare, *range(count, head.shape[0])][:MOST_ROWS_COMPARED]
    if not (ends and rare):
        return recorded
    with np.errstate(all="ignore"):  # damaged weights are named when they are used
        rows = to_float32(head.load()[ends + rare], head.dtype)
        end_rows = rows[: len(ends)]
        rare_rows = rows[len(ends) :]
        nearest = [np.linalg.norm(rare_rows - row, axis=1).min() for row in end_rows]
        are_twins = nearest <= _twin_distance(head.dtype) * np.linalg.norm(end_rows, axis=1)
    return recorded | set(itertools.compress(ends, are_twins))


class Endings:
    def __init__(self, model: ModelFile, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._model = model
        self._template = template
        self._tokenizer = tokenizer
        spellings = tokenizer.special.spellings
        self._ids = {spellings[at]: at for at in tokenizer.end_ids if at in spellings}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._stops = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._around = functools.cache(self._find_around)

    @functools.cached_property
    def untrained(self) -> set[int]:
        return untrained_end_ids(self._model, self._tokenizer)

    @functools.cached_property
    def _eos(self) -> int:
        return self._tokenizer.require_eos()

    def _usable(self, stop: int, note: Note) -> int:
        """Replaces an untrained end marker with a trained one, since an adapter cannot change the head."""
        if stop not in self.untrained:
            return stop
        name = self._tokenizer.tokens[stop]
        others = [each for each in (self._eos, *sorted(self._ids.values())) if each not in self.untrained]
        if not others:
            note(CANNOT_STOP)
            return stop
        reason = f"as this model's {name} was never trained"
        note(reinterpreted(f"is trained to end with {self._tokenizer.tokens[others[0]]}, {reason}"))
        return others[0]

    def _find_around(self, is_call: bool) -> tuple[str, str]:
        """Finds what follows a reply's text when it is the last message, and when it is not."""
        mark = probes.ARGUMENT if is_call else ANSWER
        reply = CallShape(self._template).fitted(probes.CALL if is_call else plain_reply(ANSWER))
        tools = probes.TOOLS if is_call else None
        last = ""
        followed = ""
        with suppress(RecordError):
            last = self._template.render([QUESTION, reply], tools)
            followed = self._template.render([QUESTION, reply, probes.RESULT if is_call else QUESTION], tools)
        return last.partition(mark)[2], followed.partition(mark)[2]

    def _added(self, text: str, is_call: bool, note: Note) -> tuple[str, int]:
        """Supplies a missing end marker. Some templates write it only before the next turn."""
        last, followed = self._around(is_call)
        if followed.startswith(last) and (stop := self._stops.match(followed[len(last) :].lstrip())):
            note(reinterpreted(f"is trained to end with {stop[0]}, with which the template goes on"))
            return text + followed[len(last) :].partition(stop[0])[0], self._ids[stop[0]]
        # Control tokens are the model's habit, and print nothing. Any other text would show in the reply.
        trailer = self._around(False)[0]
        kept = self._tokenizer.end_of_first_marker(trailer) or 0
        reason = "as the template ends a reply with no token on which servers stop"
        eos = self._tokenizer.tokens[self._eos]
        note(reinterpreted(f"is trained to end with {eos}, {reason}", logging.WARNING))
        return text.removesuffix(trailer[kept:]), self._eos

    def ended(self, text: str, message: Message, note: Note) -> tuple[str, int, str]:
        """Splits a rendered reply into its text, its end marker, and what the template writes after that."""
        own = message["content"] or ""
        reasoning = message.get("reasoning_content", "").strip()
        if reasoning in text:
            own += reasoning
        if "tool_calls" in message:
            own += json.dumps(message["tool_calls"], ensure_ascii=False, default=str)
        quoted = len(self._stops.findall(own))
        if quoted:
            note(_QUOTED)
        stops = list(self._stops.finditer(text))[quoted:]
        trailer = text[stops[0].end() :] if stops else ""
        if stops:
            text = text[: stops[0].start()]
            stop = self._ids[stops[0][0]]
        elif self._template.exists:
            text, stop = self._added(text, "tool_calls" in message, note)
        else:
            stop = self._eos
        usable = self._usable(stop, note)
        return text, usable, trailer if usable == stop else ""
