"""Made-up turns, which are rendered to learn a template's habits. Their marks occur in no real text."""

from nbllm.datasets.messages import Message

THOUGHT, ANSWER, ARGUMENT = "\ue000", "\ue001", "\ue002"
QUESTION: Message = {"role": "user", "content": "?"}

_NAME, _ID = "probe", "abc123def"  # Mistral wants an id of nine characters
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
_FUNCTION = {"name": _NAME, "arguments": {"x": ARGUMENT}}
TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "P", "parameters": _PARAMETERS}}]
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION}],
}
RESULT: Message = {"role": "tool", "name": _NAME, "tool_call_id": _ID, "content": "R"}


def plain_reply(content: str) -> Message:
    return {"role": "assistant", "content": content}
