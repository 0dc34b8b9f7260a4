"""Distillation: the mean KL divergence from a teacher over a step's targets."""

from nbllm.evaluation.scoring import TokenLosses
from nbllm.evaluation.teacher import Divergences, TaughtLosses
from nbllm.training.objectives.cross_entropy import CrossEntropy


class Distillation(CrossEntropy):
    def build(self, cross_entropy: TokenLosses) -> TokenLosses:
        assert self.data.teacher
        return TaughtLosses(cross_entropy.body, self.data.teacher)

    def held_out(self, cross_entropy: TokenLosses) -> TokenLosses:
        assert self.data.teacher
        return Divergences(cross_entropy.body, self.data.teacher)
