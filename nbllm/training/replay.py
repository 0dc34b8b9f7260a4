"""Writes the base model's own replies to general prompts, which --replay mixes into the training data."""

import logging
import math
from collections.abc import Mapping
from datetime import date
from typing import Any

from nbllm import cluster
from nbllm.errors import SettingError
from nbllm.evaluation.candidates import Candidate
from nbllm.formats.model_file import ModelFile
from nbllm.generation.answering import write_replies
from nbllm.generation.general import Exchanges, general_prompts
from nbllm.settings import FinetuneSettings
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

#: A tuning shows first in how a reply begins, so many short replies protect more than a few long ones.
REPLY_TOKENS = 32


def replayed(
    base: Candidate,
    served: ModelFile,
    tokenizer: Tokenizer,
    settings: FinetuneSettings,
    own_tokens: int,
    context: int,
    today: date,
    resumed: Mapping[str, Any],
) -> Exchanges:
    """A resumed run takes them from its checkpoint, as another processor might write others."""
    if resumed.get("replay"):
        return Exchanges(resumed["replay"])
    prompts = general_prompts("replay", served, tokenizer, settings, today).values()
    if not prompts:
        raise SettingError("replay", "needs a chat model, and this one has no chat template")
    fitting = [prompt for prompt in prompts if len(prompt) + REPLY_TOKENS <= context]
    if not fitting:
        raise SettingError("replay", f"needs a -c of at least {min(map(len, prompts)) + REPLY_TOKENS}")
    wanted_tokens = own_tokens * settings.replay / (1 - settings.replay)
    fitting = fitting[: math.ceil(wanted_tokens / len(fitting[0]))]
    log.info("Writing the model's own replies to %d general prompts, for --replay.", len(fitting))
    replies = cluster.current().on_first(
        lambda: write_replies(base, fitting, REPLY_TOKENS, tokenizer, settings)
    )
    return Exchanges(list(zip(fitting, replies, strict=True)))
