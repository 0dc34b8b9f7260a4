"""-lr auto, --replay, the advice on a low rate, and resuming with each."""

import pytest

import nbllm
from nbllm.training.checkpoints import store
from nbllm.training.rate_search import _lowest
from tests.support import LIGHTHOUSE, logged, stored_bytes

ROWS = [{"prompt": f"{number}?", "completion": str(number % 3)} for number in range(60)]


def stop_at_step_2(progress):
    if (progress.phase, progress.done) == ("train", 2):
        raise nbllm.Cancel


def tune(model, data, path, on_progress=None, **settings):
    return nbllm.finetune(model, data, path, nbllm.FinetuneSettings(**settings), on_progress=on_progress)


def test_the_parabola_finds_the_lowest_point_between_trials():
    assert _lowest({at: (at - 0.3) ** 2 for at in (-1, 0, 1)}) == pytest.approx(0.3)
    assert _lowest({0: 2.0, 1: 1.0, 2: float("inf")}) == 1


@pytest.mark.parametrize("way", [{"optimizer": "adamw8bit"}, {"lora_rank": 2}], ids=["weights", "LoRA"])
def test_auto_is_the_run_at_the_rate_that_it_chose_and_resumes_at_it(small_model, tmp_path, way):
    common = {"context": 32, "steps": 60, "schedule": "linear"} | way
    auto = tune(small_model, LIGHTHOUSE, tmp_path / "auto.gguf", learning_rate="auto", **common)
    fixed = tune(small_model, LIGHTHOUSE, tmp_path / "fixed.gguf", learning_rate=auto.learning_rate, **common)
    assert stored_bytes(auto.output) == stored_bytes(fixed.output)
    assert (
        auto.val_loss_after < tune(small_model, LIGHTHOUSE, tmp_path / "usual.gguf", **common).val_loss_after
    )
    again, phases = (small_model, LIGHTHOUSE, tmp_path / "again.gguf"), []
    tune(*again, stop_at_step_2, learning_rate="auto", **common)
    resumed = tune(*again, lambda x: phases.append(x.phase), learning_rate="auto", resume=True, **common)
    assert "trial" not in phases
    assert stored_bytes(resumed.output) == stored_bytes(auto.output)


def test_a_low_rate_is_undertrained(small_model, tmp_path):
    result = tune(small_model, LIGHTHOUSE, tmp_path / "a.gguf", context=32, lora_rank=2, learning_rate=1e-4)
    assert result.undertrained
    assert any("undertrained" in line and "-lr 0.002" in line for line in result.findings)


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


def test_a_checkpoint_from_before_the_rate_followed_the_width_resumes_at_its_rate(
    small_model, tmp_path, monkeypatch
):
    job, common = (small_model, LIGHTHOUSE, tmp_path / "a.gguf"), {"context": 32, "steps": 4, "lora_rank": 2}
    write = store.write_snapshot

    def as_released(path, tensors, description):
        write(path, tensors, {key: value for key, value in description.items() if key != "learning_rate"})

    with monkeypatch.context() as patch:
        patch.setattr(store, "write_snapshot", as_released)
        tune(*job, stop_at_step_2, learning_rate=2e-4, **common)
    assert tune(*job, resume=True, **common).learning_rate == 2e-4
    assert tune(*job, **common).learning_rate == 2e-3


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
