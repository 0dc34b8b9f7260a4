"""A forward graph as it is being built, and the layers that hold weights."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.formats.model_file import EMBEDDING, HEAD, POSITIONS, ROUTER, SHARED_GATE
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph import experts, ops
from nbllm.graph.extent import Rows, ScoredRows
from nbllm.graph.graph import Graph, Node, Op
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.hyperparameters import EPSILON, RMS_EPSILON, Hyperparameters
from nbllm.models.parametrization import Frozen, NegativeExponential
from nbllm.models.weights import Weights


@dataclass(frozen=True)
class Head:
    """The output head, which turns a hidden state into logits."""

    layer: Frozen
    #: The soft cap on the logits, or zero for none.
    cap: float

    @property
    def weight(self) -> Tensor:
        return self.layer.weight

    def logits(self, graph: Graph, x: Tensor) -> Tensor:
        """Computes logits. They take 4 bytes for each token of the vocabulary, so x should have few rows."""
        y = self.layer.apply(graph, ops.Linear(), x)
        if not self.cap:
            return y
        return graph.apply(ops.Activation(ops.Curve.SOFT_CAP, self.cap), y, name=y.name)

    def losses(
        self, graph: Graph, x: Tensor, *inputs: Tensor, teaching: ops.Teaching | None = None
    ) -> tuple[Tensor, ...]:
        """Computes each row's loss and top choice. `inputs` are those that follow OutputLoss's weight."""
        op = ops.OutputLoss(self.cap, teaching)
        return graph.apply_all(op, x, self.layer.value(graph), *inputs, name="loss")


@dataclass(frozen=True)
class KvCache:
    """The state kept of earlier tokens. Only generation keeps it, so no gradient can be lost here."""

    rows: int
    #: A graph's rows are one token of each of several sequences, and not a stretch of one.
    is_decoding: bool = False
    #: Keys and values, with a row for each token.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: The recurrent layers' states. They sum up one sequence so far, and no token can be taken out again.
    states: dict[str, Tensor] = field(default_factory=dict)

    def extended(self, graph: Graph, name: str, x: Tensor, places: Tensor) -> Tensor:
        """Writes the rows of x to their places in one of the cache's matrices, and returns that matrix."""
        table = self.tensors.setdefault(name, Tensor(name, (self.rows, x.shape[1]), role=Role.STATE))
        graph.nodes.append(Node(ops.SetRows(), (table,), (x, places)))
        return table

    def state(self, name: str, *shape: int) -> Tensor:
        return self.states.setdefault(name, Tensor(name, shape, role=Role.STATE))


