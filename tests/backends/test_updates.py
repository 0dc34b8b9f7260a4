"""The optimizer steps on every back end, against float64 NumPy."""

import numpy as np
import pytest

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DType, from_float32, to_float32
from nbllm.graph import updates
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from tests.backends import reference
from tests.backends.harness import Bench, assert_close
from tests.support import relative_error

each_shape = pytest.mark.parametrize("shape", [(1,), (67,), (9, 131)], ids=str)


class Stepper:
    def __init__(self, backend, op, weight, dtype=DType.F32):
        self.bench = Bench(backend)
        self.weight = Tensor("weight", weight.shape, dtype)
        self.state = op.state(self.weight)
        inputs = Tensor("gradient", weight.shape), Tensor("rates", (5,)), Tensor("key", (1,), DType.I32)
        self.node = Node(op, (self.weight, *self.state, Tensor("squares", (1,))), inputs)
        self.bench.write(self.weight, from_float32(weight.astype(np.float32), dtype))
        self.set_state(*[0] * len(self.state))

    def set_state(self, *values):
        for tensor, each in zip(self.state, values, strict=True):
            self.bench.write(tensor, each)

    def step(self, gradient, step, learning_rate, decay=0, clip=1):
        rates = [learning_rate, 1 - learning_rate * decay, clip, 1 / (1 - 0.9**step), 1 / (1 - 0.999**step)]
        if isinstance(self.node.op, updates.Adafactor):
            rates[3] = step**-0.997
        for tensor, values in zip(self.node.tensors[-4:], ([2], gradient, rates, [-step]), strict=True):
            self.bench.write(tensor, values)
        self.bench.run([self.node])
        squares = self.bench.read(self.node.outputs[-1])[0]
        assert squares == pytest.approx(2 + ((gradient * clip) ** 2).sum(), rel=1e-5, nan_ok=True)
        return to_float32(self.bench.read(self.weight), self.weight.dtype)

    def read_state(self):
        return list(map(self.bench.read, self.state))


