"""The outside references. Each skips, with the reason, where it is not installed."""

import json
import re
import shutil
import subprocess

import pytest

from tests.support import run


def import_peer(name):
    return pytest.importorskip(name, reason=f"{name} is not installed: pip install '.[peers]'")


def llama_program(name):
    return shutil.which(name) or pytest.skip(f"llama.cpp's {name} is not on the PATH")


def llama_perplexity(model, text, context, *flags):
    """The running perplexity after each chunk, and the final standard error."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = [llama_program("llama-perplexity"), "-m", model, "-f", text, "-c", context, *exact, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    final = re.search(r"Final estimate: PPL = [\d.]+ \+/- ([\d.]+)", done.stdout + done.stderr)
    assert final, done.stderr[-3000:]
    return [float(value) for value in re.findall(r"\[\d+\]([\d.]+),", done.stdout)], float(final[1])


def llama_tokenize(model, text, *flags):
    flags = ["--ids", "--no-bos", "--no-escape", "--log-disable", *flags]
    return json.loads(run(llama_program("llama-tokenize"), "-m", model, "-f", text, *flags))
