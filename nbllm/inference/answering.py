"""Lets a model answer many prompts at once, and checks its replies."""

import time
from collections.abc import Sequence

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.preparation import model_length
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.checks import Answer, Scoring
from nbllm.inference.generator import load_generator
from nbllm.inference.kept_replies import KeptReplies
from nbllm.inference.sampling import Chooser, greedy_sampler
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
    kept: KeptReplies | None = None,
    sampling: object = None,
) -> list[list[int]]:
    """Without samplers, the likeliest token is taken each time. A reply that ends has its end marker.

    Each reply is added to `kept`, and those that it has already are not written again. `sampling` must then
    be a JSON value that tells these samplers from any that would choose otherwise.
    """
    key = kept.key(model, prompts, limit, settings.matmul, sampling) if kept else ""
    replies = kept.finished(key) if kept else {}
    missing = [number for number in range(len(prompts)) if number not in replies]
    if missing:
        # Of all the prompts, since with LongRoPE the context changes the arithmetic.
        longest = max(map(len, prompts))
        context = max(longest, min(model_length(model.file), longest + limit - 1))
        weights = Weights(model.file, model.tuning)
        generator = load_generator(weights, context, longest, settings, len(prompts), quietly)
        started = time.perf_counter()

        def on_ended(place: int, tokens: list[int]) -> None:
            replies[missing[place]] = tokens
            if kept:
                kept.add(key, missing[place], tokens)
            if on_progress:
                waiting = len(prompts) - len(replies)
                left = (time.perf_counter() - started) / (len(missing) - waiting) * waiting
                on_progress(
                    Progress(phase="answer", done=len(replies), total=len(prompts), seconds_left=left)
                )

        samplers = samplers or [greedy_sampler(tokenizer)] * len(prompts)
        asked = [prompts[number] for number in missing]
        choosers = [samplers[number] for number in missing]
        generator.continuations(asked, choosers, limit, tokenizer.end_ids, on_ended)
    return [replies[number] for number in range(len(prompts))]


def ask(
    model: Candidate,
    questions: Sequence[Question],
    tokenizer: Tokenizer,
    scoring: Scoring,
    limit: int,
    settings: MachineSettings,
    on_progress: OnProgress | None,
    kept: KeptReplies | None = None,
) -> tuple[list[Answer], int]:
    """The greedy answers, and how many of them reached `limit` tokens before they ended."""
    prompts = [question.prompt for question in questions]
    written = write_replies(model, prompts, limit, tokenizer, settings, on_progress=on_progress, kept=kept)
    answers = []
    for question, tokens in zip(questions, written, strict=True):
        reply = question.answer_in(tokens, tokenizer)
        score = scoring(question, reply, tokens)
        answers.append(Answer(question.origin, question.text, question.expected, reply, score))
    return answers, sum(tokens[-1] not in tokenizer.end_ids for tokens in written)
