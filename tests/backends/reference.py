"""Every forward op and optimizer step in float64 NumPy, sharing no code with nbllm."""

import numpy as np


def copy(x, factor):
    return (x * factor,)


def get_rows(table, rows):
    return (table[rows],)


def linear(x, weight, residual=0):
    return (x @ weight.T + residual,)


def reshape(x, columns):
    return (x.reshape(-1, columns),)


def add(x, addend):
    return (x + addend,)


def norm(x, weight, bias=0, *, epsilon, centered):
    heads = x.reshape(len(x), -1, len(weight))
    mean = heads.mean(axis=2, keepdims=True) * centered
    scale = (((heads - mean) ** 2).mean(axis=2, keepdims=True) + epsilon) ** -0.5
    y = (heads - mean) * scale * weight + bias
    return y.reshape(x.shape), np.concatenate([mean, scale], axis=2).reshape(len(x), -1)


def rope_pairs(head_size, distance):
    firsts = np.r_[:distance, 2 * distance : head_size : 2]
    return firsts, firsts + np.where(firsts < distance, distance, 1)


def rope_table(positions, frequencies, head_size, distance, magnitude):
    angles = (positions.astype(np.float32)[:, None] * frequencies.astype(np.float32)).astype(np.float64)
    turns = np.ones((len(positions), head_size // 2), complex)
    turns[:, : len(frequencies)] = magnitude * np.exp(1j * angles)
    firsts, seconds = rope_pairs(head_size, distance)
    cos, sin = np.zeros((2, len(turns), head_size))
    cos[:, firsts] = turns.real
    cos[:, seconds] = turns.real
    sin[:, firsts] = -turns.imag
    sin[:, seconds] = turns.imag
    return (np.hstack([cos, sin]),)


def rope(x, table, distance, inverse):
    firsts, seconds = rope_pairs(table.shape[1] // 2, distance)
    cos, sin = (half[:, None, seconds] for half in np.hsplit(table, 2))
    sin = -sin if inverse else sin
    heads = x.reshape(len(x), -1, table.shape[1] // 2).copy()
    a = heads[..., firsts]
    b = heads[..., seconds]
    heads[..., firsts] = a * cos - b * sin
    heads[..., seconds] = a * sin + b * cos
    return (heads.reshape(x.shape),)


def logsumexp(x):
    peak = x.real.max(axis=-1, keepdims=True)
    return np.log(np.exp(x - peak).sum(axis=-1)) + peak[..., 0]


def attention(q, k, v, starts, prefix_starts, prefix_stops, by_head=0, **op):
    keys = np.arange(len(k))
    in_sample = (keys >= starts[:, None]) & (keys <= keys[:, None])
    in_prefix = (keys >= prefix_starts[:, None]) & (keys < prefix_stops[:, None])
    return masked_attention(q, k, v, in_sample | in_prefix, by_head, **op)


def cached_attention(past, q, k, v, starts, by_head=0, **op):
    keys = np.arange(len(k))
    own = past[0] + np.arange(len(q))[:, None]
    return masked_attention(q, k, v, (keys >= starts[:, None]) & (keys <= own), by_head, **op)


def masked_attention(q, k, v, visible, by_head, head_size, scale, cap, has_sinks):
    """A key's distance is the number of later keys that the query sees."""
    tokens = len(q)
    group = q.shape[1] // k.shape[1]
    q, k, v = (x.reshape(len(x), -1, head_size).transpose(1, 0, 2) for x in (q, k, v))
    k = k.repeat(group, axis=0)
    v = v.repeat(group, axis=0)
    distances = visible.sum(axis=1, keepdims=True) - visible.cumsum(axis=1)
    scores = q @ k.transpose(0, 2, 1) * scale
    by_head = np.reshape(by_head, (-1, 1, 1))
    scores = cap * np.tanh(scores / cap) if cap else scores
    scores = np.where(visible, scores if has_sinks else scores - by_head * distances, -1e300)
    sinks = np.broadcast_to(by_head if has_sinks else -1e300, (len(q), tokens, 1))
    total = logsumexp(np.concatenate([scores, sinks], axis=2))
    return (np.exp(scores - total[..., None]) @ v).transpose(1, 0, 2).reshape(tokens, -1), total


def decode_attention(places, q, k, v, starts, by_head=0, **op):
    rows = (
        cached_attention([at], q[[t]], k, v, starts[[t]], by_head, **op)[0] for t, at in enumerate(places)
    )
    return (np.vstack(list(rows)),)


def activation(x, up=1, *, curve, limit):
    below = np.where(x.real > limit, limit, x)
    curves = {
        "CLAMPED_QUICK_GELU": below / (1 + np.exp(-1.702 * below)),
        "EXP": np.exp(x),
        "SILU": x / (1 + np.exp(-x)),
        "GELU": x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        "RELU": np.where(x.real < 0, 0, x),
        "SQUARED_RELU": np.where(x.real < 0, 0, x) ** 2,
        "CLAMP": np.where(abs(x.real) > limit, np.copysign(limit, x.real), x),
        "SOFT_CAP": limit * np.tanh(x / (limit or 1)) if curve.name == "SOFT_CAP" else 0,
        "SIGMOID": 1 / (1 + np.exp(-x)),
        "SOFTPLUS": np.log(1 + np.exp(x)),
    }
    return (curves[curve.name] * up,)


def convolution(x, weight, starts, reverse):
    y = np.zeros(x.shape, np.result_type(x, weight))
    for t, start in enumerate(starts):
        seen = x[max(start, t + 1 - weight.shape[1]) : t + 1]
        y[t] = (seen * weight.T[-len(seen) :]).sum(axis=0)
    return (y,)


def delta_rule(q, k, v, g, beta, starts):
    """Runs the delta rule token by token, where the kernels go by chunks."""
    tokens, heads = g.shape
    size = v.shape[1] // g.shape[1]
    q, k = (np.tile(x, v.shape[1] // x.shape[1]).reshape(tokens, heads, size) for x in (q, k))
    state = np.zeros((heads, size, size))
    y = []
    errors = []
    states = []
    for t in range(tokens):
        if t % 64 == 0:
            states.append(np.hstack(state))
        state = state * np.exp(g[t])[:, None, None] * (starts[t] != t)
        errors.append(v[t].reshape(heads, size) - np.einsum("hij,hi->hj", state, k[t]))
        state = state + k[t][:, :, None] * (beta[t][:, None] * errors[-1])[:, None]
        y.append(np.einsum("hij,hi->hj", state, q[t]))
    return np.reshape(y, v.shape), np.reshape(errors, v.shape), np.vstack(states)


def scan(q, k, v, g, starts, *, groups):
    """Is attention without a softmax, where the kernels carry a state."""
    tokens, heads = g.shape
    q, k = (np.repeat(x.reshape(tokens, groups, -1), heads // groups, axis=1) for x in (q, k))
    rows = np.arange(tokens)
    is_seen = ((starts[:, None] <= rows) & (rows <= rows[:, None]))[..., None]
    fading = np.exp(np.where(is_seen, g.cumsum(axis=0)[:, None] - g.cumsum(axis=0), 0)) * is_seen
    scores = np.einsum("thi,shi->tsh", q, k) * fading
    return (np.einsum("tsh,shj->thj", scores, v.reshape(tokens, heads, -1)).reshape(v.shape),)


def route(logits, ranks=None, *, used):
    experts = np.argsort(-(logits if ranks is None else ranks).real, axis=1, kind="stable")[:, :used]
    chosen = np.take_along_axis(logits, experts, axis=1)
    order = np.argsort(experts.ravel(), kind="stable")
    bounds = np.searchsorted(experts.ravel()[order], np.arange(logits.shape[1] + 1))
    return (
        np.exp(chosen - logsumexp(chosen)[:, None]),
        experts.ravel(),
        order.argsort(),
        order // used,
        experts.ravel()[order],
        bounds,
    )


def expert_linear(x, weight, bounds, addend=0, *, longest):
    pairs = zip(np.split(x, bounds[1:-1]), np.split(weight, len(bounds) - 1), strict=True)
    return (np.vstack([rows @ matrix.T for rows, matrix in pairs]) + addend,)


def mix_experts(rows, shares, places):
    return ((rows[places.reshape(shares.shape)] * shares[..., None]).sum(axis=1),)


def capped(logits, cap):
    return cap * np.tanh(logits / cap) if cap else logits


def output_loss(x, weight, targets, count, *teacher, cap, teaching):
    logits = capped(x @ weight.T, cap)
    scored = np.arange(len(x)) < count[0]
    losses = logsumexp(logits) - logits[np.arange(len(x)), targets]
    if teaching:
        states, head = teacher
        both = logits, capped(states @ head[: len(weight)].T, teaching["cap"])
        softened = (each / teaching["temperature"] for each in both)
        ours, theirs = (each - logsumexp(each)[:, None] for each in softened)
        divergences = (np.exp(theirs) * (theirs - ours[:, : len(head)])).sum(axis=1)
        losses = teaching["weight"] * divergences + (1 - teaching["weight"]) * losses
    return losses * scored, logits.real.argmax(axis=1) * scored


def adamw(weight, mean, variance, gradient, step, learning_rate, decay):
    mean = 0.9 * mean + 0.1 * gradient
    variance = 0.999 * variance + 0.001 * gradient**2
    update = mean / (1 - 0.9**step) / (np.sqrt(variance / (1 - 0.999**step)) + 1e-8)
    return weight * (1 - learning_rate * decay) - learning_rate * update, mean, variance


def adafactor(weight, by_row, by_column, gradient, step, learning_rate, decay, is_relative=True):
    """Takes Adafactor's step on one matrix.

    With a single row, `by_column` is every element's own variance.
    """
    kept = 1 - step**-0.997
    squares = gradient**2 + 1e-30
    by_row = kept * by_row + (1 - kept) * squares.mean(axis=1)
    by_column = kept * by_column + (1 - kept) * squares.mean(axis=0)
    update = gradient / np.sqrt(np.outer(by_row, by_column) / by_row.mean())
    update /= max(1, np.sqrt(np.mean(update**2)))
    size = max(1e-3, np.sqrt(np.mean(weight**2))) if is_relative else 1
    return weight * (1 - learning_rate * decay) - learning_rate * size * update, by_row, by_column


def sgd(weight, gradient, learning_rate, decay):
    return weight * (1 - learning_rate * decay) - learning_rate * gradient


def moments_8bit(codes, floors):
    """Means and variances, as floats with three bits of mantissa and float32's exponent."""
    signs = np.where(codes[0] >= 128, -1, 1) * (codes[0] % 128 > 0)
    steps = codes % np.int64([[128], [256]])
    exponents, eighths = np.divmod(steps + floors.reshape(-1, 2).T.repeat(256, axis=1), 8)
    return 2.0 ** (exponents - 127) * (1 + eighths / 8) * [signs, np.ones(len(signs))]
