"""Chooses the chat template, and renders it within bounds, since it may have come with a download."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from nbllm.datasets.notices import RecordError
from nbllm.datasets.read.messages import Conversation, Message
from nbllm.errors import NbllmError
from nbllm.formats.chat_format import (
    CHATML,
    SERVER_NAMES,
    TEMPLATE_KEY,
    ChatFormat,
    bare_template,
    server_variables,
)
from nbllm.formats.model_file import ModelFile, Serving
from nbllm.formats.ollama.templates import template_as_served
from nbllm.settings import ReadingSettings, TextSettings
from nbllm.text.reading import LONGEST_RECORD, TextFile
from nbllm.text.tokenizer import Tokenizer

#: The limits on one request, which is one rendering or a batch of small ones.
LIMITS = {"seconds": 10, "characters": 2 * LONGEST_RECORD, "memory": 2**30}

#: How many of a conversation's messages are rendered, and whether the prompt for a reply follows them.
type Cut = tuple[int, bool]
#: The text of each cut, or the template's refusal of it.
type Rendered = dict[Cut, str | dict[str, str]]


def given_template(settings: ReadingSettings) -> str | None:
    """Returns the source of the template that the settings name, which is empty for "none"."""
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


def given_format(settings: TextSettings) -> ChatFormat:
    return ChatFormat(given_template(settings) or "", settings.system_prompt, settings.chat_template_kwargs)


class ChatTemplate:
    """A chat template, rendered with a server's variables and the model's own defaults."""

    def __init__(
        self, model: ModelFile, tokenizer: Tokenizer, settings: ReadingSettings, today: date
    ) -> None:
        given = given_template(settings)
        self.name = "The model's chat template" if given is None else "The chat template"
        sources = {"default": given}
        if given is None:
            sources = {"default": bare_template(model)}
            sources["tool_use"] = bare_template(model, f"{TEMPLATE_KEY}.tool_use")
        self._model_name = model.name
        self._is_unknown = False
        if given is None and model.serving:
            sources["default"] = template_as_served(model, sources["default"] or "")
            self._is_unknown = sources["default"] is None
        serving = model.serving or Serving()
        self._sources = {name: source for name, source in sources.items() if source}
        tuned = ChatFormat.of_model(model)
        system = (serving.system or None) if tuned.system_prompt is None else tuned.system_prompt
        served = {name: each for name, each in server_variables(today).items() if self.mentions(name)}
        variables = {**served, **tuned.variables, **settings.chat_template_kwargs}
        defined = {
            name: each for name, each in variables.items() if each is not None or name not in SERVER_NAMES
        }
        #: Everything that a rendering depends on, beside the conversation.
        self.setup: dict[str, Any] = {
            "templates": self._sources,
            "opening": (system, serving.messages),
            "variables": {**tokenizer.named_tokens, "documents": None, **defined},
            "now": (today if "strftime_now" in str(self._sources) else date.min).isoformat(),
        }
        self._worker: subprocess.Popen[str] | None = None
        #: A thread waits for the worker, so that the caller can tokenize one batch while the next renders.
        self._waiter: ThreadPoolExecutor | None = None

    @property
    def exists(self) -> bool:
        return "default" in self._sources or self._is_unknown

    @property
    def is_usable(self) -> bool:
        return "default" in self._sources

    @property
    def source(self) -> str:
        return "".join(self._sources.values())

    def mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    def _ask(self, request: list[Any]) -> Future[str]:
        lines: list[Any] = [request]
        if self._worker is None or self._waiter is None:
            lines = [self.setup | LIMITS, request]
            self._worker = _start_worker()
            self._waiter = ThreadPoolExecutor(1)
        text = "".join(json.dumps(line, default=str) + "\n" for line in lines)
        return self._waiter.submit(_exchange, self._worker, text)

    def _request(self, conversation: Conversation, cuts: Sequence[Cut]) -> list[Any]:
        messages = conversation.messages
        tools = conversation.tools
        system, opening = self.setup["opening"]  # a server puts these before every conversation
        if system is not None and not (messages and messages[0]["role"] == "system"):
            opening = [{"role": "system", "content": system}, *opening]
        variables = {**conversation.variables, "messages": [*opening, *messages]}
        if tools or not ("tools" in self.setup["variables"] or "tools" in variables):
            variables["tools"] = tools
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        shifted_cuts = [(len(opening) + count, is_prompt) for count, is_prompt in cuts]
        return [name, variables, shifted_cuts]

    def start(self, wanted: Sequence[tuple[Conversation, Sequence[Cut]]]) -> Callable[[], list[Rendered]]:
        """Starts rendering in the background, and returns a function that waits for the texts.

        The last texts of a large answer may be missing.
        """
        if self._is_unknown:
            raise NbllmError(
                f"{self._model_name}: the file has no Jinja template for Ollama's chat format. "
                "Give one with --chat-template, or get the model from Hugging Face with -hf OWNER/NAME."
            )
        line = self._ask([self._request(*each) for each in wanted])

        def wait() -> list[Rendered]:
            no_answer = {"fault": f"it crashed or ran past {LIMITS['seconds']} seconds"}
            answer: dict[str, Any] = json.loads(line.result()) if line.result() else no_answer
            if "fault" in answer:
                raise NbllmError(
                    f"{self.name} cannot be used: {answer['fault']}. Give another with --chat-template."
                )
            pairs = zip(wanted, answer["texts"], strict=True)
            return [dict(zip(cuts, texts, strict=False)) for (_, cuts), texts in pairs]

        return wait

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders messages. `prompt` adds the text that asks the model for its reply."""
        cut = len(messages), prompt
        (rendered,) = self.start([(Conversation(messages, [], tools, variables or {}), [cut])])()
        return text_of(rendered[cut])

    def close(self) -> None:
        if self._worker and self._waiter:
            self._worker.kill()
            self._waiter.shutdown()
            with suppress(OSError):
                self._worker.communicate()
            self._worker = None
            self._waiter = None


def _start_worker() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py"))]
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, encoding="ascii")
    except OSError as error:  # a caller would blame the file that it is writing
        raise NbllmError(
            f"Cannot start the process that renders the chat template: {error.strerror or error}."
        ) from None


def _exchange(worker: subprocess.Popen[str], request: str) -> str:
    assert worker.stdin and worker.stdout
    with suppress(OSError):  # a worker that has ended gives no answer
        worker.stdin.write(request)
        worker.stdin.flush()
    return str(worker.stdout.readline())


def text_of(rendering: str | dict[str, str]) -> str:
    if isinstance(rendering, dict):
        raise RecordError(f"the chat template refuses it ({rendering['refusal'][:300]})")
    return rendering
