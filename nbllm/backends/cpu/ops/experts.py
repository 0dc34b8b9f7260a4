"""Routing tokens to experts, the experts' products, and the mixing of their results."""

from nbllm.backends import routing
from nbllm.backends.cpu.compiler import implements, inline
from nbllm.backends.cpu.gemm.experts import bind_experts, experts_scratch
from nbllm.backends.cpu.gemm.tile import zero
from nbllm.backends.cpu.simd.vector import load, splat, store, sum_lanes
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.shared import compiled_copy
from nbllm.backends.signatures import In, Ints, Out, OutInts
from nbllm.dtypes import Array, DType, Shape
from nbllm.graph import experts as ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products

per_token = compiled_copy(routing, inline)


@kernel
def choose_experts(tasks: range, shares: Out, experts: OutInts, logits: In, ranks: In) -> None:
    for t in tasks:
        per_token.choose(shares, experts, logits, ranks, t)


@kernel
def sort_routes(
    tasks: range, experts: Ints, places: OutInts, tokens: OutInts, owners: OutInts, bounds: OutInts, used: int
) -> None:
    # A counting sort. Each bound begins at the end of its expert's rows, and moves back as they are placed.
    for expert in range(len(bounds)):
        bounds[expert] = 0
    for at in range(len(experts)):
        bounds[experts[at]] += 1
    for expert in range(1, len(bounds)):
        bounds[expert] += bounds[expert - 1]
    for at in range(len(experts) - 1, -1, -1):
        bounds[experts[at]] -= 1
        places[at] = bounds[experts[at]]
        tokens[places[at]] = at // used
        owners[places[at]] = experts[at]


@kernel
def route_backward(tasks: range, dlogits: Out, dshares: In, shares: In, experts: Ints) -> None:
    for t in tasks:
        per_token.choose_backward(dlogits, dshares, shares, experts, t)


@kernel
def mix_experts(tasks: range, y: Out, rows: In, shares: In, places: Ints) -> None:
    used = shares.shape[1]
    for t in tasks:
        for j in range(0, y.shape[1], WIDTH):
            total = splat(0.0)
            for k in range(used):
                total = total + load(rows, places[t * used + k], j) * shares[t, k]
            store(y, t, j, total)


@kernel
def mix_experts_backward(
    tasks: range, drows: Out, dshares: Out, dy: In, rows: In, shares: In, places: Ints
) -> None:
    used = shares.shape[1]
    for index in tasks:
        t = index // used
        k = index % used
        place = places[index]
        products = splat(0.0)
        for j in range(0, dy.shape[1], WIDTH):
            store(drows, place, j, load(dy, t, j) * shares[t, k])
            products = products + load(dy, t, j) * load(rows, place, j)
        dshares[t, k] = sum_lanes(products)


def _scratch(node: Node, workers: int, *, products: Products = "f32") -> list[Shape]:
    rows, depth = node.inputs[0].shape
    sides = depth, node.outputs[0].shape[1]
    sums_routes = isinstance(node.op, ops.ExpertLinearBackwardWeight)
    return experts_scratch(rows, sides, node.inputs[1].dtype, products, workers, sums_routes)


@implements(ops.ExpertLinear, _scratch, weight=1)
def _linear(
    node: Node[ops.ExpertLinear],
    y: Array,
    x: Array,
    weight: Array,
    bounds: Array,
    *rest: Array,
    products: Products = "f32",
) -> Launch:
    has_addend = len(node.inputs) > 3
    addend = rest[0] if has_addend else None
    scratch = rest[1:] if has_addend else rest
    return bind_experts(y, x, weight, bounds, scratch, node.inputs[1].dtype, True, addend, products)


@implements(ops.ExpertLinearBackwardInput, _scratch, weight=1)
def _backward_input(
    node: Node,
    dx: Array,
    dy: Array,
    weight: Array,
    bounds: Array,
    *scratch: Array,
    products: Products = "f32",
) -> Launch:
    addend = dx if node.accumulate else None
    return bind_experts(dx, dy, weight, bounds, scratch, node.inputs[1].dtype, False, addend, products)


@implements(ops.ExpertLinearBackwardWeight, _scratch)
def _backward_weight(
    node: Node,
    dweight: Array,
    dy: Array,
    x: Array,
    bounds: Array,
    *scratch: Array,
    products: Products = "f32",
) -> Launch:
    add = bind_experts(
        dweight, dy.T, x, bounds, scratch, DType.F32, False, dweight, products, sums_routes=True
    )
    return add if node.accumulate else in_turn([zero.bind(dweight), add])  # an expert may have no routes


@implements(ops.Route)
def _route(node: Node, *arrays: Array) -> Launch:
    shares, experts = arrays[:2]
    choice = choose_experts.bind(shares, experts, arrays[6], arrays[-1])
    return in_turn([choice, sort_routes.bind(*arrays[1:6], shares.shape[1], tasks=1)])


@implements(ops.RouteBackward)
def _route_backward(node: Node, *arrays: Array) -> Launch:
    return route_backward.bind(*arrays)


@implements(ops.MixExperts)
def _mix(node: Node, *arrays: Array) -> Launch:
    return mix_experts.bind(*arrays)


@implements(ops.MixExpertsBackward)
def _mix_backward(node: Node, *arrays: Array) -> Launch:
    return mix_experts_backward.bind(*arrays)
