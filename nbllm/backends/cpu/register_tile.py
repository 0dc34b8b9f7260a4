"""Writes a micro-kernel's innermost loop as LLVM IR, for any instruction and any shape of tile."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from nbllm.backends.cpu.instructions import BYTE, Instruction
from nbllm.backends.cpu.primitives import INT32, INT64, MatrixValue, join, repeat, shuffle, split
from nbllm.backends.cpu.vector import Builder, Value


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


def _keep_order(build: Builder) -> None:
    """No load may cross this. LLVM would gather the steps of each sum, which then wait for one another."""
    build.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _in_register(build: Builder, pointer: Value) -> Value:
    """An empty piece of assembly, which hides from LLVM how the address came about."""
    return build.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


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
        """`initial` plus the product over the words start … stop of the depth, as a vector for each row."""
        step = 2 if self.instruction.is_matrix else 1
        sums = [
            [cgutils.alloca_once_value(build, register) for register in row]
            for row in self._to_registers(build, initial)
        ]
        with cgutils.for_range_slice(build, start, stop, INT64(self.unroll)) as (first, _):
            if operands.prefetch:
                operands.prefetch(first)
            starts = self._row_starts(build, operands, first)
            for word in range(0, self.unroll, step):
                columns = self._load_b(build, operands.b, build.add(first, INT64(word)), operands.column)
                distance = build.mul(INT64(word), operands.a.strides[1])
                places = [build.gep(start, [distance]) for start in starts]
                for r, row in enumerate(sums):
                    factor = self._load_a(build, places[step * r : step * (r + 1)])
                    for total, column in zip(row, columns, strict=True):
                        build.store(self.instruction.emit(build, build.load(total), factor, column), total)
                if self.unroll > 1:
                    _keep_order(build)
        return self._to_rows(build, [[build.load(total) for total in row] for row in sums])

    def _row_starts(self, build: Builder, operands: Operands, p: Value) -> list[Value]:
        a = operands.a
        starts = [a.pointer(row, p, BYTE, a.strides[1]) for row in operands.rows]
        return [_in_register(build, start) for start in starts] if operands.own_registers else starts

    def _load_a(self, build: Builder, places: list[Value]) -> Value:
        kind = ir.VectorType(INT32, 2) if self.instruction.is_matrix else INT32
        words = [build.load(build.bitcast(place, kind.as_pointer()), align=4) for place in places]
        return (
            join(build, words)
            if self.instruction.is_matrix
            else repeat(build, words[0], self.instruction.lanes)
        )

    def _load_b(self, build: Builder, b: MatrixValue, p: Value, j: Value) -> list[Value]:
        """For a matrix instruction, the packer has interleaved rows p and p + 1."""
        lanes = self.instruction.lanes
        rows = [p, build.add(p, INT64(1))] if self.instruction.is_matrix else [p]
        return [
            build.load(b.pointer(row, build.add(j, INT64(column)), ir.VectorType(INT32, lanes)), align=4)
            for row in rows
            for column in range(0, self.columns, lanes)
        ]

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
