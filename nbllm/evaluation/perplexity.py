"""Perplexity: of a text by llama-perplexity's method, and of a data set on the tokens that would train."""

import itertools
from dataclasses import dataclass

from nbllm import host
from nbllm.datasets.corpus import Corpus
from nbllm.datasets.sources import opened
from nbllm.datasets.windows import Windows
from nbllm.errors import NbllmError
from nbllm.evaluation.budget import Budget, start
from nbllm.evaluation.preparation import micro_batches, note_widened_types, prepare_data
from nbllm.evaluation.scores import OnProgress
from nbllm.evaluation.scoring import Scoring, score_windows
from nbllm.models.loading import open_adapters, open_model
from nbllm.models.network import Network
from nbllm.models.weights import Tuning
from nbllm.settings import DataSource, PathLike, PerplexitySettings


@dataclass(frozen=True, kw_only=True)
class PerplexityResult:
    perplexity: float
    #: The standard error of the perplexity.
    stderr: float
    tokens_scored: int
    tokens_in_text: int
    context: int
    #: The perplexity so far, after each window.
    running_perplexity: list[float]
    #: Tokens read, scored or not, over the time spent in the model.
    tokens_per_s: float
    peak_memory_mib: float


def _windows(corpus: Corpus, bos: int | None, context: int) -> Windows:
    if not corpus.is_one_text:
        return Windows.packed(corpus, corpus.sequences, bos, context, context)
    tokens = corpus.sequences["tokens"][0]
    if context < 3 or tokens < 2 * context:
        way_out = f"Use a longer text, or -c {tokens // 2}." if tokens >= 6 else "Use a longer text."
        raise NbllmError(
            f"{corpus.name} has {tokens:,} tokens, and a context of {context:,} needs at least "
            f"{2 * context:,}. {way_out}"
        )
    return Windows.chunks(corpus, bos, context)


def perplexity(
    model: PathLike,
    text: DataSource,
    settings: PerplexitySettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> PerplexityResult:
    """One plain text is cut into chunks of a context each, and the second half of every chunk is scored."""
    settings = settings or PerplexitySettings()
    with opened(text, settings) as files:
        file = open_model(model, settings.offline)
        tuning = Tuning(open_adapters(file, settings.lora))
        (corpus,), bos, context = prepare_data(file, [files], settings, on_progress)
    windows = _windows(corpus, bos, context)
    chosen = range(len(windows))[: None if settings.chunks == -1 else settings.chunks]

    budget, sizes = Budget(settings), micro_batches(settings, context, len(chosen))
    choice = budget.choose(Scoring(Network(file, size * windows.longest, tuning, context)) for size in sizes)
    note_widened_types(file)
    choice = budget.checked(choice, lambda: "Lower -c or -b, or use a smaller quantization.")
    scores, seconds = score_windows(choice.work.network, start(choice), windows, chosen, "score", on_progress)
    running = list(itertools.accumulate(scores))
    total = running[-1]
    return PerplexityResult(
        perplexity=total.perplexity,
        stderr=total.perplexity * total.stderr,
        tokens_scored=total.tokens,
        tokens_in_text=int(corpus.sequences["tokens"].sum()),
        context=context,
        running_perplexity=[score.perplexity for score in running],
        tokens_per_s=int((windows.lengths[chosen] + 1).sum()) / seconds,
        peak_memory_mib=host.peak_memory() / 2**20,
    )
