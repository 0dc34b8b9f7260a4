"""`nbllm convert`, `nbllm merge`, `nbllm init` and `nbllm tokenize`."""

import functools
from collections.abc import Iterator
from typing import Any

import click

import nbllm
from nbllm.settings.writing import FILE_TYPES, FORMATS, PRESETS

from . import options
from .command import Command
from .output import describe_modelfile, show_result

output_file = click.option("-o", "--output", required=True, metavar="FILE", help="The GGUF to write.")
convert_setting = functools.partial(options.setting, nbllm.ConvertSettings)
init_setting = functools.partial(options.setting, nbllm.InitSettings)


def _file_type(settings: type, help: str = "The type of its matrices.") -> options.Decorator:
    return options.setting(settings, "type", "--type", help, type=options.choice(FILE_TYPES))


def _show_written(result: Any, as_json: bool, *more: str) -> None:
    line = f"Wrote {result.output}: {result.parameters:,} parameters as {result.type}."
    show_result(result, as_json, [line, *more])


@click.command(cls=Command, example="nbllm convert -m HuggingFaceTB/SmolLM2-135M -o smol.gguf")
@options.model
@options.heading("Output")
@click.option("-o", "--output", required=True, metavar="PATH", help="The GGUF or the new folder to write.")
@_file_type(nbllm.ConvertSettings)
@convert_setting("to", "--to", "A GGUF, or a transformers or PEFT folder.", type=options.choice(FORMATS))
@convert_setting("lora", "--lora", "Convert this adapter of the model instead.", type=str, metavar="ADAPTER")
@convert_setting(
    "text_only", "--text-only", "Write the text model alone, as llama.cpp needs a model of Ollama's."
)
@options.as_json
def convert(model: str, output: str, as_json: bool, **flags: Any) -> None:
    """Convert between GGUF and Hugging Face folders, or quantize or widen a GGUF."""
    _show_written(nbllm.convert(model, output, nbllm.ConvertSettings(**flags)), as_json)


@click.command(cls=Command, example="nbllm merge -m base.gguf --lora adapter.gguf -o tuned.gguf")
@options.model
@options.adapters
@options.heading("Output")
@output_file
@_file_type(nbllm.MergeSettings, "The type of the changed matrices.  [default: their own; q8_0 if quantized]")
@options.modelfile
@options.as_json
def merge(model: str, output: str, as_json: bool, **flags: Any) -> None:
    """Fold a LoRA adapter into its model."""
    adapters = options.take_adapters(flags)
    if not adapters:
        raise click.UsageError("Give an adapter with --lora FILE.", click.get_current_context())
    result = nbllm.merge(model, adapters, output, nbllm.MergeSettings(**flags))
    _show_written(result, as_json, *describe_modelfile(flags["modelfile"]))


@click.command(cls=Command, example="nbllm init --preset tiny -f corpus.txt -o new.gguf")
@options.heading("Output")
@init_setting(
    "preset", "--preset", "The shape; the flags below override it.", type=options.choice(tuple(PRESETS))
)
@output_file
@_file_type(nbllm.InitSettings)
@init_setting(
    "vocabulary_text",
    "-f --file",
    "Learn the vocabulary from this text.  [default: single bytes]",
    type=str,
    metavar="FILE",
)
@init_setting("seed", "-s --seed", "Seeds the weights.")
@options.heading("Shape")
@init_setting("width", "--width", "The size of the hidden state.")
@init_setting("feed_forward", "--feed-forward", "The size of the feed-forward layer.")
@init_setting("layers", "--layers", "Transformer blocks.")
@init_setting("heads", "--heads", "Query heads.")
@init_setting("kv_heads", "--kv-heads", "Key and value heads.")
@init_setting("vocabulary", "--vocab-size", "Tokens in the vocabulary.")
@init_setting("context", "-c --ctx-size", "The context length to record.")
@init_setting("tied", "--tied/--untied", "Use the embedding as the output head, or not.")
@options.as_json
def init(output: str, as_json: bool, **flags: Any) -> None:
    """Write a random model, to train from scratch."""
    _show_written(nbllm.init(output, nbllm.InitSettings(**flags)), as_json)


@click.command(cls=Command, example="nbllm tokenize -m model.gguf -p 'Hello, world'")
@options.model
@options.text
@options.as_json
def tokenize(model: str, as_json: bool, **flags: Any) -> None:
    """Show a text's tokens, or a data set's with those that train."""
    text = options.take_text(flags)
    result = nbllm.tokenize(model, text, nbllm.TextSettings(**flags))
    show_result(result, as_json, [] if as_json else list(_token_lines(result)))


def _token_lines(result: Any) -> Iterator[str]:
    if result.samples is None:
        yield from (
            f"{token:>6} -> '{piece}'" for token, piece in zip(result.tokens, result.pieces, strict=True)
        )
    for sample in result.samples or ():
        yield f"{sample.origin}: {len(sample.tokens):,} tokens; the {sum(sample.trained):,} with * train"
        for token, piece, trained in zip(sample.tokens, sample.pieces, sample.trained, strict=True):
            yield f"{'*' if trained else ' '} {token:>6} -> '{piece}'"
