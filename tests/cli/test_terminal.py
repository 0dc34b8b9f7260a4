"""Help, completion, colour, narrow terminals and closed pipes."""

import importlib.metadata
import os
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from nbllm_cli.main import main
from tests.support import NBLLM

TUNE = shlex.split("finetune -m model.gguf -f text.txt -c 32 --steps 3 -o out.gguf")


@pytest.mark.parametrize("name", main.commands)
def test_help_is_grouped_and_its_example_parses(name):
    text = CliRunner().invoke(main, [name, "--help-all"], terminal_width=60).stdout
    headings = re.findall(r"^(\w.*):$", text, re.MULTILINE)
    assert headings[-2:] == ["General", "Example"]
    assert len(headings) == len(set(headings)) >= (2 if name in ("devices", "info") else 4)
    assert max(map(len, text.splitlines())) <= 62
    _, command, *flags = shlex.split(text.partition("Example:")[2].replace("\\\n", ""))
    assert main.commands[command].make_context(name, [*flags, "-t", "2", "--json"]).params


def test_help_shows_only_the_few_flags_that_most_runs_need():
    text = CliRunner().invoke(main, ["finetune", "--help"]).stdout
    heading, section = re.search(r"^(\w.*):\n((?: .*\n)+)", text, re.MULTILINE).groups()
    flags = re.findall(r"^  (-[\w-]+)", section, re.MULTILINE)
    assert (heading, flags[:4]) == ("Most used", ["-m", "-f", "-o", "--merged"])
    assert len(flags) == 12
    assert re.findall(r"^  (-[\w-]+)", text, re.MULTILINE) == [*flags, "--help-all"]
    assert text.count("  --merged FILE") == 1


def test_version(nbllm):
    assert nbllm("--version").stdout == f"nbllm, version {importlib.metadata.version('nbllm')}\n"


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("fi", ["plain,finetune"]),
        ("finetune --lora-r", ["plain,--lora-rank"]),
        ("finetune -mg 1 -opt adam", ["plain,adamw", "plain,adamw8bit"]),
        ("finetune --config nothing.toml -m mo", ["file,mo"]),
    ],
)
def test_completion(line, offers):
    asked = {
        "_NBLLM_COMPLETE": "bash_complete",
        "COMP_WORDS": f"nbllm {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    assert CliRunner().invoke(main, env=asked, prog_name="nbllm").stdout.split() == offers


def on_a_terminal(columns, **environment):
    (ours, theirs), shown = pytest.importorskip("pty").openpty(), b""
    pytest.importorskip("termios").tcsetwinsize(theirs, (24, columns))
    kept = {name: x for name, x in os.environ.items() if name not in ("NO_COLOR", "COLUMNS")}
    streams = {"stdin": theirs, "stdout": subprocess.DEVNULL, "stderr": theirs}
    process = subprocess.Popen([*NBLLM, *TUNE], env=kept | {"TERM": "xterm"} | environment, **streams)
    os.close(theirs)
    with suppress(OSError), os.fdopen(ours, "rb", 0) as screen:  # Linux ends it with an error
        while part := screen.read(4096):
            shown += part
    assert process.wait() == 0
    return shown.decode()


@pytest.mark.parametrize("no_color", [False, True])
def test_the_bar_fits_a_narrow_terminal_and_heeds_no_color(nbllm, no_color):
    shown = on_a_terminal(30, **{"NO_COLOR": "1"} if no_color else {})
    assert bool(re.search(r"\x1b\[[\d;]*[39][0-8][\d;]*m", shown)) != no_color
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d;?]*\w", "", shown))
    bars = [line for line in lines if "━" in line]
    assert any("step 3/3" in line for line in bars) and max(map(len, bars)) <= 30


def with_closed(stream, *words):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | {stream: closed}
        return subprocess.run([*NBLLM, *words], text=True, **streams)


def test_a_closed_standard_output_ends_a_command_quietly(nbllm):
    done = with_closed("stdout", "tokenize", "-m", "model.gguf", "-f", "text.txt")
    assert (done.returncode, done.stderr) == (1, "")


def test_training_outlives_a_closed_standard_error(nbllm):
    assert with_closed("stderr", *TUNE).returncode == 0
    assert Path("out.gguf").exists()
