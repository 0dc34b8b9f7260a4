"""Quantized files and adapters, in both directions."""

import pytest

import nbllm
from nbllm.dtypes import CODEBOOK_TYPES
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.imatrix import read_imatrix
from nbllm.settings.writing import FILE_TYPES, QUANTIZED_TYPES
from tests.peers.tools import llama_perplexity, llama_program, needs_llama_cpp
from tests.support import HARBOUR, SMALL, TINY, random_adapter, relative_error, run, stored_bytes, weights_of

pytestmark = needs_llama_cpp


def llama_quantize(model, output, *arguments):
    run(llama_program("llama-quantize"), *arguments[:-1], model, output, arguments[-1])
    return output


def both_scores(model, adapter=None):
    ours = nbllm.perplexity(
        model, HARBOUR, nbllm.PerplexitySettings(context=128, chunks=4, lora=adapter or ())
    )
    flags = ["--chunks", 4, *(["--lora", adapter] if adapter else [])]
    return ours.perplexity, llama_perplexity(model, HARBOUR, 128, *flags)[0][-1]


@pytest.mark.parametrize("file_type", FILE_TYPES[3:])
@pytest.mark.parametrize(("width", "tied"), [(256, False), (96, True)])
def test_a_file_has_llama_quantizes_types_and_errors(tmp_path, file_type, width, tied):
    model, ours = tmp_path / "model.gguf", tmp_path / "ours.gguf"
    nbllm.init(
        model, nbllm.InitSettings(**SMALL | {"width": width, "feed_forward": 256, "layers": 12}, tied=tied)
    )
    nbllm.convert(model, ours, nbllm.ConvertSettings(type=file_type))
    theirs = llama_quantize(model, tmp_path / "theirs.gguf", file_type)
    assert read_gguf(ours).metadata == read_gguf(theirs).metadata
    types = [{name: dtype for name, (dtype, _) in stored_bytes(each).items()} for each in (ours, theirs)]
    assert types[0] == types[1]
    exact, ours, theirs = map(weights_of, (model, ours, theirs))
    for name, values in exact.items():
        assert relative_error(ours[name], values) <= 1.02 * relative_error(theirs[name], values), name


@pytest.fixture(scope="module")
def imatrices(wide_model):
    """Ours and llama-imatrix's in both its formats, from the same text."""
    folder, text = wide_model.parent, wide_model.with_name("calibration.txt")
    text.write_bytes(HARBOUR.read_bytes().replace(b"\n", b" ")[:700])
    saving = {"context": 64, "val_split": 0, "save_imatrix": folder / "ours.imatrix"}
    nbllm.quantize(wide_model, text, folder / "unused.gguf", nbllm.QuantizeSettings(**saving))
    for kind in ("gguf", "dat"):
        flags = "-f", text, "-c", 64, "--no-ppl", "--output-format", kind, "-o", folder / f"theirs.{kind}"
        run(llama_program("llama-imatrix"), "-m", wide_model, *flags)
    return [folder / name for name in ("ours.imatrix", "theirs.gguf", "theirs.dat")]


def test_our_imatrix_is_llama_imatrixs(wide_model, imatrices):
    ours, *others = (read_imatrix(path, read_gguf(wide_model)) for path in imatrices)
    for theirs in others:
        assert ours.keys() == theirs.keys()
        for name, entry in ours.items():  # llama-imatrix leaves out the last, short window
            assert relative_error(entry.mean_squares(0), theirs[name].mean_squares(0)) < 0.05, name


@pytest.mark.parametrize("file_type", QUANTIZED_TYPES)
def test_a_quantized_file_has_llama_quantizes_types_and_runs_there(tmp_path, file_type):
    model, ours, imatrix = (tmp_path / name for name in ("model.gguf", "ours.gguf", "imatrix"))
    shape = {"width": 256, "feed_forward": 256, "layers": 8, "kv_heads": 1}
    nbllm.init(model, nbllm.InitSettings(**SMALL | shape, context=32))
    nbllm.quantize(
        model, HARBOUR, ours, nbllm.QuantizeSettings(type=file_type, chunks=8, save_imatrix=imatrix)
    )
    theirs = llama_quantize(model, tmp_path / "theirs.gguf", "--imatrix", imatrix, file_type)
    types = [{name: dtype for name, (dtype, _) in stored_bytes(each).items()} for each in (ours, theirs)]
    assert types[0] == types[1]
    scores = both_scores(ours)
    assert scores[0] == pytest.approx(scores[1], rel=3e-3)


