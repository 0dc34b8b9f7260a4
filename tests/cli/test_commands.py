import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, TINY, chat, json_lines, run

TUNE = "finetune -m model.gguf -f text.txt -c 32"


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("--file text.txt --model model.gguf -c 512 -b 512 -ub 512", "finetuned-model.gguf"),
        ("-m model.gguf --file text.txt -c 128 -b 128 -ub 128 -ngl 0 -epochs 1 -val-split 0.0 -o OUT", "OUT"),
        (
            "-m model.gguf -f text.txt -fa off -ctk f32 -ctv f32 --no-mmap --mlock --numa x -t -1 -o OUT",
            "OUT",
        ),
        (
            "-m model.gguf -f text.txt -fa --learning_rate 1e-4 -opt SGD -dev none -c32 --output-file=OUT",
            "OUT",
        ),
    ],
)
def test_llama_finetunes_command_lines_run_unchanged(nbllm, line, output):
    result = nbllm(f"finetune {line}")
    assert result.stdout.endswith(f"Wrote {output}\n")
    assert "nan" not in result.output
    assert Path(output).read_bytes().startswith(b"GGUF")


def test_progress_has_every_figure_and_names_the_device(nbllm):
    notices = nbllm(TUNE).stderr
    assert re.search(
        r"step 1/36  loss [\d.]+ ± [\d.]+  token accuracy [\d.]+%  lr 4e-06  [\d,]+ tokens/s  0:00:\d\d left",
        notices,
    )
    assert "Using CPU" in notices
    scored = ["before training", "step 6", "step 12", "epoch 1", "step 24", "step 30", "epoch 2"]
    assert re.findall("Held out, ([^:]*):", notices) == scored


@pytest.mark.parametrize(
    "flags",
    [
        "-c 31",
        "-b 64",
        "--stride 16",
        "-epochs 1",
        "--steps 3",
        "--no-shuffle",
        "-s 1",
        "-val-split 0.2",
        "--val-file held.txt",
        "-opt sgd",
        "-lr 1e-4",
        "-lr-min 1e-6",
        "-wd 0.5",
        "--out-type bf16",
        "--dtype bf16",
        "-opt adamw8bit",
        "--schedule cosine",
        "--warmup 5",
        "--grad-clip 0.1",
        "--last-layers 1",
        "--train attn_q --train attn_v",
        "--freeze norm",
        "--lora-rank 2",
        "--lora-alpha 2",
    ],
)
def test_a_training_flag_changes_the_model(nbllm, flags):
    Path("held.txt").write_text("Some other text.")
    nbllm(f"{TUNE} -o plain.gguf")
    nbllm(f"{TUNE} -o other.gguf {flags}")
    assert Path("plain.gguf").read_bytes() != Path("other.gguf").read_bytes()


def test_from_an_adapter_to_a_merged_model(nbllm):
    shutil.copy(TINY, "model.gguf")
    tuned = nbllm(f"{TUNE} --lora-targets 'blk\\.[0,1]{{1,2}}\\.attn_q, ffn_up' --lora-rank 2 -lr 1e-2")
    assert f"Trained {2 * (2 * (128 + 128) + 4 * (128 + 384)):,} parameters" in tuned.stdout
    nbllm("merge -m model.gguf --lora finetuned-lora.gguf -o merged.gguf")
    base, adapted, halves, merged = (
        json.loads(nbllm(f"perplexity -f text.txt -c 64 --json -m {flags}").stdout)["perplexity"]
        for flags in (
            "model.gguf",
            "model.gguf --lora finetuned-lora.gguf",
            "model.gguf --lora-scaled finetuned-lora.gguf:0.25,finetuned-lora.gguf:0.75",
            "merged.gguf",
        )
    )
    assert [halves, merged] == pytest.approx([adapted] * 2, rel=1e-5)
    assert adapted < 0.95 * base


def test_a_data_set_from_standard_input_and_several_files(nbllm):
    json_lines(Path("a.jsonl"), [{"messages": chat("A?", "B")}])
    line = "tokenize -m model.gguf -f - -f a.jsonl --chat-template chatml"
    shown = nbllm(line, input="prompt;completion\nC?;D\n").stdout
    assert re.findall(r"^(\w.*): \d+ tokens", shown, re.MULTILINE) == [
        "Standard input, line 2",
        "a.jsonl, line 1",
    ]
    assert "".join(re.findall(r"^\* +\d+ -> '(.*)'", shown, re.MULTILINE)) == "D<|endoftext|>B<|endoftext|>"


