"""Reads a run's files into tokens, and decides how its chats are prompted, which its result then carries."""

import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from nbllm.datasets.chat.endings import CANNOT_STOP
from nbllm.datasets.chat.questions import Question
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.datasets.chat.thoughts import Thoughts, has_reasoning
from nbllm.datasets.notices import Tally
from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.preparation import prepare_data, questions_among
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.layouts import format_of
from nbllm.datasets.read.sources import opened, opened_with_held_out
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.chat_format import SERVER_NAMES, THINKING, ChatFormat, bare_template
from nbllm.formats.model_file import EMBEDDING, HEAD
from nbllm.formats.rounds import MOST_SOURCES, Source, last_part, rounds_of
from nbllm.inference.general import general_prompts, prompt_texts, tool_requests
from nbllm.inference.loaded import LoadedModel
from nbllm.models.loading import open_adapters
from nbllm.models.lora import chat_format_of
from nbllm.models.weights import Weights
from nbllm.progress import OnProgress
from nbllm.settings import DataSource, FinetuneSettings
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.data import Corpora
from nbllm.training.run import Conventions

log = logging.getLogger(__name__)

#: The place of the watched files among a run's.
_WATCHED = 2
#: The files to train on, to hold out and to watch, and then those of each --mix.
type Files = Sequence[Sequence[DataFile]]


@dataclass(frozen=True)
class Material:
    """A run's model and data, before the data is divided and packed. Its files are still open."""

    #: The model as it is before the run, and the same model's weights as they are to train.
    base: LoadedModel
    weights: Weights
    chat: ChatFormat
    corpora: Corpora
    #: The context that was given, or else one that suits the samples.
    context: int
    files: Files
    #: The training files as the user gave them. A method may have written others from them.
    given_files: Sequence[DataFile]
    reader: SampleReader
    today: date

    @property
    def tokenizer(self) -> Tokenizer:
        return self.reader.tokenizer

    @functools.cached_property
    def general_prompts(self) -> list[list[int]]:
        """The prompts whose replies can be replayed. There are none if there is no chat template."""
        served = self.chat.applied_to(self.weights.model)
        return list(
            general_prompts(
                prompt_texts("replay"), served, self.tokenizer, self.reader.settings, self.today
            ).values()
        )

    @functools.cached_property
    def tool_requests(self) -> list[list[list[int]]]:
        served = self.chat.applied_to(self.weights.model)
        return tool_requests(served, self.tokenizer, self.reader.settings, self.today)

    def questions(self, corpus: Corpus, sequences: Array) -> dict[int, Question]:
        """Gives these sequences' records as questions, by sample. They are to train on or to hold out."""
        files = self.files[0 if corpus is self.corpora.training else 1]
        return questions_among(set(sequences["sample"].tolist()), corpus, self.reader, files)

    @functools.cached_property
    def all_questions(self) -> list[dict[int, Question]]:
        """The questions of the training files, and then of any held-out files."""
        corpora = self.corpora.training, self.corpora.held_out
        return [self.questions(corpus, corpus.sequences) for corpus in corpora if corpus]


def sources_of(files: Sequence[DataFile], corpus: Corpus | None) -> list[Source]:
    """Describes the files that a corpus was read from, for the result's history."""
    if corpus is None:
        return []
    firsts = corpus.sequences["start"][np.unique(corpus.sequences["sample"], return_index=True)[1]]
    counts = np.diff(np.searchsorted(firsts, [*corpus.files.values(), len(corpus)]))
    rows = {} if corpus.is_one_text else dict(zip(corpus.files, counts.tolist(), strict=True))
    sources = []
    for file in files[:MOST_SOURCES]:
        with file.path.open("rb") as stored:
            digest = hashlib.file_digest(stored, "sha256").hexdigest()
        sources.append(Source(last_part(file.name), digest, rows.get(file.name)))
    return sources


def open_files(text: DataSource, settings: FinetuneSettings, stack: ExitStack) -> Files:
    training, held_out = stack.enter_context(
        opened_with_held_out(text, settings.val_file, settings.val_split, settings)
    )
    watched = stack.enter_context(opened(settings.watch_file, settings, ("valid",)))
    mix = [stack.enter_context(opened(source, settings)) for source, _ in settings.mix]
    return [training, held_out, watched, *mix]


