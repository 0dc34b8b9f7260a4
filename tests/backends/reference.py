"""Every forward op and optimizer step in float64 NumPy, sharing no code with nbllm."""

import numpy as np


def copy(x, factor):
    return (x * factor,)


def get_rows(table, rows):
    return (table[rows],)


def linear(x, weight, residual=0):
    return (x @ weight.T + residual,)


def rms_norm(x, weight, epsilon):
    scale = (np.mean(x * x, axis=1) + epsilon) ** -0.5
    return x * scale[:, None] * weight, scale


def rope_table(positions, frequencies):
    angles = (positions.astype(np.float32)[:, None] * frequencies.astype(np.float32)).astype(np.float64)
    sines = np.stack([-np.sin(angles), np.sin(angles)], axis=2).reshape(len(angles), -1)
    return (np.hstack([np.cos(angles).repeat(2, axis=1), sines]),)


def rope(x, table, inverse):
    cos, sin = (half[:, None, 1::2] for half in np.hsplit(table, 2))
    sin = -sin if inverse else sin
    heads = x.reshape(len(x), -1, table.shape[1] // 2)
    even, odd = heads[..., 0::2], heads[..., 1::2]
    return (np.stack([even * cos - odd * sin, even * sin + odd * cos], axis=3).reshape(x.shape),)


def logsumexp(x):
    peak = x.real.max(axis=-1, keepdims=True)
    return np.log(np.exp(x - peak).sum(axis=-1)) + peak[..., 0]


def attention(q, k, v, starts, head_size, scale):
    tokens, group = len(q), q.shape[1] // k.shape[1]
    q, k, v = (x.reshape(tokens, -1, head_size).transpose(1, 0, 2) for x in (q, k, v))
    k, v = k.repeat(group, axis=0), v.repeat(group, axis=0)
    rows = np.arange(tokens)
    visible = (rows >= starts[:, None]) & (rows <= rows[:, None])
    scores = np.where(visible, q @ k.transpose(0, 2, 1) * scale, -1e300)
    total = logsumexp(scores)
    return (np.exp(scores - total[..., None]) @ v).transpose(1, 0, 2).reshape(tokens, -1), total


def swiglu(gate, up):
    return (gate / (1 + np.exp(-gate)) * up,)


def output_loss(x, weight, targets, count):
    logits, scored = x @ weight.T, np.arange(len(x)) < count[0]
    losses = logsumexp(logits) - logits[np.arange(len(x)), targets]
    return losses * scored, logits.real.argmax(axis=1) * scored


def adamw(weight, mean, variance, gradient, step, learning_rate, decay):
    mean = 0.9 * mean + 0.1 * gradient
    variance = 0.999 * variance + 0.001 * gradient**2
    update = mean / (1 - 0.9**step) / (np.sqrt(variance / (1 - 0.999**step)) + 1e-8)
    return weight * (1 - learning_rate * decay) - learning_rate * update, mean, variance


def sgd(weight, gradient, learning_rate, decay):
    return weight * (1 - learning_rate * decay) - learning_rate * gradient


def moments_8bit(codes, floors):
    """Means and variances, as floats with three bits of mantissa and float32's exponent."""
    signs, steps = np.where(codes[0] >= 128, -1, 1) * (codes[0] % 128 > 0), codes % np.int64([[128], [256]])
    exponents, eighths = np.divmod(steps + floors.reshape(-1, 2).T.repeat(256, axis=1), 8)
    return 2.0 ** (exponents - 127) * (1 + eighths / 8) * [signs, np.ones(len(signs))]
