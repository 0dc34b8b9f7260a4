"""The warp primitives' twins, against the fragment layouts of NVIDIA's PTX ISA manual.

The tables restate its sections "Matrix Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".
"""

import threading

import numpy as np
import pytest

from nbllm.backends.cuda import twins
from nbllm.backends.cuda.tensor_tile import chunk_offset
from nbllm.backends.cuda.turns import Turns

#: Of each element of a fragment: its row and column, for g = lane // 4 and t = 2 · (lane % 4).
A = lambda g, t: [  # noqa: E731
    *[(g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1)],
    *[(g, t + 8), (g, t + 9), (g + 8, t + 8), (g + 8, t + 9)],
]
B = lambda g, t: [(t, g), (t + 1, g), (t + 8, g), (t + 9, g)]  # noqa: E731
C = lambda g, t: [(g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1)]  # noqa: E731
LOADED = lambda g, t: [(g, t), (g, t + 1)]  # noqa: E731


def fragment(matrix, layout, lane):
    return np.array([matrix[at] for at in layout(lane // 4, lane % 4 * 2)])


def as_bf16_pairs(values):
    """The first of two elements is in the low half of their register."""
    return tuple((np.float32(values).view(np.uint32) >> 16).astype(np.uint16).view(np.uint32))


def in_a_warp(function):
    warp, turns, results = twins.Warp(), Turns(), [None] * 32
    lanes = [
        threading.Thread(target=turns.taking(lambda at=at: results.__setitem__(at, function(at))))
        for at in range(32)
    ]
    for at, lane in enumerate(lanes):
        lane.warp, lane.thread_id, lane.wait_at, lane.copies = warp, at, turns.wait_at, [[]]
    turns.run(lanes)
    return results


def test_mma():
    a, b, c = (np.random.default_rng(x).integers(-99, 99, x) for x in ([16, 16], [16, 8], [16, 8]))
    actual = in_a_warp(
        lambda lane: twins.mma(
            as_bf16_pairs(fragment(a, A, lane)), as_bf16_pairs(fragment(b, B, lane)), fragment(c, C, lane)
        )
    )
    np.testing.assert_array_equal(actual, [fragment(a @ b + c, C, lane) for lane in range(32)])


@pytest.mark.parametrize("load", [twins.load_matrices, twins.load_transposed])
def test_ldmatrix(load):
    shared, rows = np.arange(40 * 8, dtype=np.uint16).reshape(40, 8), np.random.default_rng(0).permutation(40)
    actual = np.array(in_a_warp(lambda lane: load(shared, rows[lane], 0)), np.uint32)
    for number in range(4):
        matrix = shared[rows[8 * number : 8 * number + 8]]
        matrix = matrix.T if load is twins.load_transposed else matrix
        assert list(actual[:, number]) == [fragment(matrix, LOADED, x).view(np.uint32)[0] for x in range(32)]


def test_a_copy_lands_only_once_its_group_is_waited_for():
    def copy(_):
        shared, source = np.ones((2, 16), np.uint8), np.full((1, 16), 7, np.uint8)
        seen = []
        for stage in range(3):
            if stage < 2:
                twins.copy_async(shared, stage, 0, source, 0, 0, wanted=stage == 0)
            twins.commit_copies()
            twins.wait_for_older_copies()
            seen.append(list(shared[:, 15]))
        return seen

    assert in_a_warp(copy)[0] == [[255, 1], [7, 255], [7, 0]]


def test_bf16_rounds_to_the_nearest_and_ties_to_even():
    stored = np.zeros((1, 4), np.uint16)
    twins.store_bf16_quad(stored, 0, 0, (1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -np.inf))
    assert list(stored[0]) == [0x3F80, 0x3F82, 0x3F81, 0xFF80]


@pytest.mark.parametrize(("along_depth", "shape"), [(True, (128, 4)), (False, (32, 16))])
def test_the_tiles_chunks_fill_a_slice_and_meet_in_no_bank(along_depth, shape):
    locate = getattr(chunk_offset, "py_func", chunk_offset)
    chunks = np.array([locate(along_depth, *at) // 16 for at in np.ndindex(shape)]).reshape(shape)
    assert sorted(chunks.flat) == list(range(512))
    for eights in (
        chunks.reshape(-1, 8),
        chunks.T.reshape(-1, 8),
    ):  # as they are copied, and as they are read
        assert (np.sort(eights % 8) == range(8)).all()
