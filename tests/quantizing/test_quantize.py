import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import nbllm
from nbllm import NbllmError, QuantizeSettings
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import DType
from nbllm.formats.file_types import as_file_type
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.imatrix import read_imatrix
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.loading import open_model
from nbllm.quantizing.layers import Quantizer, Task
from nbllm.quantizing.stream import body_for
from nbllm.text.batches import Batch, Segment
from tests.models.zoo import ZOO, random_gguf
from tests.support import HARBOUR, LIGHTHOUSE, TINY, edited, legacy_imatrix, stored_bytes, weights_of

UP = "blk.0.ffn_up.weight"


def divergence(model, other, text=HARBOUR):
    settings = nbllm.PerplexitySettings(context=128, stride=128, compare=other)
    return nbllm.perplexity(model, text, settings).comparisons[0]


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    settings = QuantizeSettings(type="q4_0", context=128, val_file=HARBOUR, save_imatrix=folder / "imatrix")
    return nbllm.quantize(TINY, LIGHTHOUSE, folder / "out.gguf", settings), settings


def test_it_beats_plain_rounding_and_reports_what_perplexity_measures(tmp_path, quantized):
    result, _ = quantized
    nbllm.convert(TINY, tmp_path / "plain.gguf", nbllm.ConvertSettings(type="q4_0"))
    ours, plain = (divergence(TINY, each) for each in (result.output, tmp_path / "plain.gguf"))
    assert result.kl_divergence == pytest.approx(ours.kl_divergence, rel=1e-3)
    assert result.perplexity_ratio == pytest.approx(ours.perplexity_ratio, rel=1e-5)
    assert result.kl_divergence_plain == pytest.approx(plain.kl_divergence, rel=1e-3)
    assert result.kl_divergence < 0.5 * result.kl_divergence_plain
    assert result.general_kl_divergence < result.general_kl_divergence_plain
    assert result.size_bytes == (tmp_path / "plain.gguf").stat().st_size


def test_a_run_repeats_on_any_threads(tmp_path, quantized):
    result, settings = quantized
    again = nbllm.quantize(TINY, LIGHTHOUSE, tmp_path / "x", replace(settings, threads=3, save_imatrix=None))
    assert stored_bytes(again.output) == stored_bytes(result.output)


def test_an_imatrix_alone_beats_plain_rounding(tmp_path, quantized):
    result, settings = quantized
    alone = nbllm.quantize(
        TINY, None, tmp_path / "x", QuantizeSettings(type="q4_0", imatrix=settings.save_imatrix)
    )
    assert alone.kl_divergence is None
    assert result.kl_divergence < divergence(TINY, alone.output).kl_divergence < result.kl_divergence_plain


@pytest.mark.parametrize("name", [name for name in ZOO if "baichuan" not in name])
def test_every_architecture(tmp_path, short_text, name):
    """Its context is too short for the general text, which keeps this quick."""
    model = random_gguf(tmp_path / "model.gguf", name, context_length=32)
    settings = QuantizeSettings(type="q4_0", val_file=short_text)
    result = nbllm.quantize(model, HARBOUR, tmp_path / "out.gguf", settings)
    scoring = nbllm.PerplexitySettings(stride=32, compare=result.output)
    (measured,) = nbllm.perplexity(model, short_text, scoring).comparisons
    assert result.kl_divergence == pytest.approx(measured.kl_divergence, rel=1e-3)
    assert result.kl_divergence < 0.9 * result.kl_divergence_plain


def test_an_expert_that_no_token_reaches_is_rounded_to_the_nearest(tmp_path):
    model = open_model(random_gguf(tmp_path / "model.gguf", "llama-experts"))
    plain, name = as_file_type(model, "iq4_nl"), "blk.0.ffn_up_exps.weight"
    quantizer = Quantizer(Task(model, plain), CpuBackend())
    batch = Batch([Segment(np.array([5, 6, 7]), np.ones(2, bool))], 512)
    quantizer.with_data(body_for(model, 8), [batch], [], None)
    counts = quantizer.importance[name].counts
    assert counts.sum() == 2 * 3
    is_plain = (quantizer.rounded[name].load() == plain.tensors[name].load()).all(axis=(1, 2))
    assert (is_plain == (counts == 0)).all()


def test_the_imatrix_has_the_first_layers_inputs_on_the_users_data_alone(tmp_path, small_model, short_text):
    settings = QuantizeSettings(context=64, val_split=0, save_imatrix=tmp_path / "imatrix")
    result = nbllm.quantize(small_model, short_text, tmp_path / "out.gguf", settings)
    assert (result.kl_divergence, result.findings[0][:20]) == (None, "Nothing was held out")
    weights, tokens = weights_of(small_model), nbllm.tokenize(small_model, short_text).tokens[:-1]
    x = np.float64(weights["token_embd.weight"][tokens])
    x = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-5) * weights["blk.0.attn_norm.weight"]
    entry = read_imatrix(tmp_path / "imatrix", read_gguf(small_model))["blk.0.attn_k.weight"]
    assert entry.counts.tolist() == [len(tokens)]
    assert entry.sums[0] == pytest.approx(np.square(x).sum(axis=0), rel=1e-4)


