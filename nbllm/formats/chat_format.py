"""The way in which a tuned model is prompted and stopped, kept in a model's or an adapter's metadata.

A server reads only the chat template, so a tuning's system prompt and variables are also written into that.
They take one line of Jinja before the template, in the part of the language that llama.cpp also has.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import gguf

from nbllm.formats.model_file import ModelFile

THINKING = "enable_thinking"
_MARK = "{#- nbllm: the defaults that this model was tuned with -#}"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def server_variables(today: date) -> dict[str, Any]:
    """Returns the variables that llama-server gives every template. Ollama turns thinking on too."""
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
    """Puts a system prompt and variables before a template. A chat's own system turn still wins."""
    statements = [_setting(name, value) for name, value in variables.items() if name.isidentifier()]
    if system_prompt is not None:
        statements.append(_system_turn(system_prompt))
    return f"{_MARK}{''.join(statements)}\n{template}" if statements else template


TEMPLATE_KEY = "tokenizer.chat_template"
UNTRAINED_KEY = "nbllm.chat.untrained_end_ids"
_END_IDS_KEY = "nbllm.chat.end_ids"
_SYSTEM_KEY = "nbllm.chat.system_prompt"
_VARIABLES_KEY = "nbllm.chat.variables"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class ChatFormat:
    #: The template's source, or empty for the model's own.
    template: str = ""
    #: The system prompt for a chat that has none.
    system_prompt: str | None = None
    #: The template's variables.
    variables: Mapping[str, Any] = field(default_factory=dict)
    #: The tokens that end a reply under that template, for an adapter that is exported without its base.
    end_ids: tuple[int, ...] = ()
    #: End markers that training avoided. Training every weight moves them, so they cannot be found again.
    untrained_end_ids: tuple[int, ...] = ()

    @classmethod
    def of_model(cls, file: ModelFile) -> "ChatFormat":
        """Reads the defaults that an earlier tuning left in a file."""
        system_prompt = file.get(_SYSTEM_KEY, str) if _SYSTEM_KEY in file.metadata else None
        return cls(system_prompt=system_prompt, variables=_variables(file))

    def with_adapters(self, adapters: Iterable[ModelFile]) -> "ChatFormat":
        """Adds the formats that adapters were tuned with. Where they disagree, the last one counts."""
        chat = self
        for file in adapters:
            theirs = replace(
                self.of_model(file),
                template=bare_template(file),
                end_ids=_ids(file, _END_IDS_KEY),
                untrained_end_ids=_ids(file, UNTRAINED_KEY),
            )
            chat = chat.updated(theirs)
        return chat

    def updated(self, newer: "ChatFormat") -> "ChatFormat":
        return ChatFormat(
            template=newer.template or self.template,
            system_prompt=self.system_prompt if newer.system_prompt is None else newer.system_prompt,
            variables={**self.variables, **newer.variables},
            end_ids=newer.end_ids or self.end_ids,
            untrained_end_ids=newer.untrained_end_ids or self.untrained_end_ids,
        )

    def applied_to(self, file: ModelFile) -> ModelFile:
        """Writes this format into a file in place of its own, so that a server prompts as training did."""
        writer = gguf.GGUFWriter(None, file.architecture)
        writer.add_string(TEMPLATE_KEY, self.template)  # the writer leaves out what is empty
        as_json = json.dumps(self.variables, default=str)
        writer.add_string(_VARIABLES_KEY, as_json if self.variables else "")
        writer.add_array(_END_IDS_KEY, list(self.end_ids))
        writer.add_array(UNTRAINED_KEY, list(self.untrained_end_ids))
        if self.system_prompt is not None:
            writer.add_key_value(_SYSTEM_KEY, self.system_prompt, gguf.GGUFValueType.STRING)
        added = {key: each for key, each in writer.kv_data[0].items() if key != "general.architecture"}

        replaced: tuple[str, ...] = (_SYSTEM_KEY, _VARIABLES_KEY)
        if self.template:
            replaced += (TEMPLATE_KEY,)
        metadata = {key: each for key, each in file.metadata.items() if not key.startswith(replaced)} | added
        variables = json.loads(as_json)  # so the template has just what the key has
        for key, each in metadata.items():
            if key.startswith(TEMPLATE_KEY) and isinstance(each.value, str) and each.value:
                bare = self.template or bare_template(file, key)
                metadata[key] = replace(each, value=with_defaults(bare, self.system_prompt, variables))
        serving = replace(file.serving, template=None) if file.serving and self.template else file.serving
        return replace(file, metadata=metadata, serving=serving)


def bare_template(file: ModelFile, key: str = TEMPLATE_KEY) -> str:
    """Returns a file's template without the defaults for which the file also has keys.

    An export and an import leave a file no such keys, and its template then keeps the defaults.
    """
    template = file.get(key, str, "")
    return template if ChatFormat.of_model(file) == ChatFormat() else without_defaults(template)


def _ids(file: ModelFile, key: str) -> tuple[int, ...]:
    return tuple(file.get_list(key, int)) if key in file.metadata else ()


def _variables(file: ModelFile) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        variables = json.loads(file.get(_VARIABLES_KEY, str, "{}"))
        if isinstance(variables, dict):
            return variables
    raise file.error(f"its {_VARIABLES_KEY} is not a JSON object.")
