"""How a LoRA step scales with the cores: pytest -s tests/benchmarks/test_threads.py

`test_real_cores` measures this machine. The other tests use a model, which needs only two cores.
"""

import contextlib
import statistics
import time

import pytest

import nbllm
from nbllm import host
from nbllm.backends.cpu import backend
from nbllm.backends.cpu.team import team_of
from tests.benchmarks.models import model_in
from tests.benchmarks.schedule_model import TimingTeam, modelled_seconds, typical_stages
from tests.benchmarks.test_end_to_end import ours
from tests.benchmarks.turns import alternate, speedup, spread

MODELS = "smol-1.7B-q4_k_m", "granite-experts-q4", "30b-a3b-layers-q4"
ROUNDS = 3


class EnoughError(Exception):
    pass


def one_window(model, text):
    tokenizer = nbllm.load(model).tokenizer
    return tokenizer.decode(tokenizer.encode(text)[:510])


def step_seconds(folder, model, workers, teams):
    """Takes a warm-up step, and then the same step with each team."""
    waiting = list(teams)
    seconds = []
    team = team_of(min(workers, host.default_threads()))
    started = None

    def on_progress(progress):
        nonlocal team, started
        if progress.phase != "train":
            return
        if started:
            seconds.append(time.perf_counter() - started)
        if not waiting:
            raise EnoughError
        team = waiting.pop(0)
        started = time.perf_counter()

    # One window and a rate of nearly zero, so that every step sends the same tokens to the same experts.
    path = model_in(folder, model)
    (folder / "window.txt").write_text(one_window(path, (folder / "10kB.txt").read_text()))
    steps = {"context": 512, "steps": 99, "learning_rate": 1e-12, "val_split": 0, "replay": 0}
    settings = nbllm.FinetuneSettings(**steps, threads=workers, devices=())
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(EnoughError):
        patch.setattr(backend, "team_of", lambda _: team)
        nbllm.finetune(
            path, folder / "window.txt", folder / "adapter.gguf", settings, on_progress=on_progress
        )
    return seconds


def prediction(teams, seconds, speeds):
    """The model's time for a step, with the time that Python takes between the stages."""
    in_python = statistics.median(x - team.seconds_inside for x, team in zip(seconds, teams, strict=True))
    return in_python + sum(modelled_seconds(lots, speeds) for _, lots in typical_stages(teams))


@pytest.mark.parametrize("model", MODELS)
def test_modelled_efficiency(folder, model):
    alone = statistics.median(step_seconds(folder, model, 1, [team_of(1)] * ROUNDS))
    machines = {"16 cores": [1] * 16, "6 fast and 10 slow cores": [1] * 6 + [0.4] * 10, "64 cores": [1] * 64}
    efficiencies = {}
    for name, speeds in machines.items():
        teams = [TimingTeam(len(speeds)) for _ in range(ROUNDS)]
        seconds = step_seconds(folder, model, len(speeds), teams)
        efficiencies[name] = alone / sum(speeds) / prediction(teams, seconds, speeds)
        print(f"\n{model} on {name}: {efficiencies[name]:.0%}", end="")
    assert efficiencies["16 cores"] >= 0.85
    assert efficiencies["64 cores"] >= 0.65


@pytest.mark.parametrize("model", MODELS)
def test_the_model_predicts_two_cores(folder, model):
    teams = [team for _ in range(ROUNDS) for team in (TimingTeam(2), team_of(2))]
    seconds = step_seconds(folder, model, 2, teams)
    predicted = prediction(teams[::2], seconds[::2], [1, 1])
    real = statistics.median(seconds[1::2])
    print(f"\n{model}: {predicted:.3f} s predicted, {real:.3f} s measured")
    assert predicted == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("model", MODELS)
def test_real_cores(benchmark, folder, model):
    most = host.default_threads()
    with contextlib.ExitStack() as processes:
        counts = sorted({1, max(1, most // 2), most})
        steps = {x: ours(threads=x)(processes, folder, "lora", model, 512) for x in counts}
        speeds = alternate(benchmark, steps, ROUNDS)
    for count in counts:
        gain = speedup(speeds[count], speeds[1])
        print(f"\n{model} with -t {count}: {spread(speeds[count], 0)} tokens/s, {gain}× one thread", end="")
    assert len(speeds[most]) == ROUNDS
