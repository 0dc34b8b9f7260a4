"""One row per op and shape. Sizes are awkward on purpose: ones, primes, and just past each block size."""

from dataclasses import dataclass, replace

import numpy as np

from nbllm.dtypes import BLOCK_TYPES, DType
from nbllm.graph import experts, ops, recurrent
from nbllm.graph.graph import Op
from tests.backends import reference


@dataclass
class Values:
    """Random numbers. They get a gradient unless they are frozen or not float32."""

    shape: tuple
    spread: float = 1.0
    dtype: DType = DType.F32
    frozen: bool = False
    mean: float = 0.0


@dataclass
class Case:
    label: str
    op: Op
    inputs: list  # Values, or fixed arrays
    #: Too much work for the CUDA simulator, which runs an OS thread for each CUDA thread.
    large: bool = False

    @property
    def id(self):
        return f"{self.op.name}-{self.label}"


REFERENCES = {
    ops.Copy: reference.copy,
    ops.GetRows: reference.get_rows,
    ops.Linear: reference.linear,
    ops.Reshape: reference.reshape,
    ops.Add: reference.add,
    ops.Norm: reference.norm,
    ops.RopeTable: reference.rope_table,
    ops.Rope: reference.rope,
    ops.Attention: reference.attention,
    ops.DecodeAttention: reference.decode_attention,
    ops.CachedAttention: reference.cached_attention,
    ops.Activation: reference.activation,
    ops.OutputLoss: reference.output_loss,
    recurrent.Convolution: reference.convolution,
    recurrent.DeltaRule: reference.delta_rule,
    recurrent.Scan: reference.scan,
    experts.Route: reference.route,
    experts.ExpertLinear: reference.expert_linear,
    experts.MixExperts: reference.mix_experts,
}


def ids(count, limit):
    return np.random.default_rng(count).integers(limit, size=count, dtype=np.int32)


def frequencies(head_size):
    return (1e4 ** -(np.arange(0, head_size, 2) / head_size)).astype(np.float32)


def linear(tokens, inputs, outputs, dtype=DType.F32, residual=False, **flags):
    values = [Values((tokens, inputs)), Values((outputs, inputs), dtype=dtype)]
    label = f"{tokens}x{inputs}x{outputs}-{dtype.name}" + "-residual" * residual
    return Case(label, ops.Linear(), values + [Values((tokens, outputs), 5.0)] * residual, **flags)


def rope(tokens, heads, head_size, distance=1):
    (table,) = reference.rope_table(ids(tokens, 500), frequencies(head_size), head_size, distance, 1.0)
    inputs = [Values((tokens, heads * head_size)), table.astype(np.float32)]
    return Case(f"{tokens}x{heads}x{head_size}-{distance}", ops.Rope(distance), inputs)


def attention(
    segments, heads, kv_heads, head_size, spread=1.0, window=10**6, alibi=False, shared=(), **flags
):
    """Makes an attention case in which each segment also sees `shared` rows of the last that shares none."""
    starts = starts_of(segments)
    lengths = np.repeat(shared or 0, segments if shared else sum(segments))
    prefix_starts = np.maximum.accumulate(starts * (lengths == 0))
    prefixes = [prefix_starts, (prefix_starts + lengths).astype(np.int32)]
    starts = np.maximum(starts, np.arange(len(starts)) - window + 1).astype(np.int32)
    q, kv = (Values((len(starts), count * head_size), spread) for count in (heads, kv_heads))
    label = f"{'+'.join(map(str, segments))}x{heads}x{kv_heads}x{head_size}" + "-alibi" * alibi
    slopes = [np.geomspace(0.5, 0.01, heads, dtype=np.float32)] * alibi
    inputs = [q, kv, kv, starts, *prefixes, *slopes]
    return Case(label + "-shared" * bool(shared), ops.Attention(head_size, head_size**-0.5), inputs, **flags)


def cached_attention(past, tokens, heads, kv_heads, head_size, window=10**6, alibi=False, **flags):
    """Makes a case whose KV cache has two rows to spare."""
    starts = np.maximum(0, past + np.arange(tokens) - window + 1).astype(np.int32)
    q = Values((tokens, heads * head_size))
    kv = Values((past + tokens + 2, kv_heads * head_size))
    slopes = [np.geomspace(0.5, 0.01, heads, dtype=np.float32)] * alibi
    op = ops.CachedAttention(head_size, head_size**-0.5)
    label = f"{past}+{tokens}x{heads}x{kv_heads}x{head_size}"
    return Case(label, op, [np.int32([past]), q, kv, kv, starts, *slopes], **flags)


