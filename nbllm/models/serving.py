"""Tells Ollama to prompt and stop a tuned model as it was trained."""

import logging
from contextlib import closing, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from nbllm.datasets.notices import RecordError
from nbllm.datasets.probes import ANSWER, QUESTION
from nbllm.datasets.template import ChatTemplate
from nbllm.errors import NbllmError
from nbllm.formats.chat_format import CHATML, ChatFormat
from nbllm.formats.model_file import ModelFile, Serving
from nbllm.formats.ollama.modelfile import modelfile_text
from nbllm.formats.ollama.templates import GO_CHATML
from nbllm.settings import ReadingSettings
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def _stop_strings(model: ModelFile) -> list[str]:
    tokenizer = Tokenizer(model)
    stops = (tokenizer.spell(each).decode(errors="ignore") for each in sorted(tokenizer.end_ids))
    return list(filter(None, stops))


def _default_system_prompt(model: ModelFile) -> str | None:
    """What the Jinja template adds to a chat that has none. Training saw it, and Ollama would not add it."""
    with (
        suppress(NbllmError, RecordError),
        closing(ChatTemplate(model, Tokenizer(model), ReadingSettings(), date.today())) as template,
    ):
        if template.exists:
            bare = template.render([QUESTION], prompt=True)
            probed = template.render([{"role": "system", "content": ANSWER}, QUESTION], prompt=True)
            before, found, after = probed.partition(ANSWER)
            if found and bare.startswith(before) and bare[len(before) :].endswith(after):
                return bare[len(before) :].removesuffix(after) or None
    return None


def modelfile_for(base: ModelFile, chat: ChatFormat, result: Path, modelfile: Path) -> str:
    """Its text. Making it before the work finds what a Modelfile cannot say."""
    serving = base.serving or Serving(parameters={"stop": _stop_strings(base)})
    if chat.template == CHATML:
        named = {key: name for key, name in serving.named.items() if key not in ("renderer", "parser")}
        serving = replace(serving, template=GO_CHATML, named=named)
    elif chat.template and base.serving:
        log.warning("The Modelfile keeps Ollama's chat format. See that it matches --chat-template.")
    elif chat.template:
        log.warning(
            "Ollama knows only the common Jinja templates. For another, add a TEMPLATE to the Modelfile."
        )
    system = chat.system_prompt or serving.system or _default_system_prompt(chat.applied_to(base))
    return modelfile_text(modelfile, result, replace(serving, system=system))
