"""The page of a run: its verdict, curves, samples and settings."""

import os
from collections.abc import Mapping
from pathlib import Path

from nbllm.evaluation.intervals import perplexity_of
from nbllm.planning.budget import Plan
from nbllm.settings import FinetuneSettings
from nbllm.summary.finetune_result import FinetuneResult, describe_run
from nbllm.summary.reports.charts import BLUE, GREEN, GREY, ORANGE, Curve, chart
from nbllm.summary.reports.page import write_page
from nbllm.summary.rewards import SampledGroup
from nbllm.summary.right_answers import CheckedReplies
from nbllm.summary.samples import WRITTEN_TOKENS
from nbllm.training.history import History
from nbllm.training.inputs import Inputs
from nbllm.training.step import Step

_ALWAYS_SHOWN = ("optimizer", "dtype", "seed")


def _spelt(value: object) -> str:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return f"{len(value):,} records"
    if isinstance(value, list | tuple):
        return ", ".join(map(_spelt, value))
    if hasattr(value, "read") or callable(value):
        return "a function" if callable(value) else "a stream"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _settings(inputs: Inputs, plan: Plan[Step], output: str | None) -> list[list[str]]:
    """What the run settled on, and whatever else is not a default."""
    defaults = vars(FinetuneSettings())
    data = inputs.data
    pair = inputs.weights.tuning.first_pair
    values: dict[str, object] = {"model": inputs.model.name, "data": inputs.sources, "output": output}
    given = vars(inputs.settings)
    values |= {name: x for name, x in given.items() if x != defaults[name] or name in _ALWAYS_SHOWN}
    values |= {"lora_rank": pair.rank, "lora_alpha": f"{pair.scale * pair.rank:g}"} if pair else {}
    values["context"] = data.context
    if inputs.settings.learns_from_feedback:
        values["batch_samples"] = data.windows_per_step
    else:
        values["batch_size"] = data.windows_per_step * data.context
    values |= {"steps_per_epoch": data.steps_per_epoch, "devices": plan.placed.backends}
    rows = [[name.replace("_", " "), _spelt(value)] for name, value in values.items()]
    return [["Setting", "Value"], *rows]


def _scores(history: History) -> list[list[str]]:
    tracks = {phase: track.losses for phase, track in history.tracks.items() if track.losses}
    rows = [["Step", *(f"{phase.capitalize()} perplexity" for phase in tracks)]]
    for step in sorted(set().union(*tracks.values())):
        cells = (f"{perplexity_of(each[step]):.5g}" if step in each else "" for each in tracks.values())
        rows.append([f"{step:,}", *cells])
        if step in history.divergence.losses:
            rows[-1].append(f"{history.divergence.losses[step]:.4g}")
    if history.divergence.losses:
        rows[0].append("KL divergence from the teacher")
    return rows


def _percents(shares: Mapping[int, float]) -> dict[int, float]:
    return {step: 100 * share for step, share in shares.items()}


def write_run_report(
    path: Path,
    inputs: Inputs,
    plan: Plan[Step],
    history: History,
    result: FinetuneResult,
    samples: list[list[str | None]],
    groups: list[SampledGroup],
    checked: CheckedReplies | None,
    command: str,
) -> None:
    held_out = history.judged.losses
    seconds = history.by_step("seconds")
    speeds = {step: tokens / seconds[step] for step, tokens in history.by_step("tokens_read").items()}
    small = {
        "Step length" if plan.work.optimizer.is_full_batch else "Learning rate": history.by_step("lr"),
        "Gradient norm": history.by_step("grad_norm"),
        "Tokens a second": speeds,
    }
    if checked and checked.answers.applies and checked.answers.check == "exact":
        small = {"Right answers, %": _percents(history.by_score("val_exact"))} | small
    trained = history.by_step("loss")
    if inputs.settings.reward:
        trained = history.by_step("reward")
        held_out = history.by_score("val_reward")
        small |= {"Groups with equal rewards, %": _percents(history.by_step("equal_groups"))}
        small |= {"Tokens in a reply": history.by_step("reply_tokens")}
    elif inputs.settings.learns_from_feedback:
        small = {"Held-out pairs ranked rightly, %": _percents(history.by_score("val_ranked"))} | small
    losses = chart(
        Curve("training", trained, GREY if held_out else BLUE),
        Curve("held out", held_out, ORANGE, is_dotted=True),
        Curve("watched", {} if inputs.settings.reward else history.watched.losses, GREEN, is_dotted=True),
        best=None if result.best_step is None else (result.best_step, held_out[result.best_step]),
        is_main=True,
    )
    write_page(
        path,
        "run.html",
        title=f"Fine-tuning {inputs.model.name}",
        verdict=result.verdict,
        summary=[*result.findings, describe_run(result)],
        charted="reward" if inputs.settings.reward else "loss",
        losses=losses,
        groups=groups,
        charts={name: chart(Curve(name, values)) for name, values in small.items() if values},
        scores=_scores(history),
        mistakes=checked.mistakes if checked else [],
        wrong_count=checked.wrong_count if checked else 0,
        command=command,
        samples=samples,
        sample_tokens=WRITTEN_TOKENS,
        settings=_settings(inputs, plan, result.output),
    )
