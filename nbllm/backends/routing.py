"""One token's choice of experts, in plain Python that each back end compiles."""

import math

from numpy import float32

from nbllm.backends.signatures import In, Ints, Out, OutInts

_ZERO = float32(0)
_LOWEST = float32("-inf")


def choose(shares: Out, experts: OutInts, logits: In, ranks: In, t: int) -> None:
    """Picks a token's experts from the highest rank down, and computes their shares.

    The first of equals comes first, and any NaN reaches all the shares.
    """
    used = shares.shape[1]
    ceiling = -_LOWEST
    last = -1
    peak = _LOWEST
    total = _ZERO
    for route in range(used):
        best = _LOWEST
        chosen = route
        for expert in range(logits.shape[1]):
            rank = ranks[t, expert]
            total += rank * _ZERO
            if rank > best and (rank < ceiling or (rank == ceiling and expert > last)):
                best = rank
                chosen = expert
        ceiling = best
        last = chosen
        peak = max(peak, logits[t, chosen])
        experts[t * used + route] = chosen
    for route in range(used):
        shares[t, route] = math.exp(logits[t, experts[t * used + route]] - peak)
        total += shares[t, route]
    for route in range(used):
        shares[t, route] /= total


def choose_backward(dlogits: Out, dshares: In, shares: In, experts: Ints, t: int) -> None:
    used = shares.shape[1]
    mean = _ZERO
    for expert in range(dlogits.shape[1]):
        dlogits[t, expert] = _ZERO
    for route in range(used):
        mean += shares[t, route] * dshares[t, route]
    for route in range(used):
        dlogits[t, experts[t * used + route]] = shares[t, route] * (dshares[t, route] - mean)
