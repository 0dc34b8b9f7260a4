"""One launch that goes over many whole tensors, which a table in the card's memory lists."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbllm.backends.cuda.compiler import THREADS, WAVES
from nbllm.backends.cuda.driver.card import Command, Kernel
from nbllm.backends.cuda.driver.commands import Call
from nbllm.backends.cuda.driver.memory import CardArray, CardBuffer

#: The elements that a thread takes at a time, so that their trips to memory overlap.
AT_A_TIME = 4
#: The limit of a grid's second axis.
MOST_ENTRIES = 65_535


@dataclass(frozen=True)
class Entry:
    """The arrays of one tensor in a sweep.

    Its row of the table is the size of its first array, the numbers, and then the addresses.
    """

    read: Sequence[CardArray]
    written: Sequence[CardArray] = ()
    numbers: Sequence[int] = ()

    @property
    def arrays(self) -> list[CardArray]:
        return [*self.read, *self.written]

    @property
    def row(self) -> list[int]:
        return [math.prod(self.arrays[0].shape), *self.numbers, *(array.address for array in self.arrays)]


class Sweep(Call):
    """A call whose kernel takes the table and then `shared`. The grid's second axis is the entries."""

    def __init__(self, function: Kernel, entries: Sequence[Entry], shared: tuple[Any, ...] = ()) -> None:
        self.entries = entries
        self.shared = shared
        card = entries[0].arrays[0].card
        rows = np.array([entry.row for entry in entries], np.int64)
        sizes = rows[:, 0]
        # The largest tensor gets its share of the blocks.
        share = math.ceil(WAVES * card.resident_blocks * sizes.max() / sizes.sum())
        blocks = min(math.ceil(sizes.max() / (AT_A_TIME * THREADS)), share)
        super().__init__(function, (blocks, len(rows)), (CardBuffer(card).holding(rows), *shared))
        for entry in entries:
            self.touching(entry.read, entry.written)


def joined(commands: Iterable[Command]) -> Iterator[Command]:
    """Joins each run of sweeps that differ only in their tensors into one sweep."""
    for _, group in itertools.groupby(
        commands, lambda x: (x.function, x.shared) if isinstance(x, Sweep) else x
    ):
        run = list(group)
        entries = [entry for each in run if isinstance(each, Sweep) for entry in each.entries]
        written = [array.address for entry in entries for array in entry.written]
        if (
            isinstance(run[0], Sweep)
            and 1 < len(entries) <= MOST_ENTRIES
            and len(set(written)) == len(written)
        ):
            yield Sweep(run[0].function, entries, run[0].shared)
        else:
            yield from run
