"""A chat model's own replies to general prompts, which show what a tuning forgets and can prevent it.

The prompts are model-written. Those that check and those that are replayed have none in common.
"""

import json
from collections.abc import Sequence
from contextlib import closing
from datetime import date
from importlib import resources
from typing import Any, Literal

import numpy as np

from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.notices import RecordError
from nbllm.datasets.pack.corpus import SEQUENCE
from nbllm.datasets.pack.tokens import HeldTokens
from nbllm.datasets.pack.windows import Windows
from nbllm.formats.model_file import ModelFile
from nbllm.inference.prompts import prompt_tokens
from nbllm.settings import ReadingSettings
from nbllm.text.tokenizer import Tokenizer

type Purpose = Literal["check", "replay"]


def prompt_texts(purpose: Purpose) -> list[str]:
    return resources.files(__package__).joinpath(f"{purpose}_prompts.txt").read_text("utf-8").splitlines()


def general_prompts(
    texts: Sequence[str],
    model: ModelFile,
    tokenizer: Tokenizer,
    settings: ReadingSettings,
    today: date,
) -> dict[str, list[int]]:
    """Each text and its tokens as a user's turn. There are none if there is no chat template."""
    with closing(ChatTemplate(model, tokenizer, settings, today)) as template:
        if not template.exists:
            return {}
        chats = {text: template.render([{"role": "user", "content": text}], prompt=True) for text in texts}
    return {text: prompt_tokens(chat, tokenizer, parse_special=True) for text, chat in chats.items()}


def _tool(name: str, description: str, *arguments: str) -> dict[str, Any]:
    properties = {each: {"type": "string"} for each in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def tool_requests(
    model: ModelFile, tokenizer: Tokenizer, settings: ReadingSettings, today: date
) -> list[list[list[int]]]:
    """Gives groups of prompts that offer the same tools. There are none if the template shows no tools."""
    lines = resources.files(__package__).joinpath("tool_requests.jsonl").read_text("utf-8").splitlines()
    groups = []
    with closing(ChatTemplate(model, tokenizer, settings, today)) as template:
        if not template.mentions("tools"):
            return []
        for offered, texts in map(json.loads, lines):
            tools = [_tool(name, *details) for name, details in offered.items()]
            try:
                chats = [template.render([{"role": "user", "content": x}], tools, prompt=True) for x in texts]
            except RecordError:
                return []
            if not all(name in chats[0] for name in offered):
                return []
            groups.append([prompt_tokens(chat, tokenizer, parse_special=True) for chat in chats])
    return groups


class Exchanges(HeldTokens):
    """Prompts and replies, laid out as a corpus is. A reply that was cut short has no end marker to learn."""

    name = "the model's own replies"

    def __init__(self, pairs: Sequence[Sequence[Sequence[int]]]) -> None:
        self.pairs = pairs
        marked = [np.concatenate([~np.array(prompt), reply]).astype(np.int32) for prompt, reply in pairs]
        super().__init__(np.concatenate(marked))
        self.sequences = np.zeros(len(pairs), SEQUENCE)
        self.sequences["tokens"] = list(map(len, marked))
        self.sequences["targets"] = [len(reply) for _, reply in pairs]
        self.sequences["start"] = np.cumsum(self.sequences["tokens"]) - self.sequences["tokens"]
        self.sequences["sample"] = self.sequences["fingerprint"] = -1 - np.arange(len(pairs))[::-1]

    def windows(self, bos: int | None, least_context: int = 0) -> Windows:
        context = max(least_context, int(self.sequences["tokens"].max()))
        return Windows.packed(self, self.sequences, bos, context, context)
