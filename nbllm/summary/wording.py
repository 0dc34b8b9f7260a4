"""Figures in words and tables, the same for the terminal and for a report."""

from nbllm.evaluation.comparison import Comparison
from nbllm.evaluation.intervals import LEAST_UNITS, Change, DivergenceChange
from nbllm.summary.choice_result import Accuracy, ChoiceResult
from nbllm.summary.perplexity_result import Figures, PerplexityResult
from nbllm.units import format_bytes

NOTHING_HELD_OUT = (
    "Nothing was held out, so the file is not checked on your data. See -val-split and --val-file."
)


def percent_change(ratio: float) -> str:
    if ratio >= 10:
        return f"×{ratio:.3g}"
    return f"{ratio - 1:+.{1 if abs(ratio - 1) >= 0.01 else 2}%}"


def describe_change(change: Change) -> str:
    figures = f"{change.perplexity_before:.5g} before, {change.perplexity:.5g} after"
    bounds = (
        "; 95% interval {} to {}".format(*map(percent_change, change.interval)) if change.interval else ""
    )
    return f"{figures} ({percent_change(change.perplexity_ratio)}{bounds})"


def describe_divergence(change: DivergenceChange) -> str:
    figures = f"{change.kl_divergence_before:.4g} before, {change.kl_divergence:.4g} after"
    if change.difference_interval is None:
        return figures
    return "{} (95% interval of the change {:+.3g} to {:+.3g})".format(figures, *change.difference_interval)


def too_few_units(change: Change) -> str:
    units = f"{change.units:,} windows or samples" if change.units > 1 else "1 window"
    tokens = f"{change.tokens:,} token{'s' if change.tokens > 1 else ''}"
    return f"{tokens} in {units}, and an interval needs {LEAST_UNITS} of like size"


def _bits(figures: Figures) -> str:
    return "-" if figures.bits_per_byte is None else f"{figures.bits_per_byte:.4f}"


def describe_scoring(result: PerplexityResult) -> list[str]:
    stride = f" and a stride of {result.stride:,}" if result.stride else ""
    return [
        f"Scored {result.tokens_scored:,} of the {result.tokens_in_text:,} tokens in the data, "
        f"with a context of {result.context:,}{stride}.",
        f"Token accuracy {result.accuracy:.2%}; {_bits(result)} bits per byte.",
    ]


def files_table(result: PerplexityResult) -> list[list[str]]:
    named = [*((each.file, each) for each in result.files), ("All, by tokens", result)]
    rows = [["File", "Tokens", "Perplexity", "Token accuracy", "Bits/byte"]]
    for name, x in named:
        rows.append([name, f"{x.tokens_scored:,}", f"{x.perplexity:.4f}", f"{x.accuracy:.2%}", _bits(x)])
    return rows


def _compared_row(each: Comparison) -> list[str]:
    is_same = each.perplexity_ratio == 1 and not each.kl_divergence
    divergences = each.kl_divergence, *(each.kl_percentiles[x] for x in ("50", "99", "100"))
    return [
        each.model,
        format_bytes(each.size_bytes),
        f"{each.perplexity:.4f}",
        f"{each.perplexity_ratio:.4f}",
        "{:.4f}-{:.4f}".format(*each.interval) if each.interval else "-",
        "no difference" if is_same else each.verdict,
        *(f"{value:.3g}" for value in divergences),
        f"{each.same_top_token:.2%}",
    ]


def comparison_table(result: PerplexityResult) -> list[list[str]]:
    header = ["Model", "Size", "PPL", "Ratio", "95% interval", "Verdict"]
    header += ["KL mean", "median", "99%", "max", "Same top"]
    reference = [result.model, format_bytes(result.size_bytes), f"{result.perplexity:.4f}"]
    if base := result.against_base:
        reference = [result.files[0].file, "", f"{base.perplexity_before:.4f}"]
    rows = map(_compared_row, [base] if base else result.comparisons)
    return [header, [*reference, "", "", "reference", *[""] * 5], *rows]


def comparison_notes(result: PerplexityResult) -> list[str]:
    first = result.against_base or result.comparisons[0]
    return [] if first.interval else [f"There is too little text to tell: {too_few_units(first)}. Lower -c."]


def describe_accuracy(result: ChoiceResult) -> str:
    return (
        f"Accuracy: {result.accuracy:.2%} of {result.tasks:,} tasks "
        "(95% interval {:.2%} to {:.2%}). ".format(*result.interval)
        + f"Guessing gives {result.chance:.2%}."
    )


def accuracy_table(result: ChoiceResult) -> list[list[str]]:
    def row(each: Accuracy, *more: str) -> list[str]:
        return [each.model, f"{each.accuracy:.2%}", "{:.2%} to {:.2%}".format(*each.interval), *more]

    header = ["Model", "Accuracy", "95% interval", "Change", "95% interval", "Verdict"]
    rows = [header, row(result, "", "", "reference")]
    for each in result.comparisons:
        bounds = "{:+.2%} to {:+.2%}".format(*each.difference_interval) if each.difference_interval else "-"
        rows.append(row(each, f"{each.difference:+.2%}", bounds, each.verdict))
    return rows
