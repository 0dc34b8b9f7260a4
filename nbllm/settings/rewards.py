"""The settings for learning from rewards."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from nbllm.settings.base import FILE, Rule, count, option
from nbllm.settings.checks import CHECK, Check, CheckSettings, file_of, require_valid_pattern

#: A check, a check with its weight, or the text CHECK:WEIGHT.
Reward = Check | tuple[Check, float]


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
_rewards = functools.partial(option, heading="Rewards")


@dataclass(frozen=True, kw_only=True)
class RewardSettings(CheckSettings):
    reward: Annotated[Sequence[Reward], _REWARDS, FILE] = _rewards(
        (), "--reward CHECK[:WEIGHT]...", "Learn to write replies that pass this check. It may repeat."
    )
    generations: Annotated[int, count(least=2, most=1024)] = _rewards(
        8, "--generations N", "How many replies GRPO samples for each prompt, to compare their rewards."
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
