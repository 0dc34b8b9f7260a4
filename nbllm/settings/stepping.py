"""The settings of a run's steps: their size, their logs and their checkpoints."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated

from nbllm.settings.base import CHANGEABLE, MOST, Count, File, Rule, count, option
from nbllm.settings.running import BatchSettings, judging_option, machine_option
from nbllm.units import parse_duration

#: A number of steps, where 0 is never, or a duration such as "30m".
Interval = int | str


def _parse_steps_or_time(text: str) -> Interval:
    return int(text) if text.isdecimal() else text


def _is_interval(value: Interval) -> bool:
    return bool(parse_duration(value)) if isinstance(value, str) else count(least=0).holds(value)


POSITIVE = Rule("a positive float32 number", lambda value: 0 < value < 1e38)
_INTERVAL = Rule(f"a number of steps up to {MOST:,}, or a time such as 10m", _is_interval)
_Every = Annotated[Interval | None, _INTERVAL, _parse_steps_or_time]
steps_option = functools.partial(option, heading="Steps")
_checkpoints = functools.partial(option, heading="Checkpoints", sameness=CHANGEABLE)


@dataclass(frozen=True, kw_only=True)
class SteppingSettings(BatchSettings):
    #: It is rounded to whole windows.
    batch_size: Count = steps_option(
        None,
        "-b --batch-size",
        "How many tokens each optimizer step trains on.  [default: one window]",
        not_for="lbfgs",
    )
    #: A number is seconds. More than 10¹² is no limit.
    max_time: Annotated[float | str | None, _parse_steps_or_time, CHANGEABLE] = steps_option(
        None,
        "--max-time TIME",
        "Take fewer steps if need be, so that the run ends within this time, such as 8h.",
    )
    micro_batch_size: Annotated[int | None, count(least=0)] = machine_option(
        None,
        "-ub --ubatch-size",
        "How many tokens are processed at once. Fewer need less memory.  [default: what fits, about 512]",
    )
    recompute: bool | None = machine_option(
        None,
        "--recompute/--no-recompute",
        "Save memory by computing activations twice.  [default: if needed]",
    )
    eval_every: _Every = judging_option(
        None,
        "--eval-every STEPS|TIME",
        "How often to score the held-out data, in steps or as a time such as 10m.  "
        "[default: after each epoch and every 30m, or more often if that is cheap]",
    )
    log: File = judging_option(None, "--log FILE", "Write each step's figures to this file, as JSON Lines.")
    tensorboard: File = judging_option(
        None, "--tensorboard FOLDER", "Write each step's figures to this folder, for TensorBoard to show."
    )
    #: If either of these two is given, the last checkpoint outlasts the run.
    checkpoint_dir: File = _checkpoints(
        None,
        "--checkpoint-dir FOLDER",
        "The folder for checkpoints.  [default: the output's name plus .checkpoints]",
    )
    checkpoint_every: _Every = _checkpoints(
        None,
        "--checkpoint-every STEPS|TIME",
        "How often to write a checkpoint, in steps or as a time; 0 is never.  [default: 10m]",
    )
    resume: bool = _checkpoints(
        False, "--resume", "Continue a stopped run from its checkpoint, or start afresh if there is none."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("max_time", Rule("a time such as 8h or 90m", lambda _: self.max_seconds > 0))

    @property
    def asks_for_checkpoints(self) -> bool:
        return self.checkpoint_every != 0 and (self.checkpoint_every, self.checkpoint_dir) != (None, None)

    @property
    def max_seconds(self) -> float:
        if isinstance(self.max_time, str):
            return parse_duration(self.max_time) or 0
        return math.inf if self.max_time is None or self.max_time > MOST else self.max_time
