"""Turns a prompt into the tokens that a server would send."""

from contextlib import closing
from datetime import date

from nbllm.datasets.records import RecordError
from nbllm.datasets.template import ChatTemplate
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.settings import ReadingSettings
from nbllm.text.tokenizer import Tokenizer


def as_chat(
    text: str, model: ModelFile, tokenizer: Tokenizer, settings: ReadingSettings, system: str | None = None
) -> str | None:
    """`text` as a user's turn that awaits a reply. None if there is no template."""
    turns = [
        {"role": role, "content": x} for role, x in (("system", system), ("user", text)) if x is not None
    ]
    with closing(ChatTemplate(model, tokenizer, settings, date.today())) as template:
        try:
            return template.render(turns, None, prompt=True) if template.exists else None
        except RecordError as error:
            raise NbllmError(f"The prompt cannot be used: {error}.") from None


def prompt_tokens(text: str, tokenizer: Tokenizer, parse_special: bool) -> list[int]:
    try:
        tokens: list[int] = tokenizer.encode(text, parse_special).tolist()
    except UnicodeError:
        raise NbllmError("The prompt is not valid UTF-8.") from None
    first = tokenizer.bos if tokens else tokenizer.named_id("bos")
    if first is None and not tokens:
        raise NbllmError("The prompt is empty, and this model has no token to begin a text with.")
    return tokens if first is None or tokens[:1] == [first] else [first, *tokens]
