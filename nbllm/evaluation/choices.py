"""Draws the tasks to score, and turns each of their choices into tokens."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from nbllm.datasets.notices import RecordError
from nbllm.datasets.pack.corpus import SEQUENCE
from nbllm.datasets.pack.tokens import HeldTokens
from nbllm.datasets.pack.windows import Windows
from nbllm.datasets.read.sources import opened
from nbllm.datasets.read.tasks import Task, read_tasks
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.planning.budget import EFFICIENT_ROWS
from nbllm.settings import ChoiceSettings, DataSource, TextSettings
from nbllm.settings.evaluation import DEFAULT_HELLASWAG_TASKS
from nbllm.text.pieces import is_far_too_long
from nbllm.text.tokenizer import Tokenizer, common_prefix

log = logging.getLogger(__name__)

#: Winogrande scores only what follows the choice, if more tokens than these follow the shared beginning.
FEW_TOKENS = 3


def _drawn(tasks: list[Task], settings: ChoiceSettings) -> list[Task]:
    """llama.cpp's draws, from a Mersenne Twister with seed 1. HellaSwag's are those of its Linux builds."""
    is_hellaswag = settings.kind == "hellaswag"
    count = DEFAULT_HELLASWAG_TASKS * is_hellaswag if settings.tasks is None else settings.tasks
    if not 0 < count < len(tasks):
        return tasks
    log.info("Scoring %d of the %d tasks. --%s-tasks 0 scores all.", count, len(tasks), settings.kind)
    left = list(tasks)
    drawn = []
    for bits in np.random.RandomState(1).randint(2**32, size=count, dtype=np.uint32).tolist():
        if is_hellaswag:
            drawn.append(left.pop(bits * len(left) >> 32))
        else:
            at = min(len(left) - 1, int(np.float32(bits / 2**32) * np.float32(len(left))))
            left[at], left[-1] = left[-1], left[at]
            drawn.append(left.pop())
    return drawn


def _marked(task: Task, tokenizer: Tokenizer, is_winogrande: bool) -> list[Array]:
    """Each choice's text as tokens, of which those that are only context are ~token."""

    def encode(text: str) -> list[int]:
        return [*([] if tokenizer.bos is None else [tokenizer.bos]), *tokenizer.encode(text).tolist()]

    texts = [encode(task.before + choice + task.after) for choice in task.choices]
    marked = []
    shortest = min(map(len, texts))
    if shortest < 2:
        raise RecordError("one of its texts is a single token, which nothing predicts")
    shared = max(1, min(shortest - 1, len(common_prefix(texts))))
    for choice, text in zip(task.choices, texts, strict=True):
        first = shared
        end = len(text)
        if is_winogrande:
            after_choice = len(encode(task.before + choice))
            first = after_choice if shortest - shared > FEW_TOKENS and 0 < after_choice < end else shared
            end -= end - first > 1
        marked.append(np.array([~token for token in text[:first]] + text[first:end], np.int32))
    return marked


class TaskSet:
    """The tasks that are to be scored, with their tokens."""

    def __init__(self, source: DataSource, settings: ChoiceSettings) -> None:
        self._settings = settings
        self._skipped = list[str]()
        tasks = []
        with opened(source, TextSettings(encoding=settings.encoding, verbatim=True)) as files:
            for each in itertools.chain.from_iterable(read_tasks(file, settings.kind) for file in files):
                if isinstance(each, Task):
                    tasks.append(each)
                else:
                    self._reject(*each)
        self._name = files[0].name
        self._drawn = _drawn(tasks, settings)
        self.usable: list[Task] = []
        self._require_some(tasks)

    def _reject(self, origin: str, error: RecordError) -> None:
        if not self._settings.skip_invalid:
            raise NbllmError(f"{origin}: {error}. --skip-invalid leaves such tasks out.")
        self._skipped.append(f"{origin}: {error}")

    def _require_some(self, tasks: Sequence[Task]) -> None:
        if not tasks:
            raise NbllmError(" ".join([f"{self._name} has no task to score.", *self._skipped[:1]]))

    def _texts(self, tokenizer: Tokenizer, limit: int) -> Iterator[Array]:
        for task in self._drawn:
            try:
                longest_text = task.before + max(task.choices, key=len) + task.after
                if is_far_too_long(tokenizer, longest_text, limit + 1, parse_special=False):
                    raise RecordError(f"it has {len(longest_text):,} characters, and -c is {limit:,} tokens")
                texts = _marked(task, tokenizer, self._settings.kind == "winogrande")
                if (longest := max(map(len, texts)) - 1) > limit:
                    raise RecordError(f"it needs a context of {longest:,} tokens, and -c is {limit:,}")
            except RecordError as error:
                self._reject(task.origin, error)
            else:
                self.usable.append(task)
                yield from texts

    def windows(self, tokenizer: Tokenizer, limit: int) -> Windows:
        """Every choice is a unit of its own, in the tasks' order."""
        texts = list(self._texts(tokenizer, limit))
        self._require_some(self.usable)
        if self._skipped:
            log.warning("%d tasks are left out (first: %s).", len(self._skipped), self._skipped[0])
        table = np.zeros(len(texts), SEQUENCE)
        table["tokens"] = list(map(len, texts))
        table["targets"] = [(text >= 0).sum() for text in texts]
        table["start"] = np.cumsum(table["tokens"]) - table["tokens"]
        table["sample"] = np.arange(len(texts))
        rows = max(EFFICIENT_ROWS, table["tokens"].max() - 1)
        return Windows.packed(HeldTokens(np.concatenate(texts)), table, tokenizer.bos, rows, rows)
