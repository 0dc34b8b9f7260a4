"""A run owns its outputs, replaces only what it was told to, and outlives the loss of its side outputs."""

import gc
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbllm as api
from nbllm.dtypes import DType
from nbllm.formats.file_types import file_type_of
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.output import atomic_write, settle, staging_path
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.inference.kept_replies import KeptReplies
from tests.datasets.templates import TEMPLATES
from tests.support import (
    NBLLM,
    chat,
    edited,
    json_lines,
    random_adapter,
    stored_bytes,
    weights_of,
)

TUNE = "finetune -m model.gguf -f text.txt -c 32 -t 1 -ngl 0 --steps 3"
QUERY = "blk.0.attn_q.weight"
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
    assert tune(None, checkpoint_every=1, learning_rate=1e-4).output == "finetuned-model-2.gguf"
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


LONG_PATHS = pytest.mark.skipif(os.name != "posix", reason="Wine resolves no path of over 260 characters")


@pytest.mark.parametrize("name", ["out.gguf", pytest.param(f"[a]{'long' * 50}.gguf", marks=LONG_PATHS)])
def test_what_a_kill_in_the_last_write_leaves_is_removed_by_the_next_run(nbllm, name):
    killing = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); import nbllm_cli.__main__"
    subprocess.run([NBLLM[0], "-c", killing, *TUNE.split(), "--no-keep-best", "-o", name], check=False)
    assert any(each.endswith(".part") for each in names())
    Path(".other.gguf.01234567.part").touch()
    nbllm(f"{TUNE} -o {name}")
    assert names() == sorted([".other.gguf.01234567.part", "model.gguf", name, "text.txt"])


@pytest.mark.parametrize("line", [TUNE, "convert -m model.gguf"])
@pytest.mark.parametrize("moment", ["_sync_file", "sync_folder"])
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


def types_of(path):
    return {name: dtype for name, (dtype, _) in stored_bytes(path).items()}


def matrix_types(path):
    return {dtype.name for name, dtype in types_of(path).items() if "norm" not in name}


@pytest.mark.parametrize(
    ("base_type", "spread", "expected"),
    [
        ("f16", 0.02, "F16"),
        ("bf16", 0.02, "BF16"),
        ("bf16", 0.002, "F16"),
        ("f16", 0.0001, "F32"),
        ("f16", 300, "F32"),
        ("q8_0", 300, "F32"),
        ("q8_0", 0.05, "Q8_0"),
        ("q8_0", 0.003, "F16"),
        ("q4_k_m", 0.1, "Q4_K"),
        ("q4_k_m", 0.03, "Q6_K"),
        ("q4_k_m", 0.008, "Q8_0"),
    ],
)
def test_a_merge_without_data_takes_the_smallest_type_that_keeps_the_tuning(
    tmp_path, wide_model, base_type, spread, expected, monkeypatch
):
    monkeypatch.setattr("nbllm.jobs.merge.MOST_NOISE", 0)  # as for a model that cannot be dithered
    base = Path(api.convert(wide_model, tmp_path / "base.gguf", api.ConvertSettings(type=base_type)).output)
    adapter = random_adapter(tmp_path / "a.gguf", base, [QUERY], spread=spread)
    result = api.merge(base, adapter, tmp_path / "out.gguf")
    assert types_of(result.output) == types_of(base) | {QUERY: DType[expected]}
    assert result.tuning_lost < 0.05
    assert not result.loses_tuning


@pytest.mark.parametrize(
    ("base_type", "rate", "expected"),
    [("f16", 1e-3, "F16"), ("bf16", 1e-3, "BF16"), ("bf16", 1e-5, "F16"), ("f16", 1e-7, "F32")],
)
def test_a_tuned_file_is_no_larger_than_its_tuning_needs(nbllm, base_type, rate, expected):
    nbllm(f"convert -m model.gguf --type {base_type} -o base.gguf")
    stderr = nbllm(f"{TUNE.replace('model.gguf', 'base.gguf')} -lr {rate} -o out.gguf").stderr
    assert matrix_types("out.gguf") == {expected}
    assert file_type_of(read_gguf(Path("out.gguf"))) == expected.lower()
    assert "of the tuning" not in stderr


