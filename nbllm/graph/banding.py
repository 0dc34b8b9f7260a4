"""Updates a large embedding or head one band of rows at a time, so that its whole gradient never exists."""

from collections.abc import Sequence
from dataclasses import replace

from nbllm.graph import ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Tensor
from nbllm.graph.updates import Update, bands_of


def _can_be_banded(writer: Node) -> bool:
    if isinstance(writer.op, ops.OutputLossBackward):
        return writer.op.teaching is None and not writer.accumulate
    return isinstance(writer.op, ops.Zero | ops.GetRowsBackward)


def _deferred(node: Node) -> Node:
    """Takes the weight's gradient out of a head's gradient op. Any other node is left as it is."""
    if not isinstance(node.op, ops.OutputLossBackward):
        return node
    losses, top, dx, _ = node.outputs
    softmaxes = Tensor(f"{losses.name}.softmaxes", (losses.shape[0], 2))
    op = ops.OutputLossBackwardDeferred(node.op.cap, None)
    return replace(node, op=op, outputs=(losses, top, dx, softmaxes))


def _writing_band(writer: Node, gradient: Tensor, band: range) -> Node:
    """Restricts a node that writes the whole gradient to one band of its rows."""
    if isinstance(writer.op, ops.OutputLossBackwardDeferred):
        x, weight, *rest = writer.inputs
        inputs = x, weight.rows(band.start, band.stop), *rest, writer.outputs[-1]
        op = ops.OutputLossBackwardBand(writer.op.cap, band.start)
        return replace(writer, op=op, outputs=(gradient,), inputs=inputs)
    if isinstance(writer.op, ops.GetRowsBackward):
        return replace(writer, op=ops.GetRowsBackward(band.start), outputs=(gradient,))
    return replace(writer, outputs=(gradient,))


def _stepping_band(writers: Sequence[Node], update: Node, band: range) -> list[Node]:
    assert isinstance(update.op, Update)
    weight, *state, squares = update.outputs
    gradient = Tensor(update.inputs[0].name, (len(band), weight.shape[1]), beside=weight)
    op = replace(update.op, first=band.start * weight.shape[1])
    outputs = weight, *update.op.state_of_band(weight, state, band), squares
    nodes = [_writing_band(writer, gradient, band) for writer in writers]
    return [*nodes, Node(op, outputs, (gradient, *update.inputs[1:]))]


def _writers_to_move(nodes: Sequence[Node], update: Sequence[Node]) -> list[Node]:
    """Finds the nodes that write an update's gradient, or none if it cannot or need not go by bands."""
    step, *others = update
    if others or not isinstance(step.op, Update) or len(bands_of(step.outputs[0].shape[0])) == 1:
        return []
    gradient = step.inputs[0]
    writers = [node for node in nodes if any(output.root is gradient for output in node.outputs)]
    return writers if all(_can_be_banded(node) and gradient in node.outputs for node in writers) else []


def in_bands(graph: Graph, updates: Sequence[list[Node]]) -> tuple[Graph, list[list[Node]]]:
    """Moves the work on each tall weight's gradient into that weight's update, with the same result."""
    nodes = graph.nodes
    banded = []
    for update in updates:
        writers = {node: _deferred(node) for node in _writers_to_move(nodes, update)}
        if not writers:
            banded.append(update)
            continue
        weight = update[0].outputs[0]
        gradient = update[0].inputs[0]
        nodes = [writers.get(node, node) for node in nodes]
        nodes = [node for node in nodes if gradient not in node.outputs]
        steps = (_stepping_band([*writers.values()], update[0], band) for band in bands_of(weight.shape[0]))
        banded.append([node for step in steps for node in step])
    return Graph(nodes), banded
