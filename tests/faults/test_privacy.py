"""The user's text and paths go no further than the user has asked."""

import json
import os
import stat
import sys
import time

import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.output import atomic_write
from tests.support import HARBOUR, TINY, random_adapter

has_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def corpora(tmp_path, monkeypatch):
    monkeypatch.setenv("NBLLM_CACHE_DIR", str(tmp_path / "cache"))
    folder = tmp_path / "cache" / "corpora"
    folder.mkdir(mode=0o755, parents=True)
    return folder


def cached(folder, name, days, size=1):
    path = folder / f"{name}.tokens"
    path.write_bytes(bytes(size))
    os.utime(path, (time.time() - days * 24 * 3600,) * 2)


def read_some_data(model, text, output):
    nbllm.finetune(model, text, output, nbllm.FinetuneSettings(context=16, steps=1, val_split=0))


@has_modes
def test_only_the_user_can_read_cached_tokens(tmp_path, monkeypatch, corpora, small_model, short_text):
    monkeypatch.setattr("nbllm.datasets.pack.corpus.LARGE_BYTES", 0)
    read_some_data(small_model, short_text, tmp_path / "out.gguf")
    assert len(list(corpora.glob("*.tokens"))) == 1
    assert mode_of(corpora) == 0o700


def test_any_job_removes_old_cached_tokens(tmp_path, corpora, small_model, short_text):
    cached(corpora, "recent", days=6)
    cached(corpora, "old", days=8)
    read_some_data(small_model, short_text, tmp_path / "out.gguf")
    assert [path.stem for path in corpora.iterdir()] == ["recent"]


def test_the_cached_tokens_are_bounded_in_size(tmp_path, monkeypatch, corpora, small_model, short_text):
    monkeypatch.setattr("nbllm.datasets.pack.corpus.CACHED_BYTES", 250)
    for days, name in enumerate("abc"):
        cached(corpora, name, days, size=100)
    read_some_data(small_model, short_text, tmp_path / "out.gguf")
    assert sorted(path.stem for path in corpora.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("name", ["data/patients.csv", "data/notes.tar.bz2", "here/patients"])
@pytest.mark.parametrize("place", ["model", "data", "compare", "lora"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, name, place):
    sent = []
    for function in ("snapshot_download", "list_repo_files", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{function}", lambda asked, *_, **__: sent.append(asked))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    given = {"model": TINY, "data": HARBOUR, place: name}
    with pytest.raises(nbllm.NbllmError, match=r"does not exist|Cannot read"):
        nbllm.perplexity(given.pop("model"), given.pop("data"), nbllm.PerplexitySettings(**given))
    assert sent == []


def test_a_peft_export_names_its_base_without_the_path(tmp_path, small_model):
    base = nbllm.convert(small_model, tmp_path / "my-base", nbllm.ConvertSettings(to="hf")).output
    adapter = random_adapter(tmp_path / "adapter.gguf", small_model, ["blk.0.attn_v.weight"])
    nbllm.convert(base, tmp_path / "peft", nbllm.ConvertSettings(to="hf", lora=adapter))
    config = json.loads((tmp_path / "peft" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "my-base"


def test_an_importance_matrix_names_its_data_without_the_path(tmp_path, wide_model, short_text):
    settings = nbllm.QuantizeSettings(type="q8_0", context=32, save_imatrix=tmp_path / "imatrix.gguf")
    nbllm.quantize(wide_model, short_text, tmp_path / "out.gguf", settings)
    assert read_gguf(tmp_path / "imatrix.gguf").get_list("imatrix.datasets", str) == ["short.txt"]


@has_modes
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_a_replaced_file_keeps_its_permissions_and_is_private_meanwhile(tmp_path, mode):
    path = tmp_path / "out.txt"
    path.write_text("old")
    path.chmod(mode)
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert mode_of(temporary) == 0o600
    assert (path.read_text(), mode_of(path)) == ("new", mode)


@has_modes
def test_a_replaced_folder_keeps_its_permissions(tmp_path, small_model):
    (tmp_path / "hf").mkdir(mode=0o700)
    nbllm.convert(small_model, tmp_path / "hf", nbllm.ConvertSettings(to="hf"))
    assert mode_of(tmp_path / "hf") == 0o700