@each_shape
def test_adamw(shape, backend):
    weight, mean, root, gradient = np.random.default_rng(0).normal(size=(4, *shape))
    stepper = Stepper(backend, updates.AdamW(), weight)
    stepper.set_state(mean, root**2)
    results = stepper.step(gradient, 7, 0.1, 0.3, clip=0.5), *stepper.read_state()
    expected = reference.adamw(weight, mean, root**2, gradient / 2, 7, 0.1, 0.3)
    for pair in zip(results, expected, strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.parametrize(
    ("shape", "bands", "spread", "is_relative"),
    [
        ((1,), [(1, 1)], 1, True),
        ((67,), [(1, 67)], 1e-5, True),
        ((9, 131), [(1, 9 * 131)], 0.1, False),
        ((130, 129), [(130, 129)], 0.1, True),
        ((300, 3), [(256, 3), (44, 3)], 0.1, True),
    ],
    ids=str,
)
def test_adafactor(shape, bands, spread, is_relative, backend, monkeypatch):
    """The second step is clipped, and the third is not. Some rows have no gradient, as in an embedding."""
    monkeypatch.setattr(updates, "MOST_BAND_ROWS", 256)
    random = np.random.default_rng(0)
    weight = random.normal(0, spread, shape).astype(np.float32)
    stepper = Stepper(backend, updates.Adafactor(is_relative=is_relative), weight)

    def in_bands(values):
        parts = np.split(np.float64(values).ravel(), np.cumsum(np.prod(bands, axis=1))[:-1])
        return list(map(np.reshape, parts, bands))

    expected = [(part, 0, 0) for part in in_bands(weight)]
    for step, size in enumerate([1e-3, 1, 1e-2], 1):
        gradient = random.normal(size=shape) * size * 10 ** random.uniform(-2, 0, shape[-1])
        gradient[1::3] *= step == 2
        parts = zip(expected, in_bands(gradient / 2), strict=True)
        expected = [reference.adafactor(*each, part, step, 0.1, 0.3, is_relative) for each, part in parts]
        results = stepper.step(gradient, step, 0.1, 0.3, clip=0.5), *stepper.read_state()
        for actual, parts in zip(results, zip(*expected, strict=True), strict=True):
            assert_close(actual.ravel(), np.concatenate(parts, axis=None), 2e-6)


def test_adafactor_leaves_a_weight_without_a_gradient_as_it_is(backend):
    stepper = Stepper(backend, updates.Adafactor(), np.ones((3, 70)))
    assert (stepper.step(np.zeros((3, 70)), 1, 0.1) == 1).all()


@each_shape
def test_sgd_keeps_no_state(shape, backend):
    weight, gradient = np.random.default_rng(0).normal(size=(2, *shape))
    stepper = Stepper(backend, updates.Sgd(), weight)
    assert stepper.state == []
    assert_close(
        stepper.step(gradient, 1, 0.1, 0.3, clip=0.5), reference.sgd(weight, gradient / 2, 0.1, 0.3), 1e-6
    )


def test_sgd_with_momentum(backend):
    weight, velocity, gradient = np.random.default_rng(0).normal(size=(3, 9, 31))
    stepper = Stepper(backend, updates.Sgd(momentum=0.8), weight)
    stepper.set_state(velocity)
    velocity = 0.8 * velocity + gradient
    assert_close(stepper.step(gradient, 1, 0.1, 0.3), reference.sgd(weight, velocity, 0.1, 0.3), 1e-6)
    assert_close(stepper.read_state()[0], velocity, 1e-6)


@each_shape
def test_adamw_8bit_steps_exactly_from_its_stored_moments_and_stores_neighbours(shape, backend):
    weight, first, second = np.random.default_rng(0).normal(size=(3, *shape))
    stepper = Stepper(backend, updates.AdamW8bit(), weight)
    moments = np.zeros((2, *shape))
    for step, gradient in enumerate([first, second * 1e-3 ** (second > 0)], 1):
        weight, *exact = reference.adamw(weight, *moments, gradient, step, 0.1, 0.3)
        assert_close(stepper.step(gradient, step, 0.1, 0.3), weight, 1e-6)
        moments = reference.moments_8bit(*stepper.read_state())[:, : weight.size].reshape(2, *shape)
        for stored, values, octaves in zip(moments, exact, (15, 31), strict=True):
            assert (abs(stored - values) <= np.maximum(abs(values) / 8, abs(values).max() / 2**octaves)).all()


def test_adamw_8bit_follows_adamw_across_gradients_of_very_different_sizes():
    random = np.random.default_rng(0)
    sizes = 10 ** random.uniform(-3.5, 0, 2000)
    drift = random.normal(size=2000)
    steppers = [Stepper(CpuBackend(2), op, np.zeros(2000)) for op in (updates.AdamW8bit(), updates.AdamW())]
    for step in range(1, 401):  # long enough that a variance rounded to nearest would be far behind
        gradient = sizes * (drift + random.normal(size=2000)) * (1 if step < 20 else 0.3)
        actual, expected = (stepper.step(gradient, step, 0.01) for stepper in steppers)
    assert relative_error(actual, expected) < 0.1
    assert actual @ expected / (expected @ expected) == pytest.approx(1, abs=0.02)


def test_a_tiny_gradient_beside_a_huge_one_never_makes_a_huge_step(backend):
    stepper = Stepper(backend, updates.AdamW8bit(), np.zeros(40))
    before = stepper.step(10.0 ** np.linspace(-12, 6, 40), 1, 1.0)
    assert abs(stepper.step(np.zeros(40), 2, 1.0) - before).max() < 1


@pytest.mark.parametrize(
    "op",
    [updates.Sgd(), updates.AdamW(), updates.AdamW8bit(), updates.Adafactor(is_relative=False)],
    ids=lambda op: op.name,
)
def test_bf16_keeps_steps_far_below_its_precision_on_average(op, backend):
    start = np.tile([1.25, -1.25], 2000)
    moved = Stepper(backend, op, start, DType.BF16).step(np.ones(4000), 1, 2**-10) - start
    assert set(moved) == {0, -(2**-7)}
    for side in (moved[0::2], moved[1::2]):  # 250 ± 15 of each 2,000 should move
        assert side.mean() == pytest.approx(-(2**-10), rel=0.2)


def test_draws_depend_on_step_and_tensor_but_not_on_the_device(backend):
    def moved(backend, step, stream):
        return Stepper(backend, updates.Sgd(stream), np.full(601, 1.5), DType.BF16).step(
            np.ones(601), step, 2**-8
        )

    first = moved(backend, 1, 2**32 - 1)
    assert (first == moved(CpuBackend(1), 1, 2**32 - 1)).all()
    for other in (moved(backend, 2, 2**32 - 1), moved(backend, 1, 5)):
        assert 0.4 < (first == other).mean() < 0.6


def test_rounding_never_swallows_a_nan(backend):
    gradient = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000] * 9).view(np.float32)
    assert np.isnan(Stepper(backend, updates.Sgd(), np.ones(27), DType.BF16).step(gradient, 1, 1.0)).all()


@pytest.mark.parametrize("kept", [0, -0.5])
def test_combine_takes_any_shapes_and_can_erase_a_nan(kept, backend):
    bench = Bench(backend)
    y, x = np.random.default_rng(0).normal(size=(2, 1, 9 * 31))
    tensors = Tensor("y", (9, 31)), Tensor("x", (1, 9 * 31 + 3)), Tensor("factors", (2,))
    values = (y.reshape(9, 31) if kept else np.nan, np.pad(x, [(0, 0), (3, 0)]), [kept, 3])
    for tensor, each in zip(tensors, values, strict=True):
        bench.write(tensor, each)
    bench.run([Node(updates.Combine(), tensors[:1], (tensors[1].columns(3, 9 * 31 + 3), tensors[2]))])
    assert_close(bench.read(tensors[0]).reshape(1, -1), kept * y + 3 * x, 1e-6)


@each_shape
def test_dot(shape, backend):
    bench = Bench(backend)
    values = np.random.default_rng(0).normal(size=(2, *shape))
    tensors = Tensor("total", (1,)), Tensor("a", shape), Tensor("b", shape)
    for tensor, each in zip(tensors, ([2], *values), strict=True):
        bench.write(tensor, each)
    bench.run([Node(updates.Dot(), tensors[:1], tensors[1:])])
    assert bench.read(tensors[0])[0] == pytest.approx(2 + values.prod(axis=0).sum(), rel=1e-5)
