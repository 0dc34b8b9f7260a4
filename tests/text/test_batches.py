import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nbllm.text.batches import Batch, Window, perplexity_windows, training_windows


@given(st.integers(0, 60), st.integers(1, 12))
def test_by_default_every_token_but_the_first_is_a_target_once(length, context):
    windows = training_windows(np.arange(length), context, context, None)
    assert [token for window in windows for token in window.tokens[1:]] == list(range(1, length))


def test_overlapping_windows_stop_when_one_reaches_the_end():
    windows = training_windows(np.arange(10), 4, 2, None)
    assert [(window.tokens[1], window.tokens[-1]) for window in windows] == [(1, 4), (3, 6), (5, 8), (7, 9)]


def test_perplexity_scores_255_tokens_of_each_whole_chunk_of_512():
    assert [window.scored for window in perplexity_windows(np.arange(1500), 512, None)] == [255, 255]


def test_a_batch_lays_windows_end_to_end():
    batch = Batch([Window(np.array([10, 11, 12]), bos=1), Window(np.array([20, 21, 22, 23]), None, 1)], 7)
    assert batch.tokens.tolist() == [1, 11, 20, 21, 22, 0, 0]
    assert batch.positions.tolist() == [0, 1, 0, 1, 2, 0, 0]
    assert batch.starts.tolist() == [0, 0, 2, 2, 2, 5, 6]
    assert batch.scored_rows[: batch.count].tolist() == [0, 1, 3, 4]
    assert batch.targets[: batch.count].tolist() == [11, 12, 22, 23]
