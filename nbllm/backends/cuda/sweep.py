"""One launch that goes over many whole tensors, which a table in the card's memory lists."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbllm.backends.cuda.card import Command, Kernel
from nbllm.backends.cuda.commands import Call
from nbllm.backends.cuda.compiler import THREADS
from nbllm.backends.cuda.memory import CardArray, CardBuffer

#: Enough blocks that a card has others to run while some wait for memory, in multiples of those resident.
WAVES = 4
#: The limit of a grid's second axis.
MOST_ENTRIES = 65_535


@dataclass(frozen=True)
class Entry:
    """Its row of the table is the size of the first that is read, the numbers, and then the addresses."""

    read: Sequence[CardArray]
    written: Sequence[CardArray] = ()
    numbers: Sequence[int] = ()

    @property
    def row(self) -> list[int]:
        addresses = (array.address for array in (*self.read, *self.written))
        return [math.prod(self.read[0].shape), *self.numbers, *addresses]


class Sweep(Call):
    """The kernel takes the table and then `shared`. The grid's second axis is the entries."""

    def __init__(self, function: Kernel, entries: Sequence[Entry], shared: tuple[Any, ...]) -> None:
        self.entries, self.shared = entries, shared
        rows = np.array([entry.row for entry in entries], np.int64)
        memory = CardBuffer(shared[0].card)
        table = replace(memory.allocate(rows.nbytes), element=rows.dtype).reshape(rows.shape)
        memory.write(table, rows)
        blocks = min(-(-int(rows[:, 0].max()) // THREADS), WAVES * memory.card.resident_blocks)
        super().__init__(function, (blocks, len(rows)), (table, *shared))
        self.reads += [array.span for entry in entries for array in entry.read]
        self.writes += [array.span for entry in entries for array in entry.written]


def joined(commands: Iterable[Command]) -> Iterator[Command]:
    """Makes one of each run of sweeps that differ only in their tensors."""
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
