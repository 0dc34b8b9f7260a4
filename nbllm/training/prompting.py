"""Decides how a run's chats are prompted, which its result then carries."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date
from typing import Any

from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.chat.thoughts import Thoughts, has_reasoning
from nbllm.datasets.notices import Tally
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.layouts import format_of
from nbllm.formats.chat_format import SERVER_NAMES, THINKING, ChatFormat, bare_template
from nbllm.models.lora import chat_format_of
from nbllm.models.weights import Weights
from nbllm.settings import FinetuneSettings
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.checkpoints.rereading import is_before_third_reading

log = logging.getLogger(__name__)


def chat_format_for(
    weights: Weights,
    given: ChatFormat,
    files: Sequence[DataFile],
    settings: FinetuneSettings,
    resumed: Mapping[str, Any],
) -> ChatFormat:
    """What the flags give, over what the model and its adapter were tuned with."""
    chat = chat_format_of(weights.model, weights.tuning.adapters).updated(given)
    model = chat.applied_to(weights.model)
    is_earlier = is_before_third_reading(resumed)
    records = [file for file in files if format_of(file, settings) != "text"]
    # Opening the template takes a tokenizer and a process, which most runs can be spared.
    if not (is_earlier or (records and "thinking" in bare_template(model))):
        return chat
    with closing(ChatTemplate(model, Tokenizer(model), settings, date.today())) as template:
        if is_earlier:
            variables = {**dict.fromkeys(filter(template.mentions, SERVER_NAMES)), **given.variables}
            return replace(chat, system_prompt=given.system_prompt, variables=variables)
        switch = Thoughts(template).switch({}) if template.is_usable else None
    if switch and switch not in given.variables and any(has_reasoning(file, settings) for file in records):
        log.info("The data has reasoning, so the chat template's %s is turned on, in the result too.", switch)
        return chat.updated(ChatFormat(variables={switch: True}))
    return chat


def as_trained(chat: ChatFormat, reader: SampleReader, tally: Tally) -> ChatFormat:
    """Adds what the training data's prompts had, and a server would not give them by itself."""
    is_unsure = reader.template.mentions(THINKING) and not reader.finder.thoughts.is_known_to_servers
    if tally.has_replies and is_unsure and THINKING not in chat.variables:
        chat = chat.updated(ChatFormat(variables={THINKING: True}))
    match tally.system_prompts:
        case [str(shared)] if shared != chat.system_prompt:
            log.info("Every record has the same system prompt, so the result has that as its default.")
            chat = replace(chat, system_prompt=shared)
    return chat
