"""Made-up turns, which are rendered to learn a template's habits. Their marks occur in no real text."""

import functools
import itertools
import json
from contextlib import suppress

from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.notices import RecordError
from nbllm.datasets.read.messages import Message

THOUGHT = "\ue000"
ARGUMENT = "\ue002"
QUESTION: Message = {"role": "user", "content": "?"}

_NAME = "probe"
_ID = "abc123def"  # Mistral wants an id of nine characters
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
_FUNCTION = {"name": _NAME, "arguments": {"x": ARGUMENT}}
TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "P", "parameters": _PARAMETERS}}]
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION}],
}
RESULT: Message = {"role": "tool", "name": _NAME, "tool_call_id": _ID, "content": "R"}


def _reshaped(message: Message, has_null_content: bool, has_text_arguments: bool) -> Message:
    def reshaped(call: Message) -> Message:
        function = call["function"]
        if not has_text_arguments or isinstance(function["arguments"], str):
            return call
        text = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return call | {"function": function | {"arguments": text}}

    content = (message["content"] or None) if has_null_content else message["content"]
    return message | {"content": content, "tool_calls": list(map(reshaped, message["tool_calls"]))}


class CallShape:
    """The shape in which a template takes tool calls, found by trying each on a made-up call."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @functools.cached_property
    def _shape(self) -> tuple[bool, bool] | None:
        for has_null_content, has_text_arguments in itertools.product((False, True), (False, True)):
            with suppress(RecordError):
                messages = [QUESTION, _reshaped(CALL, has_null_content, has_text_arguments)]
                if ARGUMENT in self._template.render(messages, TOOLS):
                    return has_null_content, has_text_arguments
        return None

    def fitted(self, message: Message) -> Message:
        if "tool_calls" not in message or self._shape is None:
            return message
        return _reshaped(message, *self._shape)