def test_the_text_model_alone_keeps_its_bytes(tmp_path, quantized_model):
    vision = {"v.patch.weight": read_gguf(quantized_model).tensors[QUERY]}
    whole = edited(quantized_model, tmp_path / "whole.gguf", tensors=vision)
    result = api.convert(whole, tmp_path / "out.gguf", api.ConvertSettings(text_only=True))
    assert stored_bytes(result.output) == stored_bytes(quantized_model)
    assert result.type == "q4_k_m"


def test_a_merge_that_loses_the_tuning_exits_3_and_replaces_nothing(nbllm, quantized_model, monkeypatch):
    monkeypatch.setattr("nbllm.jobs.merge.MOST_NOISE", 0)  # as for a model that cannot be dithered
    shutil.copy(quantized_model, "base.gguf")
    random_adapter(Path("a.gguf"), quantized_model, [QUERY], spread=0.004)
    line = "merge -m base.gguf --lora a.gguf -o out.gguf --json"
    assert json.loads(nbllm(f"{line} --type same", code=3).stdout)["output"] == "out.gguf"
    Path("out.gguf").write_text("mine")
    run = nbllm(f"{line} --type same --modelfile Modelfile", code=3)
    result = json.loads(run.stdout)
    assert (result["output"], result["loses_tuning"]) == ("out-worse.gguf", True)
    assert "out.gguf is left as it was" in run.stderr
    assert Path("out.gguf").read_text() == "mine"
    assert json.loads(nbllm(line).stdout)["output"] == "out.gguf"
    assert types_of("out.gguf")[QUERY] is DType.Q8_0
    assert names() == ["a.gguf", "base.gguf", "model.gguf", "out-worse.gguf", "out.gguf", "text.txt"]


@posix
def test_a_staged_result_is_as_private_as_what_it_may_replace(tmp_path):
    (tmp_path / "out.gguf").touch(0o600)
    staged = staging_path(tmp_path / "out.gguf")
    with atomic_write(staged) as temporary:
        assert temporary.stat().st_mode & 0o777 == 0o600
    assert staged.stat().st_mode & 0o777 == 0o600


#: A random model that draws from all its tokens ends each reply at a random length.
ANSWER = "generate -m model.gguf --prompts rows.jsonl --top-k 0 --min-p 0 --top-p 1"
EVALUATE = "evaluate -m model.gguf -f rows.jsonl -n 12"


@pytest.fixture
def rows(nbllm, chat_model):
    shutil.copy(chat_model, "model.gguf")
    json_lines(Path("rows.jsonl"), [{"messages": chat(f"Row {number}?", "Yes.")} for number in range(12)])


@pytest.fixture
def stop_after(monkeypatch):
    """Sends a signal once a run has finished so many more replies. It gives the list of all finished."""
    add = KeptReplies.add
    added = []

    def arm(count, number=signal.SIGINT):
        added.clear()

        def add_and_stop(*arguments):
            add(*arguments)
            added.append(arguments)
            if len(added) == count:
                signal.raise_signal(number)

        monkeypatch.setattr(KeptReplies, "add", add_and_stop)
        return added

    return arm


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("line", "done"),
    [
        (f"{ANSWER} -o", 5),
        (f"{ANSWER} -o", 13),
        (f"{EVALUATE} --answers", 5),
        (f"{EVALUATE} --compare other.gguf --answers", 17),
    ],
)
def test_stopped_replies_are_kept_and_the_same_command_goes_on(
    nbllm, rows, stop_after, monkeypatch, line, done, number
):
    monkeypatch.setattr("nbllm.jobs.generate_replies.FIRST_ROUND_TOKENS", 16)
    edited(Path("model.gguf"), Path("other.gguf"), {"llama.rope.freq_base": 500.0})
    added = stop_after(0)
    nbllm(f"{line} whole.jsonl")
    total = len(added)
    stop_after(done, number)
    assert "The same command goes on" in nbllm(f"{line} out.jsonl", code=128 + number).stderr
    assert not Path("out.jsonl").exists()
    kept = Path(".out.jsonl.replies")
    assert os.name != "posix" or kept.stat().st_mode & 0o777 == 0o600
    kept.write_bytes(kept.read_bytes() + b'\n["half a li')
    added = stop_after(0)
    nbllm(f"{line} out.jsonl")
    assert len(added) == total - done
    # The batches are others, which can move the last digits of a confidence.
    resumed, whole = (
        re.split(r'"confidence": ([^,}]+)', Path(f"{x}.jsonl").read_text("utf-8")) for x in ("out", "whole")
    )
    assert resumed[::2] == whole[::2]
    assert list(map(float, resumed[1::2])) == pytest.approx(list(map(float, whole[1::2])), rel=1e-4, abs=0)
    assert not any(name.startswith(".") for name in names())


