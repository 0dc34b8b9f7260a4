"""Runs each guide's commands on the real models. They must print what the guide shows, to within rounding."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.peers.tools import llama_program
from tests.support import ROOT, run

NUMBER = r"\d+\.\d+"


@pytest.mark.parametrize(
    "guide", ["adapt-to-a-text", "from-a-csv-to-a-measured-model", "make-the-best-file-of-a-size"]
)
def test_a_guide(tmp_path, guide):
    follow(tmp_path, guide)


def follow(tmp_path, guide):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / f"docs/guides/{guide}.md").read_text(), re.M | re.S)
    script, shown = ("".join(text for kind, text in blocks if kind == wanted) for wanted in ("sh", ""))
    llama_program("llama-completion")  # for every guide, so that the plain test command downloads no model
    (tmp_path / "data").symlink_to(ROOT / "data")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = run("bash", "-ec", script, cwd=tmp_path, env=environment, input="").splitlines()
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
