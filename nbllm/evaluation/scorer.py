"""One model's pass over some windows. It is planned when it is made, and holds memory only while it runs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from nbllm import cluster
from nbllm.datasets.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.budget import Budget, start
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.preparation import micro_batches
from nbllm.evaluation.profile import profile_of
from nbllm.evaluation.scores import OnProgress, Phase
from nbllm.evaluation.scoring import SCORE, Scored, score_windows
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.blocks import Head
from nbllm.models.network import Network
from nbllm.runtime.program import Program, Timing
from nbllm.settings import MachineSettings, RunSettings
from nbllm.text.batches import Batch

#: The logits exist for so many rows at a time.
HEAD_ROWS = 128
OWN, REFERENCE = "own", "reference"


class Scoring:
    """The workload of a job that only scores. Each head that is added has a graph of its own."""

    def __init__(self, network: Network) -> None:
        self.network, self.weights, self.graphs = network, network.weights, {SCORE: network.graph}
        self.on_host, self.at_head = list[Tensor](), [network.losses]
        network.hidden.role = Role.RESULT
        self.heads: dict[str, tuple[Tensor, Tensor]] = {}

    def add_head(self, name: str, head: Head) -> None:
        shape = min(HEAD_ROWS, self.network.rows), head.weight.shape[1]
        hidden, self.graphs[name] = Tensor("hidden", shape, role=Role.INPUT), Graph()
        logits = head.logits(self.graphs[name], hidden)
        self.heads[name], logits.role = (hidden, logits), Role.RESULT
        self.at_head.append(logits)


class Predictions:
    """What a model has just made of one batch, for each scored token."""

    def __init__(self, work: Scoring, program: Program, batch: Batch) -> None:
        self._work, self._program = work, program
        self.targets = batch.targets[: batch.count]
        self.hidden = program.read(work.network.hidden)[: batch.count]

    def log_probabilities(self, head: str = OWN, hidden: Array | None = None) -> Iterator[Array]:
        (given, logits), hidden = self._work.heads[head], self.hidden if hidden is None else hidden
        for first in range(0, len(hidden), given.shape[0]):
            rows = hidden[first : first + given.shape[0]]
            self._program.write(given, np.pad(rows, [(0, given.shape[0] - len(rows)), (0, 0)]))
            self._program.run(head)
            for row in self._program.read(logits)[: len(rows)]:
                shifted = row - row.max()
                yield shifted - np.log(np.exp(shifted).sum())


class Scorer:
    def __init__(
        self,
        candidate: Candidate,
        windows: Windows,
        context: int,
        settings: MachineSettings,
        with_logits: bool = False,
        reference: "Scorer | None" = None,
    ) -> None:
        """A `reference` lends its head, so that its predictions can be had again from its hidden states."""

        def work(size: int) -> Scoring:
            scoring = Scoring(Network(candidate.file, size * windows.longest, candidate.tuning, context))
            if with_logits:
                scoring.add_head(OWN, scoring.network.head)
            if reference:
                theirs = reference.network
                scoring.weights.borrow("output_of_reference.weight", theirs.head.weight, theirs.weights)
                scoring.add_head(REFERENCE, theirs.head)
            return scoring

        budget, self._windows = Budget(settings), windows
        choice = budget.choose(
            map(work, micro_batches(settings, windows.longest, -(-len(windows) // cluster.current().size)))
        )
        self._choice = budget.checked(choice, lambda: "Lower -c or -b, or use a smaller quantization.")
        self._is_profiled = isinstance(settings, RunSettings) and settings.profile
        self.candidate, self.network = candidate, choice.work.network

    def run(
        self,
        on_progress: OnProgress | None,
        on_predictions: Callable[[Predictions], Array | None] | None = None,
        phase: Phase = "score",
    ) -> Scored:
        timings = list[Timing]() if self._is_profiled else None
        program = start(self._choice, phase != "score", timings)

        def on_batch(batch: Batch) -> Array | None:
            return on_predictions(Predictions(self._choice.work, program, batch)) if on_predictions else None

        on_progress = cluster.current().cancellable(on_progress)
        scored = score_windows(self.network, program, self._windows, phase, on_progress, on_batch=on_batch)
        return replace(scored, profile=profile_of(timings, self._windows))
