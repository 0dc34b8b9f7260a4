"""Chooses the windows in which each text or data set is scored, and knows where each scored token lies."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.tokens import HeldTokens
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import NbllmError, SettingError
from nbllm.formats.logits import LogitsFile
from nbllm.settings import PerplexitySettings
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass
class Texts:
    windows: Windows
    tokenizer: Tokenizer
    context: int
    #: For each -f, the tokens from one window to the next.
    strides: list[int]
    #: Each file's name, and the place of its first token.
    files: list[tuple[str, int]]
    #: It is one text in llama-perplexity's chunks.
    is_as_in_llama_cpp: bool

    @functools.cached_property
    def _targets(self) -> Array:
        def of(row: Array) -> Array:
            segment = self.windows.segment(row)
            chosen = np.flatnonzero(segment.scored) + 1
            return np.stack([row["start"] + chosen, segment.tokens[chosen]])

        return np.concatenate(list(map(of, self.windows.table)), axis=1)

    @property
    def places(self) -> Array:
        """The place of each scored token, in the order of scoring."""
        return np.asarray(self._targets[0])

    @property
    def tokens(self) -> Array:
        return np.asarray(self._targets[1])

    @functools.cached_property
    def byte_counts(self) -> Array:
        distinct, which = np.unique(self.tokens, return_inverse=True)
        return np.asarray(np.array([len(self.tokenizer.spell_text(x)) for x in distinct.tolist()])[which])

    def files_at(self, places: Array) -> Array:
        return np.searchsorted([start for _, start in self.files], places, "right") - 1


def _is_chunked(corpus: Corpus, context: int, settings: PerplexitySettings) -> bool:
    return corpus.is_one_text and not settings.stride and context > 2 and len(corpus) >= 2 * context


def _stride(corpus: Corpus, context: int, settings: PerplexitySettings) -> int:
    if settings.stride > context:
        raise SettingError("stride", f"must be at most the context, {context:,}, to score every token")
    if len(corpus) < 2:
        raise NbllmError(f"{corpus.name} has only 1 of the 2 tokens that are needed.")
    if settings.stride or not corpus.is_one_text or _is_chunked(corpus, context, settings):
        return settings.stride or context
    problem = f"{corpus.name} has {len(corpus):,} tokens, and llama-perplexity's method needs {2 * context:,}"
    if settings.kl_divergence_base is not None:
        raise NbllmError(f"{problem} at -c {context}. A logits file needs a longer text or a lower -c.")
    log.info("%s. So every token is scored, and the figure is not comparable with llama.cpp's.", problem)
    return max(1, context // 2)


def _limit(settings: PerplexitySettings) -> int | None:
    return None if settings.chunks == -1 else settings.chunks


def texts_of(
    corpora: Sequence[Corpus], tokenizer: Tokenizer, context: int, settings: PerplexitySettings
) -> Texts:
    """Each corpus is cut as it would be alone."""
    strides = []
    parts = []
    files = []
    start = 0
    for corpus in corpora:
        strides.append(stride := _stride(corpus, context, settings))
        if _is_chunked(corpus, context, settings):
            windows = Windows.chunks(corpus, tokenizer.bos, context)
        else:
            windows = Windows.packed(corpus, corpus.sequences, tokenizer.bos, context, stride, once=True)
        parts.append(windows.first(_limit(settings)))
        files += [(name, start + first) for name, first in corpus.files.items()]
        start += len(corpus)
    is_usual = len(corpora) == 1 and _is_chunked(corpora[0], context, settings)
    if settings.kl_divergence_base is not None and not is_usual:
        raise NbllmError("A logits file holds one plain text, not several and not a data set.")
    return Texts(Windows.joined(parts), tokenizer, context, strides, files, is_usual)


def texts_in(file: LogitsFile, tokenizer: Tokenizer, settings: PerplexitySettings) -> Texts:
    if settings.context not in (None, file.context):
        log.info("%s has chunks of %d tokens, so -c does not apply.", file.name, file.context)
    windows = Windows.chunks(HeldTokens(file.tokens), tokenizer.bos, file.context).first(_limit(settings))
    return Texts(windows, tokenizer, file.context, [file.context], [(file.name, 0)], True)
