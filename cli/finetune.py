"""`nbllm finetune`."""

import functools
import math
from typing import Any

import click

import nbllm
from nbllm.settings import DEFAULT_OUTPUT, FILE_TYPES, OPTIMIZERS
from nbllm.units import parse_bytes

from . import options
from .command import Command
from .output import show_result
from .plan import describe
from .progress import show_progress

setting = functools.partial(options.setting, nbllm.FinetuneSettings)


def _size(text: str) -> int:
    size = parse_bytes(text)
    if not size or (text.replace(".", "").isdecimal() and size < 2**20):
        raise click.BadParameter(f"must be a size such as 24G or 512M, not {text!r}")
    return size


@click.command(cls=Command, epilog="Example: nbllm finetune -m model.gguf -f notes.txt -o tuned.gguf")
@options.model
@options.text
@click.option(
    "-o",
    "--output",
    "--output-file",
    default=DEFAULT_OUTPUT,
    show_default=True,
    metavar="FILE",
    help="The GGUF to write.",
)
@setting("out_type", "--out-type", "The type of its matrices.", type=options.choice(FILE_TYPES))
@options.run
@setting("batch_size", "-b --batch-size", "Tokens in an optimizer step.  [default: one window]")
@setting("micro_batch_size", "-ub --ubatch-size", "Tokens in memory at once.  [default: 512, or one window]")
@setting("stride", "--stride", "Tokens from one window to the next.  [default: a window]")
@setting("epochs", "-epochs --epochs", "Passes over the text.")
@setting("steps", "--steps", "Take this many steps, whatever the epochs.")
@setting(
    "shuffle", "--shuffle/--no-shuffle", "Shuffle the windows, or keep the file's order.  [default: shuffle]"
)
@setting("seed", "-s --seed", "Seeds the shuffling.")
@setting("val_split", "-val-split --val-split", "The share of the text, at its end, that is held out.")
@setting("val_file", "--val-file", "A text to hold out instead.", type=str, metavar="FILE")
@setting("optimizer", "-opt --optimizer", "The update rule.", type=options.choice(OPTIMIZERS))
@setting("learning_rate", "-lr --learning-rate", "The learning rate.")
@setting("learning_rate_min", "-lr-min --learning-rate-min", "Decay the rate to this, epoch by epoch.")
@setting(
    "decay_epochs",
    "-decay-epochs --learning-rate-decay-epochs",
    "Epochs that the decay takes.  [default: all]",
)
@setting("weight_decay", "-wd --weight-decay", "Decoupled weight decay, on every tensor.")
@setting("log", "--log", "Write a JSON line for each step.", type=str, metavar="FILE")
@setting(
    "offload_optimizer", "--offload-optimizer", "Keep the optimizer's state in host memory, and step there."
)
@click.option("--dry-run", is_flag=True, help="Show the placement, splits, copies and memory, and stop.")
@click.option(
    "--assume-gpu",
    type=_size,
    metavar="SIZE",
    help="With --dry-run: plan for a card of this size, such as 24G.",
)
@options.as_json
def finetune(
    model: str, output: str, dry_run: bool, assume_gpu: int | None, as_json: bool, **flags: Any
) -> None:
    """Train a model on a text, and write it as a GGUF."""
    text = options.take_text(flags)
    settings = nbllm.FinetuneSettings(**flags)
    if dry_run:
        plan = nbllm.plan_finetune(model, text, output, settings, assume_gpu=assume_gpu)
        show_result(plan, as_json, describe(plan))
        return
    if assume_gpu:
        raise click.UsageError("--assume-gpu only plans, so it needs --dry-run.", click.get_current_context())
    with show_progress() as on_progress:
        result = nbllm.finetune(model, text, output, settings, on_progress=on_progress)
    lines = [
        f"Trained {result.trainable_parameters:,} parameters on {result.tokens_trained:,} tokens "
        f"in {result.steps:,} step{'s' * (result.steps != 1)}, at {result.tokens_per_s:,.0f} tokens/s."
    ]
    if result.val_loss_before is not None and result.val_loss_after is not None:
        before, after = (math.exp(min(loss, 700)) for loss in (result.val_loss_before, result.val_loss_after))
        lines.append(f"Held-out perplexity: {before:.5g} before, {after:.5g} after.")
    show_result(result, as_json, [*lines, f"Wrote {result.output}"])
