"""Gives each tensor a buffer type and each node a back end, and inserts the copies between them.

Weights are placed by the caller and everything else follows them: a gradient and optimizer state lie beside
their weight, an op runs where its weight is, and an op with no weight runs where its input was made.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nbllm.errors import NbllmError
from nbllm.graph import ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.backend import Backend, BufferType
from nbllm.runtime.buffers import CPU, CPU_MAPPED


@dataclass
class Placement:
    #: The CPU comes first.
    backends: Sequence[Backend]
    #: Where tensors must live. A pinned tensor that is not a weight also draws the op that writes it.
    pins: Mapping[Tensor, BufferType] = field(default_factory=dict)
    #: The host memory that inputs and copies from a device go to.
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
    written = {output.root for graph in graphs.values() for node in graph.nodes for output in node.outputs}
    result = Schedule({}, {})
    for name, graph in graphs.items():
        graph.check()
        router = _Router(placement, result.homes, written)
        for node, backend in zip(graph.nodes, _assign(graph.nodes, placement), strict=True):
            _check(node, backend, placement)
            router.add(node, backend)
        result.splits[name] = router.finish()
    return result


def _assign(nodes: Sequence[Node], placement: Placement) -> list[Backend]:
    made_on: dict[Tensor, Backend] = {}
    chosen: list[Backend | None] = []
    for node in nodes:
        drawing = [x for x in node.outputs if x.root in placement.pins and x.role is not Role.WEIGHT]
        pins = filter(None, map(placement.pin_of, (*drawing, *node.tensors)))
        sources = (made_on[tensor.root] for tensor in node.inputs if tensor.root in made_on)
        chosen.append(backend := next(itertools.chain(map(placement.backend_for, pins), sources), None))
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
        way_out = f" Move it with -ot '{re.escape(name)}={CPU.name}'." if home is not CPU else ""
        return NbllmError(
            f"{name} is in the buffer {home.name}, which cannot run {node.op.name}: {reason}.{way_out}"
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

    def __init__(self, placement: Placement, homes: dict[Tensor, BufferType], written: set[Tensor]) -> None:
        self._placement, self._homes, self._written = placement, homes, written
        self._host = placement.backends[0]
        self._current: dict[Tensor, list[Tensor]] = {}
        self._steps: list[tuple[Backend, Node]] = []

    def add(self, node: Node, backend: Backend) -> None:
        for tensor in node.tensors:
            self._settle(tensor.root, backend)
        local = {tensor.root: self._readable(tensor.root, backend) for tensor in node.inputs + node.updated}
        for root in (output.root for output in node.outputs):
            if root not in local:
                local[root] = root if backend.reaches(self._homes[root]) else self._new_copy(root, backend)
            self._current[root] = [local[root]]
        outputs, inputs = (
            tuple(x.within(local[x.root]) for x in part) for part in (node.outputs, node.inputs)
        )
        self._steps.append((backend, replace(node, outputs=outputs, inputs=inputs)))
        for output in filter(self._placement.pin_of, node.outputs):
            self._send_home(output.root)

    def finish(self) -> list[Split]:
        for tensor in self._current:
            if tensor.role is not Role.TEMPORARY:
                self._send_home(tensor)
        groups = itertools.groupby(self._steps, key=lambda step: step[0])
        return [Split(backend, [node for _, node in steps]) for backend, steps in groups]

    def _settle(self, tensor: Tensor, backend: Backend) -> None:
        """A tensor that nothing pins lives where it is first used."""
        if tensor in self._homes:
            return
        home = backend.buffer_type
        if tensor.role is Role.INPUT:
            home = self._placement.staging
        elif tensor.role is Role.WEIGHT and backend is self._host and tensor not in self._written:
            home = CPU_MAPPED
        self._homes[tensor] = self._placement.pin_of(tensor) or home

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
        ends = [self._placement.backend_for(self._homes[end]) for end in (target, source)]
        device = next(backend for backend in ends if backend is not self._host)
        self._steps.append((device, Node(ops.Transfer(), (target,), (source,))))
        self._current[tensor].append(target)
        return target