def test_the_log_has_a_line_for_each_step(nbllm):
    nbllm(f"{TUNE} -b 64 -val-split 0 -lr 1e-3 -lr-min 1e-4 -decay-epochs 1 --no-shuffle --log log.jsonl")
    lines = [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 21))
    assert [(line["epoch"], line["lr"], line["tokens"]) for line in lines[9:11]] == [
        (1, 1e-3, 23),
        (2, 1e-4, 64),
    ]
    assert {line["version"] for line in lines} == {1}
    assert lines[10]["loss"] < lines[0]["loss"]


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        (
            TUNE,
            "status output steps tokens_trained trainable_parameters val_loss_before val_loss_after "
            "tokens_per_s planned_memory_mib peak_memory_mib",
        ),
        ("perplexity -m model.gguf -f text.txt -c 64", "perplexity stderr tokens_scored tokens_per_s"),
        ("tokenize -m model.gguf -f text.txt", "tokens"),
        ("convert -m model.gguf -o out.gguf --type f16", "output parameters"),
        ("init --layers 1 --untied -o out.gguf", "output parameters"),
    ],
)
def test_json_is_one_object_on_stdout(nbllm, line, fields):
    result = json.loads(nbllm(f"{line} --json").stdout)
    assert all(result[field] for field in fields.split())


def test_perplexity_ends_with_llama_cpps_line(nbllm):
    lines = nbllm("perplexity -m model.gguf -f text.txt -c 64 -b 128 --chunks 2").stdout.splitlines()
    assert re.fullmatch(r"\[1\]\d+\.\d{4},\[2\]\d+\.\d{4},", lines[0])
    assert re.fullmatch(r"Final estimate: PPL = \d+\.\d{4} \+/- \d+\.\d{5}", lines[-1])


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        (r"-p 'a\nb'", 4),
        (r"-p 'a\nb' -e", 3),
        ("-p '<|endoftext|>' --parse-special", 1),
        ("-p -a_b", 4),
        ("-f crlf", 2),
        ("-bf crlf", 3),
    ],
)
def test_the_ways_to_give_a_text(nbllm, flags, count):
    Path("crlf").write_bytes(b"a\r\n")
    assert len(json.loads(nbllm(f"tokenize -m model.gguf --json {flags}").stdout)["tokens"]) == count


def test_text_never_acts_on_the_terminal(nbllm):
    assert r"'\x1b'" in nbllm("tokenize -m model.gguf -p '\x1b[2J'").stdout
    assert r"\x1b[2J.gguf" in nbllm("tokenize -m '\x1b[2J.gguf' -p x", code=1).stderr


def test_help_imports_nothing_heavy():
    code = "import sys, nbllm_cli.main; print({'numpy', 'numba', 'gguf', 'rich'} & set(sys.modules))"
    assert run(sys.executable, "-c", code) == "set()\n"


def test_the_readmes_first_command_lowers_held_out_perplexity(nbllm):
    line = re.search(r"bin/nbllm (finetune .*)", (ROOT / "README.md").read_text())[1]
    stdout = nbllm(line.replace("data/", shlex.quote(f"{ROOT.as_posix()}/data/"))).stdout
    before, after = map(float, re.search(r"perplexity: ([\d.]+) before, ([\d.]+) after", stdout).groups())
    assert after < before / 2


def test_the_readmes_example_is_part_of_a_guide_that_the_peer_tests_run():
    guide = (ROOT / "docs/guides/from-a-csv-to-a-measured-model.md").read_text().splitlines()
    commands, printed = re.findall(r"^```\w*\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[-2:]
    assert "--merged" in commands
    assert set((commands + printed).splitlines()) <= set(guide)


def test_the_python_examples_run(tmp_path):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    *examples, loading = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    verdict, divergence, *written, statuses = run(
        sys.executable, "-c", "".join(examples), cwd=tmp_path
    ).splitlines()
    assert (verdict.split()[0], float(divergence) > 0, any(written)) == ("better", True, True)
    assert statuses == "cancelled completed"
    assert run(sys.executable, "-c", loading, cwd=tmp_path).strip()


def test_a_profile_counts_each_ops_calls_and_work_and_changes_nothing(nbllm):
    line = "finetune -m model.gguf -f text.txt -c 32 --steps 3 -val-split 0 --no-shuffle"
    nbllm(f"{line} -o plain.gguf")
    profile = {
        x["op"]: x for x in json.loads(nbllm(f"{line} --profile -o out.gguf --json").stdout)["profile"]
    }
    assert Path("out.gguf").read_bytes() == Path("plain.gguf").read_bytes()
    weights = 2 * 24 * (24 + 12 + 12 + 24 + 3 * 37)
    gradients = profile["LinearBackwardWeight"]
    assert (gradients["calls"], gradients["operations"]) == (3 * 2 * 7, 3 * 2 * 32 * weights)
    assert re.search(
        r"Attention +CPU .* GFLOP/s", nbllm("perplexity -m model.gguf -f text.txt --profile").stdout
    )
