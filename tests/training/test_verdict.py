import math
import weakref

import pytest

import nbllm
from nbllm.printing import shell_words
from nbllm.quantizing.layers import Quantizer
from nbllm.runtime.backend import CPU
from nbllm.runtime.program import Program
from tests.support import HARBOUR, LIGHTHOUSE, TINY, logged

OVERFITTING = {"val_file": HARBOUR, "context": 64, "learning_rate": 1e-3, "epochs": 12}


def loss_of(model, text=HARBOUR, **settings):
    """Over the windows that a run with a context of 64 holds out."""
    settings = nbllm.PerplexitySettings(context=64, stride=64, **settings)
    return math.log(nbllm.perplexity(model, text, settings).perplexity)


def test_a_run_that_helps_is_better(tune):
    result = tune(TINY, LIGHTHOUSE, val_file=HARBOUR, context=64, steps=20, learning_rate=3e-4)
    assert (result.verdict, result.overfitted, result.best_step) == ("better", False, 20)
    (compared,) = nbllm.perplexity(
        TINY, HARBOUR, nbllm.PerplexitySettings(context=64, stride=64, compare=result.output)
    ).comparisons
    assert result.held_out.interval == pytest.approx(compared.interval, rel=1e-5)


def test_an_overfitted_run_is_reported_as_such(tune, tmp_path):
    result, losses = tune(TINY, **OVERFITTING, keep_best=False), logged(tmp_path / "log.jsonl", "val_loss")
    assert result.overfitted
    assert 0 < result.best_step == logged(tmp_path / "log.jsonl", "after_step")[losses.index(min(losses))]
    assert "overfitted" in " ".join(result.findings)
    assert f"An earlier step was better. Step {result.best_step} " in result.summary.advice
    assert loss_of(result.output) == pytest.approx(losses[-1], rel=1e-5)


def test_keep_best_writes_the_model_with_the_lowest_loss(tune, tmp_path):
    result, losses = tune(TINY, **OVERFITTING, keep_best=True), logged(tmp_path / "log.jsonl", "val_loss")
    assert min(losses) < min(losses[0], losses[-1]) - 0.1
    assert loss_of(result.output) == pytest.approx(min(losses), rel=1e-5) == result.val_loss_after
    assert (result.verdict, result.overfitted) == ("better", True)


def test_a_run_that_harms_is_worse(tune):
    result = tune(TINY, val_file=HARBOUR, steps=2, learning_rate=0.1)
    assert (result.verdict, result.best_step) == ("worse", 0)
    assert "Verdict: worse" in result.findings[0]
    assert (result.summary.file, result.summary.command) == (
        str(TINY),
        shell_words(["llama-server", "-m", str(TINY)]),
    )
    assert "lower -lr" in result.summary.advice


@pytest.mark.parametrize(
    ("val_split", "cause"), [(0.05, "too little held-out data"), (0, "No data was held out")]
)
def test_without_enough_data_there_is_no_telling(tune, val_split, cause):
    result = tune(steps=10, learning_rate=1e-2, val_split=val_split)
    assert result.verdict == "unclear"
    assert cause in " ".join(result.findings)


@pytest.mark.parametrize(
    "settings",
    [
        {"out_type": "q4_0"},
        {"dtype": "bf16"},
        {"lora_rank": 4, "out_type": "bf16"},
        {"out_type": "q4_0", "keep_best": True},
    ],
    ids=str,
)
def test_the_figures_are_those_of_the_files(tune, tmp_path, settings):
    result = tune(TINY, val_file=HARBOUR, context=64, steps=3, learning_rate=1e-3, **settings)
    after = loss_of(TINY, lora=result.output) if result.is_adapter else loss_of(result.output)
    assert (result.val_loss_before, result.val_loss_after) == pytest.approx((loss_of(TINY), after), rel=1e-7)
    assert logged(tmp_path / "log.jsonl", "val_loss") != [result.val_loss_before, result.val_loss_after]


@pytest.mark.parametrize("val_split", [0, 0.3])
def test_a_watched_text_shows_forgetting(tune, tmp_path, val_split):
    (other := tmp_path / "other.txt").write_text("1 + 1 = 2; 2 + 2 = 4; " * 30)
    common = {"context": 64, "epochs": 3, "learning_rate": 3e-3, "out_type": "f32"}
    result = tune(TINY, other, watch_file=HARBOUR, val_split=val_split, **common)
    losses = logged(tmp_path / "log.jsonl", "watch_loss")
    assert (len(losses), result.watched.verdict) == (4, "worse")
    assert (losses[0], losses[-1]) == pytest.approx((loss_of(TINY), loss_of(result.output)), rel=1e-5)
    assert (result.summary.forgot, "--mix" in " ".join(result.findings)) == ("yes", True)


def test_a_resumed_run_reaches_the_same_verdict(tune):
    common = OVERFITTING | {"epochs": None, "watch_file": HARBOUR, "eval_every": 4, "checkpoint_every": 99}
    whole = tune(TINY, **common, steps=40, output="whole.gguf")
    tune(TINY, **common, steps=36)
    resumed = tune(TINY, **common, steps=40, resume=True)
    assert whole.best_step < 36
    assert (resumed.held_out, resumed.watched) == (whole.held_out, whole.watched)
    assert [x for x in resumed.findings if x not in whole.findings] == [f"Run:     {resumed.summary.command}"]


@pytest.mark.parametrize("settings", [{"out_type": "q8_0", "profile": True}, {"optimizer": "lbfgs"}], ids=str)
def test_each_pass_after_the_run_begins_with_the_last_ones_memory_free(tune, tmp_path, monkeypatch, settings):
    arenas, alive, allocate = [], [], CPU.allocate

    def noted(size):
        arenas.append(weakref.ref((memory := allocate(size)).base))
        return memory

    def counting(begin):
        def counted(*arguments):
            alive.append(sum(arena() is not None for arena in arenas))
            begin(*arguments)

        return counted

    tune(TINY, steps=1, report=tmp_path / "page.html", **settings)  # compiling keeps its callers' frames
    monkeypatch.setattr(CPU, "allocate", noted)
    for kind in (Program, Quantizer):
        monkeypatch.setattr(kind, "__init__", counting(kind.__init__))
    result = tune(TINY, steps=1, report=tmp_path / "page.html", **settings)
    loss_of(TINY, compare=result.output)
    assert len(alive) >= 5
    assert not any(alive), alive
