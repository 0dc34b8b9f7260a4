"""What the model writes before a run and after it, from the same prompts."""

import itertools
from collections.abc import Iterator

import numpy as np

from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.preparation import model_length
from nbllm.generation.generate import as_chat, prompt_tokens
from nbllm.generation.sampling import Sampler
from nbllm.generation.writer import Writer
from nbllm.settings import FinetuneSettings, GenerateSettings
from nbllm.training.endpoints import Endpoints
from nbllm.training.job import Job

PROMPTS, PROMPT_TOKENS, WRITTEN_TOKENS = 3, 24, 48


def _own_prompts(job: Job) -> Iterator[list[int]]:
    """From the held-out data if there is any: all that comes before a reply, or else a text's beginning."""
    windows = job.data.held_out or job.data.training
    for at in np.unique(np.linspace(0, len(windows.table) - 1, PROMPTS).astype(int)):
        segment = windows.segment(windows.table[at])
        before_reply = int(segment.scored.argmax())
        yield segment.tokens[: before_reply + 1 if before_reply else PROMPT_TOKENS].tolist()


def _given_prompts(job: Job) -> Iterator[list[int]]:
    """If the data has prompts and replies, so do these, through the same template."""
    settings, table = job.settings, job.data.training.table
    has_replies = bool((table["targets"] < table["inputs"]).any())
    for text in settings.report_prompts:
        chat = as_chat(text, job.file, job.tokenizer, settings) if has_replies else None
        yield prompt_tokens(chat or text, job.tokenizer, parse_special=True)


def _continuations(
    job: Job, model: Candidate, prompts: list[list[int]], settings: FinetuneSettings
) -> list[list[int]]:
    longest, length = max(map(len, prompts)), model_length(job.file)
    writer = Writer(
        model.file, model.tuning, min(length, longest + WRITTEN_TOKENS), longest, settings, quietly=True
    )
    greedy, written = Sampler(GenerateSettings(temperature=0)), []
    for prompt in prompts:
        tokens = itertools.islice(
            writer.continuation(prompt, greedy), min(WRITTEN_TOKENS, length - len(prompt) + 1)
        )
        written.append(list(itertools.takewhile(lambda token: token not in job.tokenizer.end_ids, tokens)))
    return written


def sample_prompts(job: Job) -> list[list[int]]:
    """Each is cut to its end if it leaves the model no room to write."""
    room = max(model_length(job.file) - WRITTEN_TOKENS, (model_length(job.file) + 1) // 2)
    return [prompt[-room:] for prompt in list(_given_prompts(job)) or _own_prompts(job)]


def samples(job: Job, prompts: list[list[int]]) -> list[list[str]]:
    """Each has the prompt, and its continuations before and after."""
    ends = Endpoints(job)
    written = (_continuations(job, model, prompts, ends.settings) for model in (ends.before, ends.after))
    return [
        [b"".join(map(job.tokenizer.spell, tokens)).decode(errors="replace") for tokens in sample]
        for sample in zip(prompts, *written, strict=True)
    ]
