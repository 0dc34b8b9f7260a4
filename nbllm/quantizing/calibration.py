"""The data that a model is rounded with and then checked on: the user's, and general text beside it."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from importlib import resources

import numpy as np

from nbllm.datasets.notices import RecordError
from nbllm.datasets.pack.preparation import (
    model_length,
    prepare_data,
    questions_among,
    questions_in,
)
from nbllm.datasets.pack.splitting import require_targets, split
from nbllm.datasets.pack.windows import Windows
from nbllm.datasets.read.files import DataFile, name_of
from nbllm.datasets.read.layouts import holds_only_prompts
from nbllm.errors import NbllmError
from nbllm.evaluation.measures import HeldOutReplies
from nbllm.evaluation.mistakes import spread_out
from nbllm.formats.adapter import Adapter
from nbllm.formats.model_file import ModelFile
from nbllm.formats.rounds import rounds_of
from nbllm.inference.general import Exchanges, Purpose, general_prompts, prompt_texts
from nbllm.inference.loaded import LoadedModel, quick_precision
from nbllm.inference.prompts import prompt_tokens
from nbllm.inference.sampling import samplers_for
from nbllm.models.body import Body
from nbllm.progress import OnProgress
from nbllm.runtime.precision import EXACT
from nbllm.settings import GenerateSettings, MachineSettings, ReadingSettings
from nbllm.settings.running import asking_for_replies
from nbllm.settings.writing import ROUNDING_TOKENS, RoundingSettings
from nbllm.text.batches import Batch
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

#: The prompts whose replies are mixed in, and the tokens in a reply.
MIXED_PROMPTS = 96
REPLY_TOKENS = 32
#: A merge into the base's own types changes the weights little, and does as well with fewer.
MERGING_PROMPTS = 32
#: The model answers so many of the prompts of data that has no replies.
ANSWERED_PROMPTS = 192


@dataclass(frozen=True)
class RoundingData:
    windows: Windows
    held_out: Windows
    replies: HeldOutReplies
    context: int
    has_replies: bool

    @property
    def is_narrow(self) -> bool:
        """Such data shows too few of a model's inputs."""
        return self.has_replies or 2 * self.windows.lengths.sum() < ROUNDING_TOKENS

    def general_prompt_count(self, is_merge: bool) -> int:
        """How many replies to general prompts are used beside it."""
        if not self.is_narrow:
            return 0
        return MERGING_PROMPTS if is_merge else MIXED_PROMPTS

    def expected_tokens(self, is_merge: bool) -> int:
        """About how many it will round with. A general prompt is about as long as its reply."""
        general = self.general_prompt_count(is_merge) * 2 * REPLY_TOKENS
        return min(int(self.windows.lengths.sum()), ROUNDING_TOKENS) + general


def _with_own_replies(
    model: LoadedModel, files: Sequence[DataFile], settings: RoundingSettings, on_progress: OnProgress | None
) -> RoundingData:
    """The data has only prompts, so the model answers some of them. Every fifth is held out."""
    questions, reader = questions_in(files, model.file, asking_for_replies(settings), date.today())
    if len(questions) < 2:
        raise NbllmError(f"{name_of(files)} has only one prompt, and another is needed to check the file.")
    prompts = [questions[at].prompt for at in spread_out(range(len(questions)), ANSWERED_PROMPTS)]
    log.info("The data has no replies, so the model writes some, for %d prompts.", len(prompts))
    replies = model.write_replies(prompts, REPLY_TOKENS, on_progress=on_progress)
    pairs = list(zip(prompts, replies, strict=True))
    context = max(len(prompt) + len(reply) for prompt, reply in pairs)
    used = Exchanges([pair for at, pair in enumerate(pairs) if at % 5])
    unused = Exchanges(pairs[::5])
    windows, held_out = (each.windows(reader.tokenizer.bos, context) for each in (used, unused))
    return RoundingData(windows, held_out, HeldOutReplies({}, unused.sequences), context, has_replies=True)


