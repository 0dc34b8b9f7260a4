"""Gives each tensor a buffer type and each node a back end, and inserts the copies between them.

Weights are placed by the caller and everything else follows them: a gradient and optimizer state lie beside
their weight, an op runs where its weight is, and an op with no weight runs where its input was made,
or else where an earlier graph has left its state.
"""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nbllm.errors import NbllmError
from nbllm.graph import ops
from nbllm.graph.branches import join_branches
from nbllm.graph.extent import ScoredRows
from nbllm.graph.fusing import fuse
from nbllm.graph.graph import Graph, Node
from nbllm.graph.passes import narrow_activations
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.backend import CPU, CPU_MAPPED, Backend, BufferType


@dataclass
class Placement:
    #: The CPU comes first.
    backends: Sequence[Backend]
    #: Where tensors must live. A pin on state or on a result also draws the op that writes it, and a
    #: result then goes on to `staging`.
    pins: Mapping[Tensor, BufferType] = field(default_factory=dict)
    #: The host memory for inputs, results and whatever is copied from a device.
    staging: BufferType = CPU

    def pin_of(self, tensor: Tensor) -> BufferType | None:
        """The tensor's own pin, or else that of the weight that it lies beside."""
        root = tensor.root
        if root in self.pins or root.beside is None:
            return self.pins.get(root)
        pin = self.pins.get(root.beside)
        return CPU if pin is CPU_MAPPED else pin

    def backend_for(self, buffer_type: BufferType) -> Backend:
        return next(backend for backend in self.backends if backend.reaches(buffer_type))


@dataclass
class Split:
    """Consecutive nodes that run on one back end."""

    backend: Backend
    nodes: list[Node]


@dataclass
class Schedule:
    """Several graphs, by name, that share their weights and state and run one at a time."""

    splits: dict[str, list[Split]]
    homes: dict[Tensor, BufferType]


def schedule(graphs: Mapping[str, Graph], placement: Placement) -> Schedule:
    result = Schedule({}, {})
    for name, given in graphs.items():
        given.check()
        graph = _in_bf16(given, placement, result.homes)
        graph = _with_joined_branches(graph, placement, result.homes)
        router = _Router(placement, result.homes)
        for node, backend in zip(graph.nodes, _assign(graph.nodes, placement, result.homes), strict=True):
            _check(node, backend, placement)
            router.add(node, backend)
        result.splits[name] = router.finish()
    return result


def _in_bf16(graph: Graph, placement: Placement, homes: Mapping[Tensor, BufferType]) -> Graph:
    """Casts activations to bf16 on each device whose products are bf16.

    If the device's kernels take bf16, activations stay in it from op to op. Otherwise only the ones that wait
    for the backward pass are stored in bf16.
    """
    casting = [
        each for each in placement.backends if "bf16" in (each.precision.training, each.precision.scoring)
    ]
    if not casting:
        return graph

    def backends_of(nodes: Sequence[Node]) -> dict[Node, Backend]:
        return dict(zip(nodes, _assign(nodes, placement, homes), strict=True))

    def positions_on(backend: Backend, nodes: Sequence[Node]) -> dict[Node, Collection[int]]:
        own = (node for node, chosen in backends_of(nodes).items() if chosen is backend)
        return {node: positions for node in own if (positions := backend.bf16_positions(node)) is not None}

    def only_stores(node: Node) -> bool:
        backend = backends[node]
        return node.trains and backend.precision.training == "bf16" and backend.bf16_positions(node) is None

    backends = backends_of(graph.nodes)
    graph = narrow_activations(graph, only_stores)
    for backend in casting:
        graph = fuse(graph, functools.partial(positions_on, backend))
    return graph


def _with_joined_branches(graph: Graph, placement: Placement, homes: Mapping[Tensor, BufferType]) -> Graph:
    """On the CPU, a thin product that adds to a wide matrix costs little but its trip through that matrix."""
    assigned = zip(graph.nodes, _assign(graph.nodes, placement, homes), strict=True)
    on_cpu = {node for node, backend in assigned if backend is placement.backends[0]}
    return Graph(join_branches(graph.nodes, on_cpu))


def _assign(nodes: Sequence[Node], placement: Placement, homes: Mapping[Tensor, BufferType]) -> list[Backend]:
    made_on: dict[Tensor, Backend] = {}
    chosen: list[Backend | None] = []
    for node in nodes:
        if isinstance(node.op, ops.OnHost):
            chosen.append(placement.backends[0])
            continue
        if isinstance(node.op, ops.GetRows) and isinstance(node.inputs[1].shape[0], ScoredRows):
            chosen.append(None)  # the last block's residual must not draw the work back to an earlier device
            continue
        drawing = [x for x in node.outputs if x.root in placement.pins and x.role is not Role.WEIGHT]
        pins = filter(None, map(placement.pin_of, (*drawing, *node.tensors)))
        sources = (made_on[tensor.root] for tensor in node.inputs if tensor.root in made_on)
        settled = (homes[x.root] for x in node.inputs if x.role is Role.STATE and x.root in homes)
        choices = map(placement.backend_for, pins), sources, map(placement.backend_for, settled)
        backend = next(itertools.chain(*choices), None)
        chosen.append(backend)
        if backend:
            made_on.update((output.root, backend) for output in node.outputs)

    # What has neither a weight nor a placed input, such as a zero fill, runs where its result is next used.
    next_use: dict[Tensor, Backend] = {}
    assigned = []
    for node, backend in zip(reversed(nodes), reversed(chosen), strict=True):
        assigned.append(backend or next_use.get(node.outputs[0].root, placement.backends[0]))
        next_use.update((tensor.root, assigned[-1]) for tensor in node.tensors)
    return assigned[::-1]


