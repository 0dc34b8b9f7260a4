"""Arranges a run's tokens into steps, with any replay."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from nbllm import cluster
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.preparation import model_length, questions_among
from nbllm.datasets.read.files import DataFile
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.teacher import Teacher
from nbllm.formats.chat_format import ChatFormat
from nbllm.models.weights import Weights
from nbllm.settings import FinetuneSettings
from nbllm.settings.training import DEFAULT_EPOCHS
from nbllm.training.checkpoints.rereading import is_before_third_reading
from nbllm.training.data import TrainingData
from nbllm.training.data_defaults import (
    context_for_few_records,
    epochs_for_few_records,
    replay_for,
    rewards_a_style,
    teaches_a_style,
)
from nbllm.training.feedback_data import Corpora, FeedbackData, PreferenceData, RewardData
from nbllm.training.optimizers.base import optimizer_class
from nbllm.training.replay import MIXED_REPLY_TOKENS, REPLY_TOKENS, mixed_replies

log = logging.getLogger(__name__)

#: The place of the watched files among a run's.
WATCHED = 2


def _batch_size(settings: FinetuneSettings, context: int, resumed: Mapping[str, Any]) -> int:
    if settings.batch_size:
        return settings.batch_size
    if resumed and resumed["identity"]["settings"]["-c"] == context:
        return int(resumed["identity"]["settings"]["-b"])
    ranks = cluster.current().size
    if ranks > 1:
        log.info("A step is one window for each rank. Give -b for a result that is the same on any number.")
    return ranks * context


def _feedback_data(
    corpora: Corpora,
    files: Sequence[Sequence[DataFile]],
    reader: SampleReader,
    context: int,
    settings: FinetuneSettings,
    resumed: Mapping[str, Any],
) -> FeedbackData:
    by_prompt = not is_before_third_reading(resumed)
    if not settings.reward:
        return PreferenceData(corpora, reader.tokenizer.bos, context, settings, resumed, by_prompt)
    questions = []
    for corpus, its_files in zip(corpora[:WATCHED], files, strict=False):
        if corpus:
            samples = set(corpus.sequences["sample"].tolist())
            questions.append(questions_among(samples, corpus, reader, its_files))
    return RewardData(
        corpora, questions, reader.tokenizer, context, model_length(reader.model), settings, by_prompt
    )


def _mixes_replay(weights: Weights, settings: FinetuneSettings, is_earlier_run: bool) -> bool:
    """A teacher has its own loss, and a model that is updated in the backward pass cannot sum two batches."""
    if settings.learns_from_feedback:
        return False
    is_updated_at_once = not (weights.tuning.adapters or settings.grad_clip)
    return (
        is_earlier_run or is_updated_at_once or settings.teacher is not None or settings.optimizer == "lbfgs"
    )


def arrange(
    corpora: list[Corpus],
    files: Sequence[Sequence[DataFile]],
    reader: SampleReader,
    context: int,
    weights: Weights,
    base: Callable[[], Candidate],
    chat: ChatFormat,
    settings: FinetuneSettings,
    resumed: Mapping[str, Any],
    today: date,
    teacher: Teacher | None,
) -> tuple[TrainingData, FinetuneSettings]:
    """Also gives the settings with the defaults that the data decides. Each group of files has a corpus."""
    tokenizer = reader.tokenizer
    is_earlier_run = is_before_third_reading(resumed)
    remaining = iter(corpora[1:])
    held_out, watched = (next(remaining) if each else None for each in files[1:3])
    mix = list(zip(remaining, (share for _, share in settings.mix), strict=True))
    is_full_batch = optimizer_class(settings).is_full_batch
    fits_steps_to_data = corpora[0].tally.has_replies and not (
        is_earlier_run or is_full_batch or settings.learns_from_feedback
    )
    if fits_steps_to_data and settings.context is None and settings.batch_size is None:
        context = context_for_few_records(corpora, context)
    if not (is_full_batch or settings.learns_from_feedback):
        settings = replace(settings, batch_size=_batch_size(settings, context, resumed))
    feedback = None
    if settings.learns_from_feedback:
        feedback = _feedback_data((corpora[0], held_out, watched), files, reader, context, settings, resumed)

    def is_style() -> bool:
        if isinstance(feedback, RewardData):
            return rewards_a_style(feedback.questions)
        return teaches_a_style(corpora[0], tokenizer)

    served = chat.applied_to(weights.model)
    mixes = _mixes_replay(weights, settings, is_earlier_run)
    room = context - (MIXED_REPLY_TOKENS if mixes else REPLY_TOKENS)
    share, prompts = replay_for(weights.model, served, is_style, tokenizer, settings, room, today)
    if isinstance(feedback, PreferenceData):
        feedback.imitates_chosen = share is None
    settings = replace(settings, replay=share)
    mixed = None
    if share and mixes:
        wanted_tokens = len(corpora[0]) * share / (1 - share)
        mixed = mixed_replies(base(), prompts, tokenizer, settings, wanted_tokens, resumed)
    data = feedback or TrainingData(
        corpora[0],
        held_out,
        watched,
        tokenizer.bos,
        context,
        settings,
        is_full_batch,
        mix,
        mixed,
        teacher,
        splits_by_prompt=not is_earlier_run,
        default_epochs=epochs_for_few_records if fits_steps_to_data else lambda _: DEFAULT_EPOCHS,
    )
    if share and not mixed:
        data.add_replay(prompts, share, resumed)
    return data, settings
