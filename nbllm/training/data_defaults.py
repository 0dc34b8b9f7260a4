"""The defaults that depend on the data: how large a step is, how many there are, and what is replayed."""

import logging
import math
from collections.abc import Callable, Sequence
from datetime import date

import numpy as np

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.notices import RecordError
from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.splitting import last_exchange, reply_keys
from nbllm.errors import NbllmError, SettingError
from nbllm.evaluation.checks import is_prose
from nbllm.formats.chat_format import TEMPLATE_KEY
from nbllm.formats.model_file import ModelFile
from nbllm.inference.general import general_prompts
from nbllm.settings import FinetuneSettings
from nbllm.settings.training import DEFAULT_EPOCHS, DEFAULT_REPLAY
from nbllm.text.tokenizer import Tokenizer, shared_start

log = logging.getLogger(__name__)

#: A few records get smaller steps, and then more epochs, until the run has about so many steps.
ENOUGH_STEPS = 120
SMALLEST_CONTEXT = 128
MOST_EPOCHS = 8
#: So many records are read to tell what kind of data it is.
SAMPLED_RECORDS = 64
#: A longer prompt holds a text to work on, and so is unlike a general one.
LONGEST_QUESTION_TOKENS = 64


def context_for_few_records(corpora: list[Corpus], context: int) -> int:
    """A step is one window, so this halves the context while the steps are too few and every sample fits."""
    longest = max(int(corpus.sequences["tokens"].max()) for corpus in corpora)
    trained_tokens = DEFAULT_EPOCHS * len(corpora[0])
    while trained_tokens / context < ENOUGH_STEPS and context // 2 >= max(SMALLEST_CONTEXT, longest):
        context //= 2
    return context


def epochs_for_few_records(steps_per_epoch: int) -> int:
    return min(MOST_EPOCHS, max(DEFAULT_EPOCHS, math.ceil(ENOUGH_STEPS / steps_per_epoch)))


def _is_ordinary_chat(prompts: list[list[int]], replies: list[str]) -> bool:
    """Short prompts whose replies, if there are any, are in sentences."""
    own_tokens = np.median(list(map(len, prompts))) - shared_start(min(prompts), max(prompts))
    return bool(own_tokens <= LONGEST_QUESTION_TOKENS) and 2 * sum(map(is_prose, replies)) >= len(replies)


def teaches_a_style(corpus: Corpus, tokenizer: Tokenizer) -> bool:
    """Whether the data is itself ordinary chat, with varied replies.

    Such data shows how every prompt is to be answered. The base's replies would contradict it.
    """
    if not corpus.tally.has_replies:
        return False
    if 2 * len(np.unique(reply_keys(corpus))) <= len(np.unique(corpus.sequences["sample"])):
        return False
    chosen = corpus.sequences[~np.isin(corpus.sequences["start"], corpus.rejected_starts)]
    sampled = chosen[:: max(1, len(chosen) // SAMPLED_RECORDS)]
    exchanges = [last_exchange(corpus, each) for each in sampled]
    replies = [tokenizer.decode(reply.tolist()) for _, reply in exchanges]
    return bool(exchanges) and _is_ordinary_chat([prompt.tolist() for prompt, _ in exchanges], replies)


def rewards_a_style(questions: Sequence[Question]) -> bool:
    """The same for a run that learns from rewards."""
    expected = [each.expected for each in questions if each.expected is not None]
    return _is_ordinary_chat([list(each.prompt) for each in questions], expected)


def replay_for(
    base: ModelFile,
    served: ModelFile,
    is_style: Callable[[], bool],
    tokenizer: Tokenizer,
    settings: FinetuneSettings,
    longest_prompt: int,
    today: date,
) -> tuple[float | None, list[list[int]]]:
    """The share to replay, and the prompts for it. Only a share that the user gave can be refused.

    The share stays None where the data's own replies keep the model chatting.
    """

    def fitting_prompts() -> list[list[int]]:
        prompts = general_prompts("replay", served, tokenizer, settings, today).values()
        if not prompts:
            raise SettingError("replay", "needs a chat model, and this one has no chat template")
        if fitting := [prompt for prompt in prompts if len(prompt) <= longest_prompt]:
            return fitting
        raise SettingError("replay", f"needs {min(map(len, prompts)) - longest_prompt} more tokens of -c")

    share = settings.replay
    if share is not None:
        return share, fitting_prompts() if share else []
    has_room = DEFAULT_REPLAY + sum(share for _, share in settings.mix) <= 0.99
    if not (has_room and (TEMPLATE_KEY in base.metadata or base.serving)):
        return 0.0, []
    if is_style():
        log.info("The data is ordinary chat, so its style is learnt for all prompts and nothing is replayed.")
        return None, []
    try:
        return DEFAULT_REPLAY, fitting_prompts()
    except (NbllmError, RecordError) as error:
        log.warning("Nothing is replayed, so the model may forget how to chat. %s", str(error))
        return 0.0, []
