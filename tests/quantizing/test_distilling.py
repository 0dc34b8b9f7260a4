"""quantize --steps and merge --steps."""

import json
import logging
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import nbllm
from nbllm import MergeSettings, NbllmError, QuantizeSettings
from nbllm.formats.gguf_reader import read_gguf
from nbllm.methods.distillation import Distillation
from nbllm.quantizing import model as rounding
from nbllm_cli.main import main
from tests.models.zoo import ZOO, random_gguf
from tests.support import HARBOUR, LIGHTHOUSE, TINY, logged, stored_bytes, tensor_bytes
from tests.training.test_teacher import cancel_at

ROUND = QuantizeSettings(type="q4_0", context=64, val_file=HARBOUR, chunks=2)
DISTIL = replace(ROUND, steps=60, learning_rate=2e-3)


@pytest.fixture(autouse=True, scope="module")
def little_general_text():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 4)
        patch.setattr("nbllm.quantizing.calibration.MIXED_PROMPTS", 4)
        yield


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The result of rounding alone, and that of distilling too."""
    folder = tmp_path_factory.mktemp("distilled")
    return [nbllm.quantize(TINY, LIGHTHOUSE, folder / str(x.steps), x) for x in (ROUND, DISTIL)]


def codes(path):
    """The quantized tensors with every float16 scale made zero."""
    quantized = ((name, x) for name, x in read_gguf(Path(path)).tensors.items() if x.dtype in SCALE_FIELDS)
    zeroed = {}
    for name, tensor in quantized:
        fields, rows = SCALE_FIELDS[tensor.dtype], tensor.load()
        zeroed[name] = fields.rescaled(
            rows, np.zeros(rows.size // fields.block_bytes * fields.per_block)
        ).tobytes()
    return zeroed


def assert_is_what_was_trained(result):
    """The check reads the file, by another path than the one that trained it."""
    assert result.kl_divergence == pytest.approx(result.distillation.kl_divergence, rel=2e-3, abs=1e-7)


def test_it_improves_on_rounding_and_changes_only_scales_and_norms(both):
    rounded, distilled = both
    assert rounded.distillation is None
    assert distilled.distillation.kl_divergence_before == pytest.approx(rounded.kl_divergence, rel=1e-3)
    assert_is_what_was_trained(distilled)
    assert distilled.kl_divergence < 0.95 * rounded.kl_divergence
    assert distilled.findings[0].startswith("Distilled for 60 steps. Held-out KL divergence: ")
    assert (distilled.size_bytes, codes(distilled.output)) == (rounded.size_bytes, codes(rounded.output))
    ours, theirs = stored_bytes(distilled.output), stored_bytes(rounded.output)
    assert [name for name in ours if ours[name] == theirs[name]] == ["token_embd.weight"]
    assert sorted(path.name for path in Path(rounded.output).parent.iterdir()) == ["0", "60"]


def test_it_is_never_worse_than_rounding_alone(tmp_path, both):
    result = nbllm.quantize(TINY, LIGHTHOUSE, tmp_path / "x", replace(DISTIL, steps=3, learning_rate=0.3))
    assert Path(result.output).read_bytes() == Path(both[0].output).read_bytes()
    assert (result.distillation.best_step, result.findings[0][:20]) == (0, "No step did better t")
    with pytest.raises(NbllmError, match=r"not finite.*y has the best weights, those of step 0.*\(-lr\)\."):
        nbllm.quantize(TINY, LIGHTHOUSE, tmp_path / "y", replace(DISTIL, learning_rate=1e30))
    assert (tmp_path / "y").read_bytes() == Path(both[0].output).read_bytes()


@pytest.mark.parametrize(("phase", "done"), [("teacher", 1), ("train", 11)])
def test_it_resumes_to_the_same_bytes_without_rounding_again(tmp_path, both, monkeypatch, phase, done):
    job = TINY, LIGHTHOUSE, tmp_path / "x"
    with pytest.raises(nbllm.Cancel, match="run the same command with --resume"):
        nbllm.quantize(*job, DISTIL, on_progress=cancel_at(phase, done))
    assert not (tmp_path / "x").exists()
    if phase == "train":
        with pytest.raises(NbllmError, match="holds an unfinished run, at step 11"):
            nbllm.quantize(*job, DISTIL)
        with pytest.raises(NbllmError, match="the type or a flag of the rounding differs"):
            nbllm.quantize(*job, replace(DISTIL, resume=True, type="q4_1"))
    monkeypatch.delattr(rounding.Quantizer, "with_data")
    nbllm.quantize(*job, replace(DISTIL, resume=True))
    assert (tmp_path / "x").read_bytes() == Path(both[1].output).read_bytes()
    assert list(tmp_path.iterdir()) == [tmp_path / "x"]


def test_a_damaged_rounding_is_done_again(tmp_path, both, caplog):
    job = TINY, LIGHTHOUSE, tmp_path / "x", replace(DISTIL, resume=True)
    with pytest.raises(nbllm.Cancel):
        nbllm.quantize(*job, on_progress=cancel_at("train", 2))
    cache = tmp_path / "x.checkpoints" / "rounded.cache"
    cache.write_bytes(cache.read_bytes()[:-5000])
    nbllm.quantize(*job)
    assert "The model is rounded again." in caplog.text
    assert (tmp_path / "x").read_bytes() == Path(both[1].output).read_bytes()


def test_the_first_steps_are_on_windows_that_the_rounding_has_not_seen(tmp_path, monkeypatch):
    fitted, trained, drawn, weights = set(), set(), rounding.drawn_batches, Distillation.weights

    def noting(seen, batch):
        seen.update(segment.tokens.tobytes() for segment in batch.segments)
        return batch

    monkeypatch.setattr(rounding.RoundingData, "is_narrow", False)
    monkeypatch.setattr(rounding, "drawn_batches", lambda *x: (noting(fitted, each) for each in drawn(*x)))
    monkeypatch.setattr(
        Distillation, "weights", lambda self, done, x, run: weights(self, done, noting(trained, x), run)
    )
    nbllm.quantize(TINY, LIGHTHOUSE, tmp_path / "x", replace(DISTIL, steps=30, chunks=25, seed=5))
    assert (len(fitted), len(trained), fitted & trained) == (25, 30, set())


@pytest.mark.parametrize("file_type", ["q2_k", "q3_k_m", "q4_k_m", "iq4_xs"])
def test_a_k_quant_with_its_default_rate(tmp_path, wide_model, file_type):
    settings = replace(ROUND, type=file_type, steps=20, batch_size=128, micro_batch_size=64, recompute=True)
    result = nbllm.quantize(wide_model, LIGHTHOUSE, tmp_path / "x", settings)
    assert_is_what_was_trained(result)
    assert result.distillation.kl_divergence < result.distillation.kl_divergence_before


@pytest.mark.parametrize("name", ZOO)
def test_every_architecture(tmp_path, short_text, name):
    model = random_gguf(tmp_path / "model.gguf", name, width=32)
    settings = QuantizeSettings(
        type="q4_0", context=16, chunks=1, steps=3, val_split=0.1, log=tmp_path / "log"
    )
    assert_is_what_was_trained(nbllm.quantize(model, short_text, tmp_path / "x", settings))
    assert min(logged(tmp_path / "log", "grad_norm")) > 0


def test_max_time_counts_the_rounding_too(tmp_path, caplog):
    caplog.set_level(logging.INFO, "nbllm")
    result = nbllm.quantize(TINY, LIGHTHOUSE, tmp_path / "x", replace(DISTIL, steps=10**6, max_time=1e-3))
    assert "--max-time left room for 1 of the 1000000 steps." in caplog.text
    assert_is_what_was_trained(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_memory": 2**20}, "This run needs at least .* Without --steps, the model is only rounded"),
        ({"val_file": None, "val_split": 0}, "steps needs held-out data"),
        ({"type": "f16"}, "steps trains the layers that are rounded to a quantized type, and none is"),
        ({"steps": 0}, "learning_rate needs --steps"),
        ({"steps": 0, "learning_rate": None, "max_time": "1h"}, "max_time needs --steps"),
    ],
)
def test_what_cannot_run_is_refused_before_the_rounding(tmp_path, monkeypatch, changes, message):
    monkeypatch.delattr(rounding.Quantizer, "with_data")
    with pytest.raises(NbllmError, match=message):
        nbllm.quantize(TINY, LIGHTHOUSE, tmp_path / "x", replace(DISTIL, **changes))
    assert not list(tmp_path.iterdir())


def test_a_merge_learns_from_the_base_with_its_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nbllm.convert(TINY, "base.gguf", nbllm.ConvertSettings(type="q4_0"))
    nbllm.finetune("base.gguf", LIGHTHOUSE, "lora.gguf", nbllm.FinetuneSettings(context=64, steps=20))
    data = shlex.join(["-f", str(LIGHTHOUSE), "--val-file", str(HARBOUR)])
    line = (
        f"merge -m base.gguf --lora lora.gguf {data} -c 64 --chunks 2 --steps 30 -lr 2e-3 -o one.gguf --json"
    )
    result = json.loads(CliRunner().invoke(main, shlex.split(line), catch_exceptions=False).stdout)
    settings = nbllm.PerplexitySettings(context=64, stride=64, lora="lora.gguf", compare="one.gguf")
    measured = nbllm.perplexity("base.gguf", HARBOUR, settings).comparisons[0].kl_divergence
    assert result["distillation"]["kl_divergence"] == pytest.approx(measured, rel=1e-3)
    assert measured < 0.95 * result["distillation"]["kl_divergence_before"]
    assert result["size_bytes"] == Path("one.gguf").stat().st_size
    assert tensor_bytes("one.gguf") == tensor_bytes("base.gguf")
    with pytest.raises(NbllmError, match="steps needs data to train on"):
        nbllm.merge("base.gguf", "lora.gguf", "two.gguf", MergeSettings(type="same", steps=3))
