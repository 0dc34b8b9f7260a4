import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nbllm.text.batches import Batch, Segment, rows_needed


def test_a_batch_lays_segments_end_to_end():
    first = Segment(np.array([10, 11, 12]), np.array([True, True]))
    batch = Batch([first, Segment(np.array([20, 21, 22, 23]), np.array([True, False, True]))], 7)
    assert batch.tokens.tolist() == [10, 11, 20, 21, 22, 0, 0]
    assert batch.positions.tolist() == [0, 1, 0, 1, 2, 0, 0]
    assert batch.starts.tolist() == [0, 0, 2, 2, 2, 5, 6]
    assert batch.scored_rows[: batch.count].tolist() == [0, 1, 2, 4]
    assert batch.targets[: batch.count].tolist() == [11, 12, 21, 23]


def chat(prompt, reply):
    tokens = np.array([*prompt, *reply])
    return Segment(tokens, np.arange(1, len(tokens)) >= len(prompt))


def test_a_follower_has_rows_only_for_what_it_does_not_share():
    batch = Batch([chat([1, 2, 3, 4, 6], [30, 31]), chat([1, 2, 3, 4, 5], [20])], 8, sharing_limit=8)
    assert batch.tokens.tolist() == [1, 2, 3, 4, 5, 6, 30, 0]
    assert batch.positions.tolist() == [0, 1, 2, 3, 4, 4, 5, 0]
    assert batch.starts.tolist() == [0, 0, 0, 0, 0, 5, 5, 7]
    assert batch.prefix_starts.tolist() == [0, 0, 0, 0, 0, 0, 0, 7]
    assert batch.prefix_stops.tolist() == [0, 0, 0, 0, 0, 4, 4, 7]
    assert batch.scored_rows[: batch.count].tolist() == [5, 6, 4]
    assert batch.targets[: batch.count].tolist() == [30, 31, 20]
    assert (batch.length, batch.inputs) == (7, 11)


def test_each_of_several_prefixes_is_laid_out_once():
    preamble = [9] * 5
    segments = [chat([*preamble, *[kind] * 20, own], [1]) for own in range(3) for kind in (7, 8)]
    assert rows_needed(segments, 99) == 2 * 25 + 6


def test_inputs_that_are_scored_are_not_shared():
    assert rows_needed([chat([1], range(20))] * 2, 99) == 40


SEGMENTS = st.builds(
    lambda stem, length, tail, reply: chat([stem] * length + tail, reply),
    st.integers(0, 1),
    st.integers(1, 12),
    st.lists(st.integers(0, 1), max_size=4),
    st.lists(st.integers(0, 1), min_size=1, max_size=3),
)


@given(st.lists(SEGMENTS, max_size=8), st.sampled_from([0, 5, 9]))
def test_every_target_follows_the_tokens_that_it_would_alone(segments, window):
    limit = window or 99
    batch = Batch(segments, rows_needed(segments, limit) + 1, limit)
    starts, firsts, stops = (batch.input(x, window) for x in ("starts", "prefix_starts", "prefix_stops"))
    assert (np.diff([starts, firsts]) >= 0).all()
    assert (np.diff([firsts, stops, starts], axis=0) >= 0).all()
    targets = [(segment, at) for segment in segments for at in np.flatnonzero(segment.scored)]
    assert batch.count == len(targets)
    for row, target, (segment, at) in zip(batch.scored_rows, batch.targets, targets, strict=False):
        seen = [*range(firsts[row], stops[row]), *range(starts[row], row + 1)]
        positions = list(range(at + 1))[-limit:]
        assert batch.positions[seen].tolist() == positions
        assert batch.tokens[seen].tolist() == segment.tokens[positions].tolist()
        assert target == segment.tokens[at + 1]
