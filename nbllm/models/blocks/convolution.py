"""Causal convolutions over a few tokens, with a filter for each channel."""

from nbllm.graph import ops, recurrent
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks.core import Blocks


def convolved(blocks: Blocks, name: str, x: Tensor, taps: int) -> Tensor:
    """In generation, the cache keeps the last rows for the tokens that follow."""
    rows, channels = x.shape
    weight, nodes = blocks.weights.take(f"{name}.weight", channels, taps), blocks.graph.nodes
    if not blocks.cache:
        return blocks.apply(recurrent.Convolution(), x, weight, blocks.input("starts"), name=name)
    earlier, joined = blocks.cache.state(name, taps - 1, channels), Tensor(name, (taps - 1 + rows, channels))
    nodes.append(Node(ops.Zero(), (joined,)))
    nodes.append(Node(ops.Copy(), (joined.rows(0, taps - 1),), (earlier,)))
    nodes.append(Node(ops.Copy(), (joined.rows(taps - 1, taps - 1 + rows),), (x,)))
    nodes.append(Node(ops.GetRows(), (earlier,), (joined, blocks.input("latest_rows", size=taps - 1))))
    y = blocks.apply(recurrent.Convolution(), joined, weight, blocks.input("zeros", size=taps - 1 + rows))
    return y.rows(taps - 1, taps - 1 + rows)


def short_convolution(blocks: Blocks, layer: str, x: Tensor, residual: Tensor) -> Tensor:
    """It stands where attention would, with one gate before the convolution and one after."""
    width, taps = blocks.size.width, blocks.size.count("shortconv.l_cache", least=2)
    parts = blocks.linear(f"{layer}.shortconv.in_proj", x, 3 * width)
    before, after, values = blocks.split(parts, width, width, width)
    y = convolved(blocks, f"{layer}.shortconv.conv", blocks.multiply(before, values), taps)
    return blocks.linear(f"{layer}.shortconv.out_proj", blocks.multiply(after, y), width, residual)
