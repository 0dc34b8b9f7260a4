"""Checkpoints, and the ways in which a run ends."""

import errno
import json
import os
import shutil
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbllm
from nbllm import NbllmError
from nbllm.formats.gguf_reader import read_gguf
from nbllm.jobs.finetune import open_run
from nbllm.training.checkpoints.store import CheckpointStore
from nbllm.training.plan import plan_training
from nbllm.units import parse_duration
from tests.datasets.templates import TEMPLATES
from tests.support import HARBOUR, LIGHTHOUSE, SMALL, TINY, chat, edited, json_lines, logged, weights_of

SCHEDULED = {"steps": 10, "schedule": "cosine", "warmup": 2, "learning_rate": 1e-3, "context": 80}
OVERFITTING = {
    "model": TINY,
    "out_type": "f32",
    "text": HARBOUR,
    "context": 128,
    "learning_rate": 2e-3,
    "steps": 40,
    "eval_every": 4,
}


def cancel_at(step, phase="train"):
    def on_progress(progress):
        if (progress.phase, progress.done) == (phase, step):
            raise nbllm.Cancel

    return on_progress


def without_times(log):
    return [json.loads(line) | {"seconds": 0} for line in log.read_text().splitlines()]


@pytest.mark.parametrize(
    "settings",
    [
        SCHEDULED,
        SCHEDULED | {"dtype": "bf16", "optimizer": "adamw8bit"},
        SCHEDULED | {"dtype": "bf16", "optimizer": "adafactor"},
        SCHEDULED | {"lora_rank": 3},
        SCHEDULED | {"optimizer": "sgd", "momentum": 0.9, "batch_size": 160, "micro_batch_size": 80},
        {"optimizer": "lbfgs", "steps": 10, "lbfgs_history": 3},
    ],
    ids=["f32", "bf16-adamw8bit", "bf16-adafactor", "lora", "momentum", "lbfgs"],
)
def test_ten_steps_equal_four_a_stop_and_six_more(tune, tmp_path, settings):
    whole = tune(output="whole.gguf", **settings)
    log = without_times(tmp_path / "log.jsonl")
    stopped = tune(on_progress=cancel_at(4), **settings)
    assert (stopped.status, stopped.steps, stopped.output) == ("cancelled", 4, None)
    assert not (tmp_path / "out.gguf").exists()
    seen = []
    resumed = tune(resume=True, on_progress=seen.append, **settings)
    assert [each.done for each in seen if each.phase == "train"] == [5, 6, 7, 8, 9, 10]
    assert Path(resumed.output).read_bytes() == Path(whole.output).read_bytes()
    assert without_times(tmp_path / "log.jsonl") == log
    assert (resumed.tokens_trained, resumed.val_loss_before) == (whole.tokens_trained, whole.val_loss_before)
    assert resumed.checkpoint is None
    assert not Path(stopped.checkpoint).exists()


def test_a_cancelled_evaluation_is_done_again(tune, tmp_path):
    def on_progress(progress):
        if progress.phase == "held-out" and (tmp_path / "log.jsonl").exists():
            raise nbllm.Cancel

    assert tune(steps=6, eval_every=3, on_progress=on_progress).steps == 3
    tune(steps=6, eval_every=3, resume=True)
    assert logged(tmp_path / "log.jsonl", "after_step") == [0, 3, 6]


def test_cancelling_before_the_first_step_writes_nothing(tune, tmp_path):
    assert tune(on_progress=cancel_at(1, "held-out")).steps == 0
    assert list(tmp_path.iterdir()) == []


def test_what_a_resumed_run_leaves_unset_comes_from_its_checkpoint(tune, monkeypatch):
    given = {"steps": 6, "lora_rank": 2}
    whole = tune(output="whole.gguf", context=40, val_split=0.3, lora_alpha=3, **given)
    tune(on_progress=cancel_at(2), context=40, val_split=0.3, lora_alpha=3, **given)
    monkeypatch.setattr("nbllm.training.resolving.MOST_LORA_RATE", 1e-5)
    monkeypatch.setattr("nbllm.training.resolving.LORA_WARMUP", 0.5)
    resumed = tune(resume=True, context=None, **given)
    assert Path(resumed.output).read_bytes() == Path(whole.output).read_bytes()