def test_only_narrow_data_gets_general_text(tmp_path, small_model, short_text, caplog):
    caplog.set_level(logging.INFO, "nbllm")
    (tmp_path / "long.txt").write_text(short_text.read_text() * 40)
    for text, is_mixed in ((tmp_path / "long.txt", False), (short_text, True)):
        nbllm.quantize(small_model, text, tmp_path / "out.gguf")
        assert ("of general text" in caplog.text) == is_mixed
    assert "Rounding with 16," in caplog.text


def test_parts_of_windows_make_up_the_whole():
    windows = Windows.chunks(range(100), None, 10)
    parts = [windows.part(start, start + 4) for start in (0, 4, 8)]
    assert list(map(len, parts)) == [4, 4, 2]
    assert (np.concatenate([part.table for part in parts]) == windows.table).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({UP: np.ones(5)}, "is for another model: its blk.0.ffn_up.weight does not fit"),
        ({"blk.99.ffn_up.weight": np.ones(24)}, "is for another model"),
        ({UP: np.full(24, np.nan)}, "is damaged"),
        ({UP: -np.ones(24)}, "is damaged"),
        ({}, "has no entries"),
        (b"Some text that is no imatrix.", "is not an importance matrix, or it is truncated"),
        (TINY, "this is not an importance matrix"),
    ],
)
def test_a_bad_imatrix_is_refused(tmp_path, small_model, content, message):
    path = content if content == TINY else tmp_path / "imatrix"
    if isinstance(content, dict):
        legacy_imatrix(path, content)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    with pytest.raises(NbllmError, match=message):
        nbllm.quantize(small_model, None, tmp_path / "out.gguf", QuantizeSettings(imatrix=path))
    assert not (tmp_path / "out.gguf").exists()


def test_matrices_that_an_imatrix_lacks_are_counted(tmp_path, caplog):
    imatrix = legacy_imatrix(tmp_path / "imatrix", {UP: np.ones(128)})
    nbllm.quantize(TINY, None, tmp_path / "out.gguf", QuantizeSettings(imatrix=imatrix))
    assert "no entry for 27 of the blocks' matrices" in caplog.text


def test_what_cannot_work_is_refused_before_the_work(tmp_path, short_text, monkeypatch):
    with pytest.raises(NbllmError, match="No data was given"):
        nbllm.quantize(TINY, None, tmp_path / "out.gguf")
    with pytest.raises(NbllmError, match="would overwrite"):
        nbllm.quantize(TINY, short_text, tmp_path / "x", QuantizeSettings(save_imatrix=short_text))
    monkeypatch.setattr("nbllm.quantizing.model.host", type("Host", (), {"available_memory": lambda: 2**20}))
    with pytest.raises(NbllmError, match=r"needs about .* of memory, and 1.0 MiB is free.*--chunks"):
        nbllm.quantize(TINY, short_text, tmp_path / "out.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", [np.nan, 1e7])
def test_a_damaged_weight_is_named(tmp_path, short_text, value):
    marked = {UP: StoredTensor.of(np.full((384, 128), 0.75))}
    content = edited(TINY, model := tmp_path / "model.gguf", tensors=marked).read_bytes()
    model.write_bytes(content.replace(np.float32([0.75] * 2).tobytes(), np.float32([value] * 2).tobytes(), 1))
    with pytest.raises(NbllmError, match=f"{UP} holds a value that is not finite"):
        nbllm.quantize(model, short_text, tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [model]


def test_tensors_that_have_the_type_already_keep_their_bytes(tmp_path, quantized_model, short_text):
    result = nbllm.quantize(quantized_model, short_text, tmp_path / "out.gguf", QuantizeSettings(chunks=1))
    assert stored_bytes(result.output) == stored_bytes(quantized_model)
    assert (result.kl_divergence, result.tensor_types[DType.Q4_K.name] > 0.5) == (0, True)


def test_plain_rounding_is_written_where_it_does_better(tmp_path, monkeypatch):
    def spoilt(task, *_):
        tensors = task.plain.tensors
        return SimpleNamespace(
            model=replace(task.plain, tensors=tensors | {UP: tensors["blk.1.ffn_up.weight"]})
        )

    monkeypatch.setattr("nbllm.quantizing.writing.round_model", spoilt)
    result = nbllm.quantize(
        TINY, LIGHTHOUSE, tmp_path / "out.gguf", QuantizeSettings(type="q4_0", context=128)
    )
    assert result.kl_divergence == result.kl_divergence_plain
    assert result.findings[0].startswith("Plain rounding did better")
