"""All that a program can rely on, as one line for each flag, name, argument and field."""

import dataclasses
import inspect
import json
import shlex
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from click.testing import CliRunner

import nbllm
from nbllm_cli.main import main

#: Between them, these fill every optional part of every command's JSON.
JSON_COMMANDS = (
    "finetune -m model.gguf -f text.txt -c 32 --steps 1 --watch-file text.txt --profile -o tuned.gguf",
    "finetune -m model.gguf -f text.txt -c 32 --dry-run",
    "perplexity -m model.gguf -f text.txt -c 32 --compare tuned.gguf --profile",
    "perplexity -m model.gguf -f text.txt -c 32 --kl-divergence-base logits",
    "perplexity -m model.gguf --kl-divergence-base logits --kl-divergence",
    "perplexity -m model.gguf -f tasks.jsonl --multiple-choice --compare tuned.gguf",
    "generate -m model.gguf -p a -n 2",
    "convert -m model.gguf -o converted.gguf",
    "merge -m model.gguf --lora adapter.gguf -o merged.gguf",
    "init -o new.gguf --layers 1",
    "tokenize -m model.gguf -f messages.jsonl --chat-template chatml",
    "devices",
)
#: The keys of these depend on the machine or the plan.
MAPPINGS = ("buffers", "placement", "checks", "gpus")


def flags():
    for name, command in main.commands.items():
        for option in command.params:
            for flag in option.opts + option.secondary_opts:
                yield f"flag {name} {flag}" + ("" if option.is_flag else " VALUE")
                if option.multiple:
                    yield f"repeatable {name} {flag}"
                for choice in getattr(option.type, "choices", ()):
                    yield f"choice {name} {flag} {choice}"


def python_names():
    for name in nbllm.__all__:
        value = getattr(nbllm, name)
        yield f"name {name}"
        if dataclasses.is_dataclass(value):
            yield from (f"field {name} {field.name}" for field in dataclasses.fields(value))
        elif inspect.isfunction(value):
            for place, parameter in enumerate(inspect.signature(value).parameters.values()):
                yield f"keyword {name} {parameter.name}"
                if parameter.kind is not parameter.KEYWORD_ONLY:
                    yield f"position {name} {parameter.name} {place}"
                if parameter.default is not parameter.empty:
                    yield f"optional {name} {parameter.name}"


def key_paths(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from key_paths(each, prefix)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield prefix + key
            if key not in MAPPINGS:
                yield from key_paths(each, f"{prefix}{key}.")


def json_fields(release):
    with tempfile.TemporaryDirectory() as scratch, chdir(shutil.copytree(release, Path(scratch, "files"))):
        for line in JSON_COMMANDS:
            result = CliRunner().invoke(main, [*shlex.split(line), "--json"], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            yield from (f"json {line.split()[0]} {path}" for path in key_paths(json.loads(result.stdout)))


def surface(release):
    """`release` is a folder of pinned files, on which the commands run."""
    return {*flags(), *python_names(), *json_fields(release)}