@pytest.mark.parametrize(
    "change", ["-s 1", "--temp 0.5", "-n 9", "-sys Brief.", "--lora a.gguf", "model", "data"]
)
def test_kept_replies_serve_no_other_model_data_or_sampling(nbllm, rows, stop_after, change):
    random_adapter(Path("a.gguf"), Path("model.gguf"), [QUERY])
    line = f"{ANSWER} -n 8 -o out.jsonl"
    stop_after(5)
    nbllm(line, code=130)
    if change == "model":
        doubled = StoredTensor.of(2 * weights_of("model.gguf")[QUERY])
        gc.collect()  # the stopped run's traceback still maps the model, so Windows would not replace it
        edited(Path("model.gguf"), Path("model.gguf"), tensors={QUERY: doubled})
    elif change == "data":
        Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("Row", "Line"))
    else:
        line += f" {change}"
    added = stop_after(0)
    nbllm(line)
    assert len(added) == 12


def test_replies_go_on_the_next_day_with_the_date_that_they_began_with(nbllm, rows, stop_after, monkeypatch):
    Path("dated.jinja").write_text("{{ strftime_now('%d %b') }}" + TEMPLATES["chatml"])
    line = f"{EVALUATE} --chat-template-file dated.jinja --answers out.jsonl"
    stop_after(5)
    nbllm(line, code=130)
    tomorrow = date.today() + timedelta(days=1)
    monkeypatch.setattr("nbllm.inference.kept_replies.date", SimpleNamespace(today=lambda: tomorrow))
    added = stop_after(0)
    nbllm(line)
    assert len(added) == 7


def records_in(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def test_long_replies_are_finished_by_default(nbllm, rows, monkeypatch):
    monkeypatch.setattr("nbllm.jobs.generate_replies.FIRST_ROUND_TOKENS", 16)
    result = json.loads(nbllm(f"{ANSWER} -o out.jsonl --json").stdout)
    assert (result["count"], result["cut_short"], result["cut_short_output"]) == (12, 0, None)
    assert max(len(x["messages"][-1]["content"]) for x in records_in("out.jsonl")) > 128


def test_a_reply_is_the_same_in_one_round_as_in_several(nbllm, rows, monkeypatch):
    line = f"{ANSWER} --temp 0 --repeat-penalty 2 -n 100"
    nbllm(f"{line} -o one.jsonl")
    monkeypatch.setattr("nbllm.jobs.generate_replies.FIRST_ROUND_TOKENS", 4)
    assert "go on beyond 16 tokens" in nbllm(f"{line} -o several.jsonl").stderr
    one, several = (list(map(records_in, sorted(Path().glob(f"{x}*")))) for x in ("one", "several"))
    assert one == several


@pytest.mark.parametrize("limit", ["-n 128", "-c 150"])
@pytest.mark.parametrize("has_template", [True, False])
def test_replies_that_are_cut_short_are_set_aside_and_cannot_train(
    nbllm, rows, small_model, limit, has_template
):
    if not has_template:
        shutil.copy(small_model, "model.gguf")
        json_lines(Path("rows.jsonl"), [{"prompt": f"Row {number}?"} for number in range(12)])
    nbllm(f"{ANSWER} -o whole.jsonl")
    result = json.loads(nbllm(f"{ANSWER} {limit} -o out.jsonl --json").stdout)
    written = Path("out.jsonl").read_bytes().splitlines()
    assert set(written) < set(Path("whole.jsonl").read_bytes().splitlines())
    assert 0 < len(written) == result["count"] == 12 - result["cut_short"]
    aside = result["cut_short_output"]
    assert sum(bool(x["cut_short"]) for x in records_in(aside)) == result["cut_short"]
    nbllm(f"finetune -m model.gguf -f {aside} --steps 1 -o tuned.gguf", code=1)
    again = json.loads(nbllm(f"{ANSWER.replace('rows.jsonl', aside)} -o again.jsonl --json").stdout)
    assert again["count"] + again["cut_short"] == result["cut_short"]