def read_rounding_data(
    model: ModelFile,
    adapters: Sequence[Adapter],
    files: Sequence[Sequence[DataFile]],
    settings: RoundingSettings,
    on_progress: OnProgress | None,
) -> RoundingData:
    """`files` are those to round with and those to hold out. The split is the one that `finetune` makes."""
    if holds_only_prompts(files[0][0], settings):
        quick = quick_precision(model) if model.is_quantized else EXACT
        tuned = LoadedModel(model.name, model, settings, adapters, is_side_work=True, cpu_default=quick)
        return _with_own_replies(tuned, [*files[0], *files[1]], settings, on_progress)
    (corpus, *others), reader, context = prepare_data(model, files, settings, on_progress)
    val_corpus = next(iter(others), None)
    bos = reader.tokenizer.bos
    require_targets(corpus, val_corpus)
    earlier = rounds_of(model)[:-1]  # a model that is being merged lists its adapters' rounds already
    used, unused = split(corpus, val_corpus, settings.val_split, settings.seed, earlier=earlier)
    windows = Windows.packed(corpus, used, bos, context, context, settings.seed)
    held_out = Windows.packed(val_corpus or corpus, unused, bos, context, context)
    if not val_corpus and len(held_out) > (most := -(-ROUNDING_TOKENS // context)):
        log.info("The check uses %d of the %s held-out windows.", most, f"{len(held_out):,}")
        held_out = held_out.first(most)
    samples = set(unused["sample"].tolist())
    questions = questions_among(samples, val_corpus or corpus, reader, files[1] or files[0])
    replies = HeldOutReplies(questions, unused)
    return RoundingData(windows, held_out, replies, context, corpus.tally.has_replies)


def drawn_batches(
    windows: Windows, body: Body, chunks: int | None, seed: int, most_rows: int = ROUNDING_TOKENS
) -> Iterator[Batch]:
    """Draws `chunks` windows, or else about `most_rows` rows. A shared prefix counts once."""
    order = np.random.default_rng(seed).permutation(len(windows))[:chunks].tolist()
    rows = 0
    for batch, _ in windows.batches(order, int(body.rows), body.sharing_limit):
        yield batch
        rows += batch.length
        if chunks is None and rows >= most_rows:
            return


def _prompts(texts: Sequence[str], model: ModelFile, tokenizer: Tokenizer) -> list[list[int]]:
    """Gives chats if the template takes a plain question, and otherwise texts to go on with."""
    chats = {}
    with suppress(RecordError):
        chats = general_prompts(texts, model, tokenizer, ReadingSettings(), date.today())
    return list(chats.values()) or [prompt_tokens(text, tokenizer, False) for text in texts]


def _with_room_to_reply(purpose: Purpose, model: ModelFile, tokenizer: Tokenizer) -> list[list[int]]:
    prompts = _prompts(prompt_texts(purpose), model, tokenizer)
    return [prompt for prompt in prompts if len(prompt) + REPLY_TOKENS <= model_length(model)]


def stock_chats(model: ModelFile, tokenizer: Tokenizer) -> Windows | None:
    """Gives the model-written chats that come with nbllm, which take no time to write."""
    lines = resources.files(__package__).joinpath("stock_chats.jsonl").read_text("utf-8").splitlines()
    questions, answers = zip(*map(json.loads, lines), strict=True)
    pairs = [
        (prompt, tokenizer.encode(answer).tolist()[:room])
        for prompt, answer in zip(_prompts(questions, model, tokenizer), answers, strict=True)
        if (room := model_length(model) - len(prompt)) > 0
    ]
    return Exchanges(pairs).windows(tokenizer.bos) if pairs else None


@dataclass(frozen=True)
class GeneralText:
    """A model's own replies to general prompts."""

    checked: Windows | None
    #: Others, which are used beside narrow data.
    mixed: Windows | None


def general_text(writer: ModelFile, machine: MachineSettings, mixed_count: int) -> GeneralText:
    """`writer` should be quantized, as all of it is in memory at once."""
    tokenizer = Tokenizer(writer)
    checked = _with_room_to_reply("check", writer, tokenizer)
    mixed = _with_room_to_reply("replay", writer, tokenizer)[:mixed_count] if mixed_count else []
    settings = GenerateSettings(
        threads=machine.threads,
        max_memory=machine.max_memory,
        gpu_layers="auto" if machine.gpu_layers else 0,
        devices=machine.devices,
        temperature=1,
        top_k=100,
        top_p=1,
        min_p=0,
    )
    samplers = samplers_for(settings, len(checked + mixed), tokenizer)
    quick = quick_precision(writer)
    model = LoadedModel(
        writer.name, writer, settings, is_side_work=True, tokenizer=tokenizer, cpu_default=quick
    )
    pairs = list(
        zip(checked + mixed, model.write_replies(checked + mixed, REPLY_TOKENS, samplers), strict=True)
    )
    parts = pairs[: len(checked)], pairs[len(checked) :]
    return GeneralText(*(Exchanges(part).windows(tokenizer.bos) if part else None for part in parts))