def test_with_no_checkpoint_resuming_starts_afresh(tune):
    assert tune(steps=3, resume=True).steps == 3


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"learning_rate": 0.5}, "-lr was 0.001 and is now 0.5"),
        (
            {"seed": 1, "context": 81},
            "-c was 80 and is now 81; -b was 80 and is now 81; --seed was 0 and is now 1",
        ),
        ({"optimizer": "sgd"}, "--optimizer was adamw"),
        ({"lora_rank": 2}, "--lora-rank was None and is now 2"),
        ({"freeze": "norm"}, "the choice of tensors to train differs"),
        ({"steps": 11}, "the run had 10 steps, of which 4 are done"),
        ({"text": HARBOUR}, r"the training data \(.*\) differs"),
        ({"val_file": HARBOUR}, "the held-out data differs"),
        ({"model": "other.gguf"}, ": the model differs"),
        ({"resume": False}, "holds an unfinished run, at step 4. Add --resume"),
    ],
    ids=str,
)
def test_another_run_is_refused_and_the_difference_named(tune, tmp_path, monkeypatch, changed, message):
    monkeypatch.chdir(tmp_path)
    nbllm.init("other.gguf", nbllm.InitSettings(**SMALL, seed=1))
    latest = Path(tune(on_progress=cancel_at(4), **SCHEDULED).checkpoint) / "latest.checkpoint"
    before = latest.read_bytes(), (tmp_path / "log.jsonl").read_bytes()
    with pytest.raises(NbllmError, match=message):
        tune(**SCHEDULED | {"resume": True} | changed)
    assert (latest.read_bytes(), (tmp_path / "log.jsonl").read_bytes()) == before


def test_copies_of_the_model_and_a_text_saved_another_way_are_the_same_run(
    tune, tmp_path, small_model, short_text
):
    tune(on_progress=cancel_at(4), **SCHEDULED)
    (tmp_path / "copy.txt").write_text(short_text.read_text(), "utf-16", newline="\r\n")
    model = shutil.copy(small_model, tmp_path / "copy.gguf")
    assert tune(model, tmp_path / "copy.txt", resume=True, out_type="f16", **SCHEDULED).steps == 10


def test_a_template_that_prints_the_date_resumes_on_a_later_day(tune, tmp_path, chat_model, monkeypatch):
    data = json_lines(tmp_path / "data.jsonl", [{"messages": chat("A?", letter)} for letter in "ABC"])
    common = {
        "model": chat_model,
        "text": data,
        "chat_template": TEMPLATES["llama3"],
        "context": 99,
        "steps": 3,
    }
    tune(on_progress=cancel_at(1), **common)
    later = SimpleNamespace(today=lambda: date(2099, 1, 1), fromisoformat=date.fromisoformat)
    monkeypatch.setattr("nbllm.jobs.finetune.date", later)
    assert tune(resume=True, **common).steps == 3


def test_the_recorded_threads_micro_batch_and_recomputation_are_reused(
    tune, tmp_path, monkeypatch, small_model, short_text
):
    common = {"context": 32, "batch_size": 128, "steps": 6}
    tune(on_progress=cancel_at(2), threads=3, micro_batch_size=64, recompute=True, **common)
    for cores, threads in ((8, 3), (1, 1)):
        monkeypatch.setattr("nbllm.host.default_threads", lambda cores=cores: cores)
        settings = nbllm.FinetuneSettings(resume=True, **common)
        training, _ = open_run(small_model, short_text, tmp_path / "out.gguf", settings, None)
        plan = plan_training(training)
        assert (plan.work.body.rows, plan.work.recompute, plan.threads) == (64, True, threads)


def test_a_run_at_a_constant_rate_can_be_made_longer(tune):
    whole = tune(steps=9, learning_rate=1e-4, output="whole.gguf")
    assert tune(steps=4, learning_rate=1e-4, checkpoint_every=100).checkpoint
    assert (
        Path(tune(steps=9, checkpoint_every=100, resume=True).output).read_bytes()
        == Path(whole.output).read_bytes()
    )


