"""The entry point."""

import click

from .devices import devices
from .finetune import finetune
from .generate import generate
from .perplexity import perplexity
from .ranks import Group
from .utilities import convert, init, merge, tokenize


@click.group(
    cls=Group,
    epilog="Example: nbllm finetune -m model.gguf -f notes.txt -o tuned.gguf",
    commands=[finetune, perplexity, generate, convert, init, merge, tokenize, devices],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="nbllm", prog_name="nbllm")
def main() -> None:
    """Fine-tune a GGUF language model, and measure whether that helped."""
