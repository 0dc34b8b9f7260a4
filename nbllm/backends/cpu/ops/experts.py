"""Routing tokens to experts, the experts' products, and the mixing of their results."""

import itertools
from collections.abc import Callable

import numpy as np
from numba import prange

from nbllm.backends import routing
from nbllm.backends.cpu.compiler import implements, inline, kernel
from nbllm.backends.cpu.gemm.matmul import bind_matmul, matmul_scratch
from nbllm.backends.cpu.gemm.thin import THIN
from nbllm.backends.cpu.ops.rows import zero
from nbllm.backends.cpu.simd.vector import load, splat, store, sum_lanes
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.shared import compiled_copy
from nbllm.backends.signatures import In, Ints, Out, OutInts
from nbllm.dtypes import Array
from nbllm.graph import experts as ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import InTurn, Launch
from nbllm.runtime.precision import Products

per_token = compiled_copy(routing, inline)


@kernel
def route(
    shares: Out,
    experts: OutInts,
    places: OutInts,
    tokens: OutInts,
    owners: OutInts,
    bounds: OutInts,
    logits: In,
    ranks: In,
) -> None:
    for t in prange(len(logits)):
        per_token.choose(shares, experts, logits, ranks, np.int64(t))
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
        tokens[places[at]] = at // shares.shape[1]
        owners[places[at]] = experts[at]


@kernel
def route_backward(dlogits: Out, dshares: In, shares: In, experts: Ints) -> None:
    for t in prange(len(dlogits)):
        per_token.choose_backward(dlogits, dshares, shares, experts, np.int64(t))


@kernel
def mix_experts(y: Out, rows: In, shares: In, places: Ints) -> None:
    used = shares.shape[1]
    for index in prange(len(y)):
        t = np.int64(index)
        for j in range(0, y.shape[1], WIDTH):
            total = splat(0.0)
            for k in range(used):
                total = total + load(rows, places[t * used + k], j) * shares[t, k]
            store(y, t, j, total)


@kernel
def mix_experts_backward(drows: Out, dshares: Out, dy: In, rows: In, shares: In, places: Ints) -> None:
    used = shares.shape[1]
    for index in prange(len(places)):
        t = np.int64(index) // used
        k = np.int64(index) % used
        place = places[index]
        products = splat(0.0)
        for j in range(0, dy.shape[1], WIDTH):
            store(drows, place, j, load(dy, t, j) * shares[t, k])
            products = products + load(dy, t, j) * load(rows, place, j)
        dshares[t, k] = sum_lanes(products)


def _for_each_expert(bounds: Array, matrices: Array, bind: Callable[[slice, slice], Launch]) -> Launch:
    """Runs a product for each expert, bound during the step, as only then are the bounds known.

    `bind` gets an expert's routes, and its rows of `matrices`.
    """
    size = len(matrices) // (len(bounds) - 1)

    def run() -> None:
        for expert, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
            if start < stop:
                bind(slice(start, stop), slice(expert * size, (expert + 1) * size))()

    for routes in 1, THIN // 2, THIN, None:  # each count has its kernel, which compiles now and not in a step
        bind(slice(routes), slice(size))
    return run


@implements(ops.ExpertLinear, matmul_scratch, weight=1)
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

    def bind(routes: slice, own: slice) -> Launch:
        sums = None if addend is None else addend[routes]
        return bind_matmul(
            y[routes], x[routes], weight[own], scratch, node.inputs[1].dtype, True, sums, products
        )

    return _for_each_expert(bounds, weight, bind)


@implements(ops.ExpertLinearBackwardInput, matmul_scratch, weight=1)
def _backward_input(
    node: Node,
    dx: Array,
    dy: Array,
    weight: Array,
    bounds: Array,
    *scratch: Array,
    products: Products = "f32",
) -> Launch:
    def bind(routes: slice, own: slice) -> Launch:
        addend = dx[routes] if node.accumulate else None
        return bind_matmul(
            dx[routes], dy[routes], weight[own], scratch, node.inputs[1].dtype, False, addend, products
        )

    return _for_each_expert(bounds, weight, bind)


@implements(ops.ExpertLinearBackwardWeight, matmul_scratch)
def _backward_weight(
    node: Node,
    dweight: Array,
    dy: Array,
    x: Array,
    bounds: Array,
    *scratch: Array,
    products: Products = "f32",
) -> Launch:
    def bind(routes: slice, own: slice) -> Launch:
        return bind_matmul(
            dweight[own], dy[routes].T, x[routes], scratch, addend=dweight[own], products=products
        )

    add = _for_each_expert(bounds, dweight, bind)
    return add if node.accumulate else InTurn([zero.bind(dweight), add])  # an expert may have no routes


@implements(ops.Route)
def _route(node: Node, *arrays: Array) -> Launch:
    return route.bind(*arrays[:7], arrays[-1])


@implements(ops.RouteBackward)
def _route_backward(node: Node, *arrays: Array) -> Launch:
    return route_backward.bind(*arrays)


@implements(ops.MixExperts)
def _mix(node: Node, *arrays: Array) -> Launch:
    return mix_experts.bind(*arrays)


@implements(ops.MixExpertsBackward)
def _mix_backward(node: Node, *arrays: Array) -> Launch:
    return mix_experts_backward.bind(*arrays)