def test_a_checkpoint_gives_its_result_and_can_still_go_on(tune):
    whole = tune(output="whole.gguf", **SCHEDULED)
    tune(on_progress=cancel_at(4), **SCHEDULED)
    early = tune(resume=True, **SCHEDULED | {"steps": 4})
    assert (early.steps, weights_of(early.output).keys()) == (4, weights_of(whole.output).keys())
    assert Path(tune(resume=True, **SCHEDULED).output).read_bytes() == Path(whole.output).read_bytes()


def test_a_long_run_checkpoints_by_default(tune, tmp_path, monkeypatch):
    now, seen = [0.0], []
    monkeypatch.setattr("nbllm.training.pace.time", SimpleNamespace(monotonic=lambda: now[0]))

    def on_progress(progress):
        if progress.phase == "train":
            now[0] += 4 * 60
            seen.append((tmp_path / "out.gguf.checkpoints" / "latest.checkpoint").exists())

    tune(steps=10, on_progress=on_progress)
    assert seen == [False] * 3 + [True] * 7
    assert logged(tmp_path / "log.jsonl", "after_step") == [0, 8, 10]


@pytest.mark.parametrize("place", [200, 0.5, -40])
def test_a_damaged_checkpoint_is_refused(tune, place):
    latest = Path(tune(on_progress=cancel_at(4), **SCHEDULED).checkpoint) / "latest.checkpoint"
    content = bytearray(latest.read_bytes())
    at = int(len(content) * place) if isinstance(place, float) else place
    content[at : at + 24] = b"x" * 24
    latest.write_bytes(content)
    with pytest.raises(NbllmError, match="damaged"):
        tune(resume=True, **SCHEDULED)


def test_a_checkpoint_has_a_version_and_is_no_model(tune):
    latest = Path(tune(on_progress=cancel_at(1)).checkpoint) / "latest.checkpoint"
    assert read_gguf(latest).get("nbllm.checkpoint.version", int) == 2
    with pytest.raises(NbllmError, match="this is a checkpoint, not a model"):
        nbllm.perplexity(latest, HARBOUR)
    edited(latest, latest, {"nbllm.checkpoint.version": 3})
    with pytest.raises(NbllmError, match="later nbllm"):
        tune(resume=True)


def test_two_runs_cannot_share_a_folder(tune, tmp_path):
    other = CheckpointStore(tmp_path / "out.gguf", nbllm.FinetuneSettings())
    other.claim(create=True)
    with pytest.raises(NbllmError, match="Another run is using"):
        tune(steps=1)
    other.release()


def test_a_run_never_deletes_a_checkpoint_that_is_not_its_own(tune, tmp_path):
    theirs = tmp_path / "out.gguf.checkpoints" / "latest.checkpoint"

    def another_run_saves(_):
        theirs.parent.mkdir(exist_ok=True)
        theirs.write_text("theirs")

    tune(steps=2, on_progress=another_run_saves)
    assert theirs.read_text() == "theirs"


def test_divergence_leaves_the_last_good_checkpoint(tune, tmp_path):
    settings = {
        "learning_rate_min": 1e30,
        "decay_epochs": 1,
        "val_split": 0,
        "checkpoint_every": 1,
        "context": 300,
    }
    with pytest.raises(NbllmError, match=r"not finite after step 3.* checkpoint of step 2 .* is intact"):
        tune(**settings)
    assert not (tmp_path / "out.gguf").exists()
    with pytest.raises(NbllmError, match="at step 2"):
        tune(**settings)


def test_a_full_disk_leaves_the_last_checkpoint(tune, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(progress):
        if progress.done == 5:
            patch.setattr(os, "fsync", fail)

    whole = tune(output="whole.gguf", **SCHEDULED)
    with monkeypatch.context() as patch, pytest.raises(NbllmError, match=r"No space left.* step 4 .* intact"):
        tune(checkpoint_every=2, on_progress=fill, **SCHEDULED)
    assert [path.name for path in (tmp_path / "out.gguf.checkpoints").iterdir()] == ["latest.checkpoint"]
    assert Path(tune(resume=True, **SCHEDULED).output).read_bytes() == Path(whole.output).read_bytes()


def test_a_result_that_cannot_be_written_is_kept_as_a_checkpoint(tune, tmp_path):
    with pytest.raises(NbllmError, match=r"Cannot write .* step 3 .* intact"):
        tune(steps=3, on_progress=lambda _: (tmp_path / "out.gguf").mkdir(exist_ok=True))
    (tmp_path / "out.gguf").rmdir()
    assert tune(steps=3, resume=True).status == "completed"


def test_room_for_checkpoints_is_checked_first(tune, small_model, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * small_model.stat().st_size))
    with pytest.raises(NbllmError, match="With its checkpoints, the run takes"):
        tune(checkpoint_every=5)
    assert tune(steps=1).status == "completed"
    assert "goes on without regular checkpoints" in caplog.text


