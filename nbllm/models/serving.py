"""Tells Ollama to prompt and stop a tuned model as it was trained."""

import re
from contextlib import closing, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from nbllm.datasets.chat.probes import QUESTION
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.notices import RecordError
from nbllm.datasets.read.messages import ANSWER
from nbllm.errors import NbllmError
from nbllm.formats.chat_format import ChatFormat
from nbllm.formats.model_file import ModelFile, Serving
from nbllm.formats.ollama.modelfile import modelfile_text
from nbllm.formats.output import atomic_write
from nbllm.settings import ReadingSettings
from nbllm.text.tokenizer import Tokenizer

#: Ollama's context, unless a Modelfile or a large card gives it more.
DEFAULT_CONTEXT = 4096


def _stop_strings(tokenizer: Tokenizer) -> list[str]:
    stops = (tokenizer.spell(each).decode(errors="ignore") for each in sorted(tokenizer.end_ids))
    return list(filter(None, stops))


def _default_system_prompt(template: ChatTemplate) -> str | None:
    """Finds the system prompt that a template adds by itself. Training saw it, and Ollama lacks it."""
    with suppress(RecordError):
        bare = template.render([QUESTION], prompt=True)
        probed = template.render([{"role": "system", "content": ANSWER}, QUESTION], prompt=True)
        before, found, after = probed.partition(ANSWER)
        if found and bare.startswith(before) and bare[len(before) :].endswith(after):
            return bare[len(before) :].removesuffix(after) or None
    return None


def _around_turns(template: ChatTemplate, *roles: str) -> list[str]:
    """Returns the texts before, between and after a prompt's turns, or none if the template refuses it."""
    with suppress(RecordError):
        prompt = template.render([{"role": role, "content": ANSWER} for role in roles], prompt=True)
        if prompt.count(ANSWER) == len(roles):
            return prompt.split(ANSWER)
    return []


def _go_template(template: ChatTemplate, bos: str) -> str | None:
    """Translates a template's plain turns to Go. The result is None if a turn depends on its place."""
    longest = _around_turns(template, "user", "assistant", "user", "assistant", "user")
    if not longest:
        return None
    opening, before_reply, after_reply, *_, ending = longest
    shortest = _around_turns(template, "user")
    if longest[1:-1] != [before_reply, after_reply] * 2 or shortest != [opening, ending]:
        return None

    def text(piece: str) -> str:
        return re.sub(r"\{(?=\{|\Z)", '{{ "{" }}', piece)

    start = text(opening.removeprefix(bos))
    if with_system := _around_turns(template, "system", "user"):
        before, after, _ = with_system
        system = text(before.removeprefix(bos)) + "{{ .System }}" + text(after)
        start = "{{ if .System }}" + system + "{{ else }}" + start + "{{ end }}"
    reply = text(before_reply) + "{{ .Content }}" + text(after_reply)
    turns = '{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}' + reply + "{{ end }}"
    return start + "{{ range .Messages }}" + turns + "{{ end }}" + text(ending)


def _with_own_format(serving: Serving, template: ChatTemplate, tokenizer: Tokenizer) -> Serving:
    bos = "" if tokenizer.bos is None else tokenizer.tokens[tokenizer.bos]  # Ollama adds it itself
    go = _go_template(template, bos)
    if go is None:
        raise NbllmError(
            "This chat template has no equal in Ollama's template language, so Ollama would not prompt the "
            "model as it is trained. Leave out --modelfile and use llama-server, or train with a plainer "
            "--chat-template."
        )
    named = {key: name for key, name in serving.named.items() if key not in ("renderer", "parser")}
    return replace(serving, template=go, named=named)


def modelfile_for(base: ModelFile, chat: ChatFormat, context: int, result: Path, modelfile: Path) -> str:
    """Makes a Modelfile's text. Doing so before the work finds what a Modelfile cannot say."""
    tokenizer = Tokenizer(base)
    serving = base.serving or Serving(parameters={"stop": _stop_strings(tokenizer)})
    # The Modelfile has lines of its own for the turns that open a chat.
    bare = replace(chat, system_prompt=None).applied_to(base)
    bare = replace(bare, serving=bare.serving and replace(bare.serving, system=None, messages=[]))
    system = chat.system_prompt or serving.system
    with closing(ChatTemplate(bare, tokenizer, ReadingSettings(), date.today())) as template:
        if template.is_usable:
            if base.serving is None or chat.template or chat.variables:
                serving = _with_own_format(serving, template, tokenizer)
            else:
                system = system or _default_system_prompt(template)
    parameters = serving.parameters
    if context > parameters.get("num_ctx", DEFAULT_CONTEXT):
        parameters = parameters | {"num_ctx": context}
    return modelfile_text(modelfile, result, replace(serving, system=system, parameters=parameters))


def write_modelfile(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(text.encode(errors="surrogateescape"))