class Blocks:
    """Builds a forward graph layer by layer, finding each weight by its GGUF name."""

    def __init__(
        self, weights: Weights, rows: int, context: int, biased: Collection[str], cache: KvCache | None = None
    ) -> None:
        """A batch has `rows` tokens, in sequences of up to `context`. Only `biased` layers take a bias."""
        self.model = weights.model
        self.context = context
        self._biased = biased
        #: Generation has a graph for each of its sizes. Any other graph can run on fewer rows.
        self.rows = rows if cache else Rows(rows)
        self.size = Hyperparameters(self.model)
        self.graph = Graph()
        self.weights = weights
        self.cache = cache
        #: The graph's inputs, by the name of what fills each and the sliding window that limits it, if any.
        self.inputs: dict[tuple[str, int], Tensor] = {}
        self.linear_weights: list[str] = []
        #: How the names end of those that get no adapter by default.
        self.spared: tuple[str, ...] = ROUTER, SHARED_GATE
        #: The names of the norms' weights, and of the layers' biases.
        self.vectors: list[str] = []
        #: The nodes of each transformer block.
        self.spans: list[range] = []
        self.logit_cap = 0.0
        #: The graph's constants, by their shapes and bytes.
        self.constants: dict[bytes, Tensor] = {}

    def layers(self) -> Iterator[str]:
        """Yields each transformer block's name, and notes the nodes that the caller adds for it."""
        for number in range(self.size.layers):
            start = len(self.graph.nodes)
            yield f"blk.{number}"
            self.spans.append(range(start, len(self.graph.nodes)))

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.model.tensors

    def input(self, name: str, window: int = 0, size: int | None = None) -> Tensor:
        if name in ("scored_rows", "targets"):
            size = ScoredRows(int(self.rows))
        elif not size:
            size = 1 if name in ("count", "past", "last_row") else self.rows
        return self.inputs.setdefault((name, window), Tensor(name, (size,), DType.I32, Role.INPUT))

    def constant(self, name: str, values: Array) -> Tensor:
        tensor = Tensor(name, values.shape, role=Role.WEIGHT, load=StoredTensor.of(values).load)
        return self.constants.setdefault(f"{values.shape}".encode() + values.tobytes(), tensor)

    def apply(self, op: Op, x: Tensor, *rest: Tensor | None, name: str = "") -> Tensor:
        """Adds an op to the graph, leaving out the inputs that are None."""
        inputs = self._with_the_same_rows(x, *filter(None, rest))
        return self.graph.apply(op, *inputs, name=name or f"{x.name}.{op.name}")

    @property
    def is_in_last_layer(self) -> bool:
        return len(self.spans) == self.size.layers - 1

    def scored(self, x: Tensor) -> Tensor:
        """Selects the scored rows of a matrix that has a row for each token. Any other tensor stays whole."""
        if type(x.shape[0]) is not Rows:
            return x
        x.expect((self.rows, x.shape[1]))
        return self.graph.apply(ops.GetRows(), x, self.input("scored_rows"), name=f"{x.name}.scored")

    def _with_the_same_rows(self, *tensors: Tensor) -> list[Tensor]:
        """Cuts tensors, such as a residual, down to the scored rows if one has only those."""
        if any(isinstance(x.shape[0], ScoredRows) for x in tensors):
            return list(map(self.scored, tensors))
        return list(tensors)

    def add(self, x: Tensor, addend: Tensor | None) -> Tensor:
        return self.apply(ops.Add(), x, addend) if addend else x

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        """Multiplies element by element, as a gated activation whose curve changes nothing."""
        return self.apply(ops.Activation(ops.Curve.CLAMP, math.inf), x, factors)

    def repeated(self, vector: Tensor, rows: int) -> Tensor:
        zeros = self.constant("zeros", np.zeros((rows, *vector.shape)))
        zeros.shape = (rows, *vector.shape)  # NumPy has dropped any mark on `rows`
        return self.add(zeros, vector)

    def widened(self, x: Tensor, times: int) -> Tensor:
        """Repeats each of a few columns."""
        copies = np.repeat(np.eye(x.shape[1], dtype=np.float32), times, axis=0)
        return self.apply(ops.Linear(), x, self.constant("copies", copies))

    def split(self, x: Tensor, *widths: int) -> list[Tensor]:
        return [x.columns(*span) for span in itertools.pairwise([0, *itertools.accumulate(widths)])]

    def _vector(self, name: str, *shape: int) -> Tensor:
        self.vectors.append(name)
        return self.weights.plain(name, *shape).value(self.graph)

    def _bias(self, name: str, *shape: int) -> Tensor | None:
        return self._vector(f"{name}.bias", *shape) if f"{name}.bias" in self.model.tensors else None

    def embedding(self) -> Tensor:
        table = self.weights.layer(EMBEDDING, self.size.vocabulary, self.size.width)
        return table.look_up(self.graph, self.input("tokens"))

    def plus_positions(self, x: Tensor) -> Tensor:
        learnt = self.size.context
        if self.context > learnt:
            raise self.model.error(
                f"it has learnt {learnt:,} positions and can read no more. Use -c {learnt}."
            )
        table = self.weights.take(POSITIONS, learnt, self.size.width)
        return self.add(x, self.apply(ops.GetRows(), table, self.input("positions")))

    def linear(self, name: str, x: Tensor, outputs: int, residual: Tensor | None = None) -> Tensor:
        self.linear_weights.append(f"{name}.weight")
        layer = self.weights.layer(f"{name}.weight", outputs, x.shape[1])
        bias = self._bias(name, outputs) if name.rpartition(".")[2] in self._biased else None
        if residual:
            x, residual = self._with_the_same_rows(x, residual)
        addend = self.add(residual, bias) if residual else bias
        return layer.apply(self.graph, ops.Linear(), x, addend=addend)

    def expert_linear(self, name: str, x: Tensor, outputs: int, routes: experts.Routes) -> Tensor:
        self.linear_weights.append(f"{name}.weight")
        count = routes.bounds.shape[0] - 1
        layer = self.weights.layer(f"{name}.weight", count, outputs, x.shape[1])
        biases = self._bias(name, count, outputs) if name.rpartition(".")[2] in self._biased else None
        addend = self.apply(ops.GetRows(), biases, routes.owners) if biases else None
        return layer.apply(self.graph, experts.ExpertLinear(int(self.rows)), x, routes.bounds, addend)

    def with_bias(self, name: str, x: Tensor) -> Tensor:
        return self.add(x, self._bias(name, x.shape[1]))

    def rows_of(self, name: str, *shape: int) -> Tensor:
        """Repeats a vector of weights for each token. Its file may have it folded into a matrix."""
        return self.repeated(self._vector(name, *shape), self.rows)

    def negative_rows(self, name: str, *shape: int) -> Tensor:
        """Does the same for weights that must stay below zero."""
        vector = self.weights.negative(name, *shape)
        rows = self.repeated(vector.weight, self.rows)
        if isinstance(vector, NegativeExponential):
            return self.apply(ops.Copy(-1.0), self.apply(ops.Activation(ops.Curve.EXP), rows))
        return rows

    def rms_norm(self, name: str, x: Tensor, size: int | None = None) -> Tensor:
        """Applies RMSNorm to each run of `size` columns, or by default to whole rows."""
        weight = self._vector(f"{name}.weight", size or x.shape[1])
        return self.apply(ops.Norm(self.size.number(RMS_EPSILON)), x, weight, name=name)

    def unweighted_norm(self, x: Tensor, size: int) -> Tensor:
        return self.apply(ops.Norm(self.size.number(RMS_EPSILON)), x, self.constant("ones", np.ones(size)))

    def layer_norm(self, name: str, x: Tensor, size: int | None = None) -> Tensor:
        weight = self._vector(f"{name}.weight", size or x.shape[1])
        op = ops.Norm(self.size.number(EPSILON), centered=True)
        return self.apply(op, x, weight, self._bias(name, weight.shape[0]), name=name)

    @property
    def head(self) -> Head:
        """A model with no head of its own uses its embedding."""
        name = HEAD if HEAD in self.model.tensors else EMBEDDING
        return Head(self.weights.plain(name, self.size.vocabulary, self.size.width), self.logit_cap)
