"""The four answers that end a run."""

import shlex
from pathlib import Path

import pytest

import nbllm
from nbllm.evaluation.intervals import percent_change, spell_perplexity
from tests.support import HARBOUR, LIGHTHOUSE, TINY


def summary_of(output, **more):
    settings = nbllm.FinetuneSettings(context=64, steps=6, learning_rate=1e-3, val_file=HARBOUR, **more)
    return nbllm.finetune(TINY, LIGHTHOUSE, output, settings).summary


@pytest.mark.parametrize(
    ("settings", "file", "command"),
    [
        ({}, "a.gguf", "llama-server -m a.gguf"),
        ({"lora_rank": 4}, "a.gguf", "llama-server -m * --lora a.gguf"),
        ({"lora_rank": 4, "merged": "m.gguf"}, "m.gguf", "llama-server -m m.gguf"),
        ({"lora_rank": 4, "modelfile": "Modelfile"}, "a-merged.gguf", "ollama create NAME -f Modelfile"),
    ],
)
def test_it_names_the_file_to_run_and_its_command(tmp_path, monkeypatch, settings, file, command):
    monkeypatch.chdir(tmp_path)
    summary = summary_of("a.gguf", **settings)
    assert (summary.verdict, summary.forgot, summary.file) == ("better", "not checked", file)
    assert Path(file).exists()
    assert summary.command.startswith(command.partition("*")[0])
    assert summary.command.endswith(command.rpartition("*")[2])


def test_an_adapter_for_a_model_that_is_no_gguf_runs_in_nbllm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nbllm.convert(TINY, "folder", nbllm.ConvertSettings(to="hf"))
    settings = nbllm.FinetuneSettings(context=64, steps=1, lora_rank=2, val_split=0)
    command = nbllm.finetune("folder", LIGHTHOUSE, "a.gguf", settings).summary.command
    assert shlex.split(command) == ["nbllm", "generate", "-m", "folder", "--lora", "a.gguf", "-p", "TEXT"]


def test_large_figures_stay_readable():
    assert [spell_perplexity(x) for x in (1.05471e5, 99999.7, 41.8951)] == ["105,471", "100,000", "41.895"]
    changes = [percent_change(x) for x in (1 / 9100, 0.05, 0.597, 25)]
    assert changes == ["9,100 times lower", "20 times lower", "-40.3%", "25 times higher"]


def test_an_error_in_python_names_the_settings_for_its_flags(tmp_path):
    with pytest.raises(nbllm.NbllmError, match="In Python, --report is the setting report"):
        nbllm.FinetuneSettings(report_prompts=["a"])
    (tmp_path / "old.txt").write_bytes("déjà vu".encode("cp1252"))
    with pytest.raises(nbllm.NbllmError, match=r"In Python, .*--encoding is the setting encoding"):
        nbllm.tokenize(TINY, tmp_path / "old.txt")
