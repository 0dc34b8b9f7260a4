"""The entry point."""

import gc

import click

from .convert import convert
from .devices import devices
from .evaluate import evaluate
from .finetune import finetune
from .generate import generate
from .info import info
from .init import init
from .merge import merge
from .perplexity import perplexity
from .quantize import quantize
from .ranks import Group
from .tokenize import tokenize


@click.group(
    cls=Group,
    epilog="Example: nbllm finetune -m model-Q4_K_M.gguf -f examples.csv --merged tuned.gguf",
    commands=[
        finetune,
        evaluate,
        perplexity,
        generate,
        info,
        quantize,
        merge,
        convert,
        init,
        tokenize,
        devices,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="nbllm", prog_name="nbllm")
def main() -> None:
    """Fine-tune a GGUF language model, and measure whether that helped."""


def run() -> None:
    """Runs a command in a process of its own. Collecting among Numba's objects would take 0.3 s."""
    gc.set_threshold(100_000)
    try:
        main(prog_name="nbllm")
    finally:
        gc.freeze()  # Python would search them all once more as it ends
