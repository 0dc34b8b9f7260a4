"""A teacher, and the losses that compare a student's predictions with its own."""

import functools
import os
import re
from dataclasses import replace

import gguf
import numpy as np

from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.evaluation.candidates import TOKENS, Candidate, open_compared, vocabulary_difference
from nbllm.evaluation.scoring import TokenLosses
from nbllm.evaluation.teacher_cache import TeacherCache
from nbllm.formats.model_file import ModelFile
from nbllm.formats.snapshot import content_digest, digest
from nbllm.graph.ops import Teaching
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.runtime.program import Program
from nbllm.settings import PathLike
from nbllm.settings.running import ModelSettings
from nbllm.text.batches import Batch


def _real_tokens(model: ModelFile) -> list[str]:
    """The sizes of one family often pad the same vocabulary to different lengths."""
    tokens = list(model.get_list(TOKENS, str))
    kinds = model.get("tokenizer.ggml.token_type", list, [])
    unused = {at for at, kind in enumerate(kinds) if kind == gguf.TokenType.UNUSED}
    while tokens and (len(tokens) - 1 in unused or re.fullmatch(r"\[PAD\d+]", tokens[-1])):
        tokens.pop()
    return tokens


def open_teacher(name: PathLike, student: ModelFile, settings: ModelSettings) -> Candidate:
    """A model, or an adapter of the student."""
    teacher = open_compared(name, student, settings, pairs_tokens=False)
    cause = vocabulary_difference(student.get_list(TOKENS, str), teacher.file.get_list(TOKENS, str))
    if cause and _real_tokens(student) != _real_tokens(teacher.file):
        raise NbllmError(
            f"The teacher {os.fspath(name)} has another vocabulary than {student.name} ({cause}), so their "
            "predictions cannot be compared. Let it write the replies instead, with "
            "`nbllm generate -m TEACHER --prompts PROMPTS -o replies.jsonl`, and train on that file "
            "without --teacher."
        )
    return teacher


class Teacher:
    """It runs before the student does. After that, only its head and its cached states are needed."""

    #: It is set once the run has a folder for it.
    cache: TeacherCache

    def __init__(self, model: Candidate, temperature: float, weight: float) -> None:
        self.model = model
        self._weights = Weights(model.file, model.tuning)
        self.head = Body(self._weights).head
        self.teaching = Teaching(temperature, weight, self.head.cap)
        self.width = self.head.weight.shape[1]

    @functools.cached_property
    def digest(self) -> str:
        return digest(content_digest(self.model.file), self.model.tuning.adapter_digests())

    def inputs_for(self, student: Body) -> tuple[Tensor, Tensor]:
        """A tensor for its states, and its head, which becomes one of the student's weights."""
        student.weights.borrow("output_of_teacher.weight", self.head.weight, self._weights)
        return Tensor("teacher", (student.hidden.shape[0], self.width), role=Role.INPUT), self.head.weight


class _WithStates(TokenLosses):
    _teacher: Teacher
    _states: Tensor

    def run(self, program: Program, graph: str, batch: Batch) -> tuple[Array, Array]:
        program.write(self._states, self._teacher.cache.states_of(batch))
        return super().run(program, graph, batch)


class TaughtLosses(_WithStates):
    """What a student trains on: the KL divergence at the temperature, with any share of cross-entropy."""

    def __init__(self, body: Body, teacher: Teacher) -> None:
        self._teacher = teacher
        self._states, head = teacher.inputs_for(body)
        super().__init__(body, self._states, head, teaching=teacher.teaching)


class Divergences(_WithStates):
    """What a student is scored by: the cross-entropy, and beside it the KL divergence with no temperature."""

    name = "divergence"

    def __init__(self, body: Body, teacher: Teacher) -> None:
        super().__init__(body)
        self._teacher = teacher
        self._states, head = teacher.inputs_for(body)
        plain = replace(teacher.teaching, temperature=1, weight=1)
        self._divergences, _ = self._add_losses((self._states, head), plain)

    def figures(self, program: Program, batch: Batch) -> Array:
        """The KL divergence, and its mix with the cross-entropy in the shares that train."""
        results = self._divergences, self.losses
        divergences, losses = (program.read(each)[: batch.count].astype(np.float64) for each in results)
        weight = self._teacher.teaching.weight
        return np.column_stack([divergences, weight * divergences + (1 - weight) * losses])
