"""Whatever happens to one rank ends them all, with one message."""

import json
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

import nbllm
from nbllm import cluster, host
from nbllm.cluster.mpi import timeout_seconds
from nbllm.training.checkpoints.store import CheckpointStore
from tests.cluster.launching import IS_OPEN_MPI, finish, nbllm_on, needs_mpi, on_ranks, start, wait_for_steps
from tests.support import HARBOUR, LIGHTHOUSE, NBLLM, TINY, edited, logged, run

pytestmark = needs_mpi
TUNE = f"finetune -m {TINY} -f {HARBOUR} -c 32 -dev none -o out.gguf"
LONG = f"{TUNE} -lr 1e-4 --log log --steps 9999"


def rank_of(process, rank):
    variable = "OMPI_COMM_WORLD_RANK" if IS_OPEN_MPI else "PMI_RANK"
    children = psutil.Process(process.pid).children(recursive=True)
    return next(child for child in children if child.environ().get(variable) == str(rank))


def steps_in_checkpoint():
    return CheckpointStore(Path("out.gguf"), nbllm.FinetuneSettings()).open(resume=True).steps_done


def test_only_the_first_rank_prints_and_ranks_share_the_cores():
    code, out, err = finish(nbllm_on(*[f"{TUNE} --steps 2 --json"] * 2))
    assert (code, json.loads(out)["tokens_trained"]) == (0, 2 * 2 * 32)
    assert len(set(err.splitlines())) == len(err.splitlines())
    assert "one window for each rank" in err
    assert f"Using CPU ({max(1, host.default_threads() // 2)} thread" in err


def test_a_killed_rank_ends_all_and_another_number_resumes_the_run(record_property):
    process = nbllm_on(*[f"{LONG} --checkpoint-every 3"] * 3)
    wait_for_steps(process, 8)
    others = [rank_of(process, rank) for rank in (0, 2)]
    rank_of(process, 1).kill()
    assert finish(process)[0] != 0
    assert not [x for x in psutil.wait_procs(others, 5)[1] if x.status() != psutil.STATUS_ZOMBIE]
    line = f"{LONG} --steps {steps_in_checkpoint() + 6}"
    code, _, err = finish(nbllm_on(*[f"{line} --resume"] * 2))
    assert code == 0 and "Resuming after step" in err
    run(*NBLLM, *shlex.split(f"{line} -b 96 -o whole.gguf --log whole"))
    assert logged(Path("log"), "loss") == pytest.approx(logged(Path("whole"), "loss"), abs=1e-4)


def test_a_frozen_rank_ends_the_run_with_a_message_and_a_checkpoint():
    process = nbllm_on(*[f"{LONG} --checkpoint-every 3"] * 2, NBLLM_MPI_TIMEOUT="10")
    wait_for_steps(process, 5)
    rank_of(process, 1).suspend()
    code, _, err = finish(process)
    assert code != 0 and "has heard nothing from rank 1" in err and "Traceback" not in err
    assert f"The checkpoint of step {steps_in_checkpoint():,} in out.gguf.checkpoints is intact." in err


@pytest.mark.parametrize("value", ["2m", "-1", "1.5", "9" * 400])
def test_a_bad_timeout_is_named(monkeypatch, value):
    monkeypatch.setenv("NBLLM_MPI_TIMEOUT", value)
    with pytest.raises(nbllm.NbllmError, match="it must be a number of seconds"):
        timeout_seconds()


def wait_for_a_busy_rank():
    os.environ["NBLLM_MPI_TIMEOUT"] = "5"
    with cluster.joined() as ranks:
        return ranks.on_first(lambda: time.sleep(8) or "done")


def test_a_busy_rank_is_not_taken_for_a_lost_one():
    assert on_ranks(2, wait_for_a_busy_rank) == ["done", "done"]


@pytest.mark.parametrize("target", ["one rank", "mpiexec"])
def test_a_signal_stops_all_at_one_step(target):
    if IS_OPEN_MPI and target == "mpiexec":
        pytest.skip("Open MPI's launcher kills its ranks before they can stop")
    process = nbllm_on(*[f"{LONG} --json"] * 2)
    wait_for_steps(process, 3)
    (process if target == "mpiexec" else rank_of(process, 1)).send_signal(signal.SIGTERM)
    code, out, err = finish(process)
    assert (code, err.count("Stopped after step")) == (143, 1)
    assert json.loads(out)["steps"] == steps_in_checkpoint() == len(logged(Path("log"), "loss"))


