"""Perplexity by llama-perplexity's method, so that the two tools' figures can be compared."""

import itertools
from dataclasses import dataclass

from nbllm import host
from nbllm.errors import NbllmError
from nbllm.evaluation.budget import Budget, start
from nbllm.evaluation.preparation import choose_context, micro_batches, note_widened_types
from nbllm.evaluation.scores import OnProgress
from nbllm.evaluation.scoring import Scoring, score_windows
from nbllm.models.loading import open_model
from nbllm.models.lora import open_adapters
from nbllm.models.network import Network
from nbllm.models.weights import Tuning
from nbllm.settings import PathLike, PerplexitySettings, TextSource
from nbllm.text.batches import perplexity_windows
from nbllm.text.reading import read_text, source_name
from nbllm.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class PerplexityResult:
    perplexity: float
    #: The standard error of the perplexity.
    stderr: float
    tokens_scored: int
    tokens_in_text: int
    context: int
    #: The perplexity so far, after each chunk.
    running_perplexity: list[float]
    #: Tokens read, scored or not, over the time spent in the model.
    tokens_per_s: float
    peak_memory_mib: float


def perplexity(
    model: PathLike,
    text: TextSource,
    settings: PerplexitySettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> PerplexityResult:
    """Cuts `text` into chunks of one context each, and scores the second half of every chunk."""
    settings = settings or PerplexitySettings()
    content = read_text(text, settings)
    file = open_model(model, settings.offline)
    context, tokenizer = choose_context(file, settings), Tokenizer(file)
    tuning = Tuning(open_adapters(file, settings.lora))
    tokens = tokenizer.encode_document(content, settings.parse_special)
    if context < 3 or len(tokens) < 2 * context:
        way_out = (
            f"Use a longer text, or -c {len(tokens) // 2}." if len(tokens) >= 6 else "Use a longer text."
        )
        raise NbllmError(
            f"{source_name(text)} has {len(tokens):,} tokens, and a context of {context:,} needs at least "
            f"{2 * context:,}. {way_out}"
        )
    windows = perplexity_windows(tokens, context, tokenizer.bos)[
        : None if settings.chunks == -1 else settings.chunks
    ]

    budget, sizes = Budget(settings), micro_batches(settings, context, len(windows))
    choice = budget.choose(Scoring(Network(file, size * windows[0].length, tuning)) for size in sizes)
    note_widened_types(file)
    choice = budget.checked(choice, lambda: "Lower -c or -b, or use a smaller quantization.")
    scores, seconds = score_windows(choice.work.network, start(choice), windows, "score", on_progress)
    running = list(itertools.accumulate(scores))
    total = running[-1]
    return PerplexityResult(
        perplexity=total.perplexity,
        stderr=total.perplexity * total.stderr,
        tokens_scored=total.tokens,
        tokens_in_text=len(tokens),
        context=context,
        running_perplexity=[score.perplexity for score in running],
        tokens_per_s=len(windows) * context / seconds,
        peak_memory_mib=host.peak_memory() / 2**20,
    )
