"""Reward functions in the shapes that TRL's documentation allows."""

import asyncio
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from trl_rewards_helper import text_of

print("loading")
ONE_AT_A_TIME = asyncio.Semaphore(1)


@dataclass
class Size:
    letters: int


def size_of(text):
    return Size(len(text))


def by_tokens(completion_ids, **kwargs):
    return [1 / len(ids) for ids in completion_ids]


def by_column(prompts, completions, task, **kwargs):
    assert all(
        type(prompt) is type(completion) for prompt, completion in zip(prompts, completions, strict=True)
    )
    return [
        float(isinstance(x, str)) if kind == "math" else None
        for x, kind in zip(completions, task, strict=True)
    ]


async def awaiting(completions, **kwargs):
    async def judged(completion):
        async with ONE_AT_A_TIME:
            await asyncio.sleep(0)
        return float("a" in text_of(completion))

    return await asyncio.gather(*map(judged, completions))


def logging(completions, log_extra, log_metric, trainer_state, **kwargs):
    log_extra("seen", list(map(text_of, completions)))
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    return [trainer_state.global_step] * len(completions)


def in_a_pool(completions, **kwargs):
    with ProcessPoolExecutor(1) as pool:
        return [size.letters for size in pool.map(size_of, map(text_of, completions))]


class Printing:
    __name__ = "printing"

    def __call__(self, completions, **kwargs):
        print("scoring")
        subprocess.run([sys.executable, "-S", "-c", "print('a program')"], check=True)
        return [-len(text_of(each).split()) for each in completions]


printing = Printing()