@pytest.mark.parametrize(
    ("first", "second", "code", "message"),
    [
        ("-f missing.txt", "-f missing.txt", 1, "Error: Cannot read missing.txt"),
        ("", "-m missing.gguf", 1, "Error: Rank 1, on "),
        ("", "--steps x", 1, "'x' is not a valid integer"),
        ("-f -", "-f -", 2, "Standard input reaches only the first rank"),
    ],
)
def test_an_error_is_told_once(first, second, code, message):
    actual, out, err = finish(nbllm_on(f"{TUNE} {first}", f"{TUNE} {second}"))
    assert (actual, out, err.count("Error"), err.count(message)) == (code, "", 1, 1)


def test_other_commands_run_once():
    code, out, _ = finish(nbllm_on(*[f"convert -m {TINY} -o out.gguf"] * 2))
    assert (code, out.count("Wrote")) == (0, 1)


def test_without_the_extra_it_says_so_and_runs_nothing():
    hidden = "import sys; sys.modules['mpi4py'] = None; from nbllm_cli.main import main; main()"
    code, out, err = finish(start(*[[sys.executable, "-c", hidden, *shlex.split(TUNE)]] * 2))
    assert (code, out, err.count("pip install '.[mpi]'"), list(Path().iterdir())) == (1, "", 1, [])


def test_a_launcher_of_another_mpi_is_refused_and_can_be_ignored(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(AssertionError, match="started as 4 ranks, and MPI finds 1"):
        run(*NBLLM, *shlex.split(TUNE))
    monkeypatch.setenv("NBLLM_MPI", "0")
    assert cluster.launched() == (0, 1)


def failing_jobs(other_model):
    """The error of each, in one process, which also shows that a failure spoils no later job."""
    is_odd, errors = cluster.launched()[0] == 1, {}

    def tune(model=TINY, text=HARBOUR, on_progress=None, **changes):
        settings = nbllm.FinetuneSettings(
            **{"context": 32, "steps": 6, "learning_rate": 1e-5, "devices": ()} | changes
        )
        return nbllm.finetune(model, text, "out.gguf", settings, on_progress=on_progress)

    def fail_at_step_5(progress):
        if is_odd and (progress.phase, progress.done) == ("train", 5):
            raise RuntimeError("a bug")

    def fill_the_disk():
        with mock.patch("nbllm.formats.gguf_writer.write_tensor", side_effect=OSError(28, "No space left")):
            tune(checkpoint_every=2, resume=True, steps=9)

    jobs = {
        "model": lambda: tune(model=other_model if is_odd else TINY),
        "data": lambda: tune(text=LIGHTHOUSE if is_odd else HARBOUR),
        "setting": lambda: tune(patience=2 + is_odd),
        "job": lambda: nbllm.perplexity(TINY, HARBOUR) if is_odd else tune(),
        "scored model": lambda: nbllm.perplexity(other_model if is_odd else TINY, HARBOUR),
        "scored data": lambda: nbllm.perplexity(TINY, LIGHTHOUSE if is_odd else HARBOUR),
        "lbfgs": lambda: tune(optimizer="lbfgs", learning_rate=None),
        "divergence": lambda: tune(learning_rate=1e30),
        "bug": lambda: tune(checkpoint_every=2, on_progress=fail_at_step_5),
        "disk": fill_the_disk,
        "none": lambda: tune(resume=True).status,
    }
    for name, job in jobs.items():
        try:
            errors[name] = job()
        except (nbllm.NbllmError, RuntimeError) as error:
            errors[name] = str(error)
    return errors


def test_every_rank_hears_of_a_failure(tmp_path):
    other = edited(TINY, tmp_path / "other.gguf", {"llama.rope.freq_base": 500.0})
    expected = {
        "model": "Rank 1 differs from rank 0 in the model.",
        "data": "in the training data",
        "setting": "in the setting patience.",
        "job": "in its job.",
        "scored model": "in the model.",
        "scored data": "in the data.",
        "lbfgs": "runs in one process",
        "divergence": "not finite",
        "bug": "a bug",
        "disk": "No space left. The checkpoint of step 4 in out.gguf.checkpoints is intact.",
        "none": "completed",
    }
    for errors in on_ranks(3, failing_jobs, other):
        assert {name: error for name, error in errors.items() if expected[name] not in error} == {}