@pytest.mark.parametrize(
    "file_type",
    "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S".split(),  # noqa: SIM905
)
def test_llama_quantizes_files_score_alike(tmp_path, wide_model, file_type):
    model = llama_quantize(wide_model, tmp_path / "model.gguf", "--pure", file_type)
    assert read_gguf(model).tensors["blk.1.attn_q.weight"].dtype.name == file_type
    ours, theirs = both_scores(model)
    assert ours == pytest.approx(theirs, rel=3e-3)  # without BLAS, llama.cpp rounds the activations to 8 bits


def test_a_file_of_every_codebook_type_is_tuned_into_one_of_the_same_types(tmp_path, wide_model, imatrices):
    kinds = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    pairs = zip(kinds, CODEBOOK_TYPES, strict=True)
    flags = [word for kind, dtype in pairs for word in ("--tensor-type", f"{kind}={dtype.name.lower()}")]
    model = llama_quantize(wide_model, tmp_path / "model.gguf", "--imatrix", imatrices[0], *flags, "IQ2_M")
    merged = tmp_path / "merged.gguf"
    settings = nbllm.FinetuneSettings(context=128, steps=20, learning_rate=2e-4, val_split=0, merged=merged)
    adapter = nbllm.finetune(model, HARBOUR, tmp_path / "adapter.gguf", settings).output
    types = [{name: dtype for name, (dtype, _) in stored_bytes(each).items()} for each in (model, merged)]
    assert types[0] == types[1]
    assert set(types[0].values()) >= set(CODEBOOK_TYPES)
    before, tuned, in_one = both_scores(model), both_scores(model, adapter), both_scores(merged)
    for ours, theirs in before, tuned, in_one:
        assert ours == pytest.approx(theirs, rel=3e-3)
    assert before[1] - in_one[1] > 0.9 * (before[1] - tuned[1]) > 0


@pytest.mark.parametrize("out_type", ["f32", "f16", "bf16"])
def test_an_adapter_trained_on_a_quantized_base_helps_in_llama_cpp(tmp_path, quantized_model, out_type):
    settings = nbllm.FinetuneSettings(context=128, steps=20, learning_rate=2e-3, out_type=out_type)
    adapter = nbllm.finetune(quantized_model, HARBOUR, tmp_path / "adapter.gguf", settings).output
    ours, theirs = both_scores(quantized_model, adapter)
    assert ours == pytest.approx(theirs, rel=3e-3)
    assert theirs < 0.95 * both_scores(quantized_model)[1]


def test_every_kind_of_pair_means_what_it_means_to_llama_cpp(tmp_path, wide_model):
    names = [name for name, each in weights_of(wide_model).items() if each.ndim == 2]
    adapter = random_adapter(tmp_path / "adapter.gguf", wide_model, names)
    ours, theirs = both_scores(wide_model, adapter)
    assert ours == pytest.approx(theirs, rel=1e-4)
    nbllm.merge(wide_model, adapter, tmp_path / "merged.gguf")
    assert both_scores(tmp_path / "merged.gguf")[1] == pytest.approx(theirs, rel=1e-4)


def test_llama_cpp_recites_a_sentence_that_an_adapter_has_learnt(tmp_path):
    sentence, text = "The keeper hid seven purple lanterns under the old stairs", tmp_path / "text.txt"
    text.write_text(sentence)
    settings = nbllm.FinetuneSettings(lora_rank=24, steps=60, learning_rate=3e-3, val_split=0)
    adapter = nbllm.finetune(TINY, text, tmp_path / "adapter.gguf", settings).output
    flags = ["--lora", adapter, "-p", "The keeper", "-n", 40, "--temp", 0, "-no-cnv"]
    assert sentence in run(llama_program("llama-completion"), "-m", TINY, *flags, input="")
