"""What the model writes before a run and after it, for the report."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import date
from typing import NamedTuple

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.pack.preparation import model_length
from nbllm.datasets.pack.windows import Windows
from nbllm.evaluation.mistakes import FEW, spread_out
from nbllm.formats.model_file import ModelFile
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.prompts import as_chat, prompt_tokens, turns_for
from nbllm.settings import FinetuneSettings
from nbllm.text.tokenizer import Tokenizer

PROMPT_TOKENS = 24
WRITTEN_TOKENS = 48


class SamplePrompt(NamedTuple):
    tokens: list[int]
    #: Without the template's markup.
    text: str
    question: Question | None = None


def _own_prompts(
    examples: Sequence[Question], windows: Windows, tokenizer: Tokenizer
) -> Iterator[SamplePrompt]:
    """Takes all that comes before a reply, or else a text's beginning."""
    if examples:
        for at in spread_out(range(len(examples)), FEW):
            yield SamplePrompt(examples[at].prompt, examples[at].text, examples[at])
        return
    for at in spread_out(range(len(windows.table)), FEW):
        segment = windows.segment(windows.table[at])
        before_reply = int(segment.scored.argmax())
        tokens = segment.tokens[: before_reply + 1 if before_reply else PROMPT_TOKENS].tolist()
        yield SamplePrompt(tokens, tokenizer.decode(tokens))


def _given_prompts(
    windows: Windows, served: ModelFile, tokenizer: Tokenizer, settings: FinetuneSettings
) -> Iterator[SamplePrompt]:
    """The prompts of --report-prompt go through the chat template if the data has prompts and replies."""
    has_replies = bool((windows.table["targets"] < windows.table["inputs"]).any())
    with closing(ChatTemplate(served, tokenizer, settings, date.today())) as template:
        for text in settings.report_prompts:
            chat = as_chat(turns_for(text, settings.system_prompt), template) if has_replies else None
            yield SamplePrompt(prompt_tokens(chat or text, tokenizer, parse_special=True), text)


def sample_prompts(
    examples: Sequence[Question],
    windows: Windows,
    served: ModelFile,
    tokenizer: Tokenizer,
    settings: FinetuneSettings,
) -> list[SamplePrompt]:
    """A prompt is cut to its end if it leaves the model no room to write."""
    length = model_length(served)
    room = max(length - WRITTEN_TOKENS, (length + 1) // 2)
    if settings.report_prompts:
        prompts = _given_prompts(windows, served, tokenizer, settings)
    else:
        prompts = _own_prompts(examples, windows, tokenizer)
    return [prompt._replace(tokens=prompt.tokens[-room:]) for prompt in prompts]


def write_samples(models: Sequence[LoadedModel], prompts: list[SamplePrompt]) -> list[list[str | None]]:
    """A row has the prompt, any expected reply, and what each model wrote."""
    tokenizer = models[0].tokenizer
    asked = [prompt.tokens for prompt in prompts]
    written = [model.write_replies(asked, WRITTEN_TOKENS) for model in models]
    rows: list[list[str | None]] = []
    for (_, text, question), *replies in zip(prompts, *written, strict=True):
        spelt = [question.answer_in(x, tokenizer) if question else tokenizer.decode(x) for x in replies]
        rows.append([text, question.expected if question else None, *spelt])
    return rows
