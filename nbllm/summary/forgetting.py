"""Does a chat model still chat? Its own replies to general prompts are scored before and after the run."""

import logging
from dataclasses import dataclass

import numpy as np

from nbllm.datasets.notices import RecordError
from nbllm.datasets.preparation import model_length
from nbllm.datasets.windows import Windows
from nbllm.evaluation.intervals import LEAST_UNITS, Change
from nbllm.evaluation.scoring import Scorer
from nbllm.generation.answering import write_replies
from nbllm.generation.general import Exchanges, general_prompts
from nbllm.progress import OnProgress
from nbllm.settings import FinetuneSettings
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.mistakes import one_line
from nbllm.summary.wording import describe_change
from nbllm.training.history import History
from nbllm.training.inputs import Inputs
from nbllm.training.pace import general_check_seconds

log = logging.getLogger(__name__)

REPLY_TOKENS = 24
#: Any change makes a model's own greedy replies less likely, so only a large one is forgetting.
FORGOTTEN_RATIO = 1.5
#: The time of a pass that writes a token, and of a token that is only read, in tokens of training.
WRITING_COST, READING_COST = 12, 0.7


@dataclass(frozen=True)
class Forgetting:
    change: Change
    #: The prompt whose reply changed most, and that reply before and after.
    example: tuple[str, str, str]

    @property
    def has_forgotten(self) -> bool:
        return self.change.verdict == "worse" and self.change.perplexity_ratio > FORGOTTEN_RATIO


def _affordable(prompts: dict[str, list[int]], inputs: Inputs, history: History) -> dict[str, list[int]]:
    """Each prompt goes through a model three times, and the replies are written in two batches."""
    room = model_length(inputs.model) - REPLY_TOKENS
    fitting = [(text, tokens) for text, tokens in prompts.items() if len(tokens) <= room]
    tokens = general_check_seconds(inputs.settings, history.seconds) * history.tokens_per_s
    costs = np.cumsum([3 * READING_COST * (len(prompt) + REPLY_TOKENS) for _, prompt in fitting])
    return dict(fitting[: int((costs + 2 * REPLY_TOKENS * WRITING_COST <= tokens).sum())])


def check_forgetting(
    inputs: Inputs, models: BeforeAndAfter, history: History, on_progress: OnProgress | None
) -> Forgetting | None:
    if not inputs.checks_forgetting:
        return None
    tokenizer, served = inputs.tokenizer, inputs.chat.applied_to(inputs.model)
    try:
        prompts = general_prompts("check", served, tokenizer, inputs.settings, inputs.today)
    except RecordError as error:
        log.info("The check for forgetting is skipped, as a plain question cannot be asked: %s.", str(error))
        return None
    if len(prompts := _affordable(prompts, inputs, history)) < LEAST_UNITS:
        log.info(
            "The check for forgetting is skipped, as it would take too long or not fit the model's context."
        )
        return None
    texts, asked = list(prompts), list(prompts.values())
    replies = write_replies(models.before, asked, REPLY_TOKENS, tokenizer, models.settings)
    exchanges = Exchanges(list(zip(asked, replies, strict=True)))
    context = max(inputs.data.context, int(exchanges.sequences["tokens"].max()))
    windows = Windows.packed(exchanges, exchanges.sequences, tokenizer.bos, context, context)
    before, after = (
        Scorer(model, windows, context, models.settings).run(on_progress, phase="general").by_unit
        for model in (models.before, models.after)
    )
    worst = int(np.argmax(np.subtract(after.sums, before.sums)))
    (changed,) = write_replies(models.after, [asked[worst]], REPLY_TOKENS, tokenizer, models.settings)

    def spelt(tokens: list[int]) -> str:
        text = tokenizer.decode(tokens).strip()
        return text if tokens[-1] in tokenizer.end_ids else f"{text} …"

    return Forgetting(Change.between(before, after), (texts[worst], spelt(replies[worst]), spelt(changed)))


def describe_forgetting(forgetting: Forgetting, settings: FinetuneSettings) -> list[str]:
    prompt, before, after = map(one_line, forgetting.example)
    figures = (
        f"the perplexity of its own replies to general questions is {describe_change(forgetting.change)}"
    )
    example = f'Asked "{prompt}", it said "{before}" and now says "{after}"'
    if not forgetting.has_forgotten:
        return [f"The model still chats: {figures}.", *([example] if before != after else [])]
    cure, replay = "a lower -lr", settings.replay
    if settings.chosen_objective in ("dpo", "kto", "grpo"):
        cure += " or a higher --beta"
    elif replay < 0.5 and not settings.learns_from_feedback:
        cure = f"--replay {min(0.5, 2 * replay) if replay else 0.2:g}"
    return [
        f"The model forgot how to chat: {figures}.",
        example,
        f"If it should still chat, train with {cure}.",
    ]