def _check(node: Node, backend: Backend, placement: Placement) -> None:
    def refuse(tensor: Tensor, reason: str) -> NbllmError:
        name = (tensor.root.beside or tensor).name
        home = placement.pin_of(tensor) or backend.buffer_type
        suggestion = f" Move it with -ot '{re.escape(name)}={CPU.name}'." if home is not CPU else ""
        return NbllmError(
            f"{name} is in the buffer {home.name}, which cannot run {node.op.name}: {reason}.{suggestion}"
        )

    for output in node.outputs:
        if placement.pin_of(output) is CPU_MAPPED:
            raise refuse(output, "that buffer is the model's file, mapped read-only")
    if reason := backend.refusal(node):
        raise refuse(next(filter(placement.pin_of, node.tensors), node.outputs[0]), reason)


class _Router:
    """Rewrites one graph's nodes to use tensors that their back end can reach.

    It tracks which copies of each tensor are up to date, so a value crosses a boundary once however often it
    is read. A pinned tensor that is written elsewhere goes home at once, which frees the copy; any other
    stays where it was written until someone needs it.
    """

    def __init__(self, placement: Placement, homes: dict[Tensor, BufferType]) -> None:
        self._placement = placement
        self._homes = homes
        self._host = placement.backends[0]
        self._current: dict[Tensor, list[Tensor]] = {}
        self._splits: list[Split] = []

    def add(self, node: Node, backend: Backend) -> None:
        for tensor in node.tensors:
            self._settle(tensor.root, backend)
        local = {tensor.root: self._readable(tensor.root, backend) for tensor in node.inputs + node.updated}
        for root in (output.root for output in node.outputs):
            if root not in local:
                local[root] = root if backend.reaches(self._homes[root]) else self._new_copy(root, backend)
            self._current[root] = [local[root]]
        outputs = tuple(x.within(local[x.root]) for x in node.outputs)
        inputs = tuple(x.within(local[x.root]) for x in node.inputs)
        self._append(replace(node, outputs=outputs, inputs=inputs), backend)
        for output in filter(self._placement.pin_of, node.outputs):
            self._send_home(output.root)

    def finish(self) -> list[Split]:
        for tensor in self._current:
            if tensor.role is not Role.TEMPORARY:
                self._send_home(tensor)
        return self._splits

    def _append(self, node: Node, backend: Backend) -> None:
        if not self._splits or self._splits[-1].backend is not backend:
            self._splits.append(Split(backend, []))
        self._splits[-1].nodes.append(node)

    def _settle(self, tensor: Tensor, backend: Backend) -> None:
        """Gives a tensor its home. One that is neither staged nor pinned lives where it is first used."""
        if tensor.role in (Role.INPUT, Role.RESULT, Role.EXCHANGED):
            self._homes[tensor] = self._placement.staging
        else:
            self._homes.setdefault(tensor, self._placement.pin_of(tensor) or backend.buffer_type)

    def _new_copy(self, tensor: Tensor, backend: Backend) -> Tensor:
        copy = Tensor(tensor.name, tensor.shape, tensor.dtype)
        self._homes[copy] = self._placement.staging if backend is self._host else backend.buffer_type
        return copy

    def _readable(self, tensor: Tensor, backend: Backend) -> Tensor:
        current = self._current.setdefault(tensor, [tensor])
        for copy in current:
            if backend.reaches(self._homes[copy]):
                return copy
        at_home = backend.reaches(self._homes[tensor])
        return self._transfer(tensor, tensor if at_home else self._new_copy(tensor, backend))

    def _send_home(self, tensor: Tensor) -> None:
        if tensor not in self._current[tensor]:
            self._transfer(tensor, tensor)

    def _transfer(self, tensor: Tensor, target: Tensor) -> Tensor:
        source = self._current[tensor][0]
        receiver, sender = (self._placement.backend_for(self._homes[end]) for end in (target, source))
        node = Node(ops.Transfer(), (target,), (source,))
        if receiver is not self._host:
            self._append(node, receiver)
        elif earlier := next((split for split in reversed(self._splits) if split.backend is sender), None):
            earlier.nodes.append(node)  # the value has not changed since, and this saves two splits
        else:
            self._append(node, sender)
        self._current[tensor].append(target)
        return target
