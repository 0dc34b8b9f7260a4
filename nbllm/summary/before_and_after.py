"""The model before a run and after it, as their files have them, and samples of what each writes."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbllm.datasets.preparation import model_length
from nbllm.evaluation.candidates import Candidate
from nbllm.generation.generator import load_generator
from nbllm.generation.prompts import as_chat, prompt_tokens, turns_for
from nbllm.generation.sampling import Sampler
from nbllm.models.loading import find_file, open_adapters
from nbllm.models.weights import Tuning, Weights
from nbllm.settings import FinetuneSettings, GenerateSettings
from nbllm.training.inputs import Inputs

log = logging.getLogger(__name__)

PROMPTS, PROMPT_TOKENS, WRITTEN_TOKENS = 3, 24, 48


class BeforeAndAfter:
    def __init__(self, inputs: Inputs, result: Path, rows: int) -> None:
        """`rows` is the run's micro-batch. No file is opened until its model is needed."""
        self._inputs, self._result = inputs, result
        # They need less than the training did. Its limit would count the pages that it left mapped once more.
        self.settings = replace(inputs.settings, max_memory=None, micro_batch_size=rows)

    @property
    def before(self) -> Candidate:
        base = self._inputs.model
        return Candidate(base.name, base, Tuning(open_adapters(base, self.settings.lora or ())))

    @property
    def after(self) -> Candidate:
        base, result = self._inputs.model, self._result
        if self._inputs.weights.tuning.adapters:
            return Candidate(str(result), base, Tuning(open_adapters(base, result)))
        return Candidate(str(result), find_file(result), Tuning())


def _own_prompts(inputs: Inputs) -> Iterator[list[int]]:
    """From the held-out data if there is any: all that comes before a reply, or else a text's beginning."""
    windows = inputs.data.held_out or inputs.data.training
    for at in np.unique(np.linspace(0, len(windows.table) - 1, PROMPTS).astype(int)):
        segment = windows.segment(windows.table[at])
        before_reply = int(segment.scored.argmax())
        yield segment.tokens[: before_reply + 1 if before_reply else PROMPT_TOKENS].tolist()


def _given_prompts(inputs: Inputs) -> Iterator[list[int]]:
    """If the data has prompts and replies, so do these, through the same template."""
    settings, table = inputs.settings, inputs.data.training.table
    model = inputs.chat.applied_to(inputs.model)
    has_replies = bool((table["targets"] < table["inputs"]).any())
    for text in settings.report_prompts:
        chat = (
            as_chat(turns_for(text, settings.system_prompt), model, inputs.tokenizer, settings)
            if has_replies
            else None
        )
        yield prompt_tokens(chat or text, inputs.tokenizer, parse_special=True)


def _continuations(
    inputs: Inputs, model: Candidate, prompts: list[list[int]], settings: FinetuneSettings
) -> list[list[int]]:
    longest, length = max(map(len, prompts)), model_length(inputs.model)
    context, end_ids = min(length, longest + WRITTEN_TOKENS), inputs.tokenizer.end_ids
    weights = Weights(model.file, model.tuning)
    generator = load_generator(weights, context, longest, settings, len(prompts), quietly=True)
    greedy = [Sampler(GenerateSettings(temperature=0))] * len(prompts)
    written = generator.continuations(prompts, greedy, WRITTEN_TOKENS, end_ids)
    return [[token for token in tokens if token not in end_ids] for tokens in written]


def sample_prompts(inputs: Inputs) -> list[list[int]]:
    """Each is cut to its end if it leaves the model no room to write."""
    room = max(model_length(inputs.model) - WRITTEN_TOKENS, (model_length(inputs.model) + 1) // 2)
    return [prompt[-room:] for prompt in list(_given_prompts(inputs)) or _own_prompts(inputs)]


def samples(inputs: Inputs, models: BeforeAndAfter, prompts: list[list[int]]) -> list[list[str]]:
    """Each has the prompt, and its continuations before and after."""
    log.info("Writing samples for %s.", inputs.settings.report)
    written = (
        _continuations(inputs, model, prompts, models.settings) for model in (models.before, models.after)
    )
    return [
        [b"".join(map(inputs.tokenizer.spell, tokens)).decode(errors="replace") for tokens in sample]
        for sample in zip(prompts, *written, strict=True)
    ]