@pytest.mark.parametrize("stop", [None, 2, 18])
def test_keep_best_writes_the_weights_with_the_lowest_loss(tune, tmp_path, stop):
    if stop:
        tune(keep_best=True, on_progress=cancel_at(stop), **OVERFITTING)
    result = tune(keep_best=True, resume=True, **OVERFITTING)
    losses = logged(tmp_path / "log.jsonl", "val_loss")
    assert losses[0] > result.val_loss_after == min(losses) == losses[result.best_step // 4] < losses[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.jsonl", "out.gguf"]
    again = tune(**OVERFITTING | {"model": result.output, "steps": 1, "output": "again.gguf"})
    assert again.val_loss_before == min(losses)


def test_patience_stops_early_and_keeps_the_best(tune):
    result = tune(patience=2, **OVERFITTING)
    assert (result.status, result.steps) == ("early_stopped", result.best_step + 2 * 4)


def test_the_best_weights_outlive_a_divergence(tune, tmp_path):
    with pytest.raises(NbllmError, match=r"not finite .*out.gguf has the best weights, those of step 2"):
        tune(context=300, learning_rate=1e-3, learning_rate_min=1e30, decay_epochs=1, keep_best=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.jsonl", "out.gguf"]


def test_if_no_step_helps_the_best_is_the_start(tune):
    result = tune(TINY, LIGHTHOUSE, keep_best=True, learning_rate=0.5, steps=2)
    assert result.best_step == 0
    assert all((each == weights_of(TINY)[name]).all() for name, each in weights_of(result.output).items())
    assert "No step lowered" in result.findings[-1]


def test_max_time_fits_the_run_and_its_schedule(tune, tmp_path, monkeypatch):
    now = [0.0]
    for module in ("training.pace", "jobs.finetune"):
        monkeypatch.setattr(f"nbllm.{module}.time", SimpleNamespace(monotonic=lambda: now[0]))

    def a_minute_a_step(progress):
        now[0] += 60 * (progress.phase == "train")
        cancel_at(7)(progress)

    common = {"max_time": "20.5m", "steps": 1000, "schedule": "linear", "learning_rate": 1e-3}
    tune(on_progress=a_minute_a_step, **common)
    now[0] += 1e6  # the time while it is stopped does not count
    assert tune(on_progress=a_minute_a_step, resume=True, **common).steps == 20
    assert logged(tmp_path / "log.jsonl", "lr") == pytest.approx([1e-3 * (1 - x / 20) for x in range(20)])


def test_a_dry_run_estimates_the_time(plan, monkeypatch):
    monkeypatch.setattr("nbllm.planning.timing._product_speed", lambda *_: 1e6)
    monkeypatch.setattr("nbllm.planning.timing._copy_speed", lambda _: 1e30)
    monkeypatch.setattr("nbllm.planning.timing.ATTENTION_PADDING", 0)
    planned = plan(TINY, LIGHTHOUSE, context=8, steps=10, val_split=0)
    assert planned.estimated_seconds == pytest.approx(6 * planned.trainable_parameters * 80 / 1e6, rel=0.03)
    assert (
        plan(TINY, LIGHTHOUSE, context=8, val_split=0, max_time=planned.estimated_seconds * 1.05).steps == 10
    )


def test_the_cpu_is_not_timed_beside_an_assumed_card(plan, monkeypatch):
    monkeypatch.setattr("nbllm.planning.timing._measured", measured := {})
    planned = plan(assume_gpu=2**30, gpu_layers=1)
    assert set(planned.splits) == {"CPU", "CUDA0"}
    assert (planned.estimated_seconds, measured) == (None, {})


def test_plans_rest_on_the_same_speeds(plan):
    assert plan().estimated_seconds == plan().estimated_seconds


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("8h", 28_800), ("1h 30min", 5400), ("0.5 days", 43_200), ("90S", 90), ("8", None), ("", None)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
