"""--matmul int8 against the same rounding in float64."""

import numpy as np
import pytest

import nbllm
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DType, from_float32, to_float32
from nbllm.graph import experts, ops
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.precision import INT8
from tests.backends.harness import FORWARD_TOLERANCE, Bench, assert_close
from tests.support import HARBOUR, LIGHTHOUSE


def rounded_activations(x):
    groups = x.reshape(len(x), -1, 32)
    least, step = groups.min(-1, keepdims=True), np.ptp(groups, axis=-1, keepdims=True) / np.float32(127)
    codes = np.rint((groups - least) * (127 / (np.ptp(groups, axis=-1, keepdims=True) + np.float32(1e-35))))
    return (codes.astype(np.float64) * step + least).reshape(x.shape)


def rounded_weights(w):
    """Along the rows of `w`."""
    groups = w.reshape(len(w), -1, 32).astype(np.float64)
    peak = np.float32(abs(groups).max(-1, keepdims=True))
    return (np.rint(groups * (np.float32(127) / peak)) * peak / 127).reshape(w.shape)


def product(op, x, weight, columns, workers=3, dtype=DType.Q8_0, bounds=()):
    bench, stored = Bench(CpuBackend(workers, INT8)), from_float32(weight, dtype)
    inputs = [Tensor("x", x.shape), Tensor("w", weight.shape, dtype), Tensor("bounds", (2,), DType.I32)]
    for tensor, values in zip(inputs, (x, stored, [0, len(x)]), strict=True):
        bench.write(tensor, values)
    y = Tensor("y", (len(x), columns))
    bench.run([Node(op, (y,), tuple(inputs[: 3 if bounds else 2]))])
    return bench.read(y), to_float32(stored, dtype)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("workers", [1, 7, 64], ids="cpu{}".format)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(2, 32, 1), (50, 1184, 131), (1040, 64, 7)])
def test_q8_0_weights_keep_their_codes(workers, tokens, inputs, outputs):
    x = normal(tokens, inputs)
    x[0, :32] = 0
    y, w = product(ops.Linear(), x, normal(outputs, inputs), outputs, workers)
    assert_close(y, rounded_activations(x) @ w.T, FORWARD_TOLERANCE)


def test_other_types_are_rounded_to_eight_bits_and_experts_too():
    x = normal(5, 96)
    y, w = product(experts.ExpertLinear(5), x, normal(70, 96), 70, dtype=DType.Q5_1, bounds=True)
    assert_close(y, rounded_activations(x) @ rounded_weights(w).T, FORWARD_TOLERANCE)


@pytest.mark.parametrize("outputs", [608, 45])
def test_the_backward_product_is_rounded_along_its_own_depth_if_that_is_whole_groups(outputs):
    dy = normal(7, outputs)
    dx, w = product(ops.LinearBackwardInput(), dy, normal(outputs, 160), 160)
    expected = np.float64(dy) @ w if outputs % 32 else rounded_activations(dy) @ rounded_weights(w.T).T
    assert_close(dx, expected, FORWARD_TOLERANCE)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rounding_hides_no_overflow(value):
    x = normal(3, 64)
    x[1, 37] = value
    y, _ = product(ops.Linear(), x, normal(9, 64), 9)
    assert np.isfinite(y).sum(axis=1).tolist() == [9, 0, 9]


def test_scores_and_training_stay_close(quantized_model, tmp_path):
    def results(matmul):
        shared = {"context": 64, "matmul": matmul}
        score = nbllm.perplexity(quantized_model, HARBOUR, nbllm.PerplexitySettings(**shared)).perplexity
        settings = nbllm.FinetuneSettings(**shared, steps=8, learning_rate=2e-3, val_split=0)
        adapter = nbllm.finetune(quantized_model, LIGHTHOUSE, tmp_path / "a.gguf", settings).output
        settings = nbllm.PerplexitySettings(context=64, lora=[adapter])
        return np.array([score, nbllm.perplexity(quantized_model, HARBOUR, settings).perplexity])

    assert all(0 < each < 0.005 for each in abs(results("int8") / results("f32") - 1))


def test_a_float_model_is_left_exact_with_a_notice(small_model, short_text, caplog):
    exact, asked = (
        nbllm.perplexity(small_model, short_text, nbllm.PerplexitySettings(context=64, matmul=matmul))
        for matmul in (None, "int8")
    )
    assert exact.perplexity == asked.perplexity
    assert caplog.text.count("--matmul int8 changes nothing") == 1
