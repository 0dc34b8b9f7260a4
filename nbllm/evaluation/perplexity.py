"""A whole job of scoring: check everything, run each model, and write what was asked for."""

import logging
from contextlib import ExitStack
from pathlib import Path

from nbllm.datasets.sources import listed, opened
from nbllm.errors import NbllmError
from nbllm.evaluation.candidates import open_candidates
from nbllm.evaluation.comparison import against_file, score_all
from nbllm.evaluation.preparation import note_long_context, note_widened_types, prepare_data
from nbllm.evaluation.report import write_scoring_report
from nbllm.evaluation.results import PerplexityResult, result_of
from nbllm.evaluation.scores import OnProgress
from nbllm.evaluation.texts import texts_in, texts_of
from nbllm.evaluation.token_losses import write_token_losses
from nbllm.formats.logits import LogitsFile
from nbllm.formats.output import check_outputs
from nbllm.settings import DataSource, PathLike, PerplexitySettings
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def perplexity(
    model: PathLike,
    text: DataSource | None,
    settings: PerplexitySettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> PerplexityResult:
    """Scores each text or data set. With `kl_divergence`, `text` may be None: the logits file has it."""
    settings = settings or PerplexitySettings()
    base, sources = settings.kl_divergence_base, listed(text)
    read, written = (base, None) if settings.kl_divergence else (None, base)
    outputs = [written, settings.token_losses, settings.report]
    check_outputs(
        outputs, inputs := [model, *settings.compare, *sources, read, settings.chat_template], sources
    )
    if not sources and read is None:
        raise NbllmError("No text was given.")

    with ExitStack() as stack:
        groups = [stack.enter_context(opened(each, settings)) for each in sources if read is None]
        given, *_ = candidates = open_candidates(model, settings)
        inputs += [x.path for files in groups for x in files] + [x for each in candidates for x in each.paths]
        check_outputs(outputs, inputs)
        if read is None:
            texts = texts_of(*prepare_data(given.file, groups, settings, on_progress), settings)
    for each in candidates:
        note_widened_types(each.file)

    if read is None:
        scored, pairs = score_all(candidates, texts, settings, on_progress)
    else:
        tokenizer = Tokenizer(given.file)
        file = LogitsFile(Path(read), len(tokenizer.tokens))
        if sources:
            log.info("%s holds its own text, so the one that was given is not read.", file.name)
        note_long_context(given.file, file.context)
        texts = texts_in(file, tokenizer, settings)
        pairs = [against_file(given, file, texts, settings, on_progress)]
        scored = pairs[0].scored

    result = result_of(given, texts, scored, [each.summary() for each in pairs], settings)
    if settings.token_losses is not None:
        write_token_losses(Path(settings.token_losses), texts, scored, pairs)
    if settings.report is not None:
        write_scoring_report(Path(settings.report), result, texts, scored, pairs)
    return result
