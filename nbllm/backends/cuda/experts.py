"""Routing tokens to experts, the experts' products, and the mixing of their results."""

from collections.abc import Callable

from numpy import int32

from nbllm.backends import routing
from nbllm.backends.cuda.compiler import THREADS, device, hardware, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import ONE, WARP, ZERO, lanes_sum
from nbllm.backends.cuda.tile import PANEL, make_product
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.shared import compiled_copy
from nbllm.backends.signatures import Bytes, In, Ints, Out, OutInts
from nbllm.graph import experts as ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import InTurn, Launch

per_token = compiled_copy(routing, device)
_product = make_product(1)


def warp_kernel(function: Callable[..., None]) -> kernel:
    return kernel(function, WARP)


@warp_kernel
def route(shares: Out, experts: OutInts, logits: In) -> None:
    t = cuda.blockIdx.x * WARP + cuda.threadIdx.x
    if t < len(logits):
        per_token.choose(shares, experts, logits, t)


@warp_kernel
def route_backward(dlogits: Out, dshares: In, shares: In, experts: Ints) -> None:
    t = cuda.blockIdx.x * WARP + cuda.threadIdx.x
    if t < len(dlogits):
        per_token.choose_backward(dlogits, dshares, shares, experts, t)


@warp_kernel
def sort_routes(
    places: OutInts, tokens: OutInts, owners: OutInts, bounds: OutInts, experts: Ints, used: int
) -> None:
    """A warp places one expert's routes, and each lane those within its own stretch of the list."""
    expert, lane, stretch = cuda.blockIdx.x, cuda.threadIdx.x, (len(experts) + WARP - 1) // WARP
    first, end = lane * stretch, min((lane + 1) * stretch, len(experts))
    earlier, own, in_lower_lanes = ZERO, ZERO, ZERO  # exact, as there are fewer than 2²⁴ routes
    for at in range(first, end):
        earlier += ONE if experts[at] < expert else ZERO
        own += ONE if experts[at] == expert else ZERO
    for distance in (1, 2, 4, 8, 16):
        other = hardware.shuffle_xor(own, distance)
        own, in_lower_lanes = own + other, in_lower_lanes + (other if lane & distance else ZERO)
    place = int32(lanes_sum(earlier, WARP) + in_lower_lanes)
    if lane == 0:
        bounds[expert] = place
    for at in range(first, end):
        if experts[at] == expert:
            places[at], tokens[place], owners[place] = place, at // used, expert
            place += 1


def expert_matmul(
    c: Out,
    addend: In,
    a: Bytes,
    b: Bytes,
    bounds: Ints,
    dtype: int,
    transpose_a: bool,
    transpose_b: bool,
    add: bool,
) -> None:
    """The grid's third axis is the expert. Routes index `a`, and `b` if that is no weight, or else `c`."""
    expert, weight_rows = cuda.blockIdx.z, (len(c) if transpose_a else len(b)) // cuda.gridDim.z
    routes = int(bounds[expert]), int(bounds[expert + 1])
    own = expert * weight_rows, (expert + 1) * weight_rows
    (top, bottom), (first, end) = (own, routes) if transpose_a else (routes, own)
    if cuda.blockIdx.y * PANEL < bottom - top:
        rows, m = a[routes[0] : routes[1]], bottom - top
        steps = 0, len(rows) if transpose_a else a.shape[1] // 4
        _product(
            c[top:bottom],
            addend[top:bottom],
            rows,
            b[first:end],
            m,
            steps,
            dtype,
            transpose_a,
            transpose_b,
            add,
        )


_expert_matmul = kernel(expert_matmul, blocks=2)


@kernel
def mix_experts(y: Out, rows: In, shares: In, places: Ints) -> None:
    used = shares.shape[1]
    for t in range(cuda.blockIdx.x, len(y), cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            total = ZERO
            for k in range(used):
                total += rows[places[t * used + k], j] * shares[t, k]
            y[t, j] = total


@warp_kernel
def mix_experts_backward(drows: Out, dshares: Out, dy: In, rows: In, shares: In, places: Ints) -> None:
    """The grid is (tokens, routes of each)."""
    t, k, products = cuda.blockIdx.x, cuda.blockIdx.y, ZERO
    place = places[t * shares.shape[1] + k]
    for j in range(cuda.threadIdx.x, dy.shape[1], WARP):
        drows[place, j] = dy[t, j] * shares[t, k]
        products += dy[t, j] * rows[place, j]
    products = lanes_sum(products, WARP)
    if cuda.threadIdx.x == 0:
        dshares[t, k] = products


@implements(ops.ExpertLinear, weight=1)
@implements(ops.ExpertLinearBackwardInput, weight=1)
@implements(ops.ExpertLinearBackwardWeight)
def _linear(
    node: Node, c: CardArray, a: CardArray, b: CardArray, bounds: CardArray, *addend: CardArray
) -> Launch:
    op, count = node.op, bounds.shape[0] - 1
    rows = op.longest if isinstance(op, ops.ExpertLinear | ops.ExpertLinearBackwardInput) else c.rows // count
    grid = -(-c.shape[1] // PANEL), -(-rows // PANEL), count
    operands = c, *(addend or [c]), a.as_bytes(), b.as_bytes(), bounds, int(node.inputs[1].dtype)
    transposes = isinstance(op, ops.ExpertLinearBackwardWeight), isinstance(op, ops.ExpertLinear)
    return _expert_matmul.bind(grid, *operands, *transposes, bool(addend) or node.accumulate)


@implements(ops.Route)
def _route(node: Node[ops.Route], *arrays: CardArray) -> Launch:
    shares, experts, places, tokens, owners, bounds, logits = arrays
    return InTurn(
        [
            route.bind((-(-shares.rows // WARP),), shares, experts, logits),
            sort_routes.bind(bounds.shape, places, tokens, owners, bounds, experts, node.op.used),
        ]
    )


@implements(ops.RouteBackward)
def _route_backward(node: Node, *arrays: CardArray) -> Launch:
    return route_backward.bind((-(-arrays[0].rows // WARP),), *arrays)


@implements(ops.MixExperts)
def _mix(node: Node, *arrays: CardArray) -> Launch:
    return mix_experts.bind_rows(arrays[0].rows, *arrays)


@implements(ops.MixExpertsBackward)
def _mix_backward(node: Node, *arrays: CardArray) -> Launch:
    return mix_experts_backward.bind(arrays[1].shape, *arrays)
