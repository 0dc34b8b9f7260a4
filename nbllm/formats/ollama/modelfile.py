"""Writes the Modelfile from which `ollama create` makes a model of a GGUF."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbllm.errors import NbllmError
from nbllm.formats.model_file import Serving


def _quoted(what: str, text: str) -> str:
    """Quotes a value. A Modelfile has no escapes, so a value ends at the first line that ends in quotes."""
    if re.search(r'"""\s*[\r\n]', text):
        raise NbllmError(
            f'A Modelfile cannot hold this {what}, as a line of it ends in """. Leave out --modelfile.'
        )
    return f'"""{text}"""' if re.search(r'["\r\n]', text) else f'"{text}"'


def _word(what: str, text: str) -> str:
    if not re.fullmatch(r"[\w.+-]+", text, re.ASCII):
        raise NbllmError(f"A Modelfile cannot hold the {what} {text!r}. Leave out --modelfile.")
    return text


def _location(path: Path, modelfile: Path) -> str:
    """Spells a path, relative if it lies with the Modelfile, so that the two can be moved together."""
    path = path.resolve()
    folder = modelfile.resolve().parent
    text = f"./{path.relative_to(folder).as_posix()}" if path.is_relative_to(folder) else os.fspath(path)
    return _quoted("path", text) if re.search(r'[\s"]', text) else text


def _parameters(parameters: dict[str, Any]) -> Iterator[str]:
    for name, given in parameters.items():
        for value in given if isinstance(given, list) else [given]:
            text = _quoted(name, value) if isinstance(value, str) else json.dumps(value)
            yield f"PARAMETER {_word('parameter', name)} {text}"


def modelfile_text(path: Path, model: Path, serving: Serving) -> str:
    """Makes a Modelfile. If it has no template, Ollama looks for one of its own like the GGUF's."""
    texts = [("TEMPLATE", serving.template), ("SYSTEM", serving.system)]
    texts += [(f"MESSAGE {_word('role', each['role'])}", each["content"]) for each in serving.messages]
    lines = [f"FROM {_location(each, path)}" for each in (model, *serving.projectors)]
    lines += [f"DRAFT {_location(each, path)}" for each in serving.drafts]
    lines += [f"{name.upper()} {_word(name, value)}" for name, value in serving.named.items()]
    lines += [f"{name} {_quoted(name.lower(), text)}" for name, text in texts if text is not None]
    lines += _parameters(serving.parameters)
    lines += [f"LICENSE {_quoted('licence', text)}" for text in serving.licenses]
    return "".join(f"{line}\n" for line in lines)
