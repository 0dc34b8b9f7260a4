"""Makes one node of several nearby ones: products that share a matrix, rotations, and LoRA's gradients."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from nbllm.graph import fused, ops
from nbllm.graph.graph import Node
from nbllm.graph.passes import renamed
from nbllm.graph.tensor import Tensor

#: Nodes that are further apart belong to different layers, and joining them would only hold memory.
REACH = 64
#: The number of LoRA factors in a layer with seven weights.
MOST_FACTORS = 14


class _Uses:
    """The tensors that a group of nodes reads and writes."""

    def __init__(self) -> None:
        self._read: set[Tensor] = set()
        self._written: set[Tensor] = set()

    def add(self, node: Node) -> None:
        self._read.update(x.root for x in node.inputs)
        self._written.update(x.root for x in node.outputs)

    def must_precede(self, node: Node) -> bool:
        overwrites = any(x.root in self._read for x in node.outputs)
        return overwrites or any(x.root in self._written for x in node.tensors)


def _joined(
    nodes: Sequence[Node], key: Callable[[Node], Hashable], most: int, join: Callable[[list[Node]], Node]
) -> list[Node]:
    """Joins nodes with the same key, unless that is None, in the place of the last of them.

    Whatever lies between them and depends on one of them moves after that place.
    """
    result: list[Node] = []
    waiting = list(reversed(nodes))
    while waiting:
        first = waiting.pop()
        if (wanted := key(first)) is None:
            result.append(first)
            continue
        members = [first]
        passed: list[Node] = []
        before: list[Node] = []
        after: list[Node] = []
        joined_uses = _Uses()
        delayed_uses = _Uses()
        joined_uses.add(first)
        delayed: set[Node] = set()
        for node in reversed(waiting[-REACH:]):
            if key(node) != wanted:
                passed.append(node)
                if joined_uses.must_precede(node) or delayed_uses.must_precede(node):
                    delayed.add(node)
                    delayed_uses.add(node)
                continue
            if delayed_uses.must_precede(node) or len(members) == most:
                break
            members.append(node)
            joined_uses.add(node)
            before += [each for each in passed if each not in delayed]
            after += [each for each in passed if each in delayed]
            del waiting[-len(passed) - 1 :]
            passed = []
        if len(members) == 1:
            result.append(first)
        else:
            result += _joined(before, key, most, join)
            result.append(join(members))
            waiting += reversed(after)
    return result


def _place(tensor: Tensor) -> Hashable:
    return tensor.root, repr(tensor.index)


def join_products(nodes: Sequence[Node], own: Collection[Node], movable: Collection[Tensor]) -> list[Node]:
    """Joins the products that share an x into one y, and those that share a dx into one dy.

    Only `movable` tensors can become parts of the joined matrix.
    """
    homes: dict[Tensor, Tensor] = {}

    def key(node: Node) -> Hashable:
        if node not in own or not isinstance(node.op, fused.Joined):
            return None
        is_forward = isinstance(node.op, fused.JoinedLinear)
        shared, part = (node.inputs[0], node.outputs[0]) if is_forward else (node.outputs[0], node.inputs[0])
        has_addend = node.op.split(node.inputs[1:])[1]
        # A gradient that several nodes read may be another product's dy too.
        return None if has_addend or part not in movable or part in homes else (node.op, _place(shared))

    def side_by_side(parts: Sequence[Tensor]) -> Tensor:
        whole = Tensor("+".join(x.name for x in parts), (parts[0].shape[0], sum(x.shape[1] for x in parts)))
        start = 0
        for part in parts:
            homes[part] = whole.columns(start, start + part.shape[1])
            start += part.shape[1]
        return whole

    def join(members: list[Node]) -> Node:
        first = members[0]
        assert isinstance(first.op, fused.Joined)
        op = replace(first.op, parts=len(members))
        if isinstance(op, fused.JoinedLinear):
            weights = op.in_order([each.inputs[1:] for each in members])
            y = side_by_side([each.outputs[0] for each in members])
            return replace(first, op=op, outputs=(y,), inputs=(first.inputs[0], *weights))
        members = members[::-1]  # the order of the forward pass
        weights = op.in_order([each.inputs[1:] for each in members])
        return replace(first, op=op, inputs=(side_by_side([each.inputs[0] for each in members]), *weights))

    return renamed(_joined(nodes, key, fused.MOST_PARTS, join), homes)


def _columns(tensors: Iterable[Tensor]) -> list[slice]:
    return sorted((each.index[1] for each in tensors), key=lambda columns: columns.start)


def join_rotations(nodes: Sequence[Node], own: Collection[Node]) -> list[Node]:
    """Joins the rotations of queries and keys that turn neighbouring columns of one matrix in place."""

    def is_in_place(node: Node) -> bool:
        y = node.outputs[0]
        return (
            node in own and isinstance(node.op, ops.Rope) and y.base is not None and y.is_same(node.inputs[0])
        )

    turned: dict[Hashable, list[Tensor]] = {}
    for node in filter(is_in_place, nodes):
        turned.setdefault((node.op, node.outputs[0].root, node.inputs[1]), []).append(node.outputs[0])

    def key(node: Node) -> Hashable:
        if not is_in_place(node):
            return None
        alike = node.op, node.outputs[0].root, node.inputs[1]
        columns = _columns(turned[alike])
        return alike if len(columns) == 2 and columns[0].stop == columns[1].start else None

    def join(members: list[Node]) -> Node:
        first, second = _columns(each.outputs[0] for each in members)
        both = members[0].outputs[0].root.columns(first.start, second.stop)
        return replace(members[0], outputs=(both,), inputs=(both, members[0].inputs[1]))

    return _joined(nodes, key, 2, join)


def join_factor_gradients(nodes: Sequence[Node], own: Collection[Node]) -> list[Node]:
    def key(node: Node) -> Hashable:
        return node.op.name if node in own and isinstance(node.op, fused.FactorsBackward) else None

    def join(members: list[Node]) -> Node:
        ops_of_members = [each.op for each in members if isinstance(each.op, fused.FactorsBackward)]
        op = replace(ops_of_members[0], factors=tuple(each.factors[0] for each in ops_of_members))
        outputs = tuple(each.outputs[0] for each in members)
        return replace(
            members[0], op=op, outputs=outputs, inputs=tuple(x for each in members for x in each.inputs)
        )

    return _joined(nodes, key, MOST_FACTORS, join)
