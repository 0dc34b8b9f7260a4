"""What `perplexity` reports."""

import math
import sys
from dataclasses import dataclass

import numpy as np

from nbllm import host
from nbllm.dtypes import Array
from nbllm.evaluation.comparison import Comparison
from nbllm.evaluation.texts import Texts
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.scoring import Score, Scored, perplexity_of
from nbllm.planning.timing import OpProfile
from nbllm.settings import PerplexitySettings


@dataclass(frozen=True, kw_only=True)
class Figures:
    perplexity: float
    #: The perplexity's standard error, as llama-perplexity has it: as if tokens were independent.
    stderr: float
    tokens_scored: int
    #: The share of those that were the model's top choice.
    accuracy: float
    #: Over the bytes that they spell. None if they are all control tokens.
    bits_per_byte: float | None


@dataclass(frozen=True, kw_only=True)
class FileFigures(Figures):
    file: str


@dataclass(frozen=True, kw_only=True)
class PerplexityResult(Figures):
    """The figures are the given model's, over all the files."""

    model: str
    size_bytes: int
    tokens_in_text: int
    context: int
    #: None if the texts differ in it.
    stride: int | None
    #: The method was llama-perplexity's.
    comparable_with_llama_cpp: bool
    #: The perplexity so far, after each window.
    running_perplexity: list[float]
    files: list[FileFigures]
    comparisons: list[Comparison]
    #: The model against the logits file that was read, and that comparison's mean KL divergence.
    against_base: Comparison | None
    kl_divergence: float | None
    #: A sentence for each limit that was exceeded.
    failed_gates: list[str]
    #: Tokens read, scored or not, over the time spent in the model.
    tokens_per_s: float
    #: The products that --matmul chose.
    matmul: str
    peak_memory_mib: float
    profile: list[OpProfile] | None


def _figures(texts: Texts, scored: Scored, chosen: Array | slice) -> Figures:
    score = Score.of(scored.losses[chosen], scored.hits[chosen])
    size = int(texts.byte_counts[chosen].sum())
    return Figures(
        perplexity=score.perplexity,
        stderr=min(score.perplexity * score.stderr, sys.float_info.max),
        tokens_scored=score.tokens,
        accuracy=score.accuracy,
        bits_per_byte=score.loss_sum / math.log(2) / size if size else None,
    )


def _by_file(texts: Texts, scored: Scored) -> list[FileFigures]:
    owners = texts.files_at(texts.places)
    order = np.argsort(owners, kind="stable")
    numbers, firsts = np.unique(owners[order], return_index=True)
    return [
        FileFigures(file=texts.files[number][0], **vars(_figures(texts, scored, own)))
        for number, own in zip(numbers, np.split(order, firsts[1:]), strict=True)
    ]


def _failed_gates(
    name: str, perplexity: float, compared: list[Comparison], settings: PerplexitySettings
) -> list[str]:
    checks = [] if compared else [(name, "perplexity", perplexity, settings.max_perplexity)]
    for each in compared:
        checks += [
            (each.model, "perplexity", each.perplexity, settings.max_perplexity),
            (each.model, "perplexity ratio", each.perplexity_ratio, settings.max_perplexity_ratio),
            (each.model, "KL divergence", each.kl_divergence, settings.max_kl),
        ]
    return [
        f"The {figure} of {model} is {value:.6g}, above the limit of {limit:g}."
        for model, figure, value, limit in checks
        if limit is not None and value > limit
    ]


def result_of(
    model: LoadedModel,
    texts: Texts,
    scored: Scored,
    compared: list[Comparison],
    settings: PerplexitySettings,
) -> PerplexityResult:
    total = _figures(texts, scored, slice(None))
    ends = np.cumsum(texts.windows.targets)
    against_base = compared[0] if settings.kl_divergence else None
    return PerplexityResult(
        **vars(total),
        model=model.name,
        size_bytes=model.size_bytes,
        tokens_in_text=len(texts.windows.tokens),
        context=texts.context,
        stride=texts.strides[0] if len(set(texts.strides)) == 1 else None,
        comparable_with_llama_cpp=texts.is_as_in_llama_cpp,
        running_perplexity=list(map(perplexity_of, np.cumsum(scored.losses)[ends - 1] / ends)),
        files=_by_file(texts, scored),
        comparisons=[] if against_base else compared,
        against_base=against_base,
        kl_divergence=against_base.kl_divergence if against_base else None,
        failed_gates=_failed_gates(model.name, total.perplexity, compared, settings),
        tokens_per_s=int((texts.windows.lengths + 1).sum()) / scored.seconds,
        matmul=scored.matmul,
        peak_memory_mib=host.peak_memory() / 2**20,
        profile=scored.profile,
    )
