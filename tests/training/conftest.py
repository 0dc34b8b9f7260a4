import pytest

import nbllm


@pytest.fixture
def tune(tmp_path, small_model, short_text):
    def tune(model=small_model, text=short_text, on_progress=None, output="out.gguf", **settings):
        settings = nbllm.FinetuneSettings(**{"context": 32, "log": tmp_path / "log.jsonl"} | settings)
        return nbllm.finetune(model, text, tmp_path / output, settings, on_progress=on_progress)

    return tune


@pytest.fixture
def plan(tmp_path, small_model, short_text):
    def plan(model=small_model, text=short_text, assume_gpu=None, **settings):
        settings = nbllm.FinetuneSettings(**{"context": 32} | settings)
        return nbllm.plan_finetune(model, text, tmp_path / "out.gguf", settings, assume_gpu=assume_gpu)

    return plan
