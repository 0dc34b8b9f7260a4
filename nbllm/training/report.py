"""The page of a run: its verdict, curves, samples and settings."""

import logging
import os
from pathlib import Path

from nbllm.evaluation.intervals import perplexity_of
from nbllm.reports.charts import BLUE, GREEN, GREY, ORANGE, Curve, chart
from nbllm.reports.page import write_page
from nbllm.settings import FinetuneSettings
from nbllm.training.history import History
from nbllm.training.job import Job
from nbllm.training.result import FinetuneResult, describe_run
from nbllm.training.samples import WRITTEN_TOKENS, samples

log = logging.getLogger(__name__)

_ALWAYS_SHOWN = ("optimizer", "dtype", "seed")


def _spelt(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_spelt, value))
    if hasattr(value, "read") or callable(value):
        return "a function" if callable(value) else "a stream"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _settings(job: Job) -> list[list[str]]:
    """What the run settled on, and whatever else is not a default."""
    defaults, data = vars(FinetuneSettings()), job.data
    pair = job.tuning.first_pair
    values = {"model": job.file.name, "data": job.sources, "output": job.output}
    values |= {
        name: x for name, x in vars(job.settings).items() if x != defaults[name] or name in _ALWAYS_SHOWN
    }
    values |= {"lora_rank": pair.rank, "lora_alpha": f"{pair.scale * pair.rank:g}"} if pair else {}
    values |= {"context": data.context, "batch_size": data.windows_per_step * data.context}
    values |= {"steps_per_epoch": data.steps_per_epoch, "devices": job.choice.placed.backends}
    return [
        ["Setting", "Value"],
        *([name.replace("_", " "), _spelt(value)] for name, value in values.items()),
    ]


def _scores(history: History) -> list[list[str]]:
    tracks = {phase: track.losses for phase, track in history.tracks.items() if track.losses}
    rows = (
        [
            f"{step:,}",
            *(f"{perplexity_of(each[step]):.5g}" if step in each else "" for each in tracks.values()),
        ]
        for step in sorted(set().union(*tracks.values()))
    )
    return [["Step", *(f"{phase.capitalize()} perplexity" for phase in tracks)], *rows]


def write_run_report(
    path: Path, job: Job, history: History, result: FinetuneResult, prompts: list[list[int]]
) -> None:
    log.info("Writing samples for %s.", path)
    held_out, seconds = history.held_out.losses, history.by_step("seconds")
    speeds = {step: tokens / seconds[step] for step, tokens in history.by_step("tokens_read").items()}
    small = {
        "Step length" if job.settings.optimizer == "lbfgs" else "Learning rate": history.by_step("lr"),
        "Gradient norm": history.by_step("grad_norm"),
        "Tokens a second": speeds,
    }
    losses = chart(
        Curve("training", history.by_step("loss"), GREY if held_out else BLUE),
        Curve("held out", held_out, ORANGE, is_dotted=True),
        Curve("watched", history.watched.losses, GREEN, is_dotted=True),
        best=None if result.best_step is None else (result.best_step, held_out[result.best_step]),
        is_main=True,
    )
    write_page(
        path,
        "run.html",
        title=f"Fine-tuning {job.file.name}",
        verdict=result.verdict,
        summary=[*result.findings, describe_run(result)],
        losses=losses,
        charts={name: chart(Curve(name, values)) for name, values in small.items() if values},
        scores=_scores(history),
        samples=samples(job, prompts),
        sample_tokens=WRITTEN_TOKENS,
        settings=_settings(job),
    )
