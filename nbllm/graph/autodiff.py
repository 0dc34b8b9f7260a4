"""Reverse-mode differentiation: walk the nodes backwards and let each op's rule append its gradient ops."""

from collections.abc import Iterable, Mapping, Sequence

from nbllm.dtypes import DType
from nbllm.graph.graph import Graph, Node, Op, Tape
from nbllm.graph.ops import Copy, Zero
from nbllm.graph.tensor import Role, Tensor


class _Tape(Tape):
    """Collects the gradient ops, and sums the gradients of a tensor that has several uses."""

    def __init__(self, forward: Graph, parameters: Iterable[Tensor], known: Mapping[Tensor, Tensor]) -> None:
        self.nodes: list[Node] = []
        #: The gradients that hold a value so far, by the tensor that owns the memory.
        self.gradients = dict(known)
        self._needed = set(parameters)
        for node in forward.nodes:
            if any(map(self.needs, node.inputs)):
                self._needed.update(x.root for x in node.outputs if x.dtype is not DType.I32)

    def needs(self, tensor: Tensor) -> bool:
        return tensor.root in self._needed

    def send(self, op: Op, *inputs: Tensor, to: Sequence[Tensor], also: Sequence[Tensor] = ()) -> None:
        if not any(map(self.needs, to)):
            return
        outputs = list(also)
        additions = []
        accumulate = False
        for position, tensor in enumerate(to, 1):
            if tensor.root not in self.gradients:
                gradient = tensor.root.like(f"d({tensor.name})")
                self.gradients[tensor.root] = gradient
                if tensor.base is None and not op.in_place:
                    outputs.append(gradient)
                    continue
                self.nodes.append(Node(Zero(), (gradient,)))
            gradient = tensor.within(self.gradients[tensor.root])
            accumulate = op.can_accumulate and position == len(to)
            if op.in_place or accumulate:
                outputs.append(gradient)
            else:
                outputs.append(tensor.like(f"{gradient.name}.term"))
                additions.append(Node(Copy(), (gradient,), (outputs[-1],), accumulate=True))
        self.nodes += [Node(op, tuple(outputs), inputs, accumulate, is_backward=True), *additions]

    def hand_over(self, dy: Tensor, to: Tensor) -> None:
        if self.needs(to) and to.base is None and to not in self.gradients and dy.role is Role.TEMPORARY:
            self.gradients[to] = dy
        else:
            self.send(Copy(), dy, to=[to])


def differentiate(
    forward: Graph,
    output: Tensor,
    upstream: Tensor,
    parameters: Sequence[Tensor],
    accumulators: Mapping[Tensor, Tensor] | None = None,
) -> tuple[Graph, dict[Tensor, Tensor]]:
    """Returns the forward and backward passes as one graph, and each parameter's gradient.

    The gradient is that of Σ output · upstream. A parameter with an accumulator has its gradient added to
    that tensor.
    """
    for node in forward.nodes:
        if node.updated:  # a gradient rule would read the new values, and the old ones' gradient be lost
            raise ValueError(
                f"{node.op.name} changes {node.updated[0]} in place, so it cannot be differentiated"
            )
    tape = _Tape(forward, parameters, {**(accumulators or {}), output: upstream})
    reached = {output}
    for node in reversed(forward.nodes):
        if reached.intersection(node.outputs[1:]):
            raise ValueError(f"only the first output of {node.op.name} has a gradient")
        if node.outputs[0].root in reached and tape.needs(node.outputs[0]):
            node.op.backward(tape, node, tape.gradients[node.outputs[0]])
            inputs = (x for at, x in enumerate(node.inputs) if at not in node.op.without_gradient)
            reached.update(tensor.root for tensor in inputs if tape.needs(tensor))
    if unreached := [parameter for parameter in parameters if parameter not in reached]:
        raise ValueError(f"{output} does not depend on {unreached}")
    gradients = {parameter: tape.gradients[parameter] for parameter in parameters}
    return Graph(forward.nodes + tape.nodes), gradients
