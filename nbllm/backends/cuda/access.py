"""How row-wise kernels reach their matrices.

Such a kernel is written once, over an `access`, and compiled twice. With ANY, a thread moves one value at a
time, of any float type. With CHUNKED, it moves eight bf16 values in one instruction.
"""

from collections.abc import Callable
from typing import Any

from numpy import float32, uint16

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.arguments import Matrix, OutMatrix
from nbllm.backends.cuda.card import OLDEST_CAPABILITY, TENSOR_CORES
from nbllm.backends.cuda.casts import int64, uint32, uint64
from nbllm.backends.cuda.commands import Call
from nbllm.backends.cuda.compiler import THREADS, cooperative, device, hardware, kernel, namespace
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import F32, bits_of, bitwise, read_float, widen
from nbllm.dtypes import DType

Values = Any


@device
def row_address(matrix: Matrix, row: int) -> Any:
    return matrix.address + int64(row) * int64(matrix.pitch)


@device
def load_value(matrix: Matrix, row: int, column: int) -> Any:
    return read_float(row_address(matrix, row), matrix.dtype, column)


@device
def store_value(matrix: OutMatrix, row: int, column: int, value: Any) -> None:
    """As float32 or bf16."""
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
    """Rounds eight values to bf16, as four words."""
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


def are_chunked(*activations: CardArray | None) -> bool:
    return all(each.dtype is DType.BF16 and each.is_chunked for each in activations if each)


def for_each_access(make: Callable[[Any], Callable[..., None]]) -> dict[Any, kernel]:
    return {each: kernel(make(each), variant=each.VARIANT, oldest=each.OLDEST) for each in (ANY, CHUNKED)}


@cooperative
def own_pieces(rows: int, pieces_in_row: int) -> Any:
    """The grid's threads take turns at the pieces of a matrix. This is the range of this thread's."""
    first = int64(cuda.blockIdx.x) * THREADS + cuda.threadIdx.x
    return range(first, int64(rows) * pieces_in_row, int64(cuda.gridDim.x) * THREADS)


@device
def place_of(piece: int, pieces_in_row: int) -> tuple[Any, Any]:
    """A piece's row, and its number within that row."""
    row = int64(uint64(piece) // uint64(uint32(pieces_in_row)))
    return row, piece - row * pieces_in_row


def bind_pieces(function: kernel, piece_size: int, *arguments: Any) -> Call:
    """For a kernel that goes over its first argument in `own_pieces`."""
    pieces = arguments[0].rows * arguments[0].columns // piece_size
    return function.bind_rows(-(-pieces // THREADS), *arguments)


@cooperative
def own_run(matrix: Matrix, size: int, team: int, width: int) -> tuple[Any, Any, Any, Any]:
    """Each `team` of threads takes a run of `size` columns, such as a head.

    This gives the row, the run's number in it, and where within the run this thread begins and ends. A team
    that is left over ends at once, and still takes part in the block's sums.
    """
    thread = int64(cuda.blockIdx.x) * THREADS + cuda.threadIdx.x
    runs = ptx.divide(matrix.columns, size)
    row, run = place_of(place_of(thread, team)[0], runs)
    return min(row, matrix.rows - 1), run, width * (thread & team - 1), size if row < matrix.rows else 0


def teams_for(matrix: CardArray, size: int, access: Any) -> tuple[tuple[int], int]:
    """The grid and the threads in a team, for `own_run`."""
    team = min(THREADS, 1 << (size // access.WIDTH - 1).bit_length())
    return (-(-matrix.rows * (matrix.columns // size) * team // THREADS),), team
