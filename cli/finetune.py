"""`nbllm finetune`."""

import functools
import math
from typing import Any

import click

import nbllm
from nbllm.settings import DEFAULT_ADAPTER, DEFAULT_OUTPUT, FILE_TYPES, OPTIMIZERS, SCHEDULES, TRAINED_TYPES

from . import options
from .command import Command
from .output import show_result
from .plan import describe
from .progress import show_progress

setting = functools.partial(options.setting, nbllm.FinetuneSettings)


@click.command(cls=Command, epilog="Example: nbllm finetune -m model.gguf -f notes.txt -o tuned.gguf")
@options.model
@options.text
@click.option(
    "-o",
    "--output",
    "--output-file",
    metavar="FILE",
    help=f"The GGUF to write.  [default: {DEFAULT_OUTPUT}, or {DEFAULT_ADAPTER}]",
)
@setting(
    "out_type",
    "--out-type",
    "The type of the trained matrices in it.  [default: --dtype]",
    type=options.choice(FILE_TYPES),
)
@setting("dtype", "--dtype", "The type of the matrices while they train.", type=options.choice(TRAINED_TYPES))
@setting(
    "last_layers",
    "--last-layers",
    "Train only the last N blocks, the final norm and an untied head.",
    metavar="N",
)
@setting("train", "--train", "Train only the tensors that match.", multiple=True, metavar="REGEX")
@setting("freeze", "--freeze", "Do not train the tensors that match.", multiple=True, metavar="REGEX")
@setting("full", "--full", "Widen and train a quantized model itself, not an adapter.")
@setting(
    "lora_rank", "--lora-rank", "Train a LoRA adapter of this rank.  [default: 16 for a quantized model]"
)
@setting(
    "lora_alpha",
    "--lora-alpha",
    "The adapter's scale is alpha / rank.  [default: twice the rank]",
    type=float,
)
@setting(
    "lora_targets",
    "--lora-targets",
    "Patterns for the layers to adapt, such as attn_q,attn_v.  [default: all linear layers in the blocks]",
    multiple=True,
    callback=options.split_patterns,
    metavar="LIST",
)
@setting("lora", "--lora", "Go on training this adapter.", type=str, metavar="FILE")
@options.run
@setting("batch_size", "-b --batch-size", "Tokens in an optimizer step.  [default: one window]")
@setting(
    "micro_batch_size", "-ub --ubatch-size", "Tokens in memory at once.  [default: what fits, about 512]"
)
@setting(
    "recompute",
    "--recompute/--no-recompute",
    "Save memory by computing activations twice.  [default: if needed]",
)
@setting("stride", "--stride", "Tokens from one window to the next.  [default: a window]")
@setting("epochs", "-epochs --epochs", "Passes over the text.")
@setting("steps", "--steps", "Take this many steps, whatever the epochs.")
@setting(
    "shuffle", "--shuffle/--no-shuffle", "Shuffle the windows, or keep the file's order.  [default: shuffle]"
)
@setting("seed", "-s --seed", "Seeds the shuffling, the rounding and a new adapter.")
@setting("val_split", "-val-split --val-split", "The share of the text, at its end, that is held out.")
@setting("val_file", "--val-file", "A text to hold out instead.", type=str, metavar="FILE")
@setting("optimizer", "-opt --optimizer", "The update rule.", type=options.choice(OPTIMIZERS))
@setting(
    "learning_rate", "-lr --learning-rate", "The learning rate.  [default: 1e-5; 2e-4 for LoRA]", type=float
)
@setting(
    "schedule",
    "--schedule",
    "How the rate falls.  [default: constant; linear for LoRA]",
    type=options.choice(SCHEDULES),
)
@setting(
    "warmup",
    "--warmup",
    "Steps, or a share of them, for the rate to rise.  [default: 0; 0.03 for LoRA]",
    type=float,
)
@setting("learning_rate_min", "-lr-min --learning-rate-min", "Decay the rate to this.")
@setting(
    "decay_epochs",
    "-decay-epochs --learning-rate-decay-epochs",
    "Epochs that the decay takes.  [default: all]",
)
@setting(
    "grad_clip", "--grad-clip", "Limit the gradient's norm; 0 does not.  [default: 0; 1 for LoRA]", type=float
)
@setting("momentum", "--momentum", "SGD's momentum.")
@setting("weight_decay", "-wd --weight-decay", "Decoupled weight decay, on every tensor that trains.")
@setting("log", "--log", "Write a JSON line for each step.", type=str, metavar="FILE")
@setting(
    "offload_optimizer", "--offload-optimizer", "Keep the optimizer's state in host memory, and step there."
)
@click.option("--dry-run", is_flag=True, help="Show the placement, splits, copies and memory, and stop.")
@click.option(
    "--assume-gpu",
    type=options.size,
    metavar="SIZE",
    help="With --dry-run: plan for a card of this size, such as 24G.",
)
@options.as_json
def finetune(
    model: str, output: str | None, dry_run: bool, assume_gpu: int | None, as_json: bool, **flags: Any
) -> None:
    """Train a model on a text, and write it or a LoRA adapter as a GGUF."""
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
    use = ", an adapter: use it with --lora, or fold it in with `nbllm merge`." * result.is_adapter
    show_result(result, as_json, [*lines, f"Wrote {result.output}{use}"])
