"""A new method is one module and one row of the table. This module is SimPO (Meng and others, 2024)."""

import functools
import math

import numpy as np
import pytest

import nbllm
from nbllm.methods.preferences import Preference
from nbllm.settings.training import METHODS
from tests.support import PAIRS, TINY, logged

MARGIN = 0.5


class SimPo(Preference):
    """−log σ(β · (the chosen reply's mean log-likelihood − the rejected one's) − γ)."""

    has_reference = False
    default_beta = 2.0
    full_rate_share = 1.0

    def terms(self, now, rewards, is_rejected):
        margins = self.beta * (now.means[0::2] - now.means[1::2]) - MARGIN
        slopes = self.beta / (1 + np.exp(margins))
        return np.logaddexp(0, -margins), np.column_stack([-slopes, slopes]).ravel() / now.tokens


@pytest.fixture
def simpo(tune, monkeypatch):
    monkeypatch.setitem(METHODS, "simpo", f"{__name__}:SimPo")
    return functools.partial(tune, TINY, objective="simpo", context=None)


def test_its_first_loss_is_the_papers(simpo, tmp_path):
    pair = {"prompt": "The keeper", "chosen": " climbed the stairs", "rejected": " ate a blue lamp"}
    simpo([pair], steps=1, val_split=0)

    def mean_loss(reply):
        return math.log(nbllm.perplexity(TINY, [{"prompt": pair["prompt"], "completion": reply}]).perplexity)

    margin = 2.0 * (mean_loss(pair["rejected"]) - mean_loss(pair["chosen"])) - MARGIN
    assert logged(tmp_path / "log.jsonl", "loss") == pytest.approx([math.log1p(math.exp(-margin))], rel=1e-4)


def test_its_held_out_measure_is_in_the_summary_and_the_report(simpo, tmp_path):
    result = simpo(PAIRS, steps=20, learning_rate=1e-3, val_split=0.2, report=tmp_path / "run.html")
    ranking = result.preferences
    assert (result.objective, result.verdict) == ("simpo", "better")
    assert ranking.accuracy == logged(tmp_path / "log.jsonl", "val_ranked")[-1] > ranking.accuracy_before
    finding = f"Pairs ranked rightly: {ranking.accuracy_before:.1%} before, {ranking.accuracy:.1%} after"
    assert result.summary.verdict_reason.startswith(finding)
    page = (tmp_path / "run.html").read_text("utf-8")
    assert finding in page
    assert "Held-out pairs ranked rightly, %" in page
