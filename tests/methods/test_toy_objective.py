"""An objective can write with the weights that it trains."""

import itertools

import numpy as np

import nbllm
from nbllm.inference.decoder import Decoder
from nbllm.inference.generator import Generator
from nbllm.inference.sampling import Sampler
from nbllm.methods.supervised import Supervised
from nbllm.settings.training import METHODS
from nbllm.text.batches import Batch, Segment
from nbllm.training.objective import Objective
from tests.support import TINY, logged

PROMPT, WRITTEN = [5, 6], 12


class Confidence(Objective):
    """Raises the likelihood p of the model's own greedy text: the loss is the mean of 1 − p."""

    texts = []  # noqa: RUF012

    def build(self, cross_entropy):
        self.decoder = Decoder(cross_entropy.body.weights, len(PROMPT) + WRITTEN, len(PROMPT))
        self.graphs |= self.decoder.graphs
        return cross_entropy

    def batches(self, done, runner):
        greedy = Sampler(nbllm.GenerateSettings(temperature=0))
        continuation = Generator(self.decoder, runner.program).continuation(PROMPT, greedy)
        tokens = np.int32([*PROMPT, *itertools.islice(continuation, WRITTEN)])
        yield Batch([Segment(tokens, np.arange(1, len(tokens)) >= len(PROMPT))], runner.rows)

    def weights(self, done, batch, runner):
        losses, are_top_choices = runner.score(batch)
        assert are_top_choices.all()  # so it wrote with the weights as they are now
        self.texts.append(batch.targets[: batch.count].tolist())
        self.likelihoods = np.exp(-losses)
        return self.likelihoods / WRITTEN

    def loss(self, score):
        return 1 - self.likelihoods.mean()


class SelfConfidence(Supervised):
    def objective(self):
        return Confidence(self.data, self.settings)


def test_it_generates_from_the_live_weights_and_trains_on_that(tune, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "confidence", f"{__name__}:SelfConfidence")
    result = tune(TINY, objective="confidence", learning_rate=1e-3, steps=20)
    losses = logged(tmp_path / "log.jsonl", "loss")
    assert losses[0] > 0.5 > 0.05 > losses[-1] > 0
    assert Confidence.texts[0] != Confidence.texts[-1]
    assert result.tokens_trained == 20 * WRITTEN
