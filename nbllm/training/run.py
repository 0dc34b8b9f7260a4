"""The description of a run, with every default decided. A checkpoint stores it."""

import math
from dataclasses import dataclass
from datetime import date
from typing import Annotated

from msgspec import Meta, Struct

from nbllm.runtime.precision import Precision, Products
from nbllm.settings import FinetuneSettings


class Conventions(Struct, frozen=True):
    """How a run reads its model and its data. Only a run that an earlier release began has other values."""

    #: The day on which the run began, for the templates that print it.
    today: date
    #: A vector that must stay negative trains as its logarithm.
    keeps_signs: bool = True
    #: A space begins each stretch of text for Ollama's Gemma, though Ollama adds none.
    spaces_after_markers: bool = False
    #: Prompts get a server's variables, and the defaults that the model or its adapter was tuned with.
    prompts_as_served: bool = True
    #: Samples with the same prompt are held out together.
    splits_by_prompt: bool = True


class Length(Struct, frozen=True):
    """A run without -epochs has `epochs`, or up to `most_epochs` if it takes those to get `enough_steps`."""

    epochs: Annotated[int, Meta(ge=1, le=10**9)]
    most_epochs: Annotated[int, Meta(ge=1, le=10**9)]
    enough_steps: Annotated[int, Meta(ge=0, le=10**9)] = 0

    def epochs_for(self, steps_per_epoch: int) -> int:
        return min(self.most_epochs, max(self.epochs, math.ceil(self.enough_steps / steps_per_epoch)))


class Choices(Struct, frozen=True):
    """What a run decides that no flag sets."""

    #: What --matmul auto means for training steps on the CPU.
    cpu_products: Products
    default_length: Length
    #: The data is itself ordinary chat, so its own replies keep the model chatting.
    learns_a_style: bool = False
    #: The replayed replies train as data does, and not through a KL term.
    mixes_replay: bool = False
    #: The run's scores and replies have the products of its steps, and not float32.
    rounds_scores: bool = False
    #: Rows are packed in random order. By length, a step would hold many rows of the same few labels.
    mixes_lengths: bool = False
    #: The replay has requests for tools too.
    replays_calls: bool = False

    @property
    def cpu_precision(self) -> Precision:
        return Precision(self.cpu_products, self.cpu_products if self.rounds_scores else "f32")


@dataclass(frozen=True)
class Run:
    settings: FinetuneSettings
    conventions: Conventions
    choices: Choices

    @property
    def context(self) -> int:
        assert self.settings.context
        return self.settings.context