def _chat_format(
    weights: Weights,
    given: ChatFormat,
    files: Sequence[DataFile],
    settings: FinetuneSettings,
    conventions: Conventions,
) -> ChatFormat:
    """Lays what the flags give over what the model and its adapter were tuned with."""
    chat = chat_format_of(weights.model, weights.tuning.adapters).updated(given)
    model = chat.applied_to(weights.model)
    is_earlier = not conventions.prompts_as_served
    records = [file for file in files if format_of(file, settings) != "text"]
    # Opening the template takes a tokenizer and a process, which most runs can be spared.
    if not (is_earlier or (records and "thinking" in bare_template(model))):
        return chat
    with closing(ChatTemplate(model, Tokenizer(model), settings, date.today())) as template:
        if is_earlier:
            variables = {**dict.fromkeys(filter(template.mentions, SERVER_NAMES)), **given.variables}
            return replace(chat, system_prompt=given.system_prompt, variables=variables)
        switch = Thoughts(template).switch({}) if template.is_usable else None
    if switch and switch not in given.variables and any(has_reasoning(file, settings) for file in records):
        log.info("The data has reasoning, so the chat template's %s is turned on, in the result too.", switch)
        return chat.updated(ChatFormat(variables={switch: True}))
    return chat


def _as_trained(chat: ChatFormat, reader: SampleReader, tally: Tally) -> ChatFormat:
    """Adds what the training data's prompts had, and a server would not give them by itself."""
    is_unsure = reader.template.mentions(THINKING) and not reader.finder.thoughts.is_known_to_servers
    if tally.has_replies and is_unsure and THINKING not in chat.variables:
        chat = chat.updated(ChatFormat(variables={THINKING: True}))
    match tally.system_prompts:
        case [str(shared)] if shared != chat.system_prompt:
            log.info("Every record has the same system prompt, so the result has that as its default.")
            chat = replace(chat, system_prompt=shared)
    return chat


def with_end_ids(material: Material) -> ChatFormat:
    """Gives the chat format with the tokens that end a reply."""
    chat = material.chat
    weights = material.weights
    corpus = material.corpora.training
    reader = material.reader
    if not corpus.tally.has_replies:
        return chat
    head = HEAD if HEAD in weights else EMBEDDING
    if CANNOT_STOP in corpus.tally.notices and head not in weights.tuning.trained:
        raise NbllmError(
            f"{weights.model.name} has no end marker that was ever trained, and {head} is frozen, "
            "so the result could never stop. Train every weight with --full, or use an instruct model."
        )
    untrained = reader.finder.endings.untrained
    if CANNOT_STOP in corpus.tally.notices:
        untrained = set()  # this run trains them
    end_ids = tuple(sorted(reader.tokenizer.end_ids)) if chat.template else ()
    return chat.updated(ChatFormat(end_ids=end_ids, untrained_end_ids=tuple(sorted(untrained))))


def read_material(
    weights: Weights,
    files: Files,
    given_chat: ChatFormat,
    settings: FinetuneSettings,
    conventions: Conventions,
    written_data: Callable[[Sequence[DataFile], LoadedModel], Sequence[DataFile]],
    on_progress: OnProgress | None,
) -> Material:
    model = weights.model
    today = conventions.today
    given_files = files[0]
    chat = _chat_format(weights, given_chat, given_files, settings, conventions)
    adapters = open_adapters(model, settings.lora or ())
    base = LoadedModel(model.name, model, settings, adapters)
    files = [written_data(given_files, base), *files[1:]]
    found, reader, context = prepare_data(
        chat.applied_to(model),
        files,
        settings,
        on_progress,
        today,
        _WATCHED,
        not conventions.prompts_as_served,
    )
    training = found.pop(0)
    held_out = found.pop(0) if files[1] else None
    watched = found.pop(0) if files[_WATCHED] else None
    mix = list(zip(found, (share for _, share in settings.mix), strict=True))
    base.tokenizer = reader.tokenizer
    chat = _as_trained(chat, reader, training.tally)
    earlier = rounds_of(model, *(each.file for each in adapters))
    corpora = Corpora(training, held_out, watched, mix, earlier)
    return Material(base, weights, chat, corpora, context, files, given_files, reader, today)
