"""Writes a micro-kernel's innermost loop as LLVM IR, for any instruction and any shape of tile."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from nbllm.backends.cpu.gemm.instructions import BYTE, Instruction
from nbllm.backends.cpu.simd.primitives import INT32, INT64, MatrixValue, join, repeat, shuffle, split
from nbllm.backends.cpu.simd.vector import Builder, Value


@dataclass(frozen=True)
class Operands:
    """Some rows of A, and the columns of B from `column` on."""

    a: MatrixValue
    rows: list[Value]
    b: MatrixValue
    column: Value
    #: Asks for cache lines in each turn of the loop, given the depth that it has reached.
    prefetch: Callable[[Value], None] | None = None
    #: Each row's address gets a register. LLVM would share an index, which costs x86 an extra operation.
    own_registers: bool = False
    #: Fetches some of the next panel of B, given the depth that the loop has reached and the words to come.
    fetch_ahead: Callable[[Value, Value], None] | None = None


def _load(build: Builder, place: Value, kind: ir.Type) -> Value:
    return build.load(build.bitcast(place, kind.as_pointer()), align=4)


def _keep_order(build: Builder) -> None:
    """Emits a barrier that no load may cross.

    Otherwise LLVM would gather the steps of each sum, which then wait for one another.
    """
    build.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _in_register(build: Builder, pointer: Value) -> Value:
    """Hides from LLVM how an address came about, with an empty piece of assembly."""
    return build.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def on_stack(build: Builder, initial: Value, count: int) -> list[Value]:
    """Makes variables that stay in memory.

    LLVM's own spills are unaligned, and slow where they span two pages.
    """
    space = cgutils.alloca_once(build, initial.type, size=count)
    space.align = 64
    start = _in_register(build, space)
    places = [build.gep(start, [INT64(n)]) for n in range(count)]
    for place in places:
        build.store(initial, place, align=4)
    return places


@dataclass(frozen=True)
class RegisterTile:
    """Sums that stay in registers while the rows of A and the columns of B pass by, a word at a time."""

    instruction: Instruction
    rows: int
    columns: int
    #: The words that one turn of the loop takes. It must divide the depth.
    unroll: int

    def multiply(
        self, build: Builder, initial: list[Value], operands: Operands, start: Value, stop: Value
    ) -> list[Value]:
        """Adds the product over the words start … stop of the depth to `initial`, a vector for each row."""
        step = 2 if self.instruction.is_matrix else 1
        sums = [
            [cgutils.alloca_once_value(build, register) for register in row]
            for row in self._to_registers(build, initial)
        ]
        if operands.fetch_ahead and self.unroll == 1:  # such a turn is too short to hide any more work
            operands.fetch_ahead(start, build.sub(stop, start))
        with cgutils.for_range_slice(build, start, stop, INT64(self.unroll)) as (first, _):
            if operands.fetch_ahead and self.unroll > 1:
                operands.fetch_ahead(first, INT64(self.unroll))
            if operands.prefetch:
                operands.prefetch(first)
            starts = self._row_starts(build, operands, first)
            for word in range(0, self.unroll, step):
                p = build.add(first, INT64(word))
                distance = build.mul(INT64(word), operands.a.strides[1])
                places = [build.gep(start, [distance]) for start in starts]
                if self.instruction.is_matrix:
                    self._step_by_matrices(build, sums, places, operands, p)
                else:
                    self._step_by_lanes(build, sums, places, operands, p)
                if self.unroll > 1:
                    _keep_order(build)
        return self._to_rows(build, [[build.load(total) for total in row] for row in sums])

    def _row_starts(self, build: Builder, operands: Operands, p: Value) -> list[Value]:
        a = operands.a
        starts = [a.pointer(row, p, BYTE, a.strides[1]) for row in operands.rows]
        return [_in_register(build, start) for start in starts] if operands.own_registers else starts

    def _step_by_lanes(
        self, build: Builder, sums: list[list[Value]], places: list[Value], operands: Operands, p: Value
    ) -> None:
        """Emits one step that holds B's registers, while each word of A in turn fills one more."""
        columns = [self._load_b(build, operands, p, n) for n in range(len(sums[0]))]
        for row, place in zip(sums, places, strict=True):
            factor = repeat(build, _load(build, place, INT32), self.instruction.lanes)
            for total, column in zip(row, columns, strict=True):
                build.store(self.instruction.emit(build, build.load(total), factor, column), total)

    def _step_by_matrices(
        self, build: Builder, sums: list[list[Value]], places: list[Value], operands: Operands, p: Value
    ) -> None:
        """Emits one step that holds A's registers, which are the fewer.

        The packer interleaved B's rows p and p + 1.
        """
        words = [_load(build, place, ir.VectorType(INT32, 2)) for place in places]
        factors = [join(build, words[r : r + 2]) for r in range(0, self.rows, 2)]
        in_row = self.columns // self.instruction.lanes
        for n in range(2 * in_row):
            column = self._load_b(build, operands, build.add(p, INT64(n // in_row)), n % in_row)
            for row, factor in zip(sums, factors, strict=True):
                build.store(self.instruction.emit(build, build.load(row[n]), factor, column), row[n])

    def _load_b(self, build: Builder, operands: Operands, p: Value, register: int) -> Value:
        lanes = self.instruction.lanes
        column = build.add(operands.column, INT64(register * lanes))
        return build.load(operands.b.pointer(p, column, ir.VectorType(INT32, lanes)), align=4)

    def _to_registers(self, build: Builder, rows: list[Value]) -> list[list[Value]]:
        rows = [build.bitcast(row, ir.VectorType(INT32, self.columns)) for row in rows]
        if not self.instruction.is_matrix:
            return [split(build, row, self.instruction.lanes) for row in rows]
        below = self.columns
        squares = [[c, c + 1, below + c, below + c + 1] for c in range(0, self.columns, 2)]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        return [[shuffle(build, upper, lower, square) for square in squares] for upper, lower in pairs]

    def _to_rows(self, build: Builder, registers: list[list[Value]]) -> list[Value]:
        if not self.instruction.is_matrix:
            return [join(build, row) for row in registers]
        return [
            join(build, [shuffle(build, square, square, half) for square in squares])
            for squares in registers
            for half in ([0, 1], [2, 3])
        ]
