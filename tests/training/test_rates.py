"""The default rate, --replay, the advice on a low rate, and resuming."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.training.resolving import default_lora_rate
from tests.support import LIGHTHOUSE, logged, stored_bytes

ROWS = [{"prompt": f"{number}?", "completion": str(number % 3)} for number in range(60)]


def stop_at_step_2(progress):
    if (progress.phase, progress.done) == ("train", 2):
        raise nbllm.Cancel


def tune(model, data, path, on_progress=None, **settings):
    return nbllm.finetune(model, data, path, nbllm.FinetuneSettings(**settings), on_progress=on_progress)


def test_auto_is_the_default():
    assert nbllm.FinetuneSettings(learning_rate="auto") == nbllm.FinetuneSettings()


@pytest.mark.parametrize(
    ("width", "size", "rate"),
    [
        (128, 0.5, 2e-3),
        (576, 0.19, 1.4e-3),
        (2048, 0.11, 4e-4),
        (8192, 0.11, 2e-4),
        (1024, 0.05, 5e-4),
        (1024, 0.01, 2e-4),
    ],
)
def test_the_default_lora_rate_follows_the_width_and_the_size_of_the_weights(small_model, width, size, rate):
    model = read_gguf(small_model)
    sizes = {"embedding_length": width, "attention.head_count": 2, "attention.head_count_kv": 2}
    metadata = {f"llama.{key}": GGUFValue(value, GGUFValueType.UINT32) for key, value in sizes.items()}
    matrix = StoredTensor.of(np.array([[size, -size]], np.float32))
    model = replace(model, metadata=model.metadata | metadata, tensors={"blk.0.ffn_up.weight": matrix})
    assert default_lora_rate(model) == rate


def test_a_low_rate_is_undertrained(small_model, tmp_path):
    result = tune(small_model, LIGHTHOUSE, tmp_path / "a.gguf", context=32, lora_rank=2, learning_rate=5e-5)
    assert result.undertrained
    assert any("undertrained" in line and "-lr 0.0002" in line for line in result.findings)


def test_a_cheap_held_out_set_is_scored_often_enough_for_a_curve(small_model, tmp_path):
    def scores(**settings):
        tune(
            small_model,
            LIGHTHOUSE,
            tmp_path / "a.gguf",
            context=64,
            epochs=1,
            log=tmp_path / "log",
            **settings,
        )
        return len(logged(tmp_path / "log", "val_loss"))

    assert scores(val_split=0.01) >= 10
    assert scores(val_split=0.3) == scores(val_split=0.01, patience=2) == 2


def test_a_run_resumes_at_the_rate_that_it_began_with(small_model, tmp_path):
    job, common = (small_model, LIGHTHOUSE, tmp_path / "a.gguf"), {"context": 32, "steps": 4, "lora_rank": 2}
    tune(*job, stop_at_step_2, learning_rate=1e-3, **common)
    assert tune(*job, resume=True, **common).learning_rate == 1e-3
    assert tune(*job, **common).learning_rate == 2e-4


def test_replay_keeps_the_models_own_replies_and_resumes_to_the_same_bytes(chat_model, tmp_path):
    common = {"context": 160, "steps": 60, "learning_rate": 3e-3}
    plain = tune(chat_model, ROWS, tmp_path / "plain.gguf", **common)
    replayed = tune(chat_model, ROWS, tmp_path / "replayed.gguf", replay=0.5, **common)
    assert replayed.general.perplexity_ratio < min(1, plain.general.perplexity_ratio)
    tune(chat_model, ROWS, tmp_path / "again.gguf", stop_at_step_2, replay=0.5, **common)
    resumed = tune(chat_model, ROWS, tmp_path / "again.gguf", replay=0.5, resume=True, **common)
    assert stored_bytes(resumed.output) == stored_bytes(replayed.output)


def test_a_model_that_does_not_chat_is_not_checked_and_cannot_replay(small_model, tmp_path):
    assert tune(small_model, ROWS, tmp_path / "a.gguf", steps=1).general is None
    with pytest.raises(nbllm.NbllmError, match="needs a chat model"):
        tune(small_model, ROWS, tmp_path / "a.gguf", replay=0.2)
