"""Loads and stores for row-wise kernels, and the simplest such kernel: the copy.

Such a kernel is written once, over an `access`, and compiled twice. With ANY, a thread moves one value at a
time, of any float type. With CHUNKED, it moves eight bf16 values in one instruction.
"""

from collections.abc import Callable
from typing import Any

from numpy import float32, uint16

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.arguments import Int32, Matrix, OutMatrix, int32, int64
from nbllm.backends.cuda.compiler import THREADS, cooperative, device, hardware, kernel, namespace
from nbllm.backends.cuda.driver.card import OLDEST_CAPABILITY, TENSOR_CORES
from nbllm.backends.cuda.driver.commands import Call
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import F32, bits_of, bitwise, read_float, widen
from nbllm.dtypes import DType
from nbllm.runtime.backend import Launch

Values = Any
_LOG_THREADS = THREADS.bit_length() - 1


@device
def row_address(matrix: Matrix, row: int) -> Any:
    return matrix.address + int64(row) * int64(matrix.pitch)


@device
def load_value(matrix: Matrix, row: int, column: int) -> Any:
    return read_float(row_address(matrix, row), matrix.dtype, column)


@device
def store_value(matrix: OutMatrix, row: int, column: int, value: Any) -> None:
    """Stores one value in the matrix's type, which is float32 or bf16."""
    start = row_address(matrix, row)
    if matrix.dtype == F32:
        hardware.at_address(start + 4 * column, 1, float32)[0] = value
    else:
        hardware.at_address(start + 2 * column, 1, uint16)[0] = bitwise.nearest_bf16(bits_of(value))


@device
def _load_one(matrix: Matrix, row: int, column: int) -> Values:
    return (load_value(matrix, row, column),)


@device
def _store_one(matrix: OutMatrix, row: int, column: int, values: Values) -> None:
    store_value(matrix, row, column, values[0])


@device
def narrow(x: Values) -> Any:
    """Casts eight values to bf16, as four words."""
    first = ptx.pack_bf16(x[0], x[1]), ptx.pack_bf16(x[2], x[3])
    return first + (ptx.pack_bf16(x[4], x[5]), ptx.pack_bf16(x[6], x[7]))  # noqa: RUF005  (Numba has no * here)


@device
def _load_chunk(matrix: Matrix, row: int, column: int) -> Values:
    return widen(ptx.load_words(row_address(matrix, row) + 2 * column))


@device
def _store_chunk(matrix: OutMatrix, row: int, column: int, values: Values) -> None:
    ptx.store_words(row_address(matrix, row) + 2 * column, narrow(values))


@device
def _load_eight_floats(matrix: Matrix, row: int, column: int) -> Values:
    start = row_address(matrix, row) + 4 * column
    return ptx.read_floats(start) + ptx.read_floats(start + 16)


@device
def _store_eight_floats(matrix: OutMatrix, row: int, column: int, values: Values) -> None:
    start = row_address(matrix, row) + 4 * column
    ptx.store_floats(start, (values[0], values[1], values[2], values[3]))
    ptx.store_floats(start + 16, (values[4], values[5], values[6], values[7]))


#: `load_floats` is for what is always float32, such as a norm's weight.
ANY = namespace(
    WIDTH=1, load=_load_one, store=_store_one, load_floats=_load_one, VARIANT="", OLDEST=OLDEST_CAPABILITY
)
CHUNKED = namespace(
    WIDTH=8,
    load=_load_chunk,
    store=_store_chunk,
    load_floats=_load_eight_floats,
    VARIANT="_bf16",
    OLDEST=TENSOR_CORES,
)
#: Eight float32 values at a time, for a kernel whose few rows leave it waiting for memory. It cannot work in
#: place.
CHUNKED_FLOATS = namespace(
    WIDTH=8, load=_load_eight_floats, store=_store_eight_floats, load_floats=_load_eight_floats
)


def are_chunked(*activations: CardArray | None, dtype: DType = DType.BF16) -> bool:
    return all(each.dtype is dtype and each.is_chunked for each in activations if each)


def for_each_access(make: Callable[[Any], Callable[..., None]]) -> dict[Any, kernel]:
    return {each: kernel(make(each), variant=each.VARIANT, oldest=each.OLDEST) for each in (ANY, CHUNKED)}


@cooperative
def _place_in_team(log_team: int) -> tuple[Any, Any, Any]:
    """A team of 2^log_team neighbouring threads takes one part of one row. The grid is (rows, parts).

    This gives the row, which may lie past the last, the part's number, and the thread's number in its team.
    """
    thread = int32(cuda.threadIdx.x)
    row = int32(cuda.blockIdx.x * (THREADS >> log_team) + (thread >> log_team))
    return row, cuda.blockIdx.y, int32(thread & (1 << log_team) - 1)


@device
def own_piece(width: int, log_team: int) -> tuple[Any, Any]:
    """The row and the first column of a thread's `width` values, in a kernel that `bind_pieces` launches."""
    row, part, member = _place_in_team(log_team)
    return row, int32(width * ((part << log_team) + member))


@device
def own_run(matrix: Matrix, size: int, width: int, log_team: int) -> tuple[Any, ...]:
    """Finds a thread's part of a run, in a kernel that `bind_runs` launches.

    Threads take `width` values at a time. This gives the row, the run's number and first column, this
    thread's first column, and the run's end. A team past the last row ends at zero, and still takes part in
    the block's sums.
    """
    row, run, member = _place_in_team(log_team)
    start = int32(run * size)
    end = int32(start + size if row < matrix.rows else 0)
    return min(row, int32(matrix.rows - 1)), run, start, int32(start + width * member), end


def _grid(matrix: CardArray, parts: int, log_team: int) -> tuple[int, int]:
    return -(-matrix.rows // (THREADS >> log_team)), parts


def bind_pieces(function: kernel, width: int, *arguments: Any) -> Call:
    """Binds a kernel whose threads each get one piece of the first argument.

    The kernel's last argument is `log_team`.
    """
    pieces = arguments[0].columns // width
    # The largest team that leaves few threads idle at the end of a row.
    log_team = next((at for at in range(_LOG_THREADS, 3, -1) if -pieces % 2**at <= pieces // 8), 3)
    return function.bind(_grid(arguments[0], -(-pieces >> log_team), log_team), *arguments, log_team)


def bind_runs(function: kernel, width: int, matrix: CardArray, size: int, *arguments: Any) -> Call:
    """Binds a kernel whose teams each get a run of `size` of the matrix's columns, such as a head."""
    log_team = min(_LOG_THREADS, (size // width - 1).bit_length())
    return function.bind(_grid(matrix, matrix.columns // size, log_team), *arguments, log_team)


def _make_copy(access: Any) -> Callable[..., None]:
    width = access.WIDTH

    def copy(y: OutMatrix, x: Matrix, addend: Matrix, factor: float, log_team: Int32) -> None:
        """y = factor · x, plus any addend."""
        row, column = own_piece(width, log_team)
        if row < y.rows and column < y.columns:
            values = cuda.local.array(width, float32)
            given = access.load(x, row, column)
            for i in range(width):
                values[i] = given[i] * factor
            if addend.rows:
                given = access.load(addend, row, column)
                for i in range(width):
                    values[i] += given[i]
            access.store(y, row, column, values)

    return copy


_COPY = for_each_access(_make_copy)


def bind_copy(y: CardArray, x: CardArray, addend: CardArray | None = None, factor: float = 1.0) -> Launch:
    access = CHUNKED if are_chunked(y, x, addend) else ANY
    return bind_pieces(_COPY[access], access.WIDTH, y, x, addend, factor)
