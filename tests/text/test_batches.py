import numpy as np

from nbllm.text.batches import Batch, Segment


def test_a_batch_lays_segments_end_to_end():
    first = Segment(np.array([10, 11, 12]), np.array([True, True]))
    batch = Batch([first, Segment(np.array([20, 21, 22, 23]), np.array([True, False, True]))], 7)
    assert batch.tokens.tolist() == [10, 11, 20, 21, 22, 0, 0]
    assert batch.positions.tolist() == [0, 1, 0, 1, 2, 0, 0]
    assert batch.starts.tolist() == [0, 0, 2, 2, 2, 5, 6]
    assert batch.scored_rows[: batch.count].tolist() == [0, 1, 2, 4]
    assert batch.targets[: batch.count].tolist() == [11, 12, 21, 23]
