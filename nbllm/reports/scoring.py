"""The page of a scoring job: its tables, and the text shaded by each token's loss or the change in it."""

import bisect
import codecs
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbllm.datasets.chat.replies import unmarked
from nbllm.dtypes import Array
from nbllm.evaluation.comparison import Paired
from nbllm.evaluation.perplexity_result import PerplexityResult
from nbllm.evaluation.texts import Texts
from nbllm.inference.scoring import Scored
from nbllm.reports import wording
from nbllm.reports.page import write_page

#: A browser stays quick with so many.
MOST_TOKENS = 20_000
MOST_FILES = 20


@dataclass(frozen=True)
class Scale:
    #: Where one shade gives way to the next.
    bounds: Sequence[float]
    shades: Sequence[str]
    note: str

    @property
    def key(self) -> list[tuple[str, str]]:
        between = (f"{low:g} to {high:g}" for low, high in itertools.pairwise(self.bounds))
        labels = [f"below {self.bounds[0]:g}", *between, f"above {self.bounds[-1]:g}"]
        return list(zip(self.shades, labels, strict=True))


_RISING = ("even", "up1", "up2", "up3", "up4")
LOSS = Scale((1, 2.5, 5, 8), _RISING, "loss {:.2f}")
CHANGE = Scale(
    (-2, -1, -0.3, -0.05, 0.05, 0.3, 1, 2), ("down4", "down3", "down2", "down1", *_RISING), "loss {:+.3f}"
)


@dataclass(frozen=True)
class Span:
    text: str
    shade: str = "context"
    note: str = ""


@dataclass(frozen=True)
class Passage:
    heading: str
    spans: list[Span]


def _spans(spellings: Sequence[bytes], values: Sequence[float | None], scale: Scale) -> Iterator[Span]:
    """The tokens that spell one character between them are one span, with their mean."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = ""
    scored = []
    for number, (spelling, value) in enumerate(zip(spellings, values, strict=True), 1):
        text += decoder.decode(spelling, number == len(spellings))
        scored += [] if value is None else [value]
        if not decoder.getstate()[0]:
            if scored:
                mean = statistics.fmean(scored)
                yield Span(text, scale.shades[bisect.bisect(scale.bounds, mean)], scale.note.format(mean))
            else:
                yield Span(text)
            text = ""
            scored = []


def _passages(texts: Texts, values: Array, scale: Scale, room: int) -> Iterator[Passage]:
    owners = texts.files_at(texts.places)
    shown = np.unique(owners)[:MOST_FILES]
    for number in shown:
        name, start = texts.files[number]
        places = texts.places[owners == number]
        length = int(places.max()) + 1 - start
        tokens = unmarked(texts.windows.tokens.read(start, min(length, room // len(shown)))).tolist()
        by_place = dict(zip((places - start).tolist(), values[owners == number].tolist(), strict=True))
        spellings = list(map(texts.tokenizer.spell, tokens))
        spans = _spans(spellings, list(map(by_place.get, range(len(tokens)))), scale)
        yield Passage(name + f", the first {len(tokens):,} tokens" * (len(tokens) < length), list(spans))


def write_scoring_report(
    path: Path, result: PerplexityResult, texts: Texts, scored: Scored, pairs: Sequence[Paired]
) -> None:
    summary = [
        *wording.describe_comparisons(result),
        f"Perplexity of {result.model}: {result.perplexity:.4f} ± {result.stderr:.4f}.",
        *wording.describe_scoring(result),
    ]
    tables = {"Files": wording.files_table(result)} if len(result.files) > 1 else {}
    if len(result.files) > MOST_FILES:
        summary.append(f"The text of the first {MOST_FILES} files is shown.")
    if pairs:
        summary += wording.comparison_notes(result)
        tables["Comparison"] = wording.comparison_table(result)
    scale = CHANGE if pairs else LOSS
    shaded = [
        (f"Change in loss with {x.model.name}: blue is better", x.scored.losses - x.reference_losses)
        for x in pairs
    ] or [("Each token's loss, in nats", scored.losses)]
    write_page(
        path,
        "scoring.html",
        title=wording.comparison_title(result) if result.comparisons else f"Scoring {result.model}",
        summary=summary + result.failed_gates,
        tables=tables,
        key=scale.key,
        sections=[(name, list(_passages(texts, x, scale, MOST_TOKENS // len(shaded)))) for name, x in shaded],
    )
