import pytest

import nbllm
from tests.support import json_lines


@pytest.fixture
def samples(tmp_path, chat_model):
    """Gives a function that tokenizes some records, or a path, and returns the samples."""

    def samples(data, model=chat_model, **settings):
        source = json_lines(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        return nbllm.tokenize(model, source, nbllm.TextSettings(**settings)).samples

    return samples
