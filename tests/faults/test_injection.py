"""Each file operation of a short run fails in turn.

A case gets one of the errors, chosen by a seed. With NBLLM_TEST_ALL_FAULTS=1, it gets each of them.
"""

import gc
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from nbllm import InitSettings, init
from tests.faults.injection import ERRORS, Faults
from tests.support import SMALL

TUNE = "finetune -m model.gguf -f text.txt -c 32 -t 1 --steps 3 -lr 1e-2 -o out.gguf"
TUNE += " --resume --checkpoint-every 2"
ROUND = "-m model.gguf -f text.txt -c 32 -t 1 --chunks 4 --type q8_0 -o out.gguf"
JOBS = {
    "finetune": f"{TUNE} --eval-every 2 --keep-best --log log.jsonl",
    "finetune --merged": f"{TUNE} --lora-rank 2 --merged merged.gguf --checkpoint-dir saved",
    "quantize": f"quantize {ROUND} --save-imatrix imatrix.gguf",
    "finetune --teacher": f"{TUNE} --teacher lora.gguf",
    "merge": f"merge {ROUND} --lora lora.gguf",
}


def results():
    return {name: Path(name).read_bytes() for name in ("out.gguf", "merged.gguf") if Path(name).exists()}


@pytest.fixture
def small_model(tmp_path_factory):
    """Its rows are whole blocks of Q8_0."""
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    init(path, InitSettings(**SMALL | {"width": 32, "feed_forward": 32, "layers": 1}))
    return path


@pytest.fixture(autouse=True)
def short_general_replies(monkeypatch):
    """Writing them is most of a small model's rounding, and touches no file."""
    monkeypatch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 2)
    monkeypatch.setattr("nbllm.quantizing.calibration.MIXED_PROMPTS", 2)
    monkeypatch.setattr("nbllm.quantizing.calibration.MERGING_PROMPTS", 2)


def keep_only(inputs):
    for path in set(Path().iterdir()) - inputs:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("job", JOBS)
def test_a_run_gives_its_result_or_a_message_and_can_be_repeated(nbllm, tmp_path, job, record_property):
    nbllm("finetune -m model.gguf -f text.txt -c 32 --steps 2 --lora-rank 2 -o lora.gguf")
    inputs, line, choose, endings = set(Path().iterdir()), JOBS[job], random.Random(0), Counter()
    with Faults(tmp_path).active() as listing:
        nbllm(line)
    expected = results()
    assert {"open", "write", "fsync", "replace", "unlink", "stat"} <= set(listing.operations)

    for place, operation in enumerate(listing.operations):
        for code in ERRORS if os.environ.get("NBLLM_TEST_ALL_FAULTS") else [choose.choice(ERRORS)]:
            case = f"{operation} number {place}: {os.strerror(code)}"
            keep_only(inputs)
            with Faults(tmp_path, place, code).active() as faults:
                run = nbllm(line, code=None)
            exit_code, said = run.exit_code, run.stderr
            del run  # its traceback keeps files mapped, which Windows then cannot replace
            if os.name != "posix":
                gc.collect()
            assert len(faults.operations) > place, case
            if exit_code:
                assert (exit_code, said.splitlines()[-1][:7]) == (1, "Error: "), case
                assert results().items() <= expected.items(), case
                has_checkpoint = any(Path().glob("*/latest.checkpoint"))
                assert ("Resuming after step" in nbllm(line).stderr) == has_checkpoint, case
            assert results() == expected, case
            endings["message" if exit_code else "result"] += 1
    record_property("endings", dict(endings))
    print(job, dict(endings))
    assert endings["message"]
    assert endings["result"]
