"""The commands that a card runs. Each knows the memory that it touches, so unrelated ones can overlap."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Self

from nbllm.backends.cuda.driver.card import Card, Command, Kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.runtime.backend import InTurn, Launch


class Call(Command):
    """A kernel's launch. The kernel's annotations say which of its arguments it may write."""

    def __init__(self, function: Kernel, grid: tuple[int, ...], arguments: Sequence[Any]) -> None:
        self.function = function
        self.arguments = arguments
        self.grid = (*grid, 1, 1)[:3]
        arrays = [x for x in zip(function.writes, arguments, strict=True) if isinstance(x[1], CardArray)]
        #: Every array that it reads or writes.
        self.arrays: list[CardArray] = []
        self.reads = []
        self.writes = []
        read = [x for is_written, x in arrays if not is_written]
        written = [x for is_written, x in arrays if is_written]
        self.touching(read, written)
        self._launch = arguments[0].card.bind(function, self.grid, arguments)

    def __call__(self) -> None:
        self._launch()

    def touching(self, read: Collection[CardArray], written: Collection[CardArray]) -> Self:
        """Adds arrays, such as those that the kernel finds through a table."""
        self.arrays += [*read, *written]
        self.reads += [array.span for array in read]
        self.writes += [array.span for array in written]
        return self


class SideBySide(Command):
    """Calls that may overlap although their spans do, because they write different columns of a matrix."""

    def __init__(self, *calls: Call) -> None:
        self.calls = calls
        self.reads = [span for call in calls for span in call.reads]
        self.writes = [span for call in calls for span in call.writes]

    def __call__(self) -> None:
        for call in self.calls:
            call()


class Copy(Command):
    def __init__(self, card: Card, target: int, source: int, size: int) -> None:
        self._card = card
        self.target = target
        self.source = source
        self.size = size
        self.reads = [range(source, source + size)]
        self.writes = [range(target, target + size)]

    def __call__(self) -> None:
        self._card.copy(self.target, self.source, self.size)


def commands_of(launches: Iterable[Launch]) -> Iterator[Command]:
    for launch in launches:
        if isinstance(launch, InTurn):
            yield from commands_of(launch.launches)
        else:
            assert isinstance(launch, Command)
            yield launch


def calls_of(launches: Iterable[Launch]) -> Iterator[Call]:
    for command in commands_of(launches):
        if isinstance(command, SideBySide):
            yield from command.calls
        elif isinstance(command, Call):
            yield command


def dependencies(commands: Sequence[Command]) -> list[list[int]]:
    """Finds the fewest earlier commands that each must wait for, to get the results of taking turns."""
    spans = (span for command in commands for span in (*command.reads, *command.writes))
    cuts = {x: at for at, x in enumerate(sorted({end for span in spans for end in (span.start, span.stop)}))}

    def pieces(spans: list[range]) -> list[int]:
        return list(itertools.chain.from_iterable(range(cuts[x.start], cuts[x.stop]) for x in spans))

    # Sets of commands are the bits of an integer. A piece of memory lies between two neighbouring cuts.
    writer = [0] * len(cuts)
    users = [0] * len(cuts)
    ancestors: list[int] = []
    result = []
    for number, command in enumerate(commands):
        own = 1 << number
        conflicts = 0
        for piece in pieces(command.reads):
            conflicts |= writer[piece]
            users[piece] |= own
        for piece in pieces(command.writes):
            conflicts |= users[piece] & ~own
            writer[piece] = users[piece] = own
        direct = []
        implied = own
        while conflicts := conflicts & ~implied:
            direct.append(conflicts.bit_length() - 1)
            implied |= ancestors[direct[-1]]
        ancestors.append(implied)
        result.append(direct)
    return result
