"""Lets a model answer many prompts at once, and checks its replies."""

import time
from collections.abc import Sequence

from nbllm.datasets.preparation import model_length
from nbllm.datasets.questions import Question
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.checks import Answer, Scoring
from nbllm.generation.generator import load_generator
from nbllm.generation.sampling import Chooser, greedy_sampler
from nbllm.models.weights import Weights
from nbllm.progress import OnProgress, Progress
from nbllm.settings import MachineSettings
from nbllm.text.tokenizer import Tokenizer


def write_replies(
    model: Candidate,
    prompts: Sequence[Sequence[int]],
    limit: int,
    tokenizer: Tokenizer,
    settings: MachineSettings,
    samplers: Sequence[Chooser] | None = None,
    on_progress: OnProgress | None = None,
    quietly: bool = True,
) -> list[list[int]]:
    """Without samplers, the likeliest token is taken each time. A reply that ends has its end marker."""
    if not prompts:
        return []
    longest = max(map(len, prompts))
    context = max(longest, min(model_length(model.file), longest + limit - 1))
    weights = Weights(model.file, model.tuning)
    generator = load_generator(weights, context, longest, settings, len(prompts), quietly)
    started = time.perf_counter()

    def on_ended(done: int) -> None:
        if on_progress:
            left = (time.perf_counter() - started) / done * (len(prompts) - done)
            on_progress(Progress(phase="answer", done=done, total=len(prompts), seconds_left=left))

    samplers = samplers or [greedy_sampler(tokenizer)] * len(prompts)
    return generator.continuations(prompts, samplers, limit, tokenizer.end_ids, on_ended)


def ask(
    model: Candidate,
    questions: Sequence[Question],
    tokenizer: Tokenizer,
    scoring: Scoring,
    limit: int,
    settings: MachineSettings,
    on_progress: OnProgress | None,
) -> tuple[list[Answer], int]:
    """The greedy answers, and how many of them reached `limit` tokens before they ended."""
    prompts = [question.prompt for question in questions]
    written = write_replies(model, prompts, limit, tokenizer, settings, on_progress=on_progress)
    answers = []
    for question, tokens in zip(questions, written, strict=True):
        reply = question.answer_in(tokens, tokenizer)
        score = scoring(question, reply, tokens)
        answers.append(Answer(question.origin, question.text, question.expected, reply, score))
    return answers, sum(tokens[-1] not in tokenizer.end_ids for tokens in written)
