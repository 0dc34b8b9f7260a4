"""A run owns its outputs, replaces only what it was told to, and outlives the loss of its side outputs."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import nbllm as api
from nbllm.formats.replacing import settle, staging_path
from tests.support import NBLLM

TUNE = "finetune -m model.gguf -f text.txt -c 32 -t 1 -ngl 0 --steps 3"
posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell or signals")


def tune(output="out.gguf", on_progress=None, **settings):
    settings = api.FinetuneSettings(context=32, steps=3, **settings)
    return api.finetune("model.gguf", "text.txt", output, settings, on_progress=on_progress)


def shell(line, redirection, **environment):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *NBLLM, *line.split()]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def names():
    return sorted(path.name for path in Path().iterdir())


def test_the_config_is_never_an_output(nbllm):
    Path("c.toml").write_text("epochs = 1\n")
    assert "would overwrite c.toml" in nbllm(f"{TUNE} --config c.toml --log c.toml", code=1).stderr
    assert Path("c.toml").read_text() == "epochs = 1\n"


@posix
def test_a_redirected_standard_input_is_never_an_output(nbllm):
    text = Path("text.txt").read_bytes()
    run = shell("finetune -m model.gguf -f - --log text.txt", "< text.txt")
    assert (run.returncode, Path("text.txt").read_bytes()) == (1, text)
    assert "would overwrite the input stream's file" in run.stderr


def test_only_a_named_file_is_replaced_and_that_is_mentioned(nbllm, chat_model):
    for name in ("old.gguf", "old-merged.gguf"):
        Path(name).write_text("mine")
    line = TUNE.replace("model.gguf", shlex.quote(str(chat_model)))
    stderr = nbllm(f"{line} --no-general-check --lora-rank 2 -o old.gguf --modelfile M").stderr
    assert stderr.count("old.gguf exists already, and will be replaced.") == 1
    assert "old-merged.gguf exists already and is kept, so this run writes old-merged-2.gguf." in stderr
    assert Path("old-merged.gguf").read_text() == "mine"
    assert "old-merged-2.gguf" in Path("M").read_text()


def test_the_default_output_gets_an_unused_name_and_resumes_under_it(nbllm):
    Path("finetuned-model.gguf").write_text("mine")
    assert tune(None, checkpoint_every=1).output == "finetuned-model-2.gguf"
    longer = nbllm(f"{TUNE} --steps 4 --resume --json")
    assert "Resuming after step 3" in longer.stderr
    assert json.loads(longer.stdout)["output"] == "finetuned-model-2.gguf"
    assert Path("finetuned-model.gguf").read_text() == "mine"


@pytest.mark.parametrize(
    "second",
    [
        f"{TUNE} -o out.gguf",
        f"{TUNE} -o ./saved/../out.gguf",
        f"{TUNE} -o other.gguf --log log.jsonl",
        f"{TUNE} -o other.gguf --checkpoint-dir saved",
        "convert -m model.gguf -o out.gguf",
        "quantize -m model.gguf -f text.txt -o out.gguf",
        "perplexity -m model.gguf -f text.txt -c 32 --token-losses log.jsonl",
        "init -o out.gguf",
    ],
)
def test_a_second_run_on_any_output_is_refused_from_the_first_moment(nbllm, second):
    refusals = []

    def start_another(_):
        if not refusals:
            refusals.append(nbllm(second, code=1).stderr)
            nbllm(f"{TUNE} -o out.gguf --dry-run")

    assert tune(on_progress=start_another, log="log.jsonl", checkpoint_dir="saved").status == "completed"
    assert "Another run is" in refusals[0]
    assert names() == ["log.jsonl", "model.gguf", "out.gguf", "saved", "text.txt"]


@pytest.mark.parametrize("name", ["out.gguf", "[a]" + "long" * 50 + ".gguf"])
def test_what_a_kill_in_the_last_write_leaves_is_removed_by_the_next_run(nbllm, name):
    killing = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); import nbllm_cli.__main__"
    subprocess.run([NBLLM[0], "-c", killing, *TUNE.split(), "-o", name], check=False)
    assert any(each.endswith(".part") for each in names())
    Path(".other.gguf.01234567.part").touch()
    nbllm(f"{TUNE} -o {name}")
    assert names() == sorted([".other.gguf.01234567.part", "model.gguf", name, "text.txt"])


@pytest.mark.parametrize("line", [TUNE, "convert -m model.gguf"])
@pytest.mark.parametrize("moment", ["_sync_file", "_sync_folder"])
def test_a_signal_in_the_last_write_says_whether_the_result_is_there(nbllm, monkeypatch, line, moment):
    monkeypatch.setattr(f"nbllm.formats.output.{moment}", lambda _: signal.raise_signal(signal.SIGTERM))
    said = nbllm(f"{line} -o out.gguf", code=143).output
    assert "checkpoint" not in said
    assert Path("out.gguf").exists() == ("Wrote out.gguf" in said or "out.gguf was written" in said)
    assert Path("out.gguf").exists() != ("no result was written" in said)
    assert not any(name.startswith(".") for name in names())


@pytest.mark.skipif(os.name != "posix", reason="Windows removes no folder that has an open lock")
def test_the_result_outlives_the_folder_of_the_log_and_the_report(nbllm, caplog):
    tune("expected.gguf")
    Path("side").mkdir()
    result = tune(
        on_progress=lambda _: shutil.rmtree("side", ignore_errors=True), log="side/log", report="side/r.html"
    )
    assert result.held_out
    assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()
    assert caplog.text.count("Cannot write side/log") == caplog.text.count("Cannot write side/r.html") == 1


def test_a_log_that_was_removed_is_written_again_whole(nbllm):
    def remove_once(progress):
        if (progress.phase, progress.done) == ("train", 2):
            Path("log").unlink()

    tune(on_progress=remove_once, log="log")
    assert [json.loads(line).get("step") for line in Path("log").read_text().splitlines()] == [
        None,
        1,
        2,
        3,
        None,
    ]


@posix
@pytest.mark.parametrize(
    ("redirection", "code", "message"),
    [
        ("2>&-", 0, ""),
        (">&-", 0, ""),
        ("<&- >&- 2>&-", 0, ""),
        ("2>/dev/full", 0, ""),
        ("--json >/dev/full", 1, "Cannot write to standard output: No space left"),
    ],
)
def test_the_result_outlives_a_standard_stream(nbllm, redirection, code, message):
    nbllm(f"{TUNE} -o expected.gguf")
    run = shell(f"{TUNE} -o out.gguf", redirection)
    assert (run.returncode, message in run.stderr, "Traceback" in run.stderr) == (code, True, False)
    assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()


@posix
@pytest.mark.parametrize("command", ["finetune", "generate"])
def test_a_closed_standard_input_is_named(nbllm, command):
    run = shell(f"{command} -m model.gguf -f -", "<&-")
    assert (run.returncode, run.stderr[:31]) == (1, "Error: Standard input is closed")


@posix
def test_a_config_names_files_in_any_locale(nbllm):
    shutil.copy("text.txt", "été.txt")
    Path("c.toml").write_text('output = "größe.gguf"\nmix = ["été.txt:0.2"]\n', "utf-8")
    run = shell(f"{TUNE} --config c.toml", "", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert run.returncode == 0, run.stderr
    assert Path("größe.gguf").exists()


def test_pipes_carry_every_script(nbllm):
    name = "Zoë 日本.gguf"
    environment = os.environ | {"LC_ALL": "C.UTF-8"}  # Windows heeds no such variable
    done = subprocess.run(
        [*NBLLM, *TUNE.split(), "-o", name], capture_output=True, env=environment, check=True
    )
    assert f"Wrote {name}".encode() in done.stdout
    assert "±".encode() in done.stderr


def test_a_reader_that_leaves_early_causes_no_message(nbllm):
    line = "generate -m model.gguf -p a -n 400 --ignore-eos"
    with subprocess.Popen([*NBLLM, *line.split()], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        said = process.stderr.read()
    assert (process.returncode, b"Error" in said) == (1, False)


@pytest.mark.skipif(os.name == "posix", reason="only Windows forbids these names")
@pytest.mark.parametrize("name", ["what?.gguf", "a|b.gguf"])
def test_a_name_that_the_system_forbids_is_refused_before_the_work(nbllm, name):
    assert nbllm(f"{TUNE} -o {name}", code=1).stderr.startswith(f"Error: Cannot write {name}")
    assert names() == ["model.gguf", "text.txt"]


@pytest.mark.skipif(os.name == "posix", reason="only Windows refuses to replace an open file")
def test_an_output_that_a_server_has_open_is_refused_before_the_work(nbllm):
    shutil.copy("model.gguf", "out.gguf")
    with Path("out.gguf").open("rb"):
        assert nbllm(f"{TUNE} -o out.gguf", code=1).stderr.startswith("Error: Cannot write out.gguf: it is")
    nbllm(f"{TUNE} -o out.gguf")
    Path("model.gguf").unlink()  # which Windows allows only if the run has let go of it


def test_a_staged_result_replaces_a_file_only_if_it_is_good(tmp_path):
    final = tmp_path / "out.gguf"
    assert settle(staging_path(final), final, is_good=False) == final
    final.write_text("mine")
    for is_good, name in ((False, "out-worse.gguf"), (False, "out-worse-2.gguf"), (True, "out.gguf")):
        assert final.read_text() == "mine"
        staged = staging_path(final)
        staged.write_text("new")
        assert settle(staged, final, is_good) == tmp_path / name
        assert (tmp_path / name).read_text() == "new"
        assert not staged.exists()


@posix
def test_a_staged_result_keeps_the_link_and_the_mode_of_what_it_replaces(tmp_path):
    target = tmp_path / "disk" / "blob"
    target.parent.mkdir()
    target.touch(0o600)
    link = tmp_path / f"{'n' * 250}.gguf"
    link.symlink_to(target)
    staged = staging_path(link)
    staged.write_text("new")
    assert settle(staged, link, is_good=True) == link
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)
