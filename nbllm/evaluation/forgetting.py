"""Does a chat model still chat? It answers general questions before the run and after it."""

import logging
from dataclasses import dataclass
from datetime import date

import numpy as np

from nbllm.datasets.notices import RecordError
from nbllm.datasets.pack.preparation import model_length
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.checks import is_prose
from nbllm.evaluation.intervals import LEAST_UNITS, Change, describe_change
from nbllm.evaluation.mistakes import one_line
from nbllm.formats.model_file import ModelFile
from nbllm.inference.general import Exchanges, general_prompts, prompt_texts
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.reply_cache import cached_answer
from nbllm.inference.scoring import UnitLosses
from nbllm.progress import OnProgress
from nbllm.settings import ReadingSettings
from nbllm.settings.training import DEFAULT_REPLAY
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

REPLY_TOKENS = 24
#: The model has forgotten if more than this share of its replies are no longer ordinary ones.
FORGOTTEN_SHARE = 0.25
#: Where the base gives too few of those, a rise in the perplexity of its replies by this factor counts.
FORGOTTEN_RATIO = 1.5
#: A reply in which fewer than this share of the tokens differ is stuck in a loop.
LOOPING_SHARE = 1 / 3
#: The time of a pass that writes a token, and of a token that is only read, in tokens of training.
WRITING_COST = 12
READING_COST = 0.7


@dataclass(frozen=True)
class Forgetting:
    change: Change
    #: The prompt whose reply changed most, and that reply before and after.
    example: tuple[str, str, str]
    #: The questions that had an ordinary reply before the run, and those of them that still do.
    asked: int
    ordinary: int

    @property
    def has_forgotten(self) -> bool:
        if self.asked < LEAST_UNITS:
            return self.change.verdict == "worse" and self.change.perplexity_ratio > FORGOTTEN_RATIO
        return self.asked - self.ordinary > FORGOTTEN_SHARE * self.asked


def _is_ordinary(reply: list[int], others: list[list[int]], tokenizer: Tokenizer) -> bool:
    """A new style passes. A label, a piece of JSON, a loop or one answer for everything does not."""
    text = tokenizer.decode(reply)
    if reply in others or len(set(reply)) < LOOPING_SHARE * len(reply):
        return False
    is_unfinished = reply[-1] not in tokenizer.end_ids
    return is_prose(f"{text.strip()} etc." if is_unfinished else text)


def _ordinary_replies(replies: list[list[int]], tokenizer: Tokenizer) -> Array:
    return np.array(
        [_is_ordinary(x, replies[:at] + replies[at + 1 :], tokenizer) for at, x in enumerate(replies)]
    )


def _affordable(prompts: dict[str, list[int]], model: ModelFile, tokens: float) -> dict[str, list[int]]:
    """Each prompt goes through a model four times, and the replies are written in two batches."""
    room = model_length(model) - REPLY_TOKENS
    fitting = [(text, prompt) for text, prompt in prompts.items() if len(prompt) <= room]
    costs = np.cumsum([4 * READING_COST * (len(prompt) + REPLY_TOKENS) for _, prompt in fitting])
    return dict(fitting[: int((costs + 2 * REPLY_TOKENS * WRITING_COST <= tokens).sum())])


@dataclass(frozen=True)
class GeneralReplies:
    """What the model said before the run, and its loss on that."""

    prompts: dict[str, list[int]]
    replies: list[list[int]]
    windows: Windows
    context: int
    losses: UnitLosses


def general_replies(
    model: LoadedModel,
    served: ModelFile,
    settings: ReadingSettings,
    today: date,
    context: int,
    affordable_tokens: float,
    on_progress: OnProgress | None,
) -> GeneralReplies | None:
    """The whole check takes about as long as training on `affordable_tokens`. `served` has the template."""
    tokenizer = model.tokenizer
    try:
        prompts = general_prompts(prompt_texts("check"), served, tokenizer, settings, today)
    except RecordError as error:
        log.info("The check for forgetting is skipped, as a plain question cannot be asked: %s.", str(error))
        return None
    if len(prompts := _affordable(prompts, served, affordable_tokens)) < LEAST_UNITS:
        log.info(
            "The check for forgetting is skipped, as it would take too long or not fit the model's context."
        )
        return None
    asked = list(prompts.values())
    question = "check", asked, REPLY_TOKENS
    replies = cached_answer(
        model, question, list[list[int]], lambda: model.write_replies(asked, REPLY_TOKENS)
    )
    windows = Exchanges(list(zip(asked, replies, strict=True))).windows(tokenizer.bos, context)
    context = max(context, windows.longest)

    def scored() -> UnitLosses:
        return model.scorer(windows, context).run(on_progress, phase="general").by_unit

    losses = cached_answer(model, (question, replies, context), UnitLosses, scored)
    return GeneralReplies(prompts, replies, windows, context, losses)


def check_forgetting(
    general: GeneralReplies, tuned: LoadedModel, on_progress: OnProgress | None
) -> Forgetting:
    tokenizer = tuned.tokenizer
    texts = list(general.prompts)
    asked = list(general.prompts.values())
    replies = general.replies
    before = general.losses
    changed = tuned.write_replies(asked, REPLY_TOKENS)
    after = tuned.scorer(general.windows, general.context).run(on_progress, phase="general").by_unit
    were_ordinary = _ordinary_replies(replies, tokenizer)
    are_damaged = were_ordinary & ~_ordinary_replies(changed, tokenizer)
    rises = np.subtract(after.sums, before.sums)
    worst = max(range(len(asked)), key=lambda at: (are_damaged[at], rises[at]))

    def spelt(tokens: list[int]) -> str:
        text = tokenizer.decode(tokens).strip()
        return text if tokens[-1] in tokenizer.end_ids else f"{text} …"

    example = texts[worst], spelt(replies[worst]), spelt(changed[worst])
    answered = int(were_ordinary.sum())
    return Forgetting(Change.between(before, after), example, answered, answered - int(are_damaged.sum()))


def describe_forgetting(forgetting: Forgetting) -> str:
    figures = f"{forgetting.ordinary} of {forgetting.asked} general questions get an ordinary reply"
    if forgetting.asked < LEAST_UNITS:
        figures = (
            f"the perplexity of its own replies to general questions is {describe_change(forgetting.change)}"
        )
    return f"The model {'forgot how to chat' if forgetting.has_forgotten else 'still chats'}: {figures}."


def describe_example(forgetting: Forgetting) -> list[str]:
    prompt, before, after = map(one_line, forgetting.example)
    return [f'Asked "{prompt}", it said "{before}" and now says "{after}"'] if before != after else []


def cure_for_forgetting(replay: float, other_cure: str | None) -> str:
    cure = f"--replay {min(0.5, 2 * replay) or DEFAULT_REPLAY:g}" if replay < 0.5 else "a lower -lr"
    if other_cure:
        cure += f" or {other_cure}"
    return f"If it should still chat, train with {cure}."
