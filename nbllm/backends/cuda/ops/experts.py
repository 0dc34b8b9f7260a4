"""Routing tokens to experts, the experts' products, and the mixing of their results."""

from collections.abc import Callable

from numpy import int32

from nbllm.backends import routing
from nbllm.backends.cuda.access import load_value, store_value
from nbllm.backends.cuda.arguments import Matrix, OutMatrix
from nbllm.backends.cuda.compiler import THREADS, device, hardware, implements, kernel
from nbllm.backends.cuda.driver.card import WARP
from nbllm.backends.cuda.driver.memory import CardArray, Workspace, takes_workspace
from nbllm.backends.cuda.gemm.choice import multiply
from nbllm.backends.cuda.gemm.product import Product
from nbllm.backends.cuda.reductions import ONE, ZERO, lanes_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.registry import every_tensor
from nbllm.backends.shared import compiled_copy
from nbllm.backends.signatures import In, Ints, Out, OutInts
from nbllm.graph import experts as ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import InTurn, Launch

per_token = compiled_copy(routing, device)


def warp_kernel(function: Callable[..., None]) -> kernel:
    return kernel(function, WARP)


@warp_kernel
def route(shares: Out, experts: OutInts, logits: In, ranks: In) -> None:
    t = cuda.blockIdx.x * WARP + cuda.threadIdx.x
    if t < len(logits):
        per_token.choose(shares, experts, logits, ranks, t)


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
    expert = cuda.blockIdx.x
    lane = cuda.threadIdx.x
    stretch = (len(experts) + WARP - 1) // WARP
    first = lane * stretch
    end = min((lane + 1) * stretch, len(experts))
    earlier = ZERO
    own = ZERO
    in_lower_lanes = ZERO  # exact, as there are fewer than 2²⁴ routes
    for at in range(first, end):
        earlier += ONE if experts[at] < expert else ZERO
        own += ONE if experts[at] == expert else ZERO
    for distance in (1, 2, 4, 8, 16):
        other = hardware.shuffle_xor(own, distance)
        own = own + other
        in_lower_lanes = in_lower_lanes + (other if lane & distance else ZERO)
    place = int32(lanes_sum(earlier, WARP) + in_lower_lanes)
    if lane == 0:
        bounds[expert] = place
    for at in range(first, end):
        if experts[at] == expert:
            places[at] = place
            tokens[place] = at // used
            owners[place] = expert
            place += 1


@kernel
def mix_experts(y: OutMatrix, rows: Matrix, shares: In, places: Ints) -> None:
    used = shares.shape[1]
    for t in range(cuda.blockIdx.x, y.rows, cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.columns, THREADS):
            total = ZERO
            for k in range(used):
                total += load_value(rows, places[t * used + k], j) * shares[t, k]
            store_value(y, t, j, total)


@warp_kernel
def mix_experts_backward(
    drows: OutMatrix, dshares: Out, dy: Matrix, rows: Matrix, shares: In, places: Ints
) -> None:
    """The grid is (tokens, routes of each)."""
    t = cuda.blockIdx.x
    k = cuda.blockIdx.y
    place = places[t * shares.shape[1] + k]
    products = ZERO
    for j in range(cuda.threadIdx.x, dy.columns, WARP):
        upstream = load_value(dy, t, j)
        products += upstream * load_value(rows, place, j)
        store_value(drows, place, j, upstream * shares[t, k])
    products = lanes_sum(products, WARP)
    if cuda.threadIdx.x == 0:
        dshares[t, k] = products


@implements(ops.ExpertLinear, takes_workspace, weight=1, narrow=every_tensor)
@implements(ops.ExpertLinearBackwardInput, takes_workspace, weight=1, narrow=every_tensor)
@implements(ops.ExpertLinearBackwardWeight, takes_workspace, narrow=lambda _: (1, 2))
def _linear(node: Node, *arrays: CardArray, work: Workspace) -> Launch:
    c, a, b, bounds, *addends = arrays
    op = node.op
    has_routes = isinstance(op, ops.ExpertLinear | ops.ExpertLinearBackwardInput)
    product = Product(
        c,
        a,
        b,
        transpose_a=not has_routes,
        transpose_b=isinstance(op, ops.ExpertLinear),
        addend=c if node.accumulate else next(iter(addends), None),
        bounds=bounds,
        longest=getattr(op, "longest", c.rows // (bounds.columns - 1)),
    )
    return multiply(work, product)


@implements(ops.Route)
def _route(node: Node[ops.Route], *arrays: CardArray) -> Launch:
    shares, experts, places, tokens, owners, bounds, logits = arrays[:7]
    return InTurn(
        [
            route.bind((-(-shares.rows // WARP),), shares, experts, logits, arrays[-1]),
            sort_routes.bind(bounds.shape, places, tokens, owners, bounds, experts, node.op.used),
        ]
    )


@implements(ops.RouteBackward)
def _route_backward(node: Node, *arrays: CardArray) -> Launch:
    return route_backward.bind((-(-arrays[0].rows // WARP),), *arrays)


@implements(ops.MixExperts, narrow=lambda _: (0, 1))
def _mix(node: Node, *arrays: CardArray) -> Launch:
    return mix_experts.bind_rows(arrays[0].rows, *arrays)


@implements(ops.MixExpertsBackward, narrow=lambda _: (0, 2, 3))
def _mix_backward(node: Node, *arrays: CardArray) -> Launch:
    return mix_experts_backward.bind(arrays[1].shape, *arrays)
