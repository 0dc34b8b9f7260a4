"""`nbllm finetune`."""

import functools
from typing import Any

import click

import nbllm
from nbllm import cluster
from nbllm.settings.training import (
    DEFAULT_ADAPTER,
    DEFAULT_OUTPUT,
    LINE_SEARCHES,
    OPTIMIZERS,
    SCHEDULES,
    TRAINED_TYPES,
)
from nbllm.settings.writing import FILE_TYPES

from . import options
from .command import Command
from .output import describe_modelfile, say, show_result
from .plan import describe
from .profile import describe_profile
from .progress import show_progress
from .stopping import GentleStop

setting = functools.partial(options.setting, nbllm.FinetuneSettings)
interval = functools.partial(setting, type=options.steps_or_time, metavar="STEPS|TIME")


@click.command(cls=Command, example="nbllm finetune -m model.gguf -f notes.txt -o tuned.gguf")
@options.model
@options.text
@options.heading("Output")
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
@options.modelfile
@options.heading("What trains")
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
@options.heading("Steps")
@setting("batch_size", "-b --batch-size", "Tokens in an optimizer step.  [default: one window]")
@options.heading("Memory and devices")
@setting(
    "micro_batch_size", "-ub --ubatch-size", "Tokens in memory at once.  [default: what fits, about 512]"
)
@setting(
    "recompute",
    "--recompute/--no-recompute",
    "Save memory by computing activations twice.  [default: if needed]",
)
@options.heading("Steps")
@setting("stride", "--stride", "Tokens from one window to the next.  [default: a window]")
@setting("epochs", "-epochs --epochs", "Passes over the data.  [default: 2; 100 for L-BFGS]")
@setting("steps", "--steps", "Take this many steps, whatever the epochs.")
@setting(
    "max_time",
    "--max-time",
    "Shorten the run and its schedule to end in a time, such as 8h.",
    type=options.steps_or_time,
    metavar="TIME",
)
@setting(
    "shuffle", "--shuffle/--no-shuffle", "Shuffle the windows, or keep the file's order.  [default: shuffle]"
)
@setting("seed", "-s --seed", "Seeds the shuffling, the rounding and a new adapter.")
@options.heading("Judging the result")
@setting("val_split", "-val-split --val-split", "The share that is held out: a text's end, or whole samples.")
@click.option("--val-file", multiple=True, metavar="FILE", help="Data to hold out instead. It may repeat.")
@click.option(
    "--watch-file", multiple=True, metavar="FILE", help="More data to score, which shows what is forgotten."
)
@interval(
    "eval_every", "--eval-every", "Score the held-out data so often.  [default: each epoch, and every 30m]"
)
@setting("keep_best", "--keep-best", "Write the weights whose held-out loss was lowest.")
@setting(
    "patience",
    "--patience",
    "Stop after N held-out scores with no new lowest, and keep the best.",
    metavar="N",
)
@options.heading("Checkpoints")
@setting(
    "checkpoint_dir",
    "--checkpoint-dir",
    "Where checkpoints go.  [default: the output's name plus .checkpoints]",
    type=str,
    metavar="FOLDER",
)
@interval(
    "checkpoint_every", "--checkpoint-every", "Write a checkpoint so often; 0 is never.  [default: 10m]"
)
@setting("resume", "--resume", "Go on from the checkpoint, if there is one.")
@options.heading("Optimizer")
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
@setting("lbfgs_history", "--lbfgs-history", "The steps that L-BFGS remembers.")
@setting(
    "line_search", "--line-search", "L-BFGS's conditions for a step.", type=options.choice(LINE_SEARCHES)
)
@setting("lbfgs_armijo", "--lbfgs-armijo", "The constant of the sufficient-decrease condition.")
@setting("lbfgs_wolfe", "--lbfgs-wolfe", "The constant of the curvature condition.")
@setting(
    "lbfgs_tolerance",
    "--lbfgs-tolerance",
    "The gradient's norm, relative to the weights', that is convergence.",
)
@setting("weight_decay", "-wd --weight-decay", "Decoupled weight decay, on every tensor that trains.")
@options.heading("Judging the result")
@setting("log", "--log", "Write a JSON line for each step.", type=str, metavar="FILE")
@setting("report", "--report", "Write a page with curves and samples.", type=str, metavar="FILE.html")
@setting(
    "report_prompts",
    "--report-prompt",
    "A prompt for its samples. It may repeat.  [default: from the held-out data]",
    multiple=True,
    metavar="TEXT",
)
@options.heading("Memory and devices")
@setting(
    "offload_optimizer", "--offload-optimizer", "Keep the optimizer's state in host memory, and step there."
)
@click.option("--dry-run", is_flag=True, help="Show the steps, time, memory and placement, and stop.")
@click.option(
    "--assume-gpu",
    type=options.size,
    metavar="SIZE",
    help="With --dry-run: plan for a card of this size, such as 24G.",
)
@options.profile
@options.as_json
def finetune(
    model: str, output: str | None, dry_run: bool, assume_gpu: int | None, as_json: bool, **flags: Any
) -> None:
    """Train a model on a text or a data set, and write it or a LoRA adapter as a GGUF."""
    context, text = click.get_current_context(), options.take_text(flags)
    flags |= {name: options.sources(flags[name]) or None for name in ("val_file", "watch_file")}
    settings = nbllm.FinetuneSettings(**flags)
    if dry_run:
        with show_progress() as show:
            plan = nbllm.plan_finetune(model, text, output, settings, assume_gpu=assume_gpu, on_progress=show)
        show_result(plan, as_json, describe(plan))
        return
    if assume_gpu:
        raise click.UsageError("--assume-gpu only plans, so it needs --dry-run.", context)
    with show_progress() as show, GentleStop(show) as stop:
        result = nbllm.finetune(model, text, output, settings, on_progress=stop.on_progress)
    stop.exit_code = max(cluster.current().gather(stop.exit_code))  # the signal may have reached one rank
    if result.status == "cancelled":
        say(_how_to_resume(result))
        show_result(result, as_json, [])
        context.exit(stop.exit_code)
    show_result(
        result,
        as_json,
        describe_profile(result.profile) + _summary(result) + describe_modelfile(flags["modelfile"]),
    )
    context.exit(stop.exit_code)


def _how_to_resume(result: "nbllm.FinetuneResult") -> str:
    if not result.steps:
        return "Stopped before the first step; nothing was written."
    return (
        f"Stopped after step {result.steps:,}, with a checkpoint in {result.checkpoint}. To go on, run the "
        f"same command with --resume. To write the result as it is now, add --resume --steps {result.steps}."
    )


def _summary(result: "nbllm.FinetuneResult") -> list[str]:
    from nbllm.training.result import describe_run

    use = ", an adapter: use it with --lora, or fold it in with `nbllm merge`." * result.is_adapter
    if result.merged:
        use = f", an adapter, and {result.merged} with it folded in, as Ollama takes no adapters."
    return [describe_run(result), *result.findings, f"Wrote {result.output}{use}"]
