"""Writes a tuning's system prompt and variables into a chat template, which is all that a server reads.

They take one line of Jinja before the template, in the part of the language that llama.cpp also has.
"""

import json
from collections.abc import Mapping
from datetime import date
from typing import Any

THINKING = "enable_thinking"
_MARK = "{#- nbllm: the defaults that this model was tuned with -#}"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def server_variables(today: date) -> dict[str, Any]:
    """Those that llama-server gives every template. Ollama turns thinking on too."""
    return {
        THINKING: True,
        "date_string": today.strftime("%d %b %Y"),
        "datetime": today.strftime("%b %d %Y"),
    }


SERVER_NAMES = tuple(server_variables(date.min))


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, Mapping):
        pairs = (f"{_literal(key)}: {_literal(each)}" for key, each in value.items())
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value)


def _setting(name: str, value: Any) -> str:
    if name not in SERVER_NAMES:
        return f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
    # A server always gives these, so a default would never apply. None stands for undefined.
    return f"{{%- set {name} = {'nbllm_undefined' if value is None else _literal(value)} %}}"


def _system_turn(text: str) -> str:
    turn = _literal({"role": "system", "content": text})
    return (
        '{%- if messages and messages[0]["role"] not in ["system", "developer"] %}'
        f"{{%- set messages = [{turn}] + messages %}}{{%- endif %}}"
    )


def without_defaults(template: str) -> str:
    return template.partition("\n")[2] if template.startswith(_MARK) else template


def with_defaults(template: str, system_prompt: str | None, variables: Mapping[str, Any]) -> str:
    """A chat's own system turn still wins."""
    statements = [_setting(name, value) for name, value in variables.items() if name.isidentifier()]
    if system_prompt is not None:
        statements.append(_system_turn(system_prompt))
    return f"{_MARK}{''.join(statements)}\n{template}" if statements else template
