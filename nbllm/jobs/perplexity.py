"""Scores models on texts and data sets, and compares them."""

import logging
from contextlib import ExitStack
from datetime import date
from pathlib import Path

from nbllm import cluster, file_guards
from nbllm.datasets.pack.preparation import note_long_context, prepare_data
from nbllm.datasets.read.sources import listed, opened
from nbllm.errors import NbllmError
from nbllm.evaluation.comparison import against_file, score_against_first
from nbllm.evaluation.perplexity_result import PerplexityResult, result_of
from nbllm.evaluation.texts import texts_in, texts_of
from nbllm.formats.logits import LogitsFile
from nbllm.formats.output import claim_outputs, side_output
from nbllm.inference.loaded import quick_precision
from nbllm.inference.opening import Model, open_models, require_same_work
from nbllm.models.weights import note_widened_types
from nbllm.progress import OnProgress
from nbllm.reports.scoring import write_scoring_report
from nbllm.reports.token_losses import write_token_losses
from nbllm.runtime.precision import EXACT
from nbllm.settings import DataSource, PerplexitySettings

log = logging.getLogger(__name__)

#: int8 products raise a perplexity by 0.2 to 0.8%. Up to so many tokens, its standard error is 2% or more.
MOST_TOKENS_FOR_INT8 = 2**14


@file_guards.job()
def perplexity(
    model: Model,
    text: DataSource | None,
    settings: PerplexitySettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> PerplexityResult:
    """Scores each text or data set. With `kl_divergence`, `text` may be None: the logits file has it."""
    with cluster.together("perplexity", settings := settings or PerplexitySettings()) as ranks:
        if ranks.size > 1 and settings.kl_divergence_base is not None and not settings.kl_divergence:
            log.info("A logits file is written in order, so the first rank does all the work.")
            return ranks.on_first(lambda: _perplexity(model, text, settings, on_progress))
        return _perplexity(model, text, settings, on_progress)


def _perplexity(
    model: Model, text: DataSource | None, settings: PerplexitySettings, on_progress: OnProgress | None
) -> PerplexityResult:
    base = settings.kl_divergence_base
    sources = listed(text)
    ranks = cluster.current()
    read = base if settings.kl_divergence else None
    written = None if settings.kl_divergence else base
    outputs = [written, settings.token_losses, settings.report]
    inputs = [model, *settings.compare, *sources, read, settings.chat_template]
    ranks.on_first(lambda: claim_outputs(outputs, inputs, sources))
    if not sources and read is None:
        raise NbllmError("No text was given.")

    with ExitStack() as stack:
        groups = [stack.enter_context(opened(each, settings, ("valid",))) for each in sources if read is None]
        given, *_ = models = open_models(model, settings)
        inputs += [x.path for files in groups for x in files] + [x for each in models for x in each.paths]
        ranks.on_first(lambda: claim_outputs(outputs, inputs))
        if read is None:
            today = ranks.agreed(date.today())
            corpora, reader, context = prepare_data(given.served, groups, settings, on_progress, today)
            texts = texts_of(corpora, reader.tokenizer, context, settings)
    for each in models:
        note_widened_types(each.file)
        if settings.compare or base is not None:  # the rounding would count as a divergence
            each.cpu_default = EXACT
        else:
            each.cpu_default = quick_precision(each.file, texts.windows.targets.sum() <= MOST_TOKENS_FOR_INT8)

    if read is None:
        require_same_work(models, texts.windows)
        scored, pairs = score_against_first(
            models,
            texts.windows,
            texts.context,
            on_progress,
            logits_path=None if written is None else Path(written),
        )
    else:
        tokenizer = given.tokenizer
        file = LogitsFile(Path(read), len(tokenizer.tokens))
        if sources:
            log.info("%s holds its own text, so the one that was given is not read.", file.name)
        note_long_context(given.file, file.context)
        texts = texts_in(file, tokenizer, settings)
        require_same_work(models, texts.windows)
        ranks.require_same(lambda: {"the logits file": file.log_probabilities(0).tobytes()})
        pairs = [against_file(given, file, texts, on_progress)]
        scored = pairs[0].scored

    result = result_of(given, texts, scored, [each.summary() for each in pairs], settings)
    if settings.token_losses is not None and ranks.is_first:
        with side_output():
            write_token_losses(Path(settings.token_losses), texts, scored, pairs)
    if settings.report is not None and ranks.is_first:
        with side_output():
            write_scoring_report(Path(settings.report), result, texts, scored, pairs)
    return result
