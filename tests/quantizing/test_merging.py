"""One file of the base's size that keeps the tuning."""

import math
import shlex
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import nbllm
from nbllm import MergeSettings, NbllmError
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from nbllm_cli.main import main
from tests.support import (
    HARBOUR,
    LIGHTHOUSE,
    ROOT,
    TINY,
    edited,
    metadata_of,
    random_adapter,
    size_without_history,
    stored_bytes,
    tensor_bytes,
)

TRAIN, TEST = (ROOT / "data" / f"messages-{part}.csv" for part in ("train", "test"))
TUNE = nbllm.FinetuneSettings(context=128, epochs=1, learning_rate=3e-4, val_file=HARBOUR)


@pytest.fixture
def never_dithering(monkeypatch):
    monkeypatch.setattr("nbllm.jobs.merge.dithering_for", lambda *_: None)


def loss(model, lora=()):
    settings = nbllm.PerplexitySettings(context=128, stride=128, lora=lora)
    return math.log(nbllm.perplexity(model, HARBOUR, settings).perplexity)


def types(path):
    return {name: dtype for name, (dtype, _) in stored_bytes(path).items()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("merging") / "base.gguf"
    nbllm.convert(TINY, path, nbllm.ConvertSettings(type="q4_0"))
    return path


@pytest.fixture(scope="module")
def tuned(base):
    return nbllm.finetune(
        base, LIGHTHOUSE, base.with_stem("adapter"), replace(TUNE, merged=base.with_stem("one"))
    )


def test_a_runs_merged_file_keeps_the_gain_and_the_size(base, tuned):
    before, adapted, merged = loss(base), loss(base, tuned.output), loss(tuned.merged)
    assert tuned.merged_gain_kept == pytest.approx((before - merged) / (before - adapted), abs=1e-3)
    assert tuned.merged_gain_kept > 0.9
    assert types(tuned.merged) == types(base)
    assert tensor_bytes(tuned.merged) == tensor_bytes(base)
    assert metadata_of(tuned.merged, "nbllm.merged_adapters") == read_gguf(base).metadata
    assert stored_bytes(tuned.merged)["token_embd.weight"] == stored_bytes(base)["token_embd.weight"]


def test_merge_with_the_runs_data_writes_the_same_file(tmp_path, base, tuned):
    settings = MergeSettings(context=128, val_file=HARBOUR)
    result = nbllm.merge(base, tuned.output, tmp_path / "out.gguf", settings, text=LIGHTHOUSE)
    assert Path(result.output).read_bytes() == Path(tuned.merged).read_bytes()
    assert (result.type, result.gain_kept, result.answers) == ("q4_0", tuned.merged_gain_kept, None)


def test_a_merge_that_loses_the_tuning_says_so_first_with_a_command_that_keeps_it(
    tmp_path, base, tuned, never_dithering
):
    words = ["merge", "-m", base, "--lora", tuned.output, "--type", "same", "-o", tmp_path / "my file.gguf"]
    first, *_, last = CliRunner().invoke(main, list(map(str, words))).output.splitlines()
    assert first.startswith("Warning: The file loses most of the tuning")
    assert "KiB, as 86% Q4_0 and 14% Q8_0." in last
    gain = loss(base) - loss(base, tuned.output)
    assert loss(tmp_path / "my file.gguf") > loss(base) - 0.5 * gain
    command = shlex.split(first.partition(": nbllm ")[2].replace("DATA", shlex.quote(str(LIGHTHOUSE))))
    assert "Warning" not in CliRunner().invoke(main, command).output
    assert loss(tmp_path / "my file.gguf") < loss(base) - 0.9 * gain


def test_the_check_notices_a_loss_of_tuning(tmp_path, base, tuned, monkeypatch, caplog, never_dithering):
    monkeypatch.setattr("nbllm.quantizing.layers.Quantizer.with_data", lambda *_: None)
    settings = MergeSettings(context=64, val_file=HARBOUR)
    result = nbllm.merge(base, tuned.output, tmp_path / "out.gguf", settings, text=LIGHTHOUSE)
    assert result.gain_kept < 0.5
    assert result.loses_tuning
    before = Path(result.output).read_bytes()
    again = nbllm.merge(base, tuned.output, result.output, replace(settings, chunks=1), text=LIGHTHOUSE)
    assert again.output == str(tmp_path / "out-worse.gguf")
    assert again.findings[0].startswith(f"{again.output} keeps")
    assert Path(result.output).read_bytes() == before
    assert "loses most of the tuning. To keep the tuning, in a larger file, run: nbllm merge" in caplog.text


def test_an_adapter_that_does_not_help_has_no_gain_to_keep(tmp_path, base, short_text):
    adapter = random_adapter(tmp_path / "a.gguf", base, ["blk.0.ffn_up.weight"], spread=0.3)
    result = nbllm.merge(
        base, adapter, tmp_path / "out.gguf", MergeSettings(val_file=HARBOUR), text=short_text
    )
    assert result.gain_kept is None
    assert "no gain to keep" in result.findings[0]


def test_right_answers_are_those_of_evaluate(tmp_path, base):
    common = {"chat_template": "chatml", "system_prompt": "Route."}
    settings = replace(TUNE, **common, epochs=8, learning_rate=4e-3, val_file=TEST, modelfile=tmp_path / "M")
    run = nbllm.finetune(base, TRAIN, tmp_path / "adapter.gguf", replace(settings, general_check=False))
    scores = [nbllm.evaluate(run.merged, TEST, nbllm.EvaluateSettings(system_prompt="Route.")).score]
    assert (run.merged_answers.exact, run.merged_answers.count) == (scores[0], 40)
    assert run.merged_answers.exact_unrounded == run.answers.exact > 0.1
    assert types(run.merged) == types(base)
    # The adapter holds the template and the system prompt, so its data is read as it was in training.
    merging = MergeSettings(context=128, val_file=TEST)
    assert nbllm.merge(base, run.output, tmp_path / "x", merging, text=TRAIN).answers == run.merged_answers


@pytest.mark.parametrize("file_type", ["f16", "q5_k_m"])
def test_a_type_is_that_of_the_whole_file(tmp_path, quantized_model, file_type):
    adapter = random_adapter(tmp_path / "a.gguf", quantized_model, ["blk.0.ffn_up.weight"])
    result = nbllm.merge(quantized_model, adapter, tmp_path / "out.gguf", MergeSettings(type=file_type))
    converted = nbllm.convert(quantized_model, tmp_path / "x", nbllm.ConvertSettings(type=file_type))
    assert types(result.output) == types(converted.output)
    assert metadata_of(tmp_path / "out.gguf", "nbllm.merged_adapters") == metadata_of(tmp_path / "x")


def test_mxfp4_is_written_back_by_error_feedback(tmp_path, short_text, never_dithering):
    name = "blk.0.ffn_up.weight"
    model = edited(
        TINY, tmp_path / "model.gguf", tensors={name: read_gguf(TINY).tensors[name].as_type(DType.MXFP4)}
    )
    adapter = random_adapter(tmp_path / "a.gguf", model, [name])
    result = nbllm.merge(model, adapter, tmp_path / "out.gguf", text=short_text)
    assert (result.rounding, types(result.output)) == ("error feedback", types(model))
    assert loss(result.output) == pytest.approx(loss(model, adapter), abs=0.02)


def test_a_quantized_out_type_is_rounded_with_the_runs_data(tmp_path, base):
    settings = replace(TUNE, full=True, out_type="q4_0", learning_rate=1e-4)
    result = nbllm.finetune(base, LIGHTHOUSE, tmp_path / "out.gguf", settings)
    assert result.merged_gain_kept > 0.9
    assert result.val_loss_after == pytest.approx(loss(result.output), abs=1e-4)
    assert [x.name for x in tmp_path.iterdir()] == ["out.gguf"]
    assert size_without_history(tmp_path / "out.gguf") == pytest.approx(base.stat().st_size + 33, abs=32)
    assert len(nbllm.info(tmp_path / "out.gguf").history) == 1


def test_stopping_the_rounding_loses_no_training(tmp_path, base, caplog):
    def stop(progress):
        if progress.phase == "round":
            raise nbllm.Cancel

    settings = replace(TUNE, full=True, steps=2)
    nbllm.finetune(
        base, LIGHTHOUSE, tmp_path / "out.gguf", replace(settings, out_type="q4_0"), on_progress=stop
    )
    (kept,) = tmp_path.glob("out.gguf.checkpoints/unrounded.gguf")
    assert str(kept) in caplog.text
    assert stored_bytes(kept) == stored_bytes(
        nbllm.finetune(base, LIGHTHOUSE, tmp_path / "x", replace(settings, out_type="f32")).output
    )
    merging = replace(TUNE, steps=2, merged=tmp_path / "one.gguf")
    result = nbllm.finetune(base, LIGHTHOUSE, tmp_path / "adapter.gguf", merging, on_progress=stop)
    assert (Path(result.output).exists(), result.merged, merging.merged.exists()) == (True, None, False)


def test_merged_needs_an_adapter_and_a_name_of_its_own(tmp_path, base):
    with pytest.raises(NbllmError, match="needs an adapter"):
        nbllm.finetune(TINY, LIGHTHOUSE, tmp_path / "x", replace(TUNE, merged=tmp_path / "y"))
    for taken in (base, tmp_path / "x"):
        with pytest.raises(NbllmError, match="would overwrite"):
            nbllm.finetune(base, LIGHTHOUSE, tmp_path / "x", replace(TUNE, merged=taken))


@pytest.fixture
def plan(tmp_path, base, steady_process):
    return lambda **changes: nbllm.plan_finetune(base, LIGHTHOUSE, tmp_path / "x", replace(TUNE, **changes))


def test_a_plan_covers_what_the_rounding_allocates(tmp_path, base, tuned, plan, never_dithering):
    planned = plan(merged=tmp_path / "one.gguf").planned_memory_mib * 2**20
    assert planned > 2 * plan().planned_memory_mib * 2**20
    peaks = []

    def watch(progress):
        if progress.phase == "round":
            peaks.append(tracemalloc.get_traced_memory()[1])

    settings = MergeSettings(context=128, val_file=HARBOUR)
    nbllm.merge(base, tuned.output, tmp_path / "first.gguf", settings, text=LIGHTHOUSE)  # loads the kernels
    tracemalloc.start()
    try:
        nbllm.merge(base, tuned.output, tmp_path / "one.gguf", settings, text=LIGHTHOUSE, on_progress=watch)
    finally:
        tracemalloc.stop()
    assert planned == pytest.approx(max(peaks), rel=0.25)


@pytest.mark.parametrize("is_stated", [True, False])
def test_too_little_memory_to_quantize_is_found_before_training(tmp_path, base, plan, monkeypatch, is_stated):
    whole = {"full": True, "last_layers": 1, "optimizer": "sgd"}
    limit = math.ceil(plan(**whole).planned_memory_mib * 2**20)
    if not is_stated:
        monkeypatch.setattr("nbllm.host.available_memory", lambda: limit)
        assert not plan(**whole, out_type="q4_0").fits
    settings = replace(TUNE, **whole, out_type="q4_0", max_memory=limit if is_stated else None)
    cause = "--max-memory is" if is_stated else "it can have"
    with pytest.raises(NbllmError, match=rf"one file needs about .* {cause} .*nbllm quantize .*--chunks"):
        nbllm.finetune(base, LIGHTHOUSE, tmp_path / "x", settings)
    assert not list(tmp_path.iterdir())


def test_a_merge_without_the_memory_for_error_feedback_is_shaped(tmp_path, base, plan):
    limit = math.ceil(plan().planned_memory_mib * 2**20)
    settings = replace(TUNE, steps=20, learning_rate=1e-2, merged=tmp_path / "one.gguf", max_memory=limit)
    result = nbllm.finetune(base, LIGHTHOUSE, tmp_path / "x.gguf", settings)
    assert result.merged_rounding == "noise shaping"
    assert result.planned_memory_mib * 2**20 <= limit
    assert types(result.merged) == types(base)
