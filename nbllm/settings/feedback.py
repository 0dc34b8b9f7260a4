"""The settings for learning from preferences and from rewards."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from nbllm.settings.base import FILE, Count, Rule, count, option
from nbllm.settings.checks import CHECK, Check, CheckSettings, file_of, require_valid_pattern

#: A check, a check with its weight, or the text CHECK:WEIGHT.
Reward: TypeAlias = Check | tuple[Check, float]

#: For each objective, an adapter's default learning rate as a share of its rate in plain fine-tuning.
RATE_SHARES = {"dpo": 0.1, "orpo": 0.3, "kto": 0.1, "grpo": 0.2}
#: The same for the weights themselves.
FULL_RATE_SHARES = {"dpo": 0.1, "orpo": 1.0, "kto": 0.1, "grpo": 1.0}
DEFAULT_BETA = 0.1
#: In a step.
DEFAULT_PAIRS = 8
DEFAULT_PROMPTS = 4


def _weighted(reward: Any) -> tuple[Any, Any]:
    if isinstance(reward, tuple | list) and len(reward) == 2:
        return reward[0], reward[1]
    found = (
        re.fullmatch(r"(?s)(.+):([-+]?\d*\.?\d+(?:e[-+]?\d+)?)", reward) if isinstance(reward, str) else None
    )
    return (found[1], float(found[2])) if found and CHECK.holds(found[1]) else (reward, 1.0)


def _are_rewards(rewards: Any) -> bool:
    return isinstance(rewards, Sequence) and all(
        CHECK.holds(check) and isinstance(weight, int | float) and 0 < abs(weight) <= 1e6
        for check, weight in map(_weighted, rewards)
    )


_REWARDS = Rule(f"{CHECK.text}, with any :WEIGHT other than 0 and up to 10^6", _are_rewards)
_BETA = Rule("a number from 0 to 1,000", lambda value: 0 <= value <= 1000)
_feedback = functools.partial(option, heading="Preferences and rewards")


@dataclass(frozen=True, kw_only=True)
class FeedbackSettings(CheckSettings):
    beta: Annotated[float | None, _BETA] = _feedback(
        None,
        "--beta",
        "How strongly the model is kept close to the original. For orpo, it is the weight of the "
        "preference loss. "
        "[default: 0.1; 0 for grpo]",
    )
    reward: Annotated[Sequence[Reward], _REWARDS, FILE] = _feedback(
        (), "--reward CHECK[:WEIGHT]...", "Learn to write replies that pass this check. It may repeat."
    )
    generations: Annotated[int, count(least=2, most=1024)] = _feedback(
        8, "--generations N", "How many replies GRPO samples for each prompt, to compare their rewards."
    )
    batch_samples: Count = _feedback(
        None,
        "--batch-samples N",
        "How many pairs, labelled rows or prompts each step trains on.  "
        f"[default: {DEFAULT_PAIRS}; {DEFAULT_PROMPTS} for grpo]",
    )

    def __post_init__(self) -> None:
        if callable(self.reward):
            object.__setattr__(self, "reward", (self.reward,))
        super().__post_init__()
        for check, _ in self.weighted_rewards:
            require_valid_pattern("reward", check)

    @property
    def weighted_rewards(self) -> list[tuple[Check, float]]:
        return list(map(_weighted, self.reward))

    @property
    def reward_files(self) -> list[str]:
        return list(filter(None, (file_of(check) for check, _ in self.weighted_rewards)))

    @property
    def checks_by_function(self) -> bool:
        has_function = any(callable(check) for check, _ in self.weighted_rewards)
        return super().checks_by_function or has_function or bool(self.reward_files)