def decode_attention(spans, heads, kv_heads, head_size, alibi=False, **flags):
    """Makes a decoding case. Each span is the first and the last row of the cache that a token sees."""
    starts, places = np.int32(spans).T.copy()
    q = Values((len(spans), heads * head_size))
    kv = Values((places.max() + 3, kv_heads * head_size))
    slopes = [np.geomspace(0.5, 0.01, heads, dtype=np.float32)] if alibi else []
    op = ops.DecodeAttention(head_size, head_size**-0.5)
    label = f"{len(spans)}x{heads}x{kv_heads}x{head_size}"
    return Case(label, op, [places, q, kv, kv, starts, *slopes], **flags)


def capped(case):
    return replace(case, label=f"{case.label}-capped", op=replace(case.op, cap=1.5))


def with_sinks(case):
    queries = next(x for x in case.inputs if isinstance(x, Values))
    inputs = [*case.inputs, Values((queries.shape[1] // case.op.head_size,), 2.0, mean=1.0)]
    return replace(case, label=f"{case.label}-sinks", op=replace(case.op, has_sinks=True), inputs=inputs)


def starts_of(segments):
    return np.repeat(np.cumsum([0, *segments[:-1]]), segments).astype(np.int32)


def convolution(segments, channels, taps, **flags):
    inputs = [Values((sum(segments), channels)), Values((channels, taps)), starts_of(segments)]
    return Case(f"{'+'.join(map(str, segments))}x{channels}x{taps}", recurrent.Convolution(), inputs, **flags)


def delta_rule(segments, groups, heads, size, fading=0.05, **flags):
    tokens = sum(segments)
    label = f"{'+'.join(map(str, segments))}x{groups}x{heads}x{size}-{fading}"
    keys = Values((tokens, groups * size), size**-0.5)
    v = Values((tokens, heads * size))
    g = Values((tokens, heads), fading / 3, mean=-fading)
    beta = Values((tokens, heads), 0.2, mean=0.5)
    return Case(label, recurrent.DeltaRule(), [keys, keys, v, g, beta, starts_of(segments)], **flags)


def scan(segments, groups, heads, key_size, size, fading=0.05, **flags):
    tokens = sum(segments)
    label = f"{'+'.join(map(str, segments))}x{groups}x{heads}x{key_size}x{size}-{fading}"
    keys = Values((tokens, groups * key_size), key_size**-0.5)
    g = Values((tokens, heads), fading / 3, mean=-fading)
    inputs = [keys, keys, Values((tokens, heads * size)), g, starts_of(segments)]
    return Case(label, recurrent.Scan(groups), inputs, **flags)


def expert_linear(counts, inputs, outputs, dtype=DType.F32, addend=False, **flags):
    values = [Values((sum(counts), inputs)), Values((len(counts) * outputs, inputs), dtype=dtype)]
    values += [np.cumsum([0, *counts], dtype=np.int32), *[Values((sum(counts), outputs))] * addend]
    label = f"{'+'.join(map(str, counts))}x{inputs}x{outputs}-{dtype.name}"
    return Case(label, experts.ExpertLinear(max(counts)), values, **flags)


def loss(tokens, scored, channels, vocabulary, spread=0.3, dtype=DType.F32, frozen=False, cap=0.0, **flags):
    weight = Values((vocabulary, channels), spread, dtype, frozen)
    inputs = [Values((tokens, channels)), weight, ids(tokens, vocabulary), np.int32([scored])]
    label = f"{scored}of{tokens}x{channels}x{vocabulary}-{dtype.name}" + "-frozen" * frozen
    return Case(label + "-capped" * bool(cap), ops.OutputLoss(cap), inputs, **flags)


def taught(student, channels, vocabulary, dtype=DType.F32, **teaching):
    states = Values((student.inputs[0].shape[0], channels), frozen=True)
    inputs = [*student.inputs, states, Values((vocabulary, channels), 0.3, dtype, frozen=True)]
    label = f"{student.label}-taught-by-{channels}x{vocabulary}-{dtype.name}"
    return replace(
        student, label=label, op=replace(student.op, teaching=ops.Teaching(**teaching)), inputs=inputs
    )


CASES = [
    Case("matrix", ops.Copy(), [Values((5, 67))]),
    Case("vector", ops.Copy(-0.3), [Values((19,))]),
    Case("matrix", ops.Add(), [Values((5, 67)), Values((5, 67))]),
    Case("bias", ops.Add(), [Values((70, 19)), Values((19,))]),
    Case("wider", ops.Reshape(57), [Values((6, 19))]),
    Case("repeats", ops.GetRows(), [Values((7, 67)), ids(23, 7)]),
    Case("one", ops.GetRows(), [Values((1, 1)), ids(1, 1)]),
    Case("F16", ops.GetRows(), [Values((9, 35), dtype=DType.F16), ids(5, 9)]),
    Case("BF16", ops.GetRows(), [Values((9, 35), dtype=DType.BF16), ids(5, 9)]),
    linear(1, 1, 1),
    linear(1, 137, 11, residual=True),
    linear(1, 43, 19, DType.F16),
    linear(1, 1536, 70, DType.Q4_K, large=True),
    linear(7, 13, 17),
    linear(12, 32, 64),
    linear(13, 37, 21, residual=True),
    Case("bias", ops.Linear(), [Values((9, 13)), Values((24, 13)), Values((24,), 5.0)]),
    linear(11, 43, 19, DType.F16),
    linear(12, 40, 20, DType.BF16),
    linear(131, 20, 67),
    linear(131, 20, 40),
    linear(3, 260, 8, residual=True),
    linear(300, 132, 260, residual=True, large=True),
    linear(5, 1201, 131, residual=True, large=True),
    linear(1109, 67, 5, large=True),
    linear(45, 603, 1211, DType.BF16, large=True),
    linear(40, 512, 1024, large=True),
    linear(3, 32, 5, DType.Q5_0),
    *(linear(7, 768, 43, dtype, large=True) for dtype in BLOCK_TYPES),
    linear(133, 608, 1211, DType.Q4_0, residual=True, large=True),
    Case("1x3", ops.Norm(1e-5), [Values((1, 3)), Values((3,))]),
    Case("7x67", ops.Norm(1e-5), [Values((7, 67)), Values((67,))]),
    Case("epsilon-matters", ops.Norm(1e-2), [Values((37, 16), 0.05), Values((16,))]),
    Case("beyond-f16", ops.Norm(1e-5), [Values((3, 300), 1e6), Values((300,))]),
    Case("heads", ops.Norm(1e-5), [Values((5, 3 * 18)), Values((18,))]),
    Case("centered", ops.Norm(1e-2, True), [Values((9, 67)), Values((67,))]),
    Case("centered-heads-bias", ops.Norm(1e-5, True), [Values((3, 2 * 37)), Values((37,)), Values((37,))]),
    Case("wide", ops.Norm(1e-5, True), [Values((2, 2 * 259)), Values((259,)), Values((259,))], large=True),
    Case("many", ops.Norm(1e-5, True), [Values((150, 6 * 40)), Values((40,)), Values((40,))], large=True),
    Case("9x10", ops.RopeTable(10), [ids(9, 100_000), frequencies(10)]),
    Case("partial", ops.RopeTable(10, 1, 1.3), [ids(3, 900), frequencies(6)]),
    Case("partial-halves", ops.RopeTable(10, 3, 1.3), [ids(3, 900), frequencies(6)]),
    rope(1, 1, 2),
    rope(7, 3, 10),
    rope(5, 2, 80),
    rope(3, 2, 74, distance=37),
    rope(3, 3, 44, distance=5),
    attention([2], 1, 1, 2),
    attention([7], 4, 2, 6),
    attention([20, 1, 17], 2, 1, 18),
    attention([70], 1, 1, 8, window=9),
    attention([75], 1, 1, 136, large=True),
    attention([3, 33], 2, 1, 6, alibi=True),
    attention([210, 40], 6, 2, 16, alibi=True, window=150, large=True),
    attention([229], 6, 2, 64, large=True),
    attention([130, 3, 150], 3, 3, 80, large=True),
    attention([200], 2, 1, 16, spread=3.0, large=True),
    attention([5, 2, 1], 2, 1, 6, shared=[0, 5, 3]),
    attention([9, 58, 4], 1, 1, 8, alibi=True, shared=[0, 4, 7]),
    attention([230, 31, 90, 1, 70, 40, 9], 6, 2, 64, shared=[0, 201, 33, 229, 0, 64, 5], large=True),
    attention([3, 140, 100, 30, 67], 2, 1, 80, alibi=True, shared=[0, 0, 1, 130, 32], large=True),
    attention([210, 70, 30, 50], 2, 2, 16, window=100, shared=[0, 20, 70, 0], large=True),
    capped(with_sinks(attention([7, 3], 2, 1, 6))),
    capped(attention([130, 70], 4, 2, 80, window=100, large=True)),
    with_sinks(attention([230, 31, 40], 4, 1, 64, shared=[0, 201, 33], large=True)),
    Case("1x1", ops.Activation(ops.Curve.SILU), [Values((1, 1)), Values((1, 1))]),
    Case("7x67", ops.Activation(ops.Curve.SILU), [Values((7, 67), 3.0), Values((7, 67))]),
    Case("saturated", ops.Activation(ops.Curve.SILU), [Values((4, 40), 80.0), Values((4, 40))]),
    Case("wide", ops.Activation(ops.Curve.SILU), [Values((2, 1100)), Values((2, 1100))], large=True),
    Case("GeGLU", ops.Activation(ops.Curve.GELU), [Values((3, 67), 30.0), Values((3, 67))]),
    *(Case(curve.name, ops.Activation(curve, 1.5), [Values((3, 67), 2.0)]) for curve in ops.Curve),
    Case("saturated", ops.Activation(ops.Curve.SOFTPLUS), [Values((4, 40), 30.0), Values((4, 40))]),
    convolution([1], 1, 4),
    convolution([6, 1, 2, 5], 67, 4),
    convolution([70, 30], 300, 9, large=True),
    delta_rule([3, 1], 1, 2, 3),
    delta_rule([150, 1, 41, 9], 2, 6, 18, large=True),
    delta_rule([64, 70], 1, 1, 136, fading=0.002, large=True),
    delta_rule([80], 2, 2, 16, fading=6.0, large=True),
    scan([3, 1], 1, 2, 3, 2),
    scan([50, 1, 41, 9], 2, 6, 18, 40, large=True),
    scan([40], 1, 2, 136, 7, fading=0.002, large=True),
    scan([80], 2, 2, 16, 16, fading=3.0, large=True),
    Case("by-other-ranks", experts.Route(2), [Values((5, 4)), np.float32(ids(20, 1000).reshape(5, 4))]),
    Case("2of5", experts.Route(2), [Values((37, 5))]),
    Case("all", experts.Route(3), [Values((2, 3))]),
    Case("8of128", experts.Route(8), [Values((150, 128))], large=True),
    expert_linear([3, 0, 7], 13, 17, addend=True),
    expert_linear([1, 0, 1], 13, 17, addend=True),
    expert_linear([0, 2], 32, 5, DType.Q4_0),
    expert_linear([130, 1, 0, 67], 96, 131, large=True),
    expert_linear([1, 0, 30], 96, 70, DType.MXFP4, addend=True, large=True),
    expert_linear([70, 9], 256, 70, DType.Q4_K, large=True),
    Case("3x2x67", experts.MixExperts(), [Values((6, 67)), Values((3, 2)), np.int32([4, 0, 1, 5, 3, 2])]),
    loss(1, 1, 3, 2),
    loss(5, 4, 13, 67, spread=1.0, cap=3.0),
    loss(9, 6, 13, 67),
    loss(4, 0, 8, 16),
    loss(5, 5, 16, 300, spread=8.0),
    loss(6, 5, 13, 37, frozen=True),
    loss(6, 5, 12, 40, dtype=DType.F16),
    loss(6, 5, 256, 77, dtype=DType.Q6_K, large=True),
    loss(600, 531, 40, 1031, large=True),
    taught(loss(3, 2, 5, 67), 7, 67),
    taught(loss(2, 2, 5, 67, frozen=True, cap=1.5), 32, 70, DType.Q8_0, temperature=2.0, weight=0.3, cap=2.0),
    taught(loss(2, 2, 9, 300, cap=3.0), 4, 259, DType.F16, temperature=0.5, weight=0.9),
    taught(loss(2, 1, 3, 11), 3, 11, weight=0.0),
    taught(loss(530, 520, 40, 131, large=True), 64, 131, DType.Q4_0, temperature=2.0),
]

#: These have no gradient.
GENERATION_CASES = [
    decode_attention([(0, 0)], 1, 1, 2),
    decode_attention([(20, 37), (0, 4), (9, 9)], 2, 1, 18, alibi=True),
    decode_attention([(3, 600), (700, 790)], 9, 3, 64, large=True),
    decode_attention([(0, 5)], 2, 2, 520, large=True),
    capped(with_sinks(decode_attention([(2, 9), (11, 11)], 2, 1, 18))),
    capped(with_sinks(cached_attention(30, 5, 2, 1, 6, window=9))),
    cached_attention(0, 1, 1, 1, 2),
    cached_attention(37, 1, 4, 2, 18, window=20, alibi=True),
    cached_attention(30, 5, 2, 1, 6, window=9, alibi=True),
    cached_attention(300, 1, 9, 3, 64, large=True),
    cached_attention(201, 70, 4, 2, 80, large=True),
]
