"""`perplexity`'s comparisons, gates and tasks, and `generate`."""

import io
import json
from pathlib import Path

import pytest

from nbllm import FinetuneSettings, finetune
from tests.evaluation import tasks
from tests.support import TINY

SCORE = "perplexity -m model.gguf -f text.txt -c 32"


@pytest.fixture
def tuned(nbllm):
    return nbllm("finetune -m model.gguf -f text.txt -c 32 -lr 1e-2 -val-split 0.3 -o tuned.gguf")


def test_finetune_ends_with_a_verdict_and_compare_with_a_table(nbllm, tuned):
    assert "95% interval" in tuned.stdout
    assert "Verdict: better" in tuned.stdout
    *_, header, reference, better, same = nbllm(
        f"{SCORE} --compare tuned.gguf --compare model.gguf"
    ).stdout.splitlines()
    assert header.split()[:4] == ["Model", "Size", "PPL", "Ratio"]
    assert ("reference" in reference, "better" in better, "no difference" in same) == (True, True, True)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--max-ppl 1000", 0),
        ("--max-ppl 100", 3),
        ("--compare tuned.gguf --max-ppl 100 --max-ppl-ratio 1", 0),
        ("--compare tuned.gguf --max-ppl-ratio 0.01", 3),
        ("--compare tuned.gguf --max-kl 0.01", 3),
        ("--compare model.gguf --max-kl 0 --max-ppl-ratio 1", 0),
    ],
)
def test_a_gate_exits_3_after_the_result(nbllm, tuned, flags, code):
    result = nbllm(f"{SCORE} {flags} --json", code)
    assert (
        bool(json.loads(result.stdout)["failed_gates"]) == ("above the limit" in result.stderr) == bool(code)
    )


def test_a_logits_file_needs_no_text_and_can_be_gated(nbllm, tuned):
    nbllm(f"{SCORE} --kl-divergence-base base.kld")
    line = "--kl-divergence-base base.kld --kl-divergence --max-kl 0.01"
    assert json.loads(nbllm(f"perplexity -m model.gguf {line} --json").stdout)["kl_divergence"] < 1e-5
    assert "base.kld" in nbllm(f"perplexity -m tuned.gguf {line} --report page.html", 3).stdout


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        (f"{SCORE} --max-kl 1", 2, "needs a comparison"),
        (f"{SCORE} --max-ppl nan", 2, "--max-ppl"),
        (f"{SCORE} --kl-divergence", 2, "--kl-divergence-base"),
        (f"{SCORE} --ppl-stride 33", 2, "at most the context"),
        (f"{SCORE} --ppl-stride 8 --kl-divergence-base x", 2, "logits file"),
        (f"{SCORE} --hellaswag --winogrande", 2, "either"),
        (f"{SCORE} --hellaswag-tasks 5", 2, "needs --hellaswag"),
        (f"{SCORE} --hellaswag --max-ppl 5", 2, "--max-ppl does not apply"),
        (f"{SCORE} --report text.txt", 1, "would overwrite"),
        (f"{SCORE} --kl-divergence-base model.gguf", 1, "would overwrite"),
        (f"{SCORE} --report x --token-losses x", 1, "would overwrite"),
        (f"{SCORE} --compare none.gguf", 1, "does not exist"),
        ("finetune -m model.gguf -f text.txt --report no/page.html", 1, "does not exist"),
        ("finetune -m model.gguf -f text.txt --watch-file none.txt", 1, "none.txt"),
        ("generate -m model.gguf", 2, "Give a prompt"),
        ("generate -m model.gguf -p a --temp -1", 2, "--temp"),
        ("generate -m model.gguf -p a --prompt-cache model.gguf", 1, "would overwrite"),
    ],
)
def test_a_slip_is_named(nbllm, line, code, cause):
    assert cause in nbllm(line, code).stderr


def test_tasks_end_with_an_accuracy_and_its_interval(nbllm, tuned):
    tasks.as_binary(Path("tasks.bin"), 9)
    line = "perplexity -m model.gguf -bf tasks.bin --multiple-choice --multiple-choice-tasks 5"
    line += " --compare tuned.gguf"
    assert "of 5 tasks (95% interval" in nbllm(line).stdout
    assert len(json.loads(nbllm(f"{line} --json").stdout)["comparisons"][0]["chosen"]) == 5


def test_generate_prints_the_continuation_alone(nbllm):
    line = f"generate -m '{TINY}' -n 9 --temp 0"
    result = json.loads(nbllm(f"{line} -p 'The keeper' --json").stdout)
    assert len(result["tokens"]) == 9
    assert nbllm(f"{line} -f -", input="The keeper\r\n").stdout == result["text"] + "\n"


def test_a_models_control_codes_do_not_reach_the_terminal(nbllm):
    settings = FinetuneSettings(context=32, steps=60, learning_rate=1e-2, val_split=0)
    finetune("model.gguf", io.StringIO("ab\x1b[2J\n" * 50), "rude.gguf", settings)
    line = "generate -m rude.gguf -p ab -n 5 --temp 0"
    assert json.loads(nbllm(f"{line} --json").stdout)["text"] == "\x1b[2J\n"
    assert nbllm(line).stdout == "\\x1b[2J\n\n"
