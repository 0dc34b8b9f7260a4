"""Real processes that are interrupted or killed, and then resumed."""

import ctypes
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import NBLLM, json_lines, run

WINDOWS = sys.platform == "win32"
posix = pytest.mark.skipif(WINDOWS, reason="sends signals that Windows lacks")
#: Windows has no signals between processes. The keys are pressed in the other process's console.
PRESSING = """
import ctypes, signal, sys
process, number = map(int, sys.argv[1:])
signal.signal(number, signal.SIG_IGN)
system = ctypes.windll.kernel32
system.FreeConsole()
assert system.AttachConsole(process)
event = signal.CTRL_C_EVENT if number == signal.SIGINT else signal.CTRL_BREAK_EVENT
print(system.GenerateConsoleCtrlEvent(event, 0))
"""
TUNE = "finetune -m model.gguf -f text.txt -c 32 -t 1 -ngl 0 --schedule cosine -lr 1e-3"
KILLS = int(os.environ.get("NBLLM_TEST_KILLS", "2"))


def started(line, until):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    own_console = subprocess.CREATE_NO_WINDOW if WINDOWS else 0
    if WINDOWS:  # a child inherits it if this process ignores Ctrl-C
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    process = subprocess.Popen([*NBLLM, *shlex.split(line)], creationflags=own_console, **pipes)
    next(notice for notice in process.stderr if until in notice)
    return process


def stopped(process, number):
    """What it prints from then on."""
    try:
        if not WINDOWS:
            process.send_signal(number)
        elif not int(run(sys.executable, "-c", PRESSING, process.pid, int(number))):
            assert number == signal.SIGBREAK
            pytest.skip("Wine cannot send Ctrl-Break")
        return process.communicate(timeout=120)
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGBREAK, 149) if WINDOWS else (signal.SIGTERM, 143)]
)
def test_a_signal_finishes_the_step_saves_and_says_how_to_resume(nbllm, number, code):
    line = f"{TUNE} --steps 1000000 --json"
    with started(line, until="step 1/") as process:
        stdout, stderr = stopped(process, number)
    result = json.loads(stdout)
    assert (process.returncode, result["status"], result["output"]) == (code, "cancelled", None)
    assert f"add --resume --steps {result['steps']}." in stderr
    assert json.loads(nbllm(f"{line} --resume --steps {result['steps']}").stdout)["status"] == "completed"


@posix
def test_a_second_signal_stops_at_once(nbllm):
    with started(f"{TUNE} --steps 1000000", until="step 1/") as process:
        for number in (
            signal.SIGSTOP,
            signal.SIGINT,
            signal.SIGTERM,
            signal.SIGCONT,
        ):  # so both come together
            process.send_signal(number)
        stderr = process.communicate()[1]
    assert process.returncode in (130, 143)
    assert stderr.endswith("no result was written.\n")
    assert sorted(path.name for path in Path().iterdir()) == ["model.gguf", "text.txt"]


def test_a_stop_during_the_verdict_says_that_the_result_is_there(nbllm, monkeypatch):
    def interrupted(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("nbllm.jobs.finetune.judge", interrupted)
    stderr = nbllm(f"{TUNE} --steps 1 -o out.gguf", code=130).stderr
    assert stderr.endswith("its result is in out.gguf.\n")
    assert Path("out.gguf").exists()


GRPO = "--reward regex:[a-z] -n 3 --generations 4 --batch-samples 2"


@pytest.mark.parametrize("flags", ["", "--dtype bf16 -opt adamw8bit --keep-best", "--lora-rank 3", GRPO])
def test_after_kills_at_random_moments_resuming_reaches_the_same_bytes(nbllm, flags, record_property):
    """With a checkpoint after every step, most of a run's time is spent inside a save."""
    line, choose, inside_saves = f"{TUNE} {flags} --eval-every 3 --steps {60 * KILLS}", random.Random(0), 0
    if flags == GRPO:
        json_lines(Path("prompts.jsonl"), [{"prompt": f"Number {at}:"} for at in range(20)])
        line = line.replace("text.txt", "prompts.jsonl")
    nbllm(f"{line} -o whole.gguf")
    line += " --checkpoint-every 1 --resume -o killed.gguf"
    for _ in range(KILLS):
        with started(line, until="Using CPU") as process:
            time.sleep(choose.uniform(0, 1) if choose.random() < 0.2 else 0)
            if choose.random() < 0.8:
                next(notice for notice in process.stderr if "Held out" in notice)
                time.sleep(choose.uniform(0, 0.1))
            process.kill()
        assert process.returncode == (1 if WINDOWS else -signal.SIGKILL)
        inside_saves += any(Path().glob("*.checkpoints/.*.part"))
    record_property("kills_inside_saves", inside_saves)
    nbllm(line)
    assert Path("killed.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    assert not any(Path().glob("*.checkpoints/.*.part"))
