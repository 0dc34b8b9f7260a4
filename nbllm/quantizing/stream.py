"""Runs all the data through a model a few layers at a time, so only those layers' weights are ever loaded."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array, element_of
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.experts import ExpertLinear
from nbllm.graph.extent import Extent, Rows, ScoredRows
from nbllm.graph.graph import Node
from nbllm.graph.ops import Linear
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.body import Body
from nbllm.models.weights import Tuning, Weights
from nbllm.planning.budget import EFFICIENT_ROWS
from nbllm.runtime.backend import CPU, aligned
from nbllm.text.batches import Batch

#: A batch's tensors.
Values = dict[Tensor, Array]


@dataclass(frozen=True)
class Stage:
    nodes: list[Node]
    #: Its first nodes, which multiply one input by the model's matrices. The embedding's stage has none.
    products: list[Node]
    #: What later stages read, of all that has been computed by its end.
    kept: set[Tensor]


def stages_of(body: Body) -> list[Stage]:
    """The stages end where a matrix reads a new input, since that must be known before it is rounded."""
    nodes = body.graph.nodes
    cuts = [(list[Node](), list[Node]())]
    for node in nodes:
        held, products = cuts[-1]
        if isinstance(node.op, Linear | ExpertLinear) and node.inputs[1].name in body.weights.model.tensors:
            if not products or held[-1] is not products[-1] or node.inputs[0] is not products[0].inputs[0]:
                cuts.append(([], []))
            cuts[-1][1].append(node)
        cuts[-1][0].append(node)
    stages = []
    wanted = {body.hidden}
    for held, products in reversed(cuts):
        stages.append(Stage(held, products, wanted))
        wanted = (wanted | {x.root for node in held for x in node.inputs}) - {
            x.root for node in held for x in node.outputs
        }
    return stages[::-1]


@dataclass(frozen=True)
class _Exactly(Extent):
    """A batch's own numbers of tokens, so that no padding is among the inputs that are measured."""

    def size(self, size: int) -> int:
        if not isinstance(size, Rows):
            return size
        return size.for_tokens(self.scored if isinstance(size, ScoredRows) else self.tokens)


def rows_by_expert(node: Node, values: Values) -> Iterator[Array]:
    """Gives a product's inputs. A matrix that is no mixture counts as a single expert."""
    x = value_of(node.inputs[0], values)
    bounds = value_of(node.inputs[2], values) if isinstance(node.op, ExpertLinear) else (0, len(x))
    return (x[start:stop] for start, stop in itertools.pairwise(bounds))


def body_for(model: ModelFile, context: int, tuning: Tuning | None = None) -> Body:
    return Body(Weights(model, tuning), max(context, EFFICIENT_ROWS), context)


def batches_of(windows: Windows, body: Body) -> Iterator[Batch]:
    return (batch for batch, _ in windows.batches(range(len(windows)), int(body.rows), body.sharing_limit))


def value_of(tensor: Tensor, values: Values) -> Array:
    return values[tensor.root][tensor.index]


class Stream:
    """Every batch's values between two stages."""

    def __init__(self, body: Body, batches: Sequence[Batch], cpu: CpuBackend) -> None:
        self._cpu = cpu
        self._scratch = CPU.allocate(0)
        self._extents = [_Exactly(batch.length, batch.count) for batch in batches]
        self.values: list[Values] = []
        for batch, extent in zip(batches, self._extents, strict=True):
            if max(batch.tokens.max(), batch.targets.max()) >= body.head.weight.shape[0]:
                raise NbllmError("The data has a token that is not in the model's vocabulary.")
            self.values.append(
                {
                    tensor: batch.input(*key).astype(np.int32)[: extent.size(tensor.shape[0])]
                    for key, tensor in body.blocks.inputs.items()
                }
            )

    def advance(
        self,
        stage: Stage,
        replaced: Mapping[str, StoredTensor],
        on_batch: Callable[[int, Values], object] = lambda *_: None,
    ) -> None:
        """Runs the stage with `replaced` in place of those weights. `on_batch` sees all that it computes."""
        weights = {x.root: x.root for node in stage.nodes for x in node.inputs if x.role is Role.WEIGHT}
        for weight in weights:
            if stored := replaced.get(weight.name):
                load = stored.reshaped(weight.shape).load
                weights[weight] = Tensor(weight.name, weight.shape, stored.dtype, Role.WEIGHT, load)
        loaded = {weight: actual.load() for weight, actual in weights.items() if actual.load}
        for number, (values, extent) in enumerate(zip(self.values, self._extents, strict=True)):
            values |= {weight: array[: extent.size(weight.shape[0])] for weight, array in loaded.items()}
            for node in stage.nodes:
                self._run(node, weights, values, extent)
            on_batch(number, values)
            for tensor in values.keys() - (stage.kept - loaded.keys()):
                del values[tensor]

    def _run(self, node: Node, weights: Mapping[Tensor, Tensor], values: Values, extent: Extent) -> None:
        for output in node.outputs:
            values[output] = np.empty(extent.tensor(output).shape, element_of(output.dtype))
        actual = extent.node(Node(node.op, node.outputs, tuple(weights.get(x, x) for x in node.inputs)))
        arrays = [value_of(tensor, values) for tensor in node.tensors]
        self._cpu.run([self._cpu.bind(actual, arrays + self._scratch_for(actual))])

    def _scratch_for(self, node: Node) -> list[Array]:
        parts = self._cpu.scratch(node)
        *offsets, size = itertools.accumulate((aligned(part.nbytes) for part in parts), initial=0)
        if size > len(self._scratch):
            self._scratch = CPU.allocate(size)
        return [CPU.view(self._scratch, offset, part) for offset, part in zip(offsets, parts, strict=True)]
