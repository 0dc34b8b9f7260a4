"""Shows a text's tokens, and which of a data set's would train."""

import functools
from dataclasses import dataclass
from datetime import date

import numpy as np

from nbllm import file_guards
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.notices import Tally
from nbllm.datasets.pack.preparation import require_fields_applied, sample_limit
from nbllm.datasets.read.files import name_of
from nbllm.datasets.read.layouts import holds_only_prompts
from nbllm.datasets.read.sources import opened
from nbllm.models.loading import open_model
from nbllm.settings import DataSource, PathLike, TextSettings
from nbllm.settings.running import asking_for_replies


@dataclass(frozen=True, kw_only=True)
class TokenizedSample:
    #: Its file and line. A conversation that needs several sequences appears once for each.
    origin: str
    tokens: list[int]
    pieces: list[str]
    #: For each token, whether it is a target.
    trained: list[bool]


@dataclass(frozen=True, kw_only=True)
class Tokenization:
    tokens: list[int]
    #: Each token's text. A byte that is only part of a character is spelt \xHH.
    pieces: list[str]
    #: None for one plain text.
    samples: list[TokenizedSample] | None


@file_guards.job()
def tokenize(model: PathLike, text: DataSource, settings: TextSettings | None = None) -> Tokenization:
    """One plain text gets its tokens with nothing added or dropped. A vocabulary-only GGUF will do."""
    settings = settings or TextSettings()
    samples = []
    tally = Tally()
    with opened(text, settings) as files:
        if holds_only_prompts(files[0], settings):
            settings = asking_for_replies(settings)
        file = open_model(model, settings, weights=False)
        reader = SampleReader(file, settings, sample_limit(file, settings), date.today())
        spell = functools.cache(lambda token: reader.tokenizer.spell(token).decode(errors="backslashreplace"))
        if reader.is_one_text(files):
            require_fields_applied([tally], settings)
            for notice in reader.notices_of(files[0]):
                tally.note(notice, files[0].name)
            tally.report_notices()
            tokens = np.concatenate(list(reader.text_pieces(files[0], keep_final_newline=True))).tolist()
            return Tokenization(tokens=tokens, pieces=list(map(spell, tokens)), samples=None)
        for sample in reader.read(files, tally):
            last = sample.last_reply
            end = last.prompt_tokens if last and last.conversation.awaits_reply else None
            for marked in (np.concatenate(list(pieces))[:end] for pieces in sample.sequences):
                tokens = np.maximum(marked, ~marked).tolist()
                trained = [False, *(marked[1:] >= 0).tolist()]
                pieces = list(map(spell, tokens))
                samples.append(
                    TokenizedSample(origin=sample.origin, tokens=tokens, pieces=pieces, trained=trained)
                )
    tally.report(name_of(files), bool(samples), reader.settings)
    require_fields_applied([tally], settings)
    tokens = [token for sample in samples for token in sample.tokens]
    return Tokenization(tokens=tokens, pieces=list(map(spell, tokens)), samples=samples)
