"""The page of a run: its verdict, curves, samples and settings."""

import os
from collections.abc import Mapping
from pathlib import Path

from nbllm.evaluation.breakdown import labels_of, thresholds_of
from nbllm.evaluation.intervals import spell_perplexity
from nbllm.evaluation.mistakes import one_line
from nbllm.evaluation.samples import WRITTEN_TOKENS
from nbllm.inference.scoring import perplexity_of
from nbllm.methods.result import FinetuneResult
from nbllm.planning.budget import Plan
from nbllm.reports.charts import BLUE, GREEN, GREY, ORANGE, Curve, chart
from nbllm.reports.page import write_page
from nbllm.reports.wording import breakdown_tables, details_of
from nbllm.settings import FinetuneSettings
from nbllm.training.history import History
from nbllm.training.judging import Judgement
from nbllm.training.method import Rollouts
from nbllm.training.setup import Training
from nbllm.training.step import Step
from nbllm.training.suspects import REPORTED_SUSPECTS

_ALWAYS_SHOWN = ("optimizer", "dtype", "seed")


def _spelt(value: object) -> str:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return f"{len(value):,} records"
    if isinstance(value, list | tuple):
        return ", ".join(map(_spelt, value))
    if hasattr(value, "read") or callable(value):
        return "a function" if callable(value) else "a stream"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _settings(training: Training, plan: Plan[Step], output: str | None) -> list[list[str]]:
    """What the run settled on, and whatever else is not a default."""
    defaults = vars(FinetuneSettings())
    data = training.data
    pair = training.weights.tuning.first_pair
    values: dict[str, object] = {"model": training.model.name, "data": training.sources, "output": output}
    given = vars(training.settings)
    values |= {name: x for name, x in given.items() if x != defaults[name] or name in _ALWAYS_SHOWN}
    values |= {"lora_rank": pair.rank, "lora_alpha": f"{pair.scale * pair.rank:g}"} if pair else {}
    values["context"] = data.context
    if not training.method.packs_windows:
        values["batch_samples"] = data.windows_per_step
    else:
        values["batch_size"] = data.windows_per_step * data.context
    values |= {"steps_per_epoch": data.steps_per_epoch, "devices": plan.placed.backends}
    rows = [[name.replace("_", " "), _spelt(value)] for name, value in values.items()]
    return [["Setting", "Value"], *rows]


def _scores(history: History, more_columns: Mapping[str, str]) -> list[list[str]]:
    columns = {
        f"{phase.capitalize()} perplexity": {
            step: spell_perplexity(perplexity_of(loss))
            for step, loss in history.by_score(f"{track.prefix}_loss").items()
        }
        for phase, track in history.tracks.items()
    }
    for title, key in more_columns.items():
        columns[title] = {step: f"{value:.4g}" for step, value in history.by_score(key).items()}
    columns = {title: cells for title, cells in columns.items() if cells}
    steps = sorted(set().union(*columns.values()))
    rows = [[f"{step:,}", *(cells.get(step, "") for cells in columns.values())] for step in steps]
    return [["Step", *columns], *rows]


def _curves(history: History, charts: Mapping[str, str]) -> dict[str, dict[int, float]]:
    """`charts` has keys of the log by their titles. A share is drawn in percent if its title says so."""
    curves = {}
    for title, key in charts.items():
        values = history.by_score(key) or history.by_step(key)
        curves[title] = {step: value * (100 if title.endswith("%") else 1) for step, value in values.items()}
    return curves


def write_run_report(
    path: Path,
    training: Training,
    plan: Plan[Step],
    history: History,
    result: FinetuneResult,
    samples: list[list[str | None]],
    groups: list[Rollouts],
    judgement: Judgement,
    command: str,
) -> None:
    method = training.method
    checked = judgement.replies
    charted, held_out_key = method.main_chart
    held_out = history.by_score(held_out_key)
    seconds = history.by_step("seconds")
    speeds = {step: tokens / seconds[step] for step, tokens in history.by_step("tokens_read").items()}
    charts = dict(method.charts)
    if checked and checked.answers.applies and checked.answers.check == "exact":
        charts["Right answers, %"] = "val_exact"
    charts["Step length" if plan.work.optimizer.is_full_batch else "Learning rate"] = "lr"
    charts["Gradient norm"] = "grad_norm"
    small = _curves(history, charts) | {"Tokens a second": speeds}
    losses = chart(
        Curve("training", history.by_step(charted), GREY if held_out else BLUE),
        Curve("held out", held_out, ORANGE, is_dotted=True),
        Curve("watched", history.watched.losses if charted == "loss" else {}, GREEN, is_dotted=True),
        best=None if result.best_step is None else (result.best_step, held_out[result.best_step]),
        is_main=True,
    )
    sample = checked.sample if checked else []
    tables = breakdown_tables(labels_of(sample), thresholds_of(sample))
    if suspects := judgement.suspects[:REPORTED_SUSPECTS]:
        rows = ([x.origin, *map(one_line, (x.prompt, x.expected or "", x.suggested))] for x in suspects)
        tables["Training rows that may be wrong"] = [["Row", "Prompt", "It has", "The model suggests"], *rows]
    write_page(
        path,
        "run.html",
        title=f"Fine-tuning {training.model.name}",
        summary=result.summary,
        details=details_of(result),
        charted=charted,
        losses=losses,
        groups=groups,
        charts={name: chart(Curve(name, values)) for name, values in small.items() if values},
        scores=_scores(history, method.score_columns),
        mistakes=checked.mistakes if checked else [],
        tables=tables,
        wrong_count=checked.wrong_count if checked else 0,
        command=command,
        samples=samples,
        sample_tokens=WRITTEN_TOKENS,
        settings=_settings(training, plan, result.output),
    )
