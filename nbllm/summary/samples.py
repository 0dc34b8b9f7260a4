"""What the model writes before a run and after it, for the report."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.preparation import model_length
from nbllm.inference.answering import write_replies
from nbllm.inference.prompts import as_chat, prompt_tokens, turns_for
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.mistakes import FEW, spread_out
from nbllm.training.inputs import Inputs

log = logging.getLogger(__name__)

PROMPT_TOKENS = 24
WRITTEN_TOKENS = 48


class SamplePrompt(NamedTuple):
    tokens: list[int]
    #: Without the template's markup.
    text: str
    question: Question | None = None


def _own_prompts(inputs: Inputs) -> Iterator[SamplePrompt]:
    """From the held-out data if there is any: all that comes before a reply, or else a text's beginning."""
    if questions := inputs.examples:
        for at in spread_out(range(len(questions)), FEW):
            yield SamplePrompt(questions[at].prompt, questions[at].text, questions[at])
        return
    windows = inputs.data.held_out or inputs.data.training
    for at in spread_out(range(len(windows.table)), FEW):
        segment = windows.segment(windows.table[at])
        before_reply = int(segment.scored.argmax())
        tokens = segment.tokens[: before_reply + 1 if before_reply else PROMPT_TOKENS].tolist()
        yield SamplePrompt(tokens, inputs.tokenizer.decode(tokens))


def _given_prompts(inputs: Inputs) -> Iterator[SamplePrompt]:
    """If the data has prompts and replies, so do these, through the same template."""
    settings = inputs.settings
    table = inputs.data.training.table
    model = inputs.chat.applied_to(inputs.model)
    has_replies = bool((table["targets"] < table["inputs"]).any())
    for text in settings.report_prompts:
        turns = turns_for(text, settings.system_prompt)
        chat = as_chat(turns, model, inputs.tokenizer, settings) if has_replies else None
        yield SamplePrompt(prompt_tokens(chat or text, inputs.tokenizer, parse_special=True), text)


def sample_prompts(inputs: Inputs) -> list[SamplePrompt]:
    """Each is cut to its end if it leaves the model no room to write."""
    room = max(model_length(inputs.model) - WRITTEN_TOKENS, (model_length(inputs.model) + 1) // 2)
    prompts = list(_given_prompts(inputs)) or _own_prompts(inputs)
    return [prompt._replace(tokens=prompt.tokens[-room:]) for prompt in prompts]


def samples(inputs: Inputs, models: BeforeAndAfter, prompts: list[SamplePrompt]) -> list[list[str | None]]:
    """Each has the prompt, any expected reply, and what was written before and after."""
    log.info("Writing samples for %s.", inputs.settings.report)
    tokenizer = inputs.tokenizer
    asked = [prompt.tokens for prompt in prompts]
    written = [
        write_replies(model, asked, WRITTEN_TOKENS, tokenizer, models.settings)
        for model in (models.before, models.after)
    ]
    rows: list[list[str | None]] = []
    for (_, text, question), *replies in zip(prompts, *written, strict=True):
        spelt = [question.answer_in(x, tokenizer) if question else tokenizer.decode(x) for x in replies]
        rows.append([text, question.expected if question else None, *spelt])
    return rows
