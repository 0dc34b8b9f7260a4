"""Runs the commands of the README and the guides from a wheel that is installed outside the checkout.

They must print what the page shows, to within rounding.
"""

import os
import re
import shutil
import sys

import pytest

from tests.peers.tools import llama_program
from tests.support import ROOT, run

NUMBER = r"\d+\.\d+"
GUIDES = ["adapt-to-a-text", "from-a-csv-to-a-measured-model", "make-the-best-file-of-a-size"]
#: It takes ten minutes, so tests/benchmarks/test_feedback.py runs it.
LONG_GUIDE = "teach-a-preference-or-a-rule"
#: So does this, which is in tests/benchmarks/test_facts.py.
FACTS_GUIDE = "teach-the-facts-of-a-document"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new virtual environment with the wheel and what it requires, and no extras."""
    llama_program("llama-completion")  # so that the plain test command installs and downloads nothing
    folder = tmp_path_factory.mktemp("wheel")
    source, environment = folder / "source", folder / "venv"
    for name in ("nbllm", "cli"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    run(environment / "bin/pip", "install", "--no-compile", *folder.glob("*.whl"))
    yield environment
    shutil.rmtree(folder)


def blocks_of(guide, kind):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / f"docs/guides/{guide}.md").read_text(), re.M | re.S)
    return "".join(text for its_kind, text in blocks if its_kind == kind)


def printed_by(script, installed, folder):
    shutil.copytree(ROOT / "data", folder / "data")
    path = f"{installed / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return run("bash", "-ec", script, cwd=folder, env=os.environ | {"PATH": path, "PYTHONPATH": ""}, input="")


def test_the_wheel_holds_every_file_of_the_source(installed):
    (packages,) = installed.glob("lib/python3*/site-packages")
    for source, package in ("nbllm", "nbllm"), ("cli", "nbllm_cli"):
        run("diff", "-r", "--exclude", "__pycache__", ROOT / source, packages / package)


def test_the_readmes_set_up_run(installed, tmp_path):
    """The README's other commands are those of a guide, which tests/cli/test_commands.py checks."""
    command = re.search(r"bin/(nbllm finetune .*)", (ROOT / "README.md").read_text())[1]
    assert "Verdict: better" in printed_by(command, installed, tmp_path)


def test_no_guide_with_commands_is_left_out():
    guides = [path.stem for path in (ROOT / "docs/guides").glob("*.md")]
    assert {guide for guide in guides if blocks_of(guide, "sh")} == {*GUIDES, LONG_GUIDE, FACTS_GUIDE}


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide(installed, tmp_path, guide):
    follow(installed, tmp_path, guide)


def follow(installed, tmp_path, guide):
    printed = printed_by(blocks_of(guide, "sh"), installed, tmp_path).splitlines()
    # A block of "text" has figures that depend on the processor, but its judgements must hold.
    for opening in re.findall(r"^(?:Verdict|Forgot): +\w+|^Run: .*", blocks_of(guide, "text"), re.M):
        assert any(line.startswith(opening) for line in printed), (opening, printed)
    shown = blocks_of(guide, "")
    for line in shown.splitlines():
        pattern = r"\s+".join(
            f"({NUMBER})".join(map(re.escape, re.split(NUMBER, word))) for word in line.split()
        )
        found = next(filter(None, (re.search(pattern, each) for each in printed)), None)
        assert found, (line, printed)
        assert [*map(float, found.groups())] == pytest.approx(
            [*map(float, re.findall(NUMBER, line))], rel=0.02
        )
    for path in tmp_path.glob("*.gguf"):
        path.unlink()
