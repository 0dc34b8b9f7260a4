"""Chooses the chat template, and renders it within bounds, since it may have come with a download."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from nbllm.datasets.records import Message, RecordError
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile, Serving
from nbllm.formats.ollama.templates import template_as_served
from nbllm.settings import ReadingSettings
from nbllm.text.reading import LONGEST_RECORD, TextFile
from nbllm.text.tokenizer import Tokenizer

TEMPLATE_KEY = "tokenizer.chat_template"
#: For one rendering.
LIMITS = {"seconds": 10, "characters": 2 * LONGEST_RECORD, "memory": 2**30}
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def given_template(settings: ReadingSettings) -> str | None:
    """The source of the template that the settings name. It is empty for "none"."""
    if settings.chat_template is None:
        return None
    given = os.fspath(settings.chat_template)
    if "{{" in given or "{%" in given:
        return given
    if given.lower() in ("chatml", "none"):
        return CHATML if given.lower() == "chatml" else ""
    if not os.path.lexists(given):
        raise NbllmError(f"--chat-template {given!r} is not a file, a Jinja template, chatml or none.")
    source = "".join(TextFile(given, Path(given)).chunks()).strip()  # blank lines would be rendered
    with suppress(ValueError, TypeError, KeyError):
        source = json.loads(source)["chat_template"]  # as in tokenizer_config.json
    if not isinstance(source, str) or "messages" not in source:
        raise NbllmError(f"{given} is not a chat template: it never reads `messages`.")
    return source


class ChatTemplate:
    def __init__(
        self, model: ModelFile, tokenizer: Tokenizer, settings: ReadingSettings, today: date
    ) -> None:
        given = given_template(settings)
        self.name = "The model's chat template" if given is None else "The chat template"
        sources = {"default": given}
        if given is None:
            sources = {"default": model.get(TEMPLATE_KEY, str, "")}
            sources["tool_use"] = model.get(f"{TEMPLATE_KEY}.tool_use", str, "")
        self._model_name, self._is_unknown = model.name, False
        if given is None and model.serving:
            sources["default"] = template_as_served(model, sources["default"] or "")
            self._is_unknown = sources["default"] is None
        serving = model.serving or Serving()
        self._sources = {name: source for name, source in sources.items() if source}
        #: Everything that a rendering depends on, beside the conversation.
        self.setup: dict[str, Any] = {
            "templates": self._sources,
            "opening": (serving.system, serving.messages),
            "variables": {**tokenizer.named_tokens, "documents": None, **settings.chat_template_kwargs},
            "now": (today if "strftime_now" in str(self._sources) else date.min).isoformat(),
        }
        self._worker: subprocess.Popen[str] | None = None

    @property
    def exists(self) -> bool:
        return "default" in self._sources or self._is_unknown

    def _ask(self, request: Any) -> str:
        lines = [request]
        if self._worker is None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py"))]
            pipe, lines = subprocess.PIPE, [self.setup | LIMITS, request]
            self._worker = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, encoding="ascii"
            )
        assert self._worker.stdin and self._worker.stdout
        with suppress(OSError):  # a worker that has ended gives no answer
            self._worker.stdin.write("".join(json.dumps(line, default=str) + "\n" for line in lines))
            self._worker.stdin.flush()
        return self._worker.stdout.readline()

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        """With `prompt`, the text ends with what asks the model for its reply."""
        if self._is_unknown:
            raise NbllmError(
                f"{self._model_name}: the file has no Jinja template for Ollama's chat format. "
                "Give one with --chat-template, or get the model from Hugging Face with -hf OWNER/NAME."
            )
        system, opening = self.setup["opening"]  # which Ollama puts before every conversation
        if system and not (messages and messages[0]["role"] == "system"):
            opening = [{"role": "system", "content": system}, *opening]
        variables = {"messages": opening + messages, "add_generation_prompt": prompt}
        if tools or "tools" not in self.setup["variables"]:
            variables["tools"] = tools
        line = self._ask(["tool_use" if tools and "tool_use" in self._sources else "default", variables])
        no_answer = {"fault": f"it crashed or ran past {LIMITS['seconds']} seconds"}
        answer = json.loads(line) if line else no_answer
        if "fault" in answer:
            raise NbllmError(
                f"{self.name} cannot be used: {answer['fault']}. Give another with --chat-template."
            )
        if "refusal" in answer:
            raise RecordError(f"the chat template refuses it ({answer['refusal'][:300]})")
        return str(answer["text"])

    def close(self) -> None:
        if self._worker:
            self._worker.kill()
            with suppress(OSError):
                self._worker.communicate()
            self._worker = None
