"""--tensorboard, as TensorBoard's own reader sees it."""

import json
import sys
from dataclasses import replace

import pytest

import nbllm


def scalars(folder):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reading.EventAccumulator(str(folder)).Reload()
    return {tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_a_resumed_run_shows_each_figure_of_the_log_once(tmp_path, small_model, short_text):
    pytest.importorskip("tensorboard")
    folder, log = tmp_path / "runs" / "first", tmp_path / "log"
    settings = nbllm.FinetuneSettings(
        context=32,
        steps=5,
        learning_rate=1e-5,
        eval_every=2,
        checkpoint_every=2,
        resume=True,
        log=log,
        tensorboard=folder,
    )

    def crash(progress):
        if (progress.phase, progress.done) == ("train", 4):
            raise RuntimeError("after step 3 is logged, and before its checkpoint")

    job = small_model, short_text, tmp_path / "out.gguf"
    with pytest.raises(RuntimeError):
        nbllm.finetune(*job, settings, on_progress=crash)
    assert scalars(folder)["train/loss"][-1][0] >= 3
    nbllm.finetune(*job, replace(settings, steps=6))

    lines, found = [json.loads(line) for line in log.read_text().splitlines()], scalars(folder)
    for tag, key, step in [
        ("train/loss", "loss", "step"),
        ("train/lr", "lr", "step"),
        ("train/tokens_read", "tokens_read", "step"),
        ("val/loss", "val_loss", "after_step"),
        ("val/accuracy", "val_accuracy", "after_step"),
    ]:
        assert found[tag] == [(x[step], pytest.approx(x[key], rel=1e-6)) for x in lines if key in x]
    assert [step for step, _ in found["train/loss"]] == [1, 2, 3, 4, 5, 6]


def test_a_file_in_the_folders_place_is_refused_before_the_model_is_opened(short_text, tmp_path):
    pytest.importorskip("tensorboard")
    settings = nbllm.FinetuneSettings(tensorboard=short_text / "events")
    with pytest.raises(nbllm.NbllmError, match="is a file"):
        nbllm.finetune("missing.gguf", short_text, tmp_path / "out.gguf", settings)


def test_the_missing_extra_is_named(short_text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    settings = nbllm.FinetuneSettings(tensorboard=tmp_path / "events")
    with pytest.raises(nbllm.NbllmError, match=r"pip install '.\[tensorboard\]'"):
        nbllm.finetune("missing.gguf", short_text, tmp_path / "out.gguf", settings)
