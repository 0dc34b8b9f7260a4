"""Each model meets the held-out data once."""

import math
import sys
from pathlib import Path

import pytest

import nbllm
from nbllm.inference import scoring
from tests.support import PAIRS, ROOT


@pytest.fixture
def held_out_passes(monkeypatch):
    """The names of the model and adapters in each pass over the held-out data, whatever code makes it."""
    passes = []
    score_windows = scoring.score_windows

    def counting(token_losses, program, windows, phase, *more, **options):
        weights = token_losses.body.weights
        if phase != "general":
            files = [weights.model, *(each.file for each in weights.tuning.adapters)]
            passes.append(
                "in training" if weights.tuning.trained else [Path(each.name).name for each in files]
            )
        return score_windows(token_losses, program, windows, phase, *more, **options)

    for name, module in list(sys.modules.items()):
        if name.startswith("nbllm") and vars(module).get("score_windows") is score_windows:
            monkeypatch.setattr(module, "score_windows", counting)
    return passes


@pytest.mark.parametrize("data", [ROOT / "data/messages-train.csv", PAIRS], ids=["replies", "pairs"])
def test_a_merged_run_with_a_report_scores_the_base_the_adapter_and_the_file_once_each(
    tune, quantized_model, tmp_path, monkeypatch, request, data
):
    monkeypatch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 2)
    monkeypatch.setattr("nbllm.quantizing.calibration.MERGING_PROMPTS", 2)
    monkeypatch.setattr("nbllm.quantizing.calibration.ROUNDING_TOKENS", 512)
    # So that only one file is made.
    monkeypatch.setattr("nbllm.quantizing.kept.LEAST_GAIN_KEPT", -math.inf)
    assert nbllm.finetune  # this imports the modules whose passes are counted
    passes = request.getfixturevalue("held_out_passes")
    outputs = {"merged": tmp_path / "merged.gguf", "report": tmp_path / "run.html"}
    result = tune(quantized_model, data, context=None, steps=2, eval_every=0, **outputs)
    assert passes == [
        "in training",
        "in training",
        ["merged.gguf"],
    ]  # before the first step, and after the last
    assert any("merged.gguf" in finding and "before rounding" in finding for finding in result.findings)
    assert outputs["report"].exists()
