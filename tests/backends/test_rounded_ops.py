"""The products of each op that are cast or quantized, and what that does to a model."""

import numpy as np
import pytest

import nbllm
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.gemm import choice
from nbllm.backends.cpu.gemm.matvec_codes import LAYOUTS
from nbllm.backends.cpu.gemm.micro_kernels import (
    FLOAT32,
    MICRO_KERNELS,
    dot_instruction,
    has_products,
    micro_kernel_for,
)
from nbllm.dtypes import BLOCK_TYPES, DType, from_float32, to_float32
from nbllm.graph import experts, ops
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.precision import BF16, EXACT, INT8, Precision
from tests.backends.harness import FORWARD_TOLERANCE, Bench, assert_close, random_blocks
from tests.backends.rounded import expected_product, in_fours, normal
from tests.support import HARBOUR, LIGHTHOUSE

BF16_TWIN = MICRO_KERNELS["AVX-512 BF16"].twin()


@pytest.fixture
def bf16_anywhere(monkeypatch):
    monkeypatch.setattr(choice, "micro_kernel_for", {"f32": FLOAT32, "bf16": BF16_TWIN}.get)


def run_op(op, precision, shapes, *inputs, trains=False, workers=3):
    """An input is an array, or stored values with their shape and type."""
    bench = Bench(CpuBackend(workers, precision))
    tensors = []
    for given in inputs:
        if isinstance(given, np.ndarray):
            given = given, given.shape, DType.I32 if given.dtype == np.int32 else DType.F32
        tensors.append(Tensor("x", *given[1:]))
        bench.write(tensors[-1], given[0])
    outputs = [Tensor("y", *shape) for shape in shapes]
    bench.run([Node(op, tuple(outputs), tuple(tensors), trains=trains)])
    return [bench.read(output) for output in outputs]


def product(op, precision, x, weight, shape, trains=False):
    bounds = [np.int32([0, len(x)])] if type(op).__module__ == experts.__name__ else []
    return run_op(op, precision, [(shape,)], x, weight, *bounds, trains=trains)[0]


@pytest.mark.parametrize("dtype", BLOCK_TYPES, ids=lambda dtype: dtype.name)
def test_int8_rounds_both_products_of_every_block_type(dtype):
    stored = random_blocks(np.random.default_rng(0), (45, 256), dtype, 3)
    weight = (stored, (45, 256), dtype)
    values = to_float32(stored, dtype)
    micro = micro_kernel_for("int8")
    x = normal(40, 256)
    dy = normal(40, 45)
    for op in ops.Linear(), experts.ExpertLinear(40):
        y = product(op, INT8, x, weight, dy.shape)
        assert_close(y, expected_product(micro, x, values.T), FORWARD_TOLERANCE)
    for op in ops.LinearBackwardInput(), experts.ExpertLinearBackwardInput(40):
        dx = product(op, INT8, dy, weight, x.shape)
        assert_close(dx, expected_product(micro, dy, values), FORWARD_TOLERANCE)


@pytest.mark.parametrize("dtype", BLOCK_TYPES, ids=lambda dtype: dtype.name)
def test_a_few_tokens_are_exact_on_every_block_type(dtype):
    stored = random_blocks(np.random.default_rng(0), (43, 512), dtype, 3)
    for precision, tokens in (EXACT if dtype in LAYOUTS else INT8, 1), (EXACT, 4), (EXACT, 5), (EXACT, 32):
        x = normal(tokens, 512)
        y = product(ops.Linear(), precision, x, (stored, (43, 512), dtype), (tokens, 43))
        assert_close(y, np.float64(x) @ to_float32(stored, dtype).T, FORWARD_TOLERANCE)


@pytest.mark.skipif(not has_products("int8"), reason="this processor has no int8 products")
@pytest.mark.parametrize("dtype", LAYOUTS, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("tokens", [1, 4])
def test_int8_rounds_only_the_inputs_of_a_few_tokens(dtype, tokens):
    stored = random_blocks(np.random.default_rng(0), (43, 768), dtype, 3)
    x = normal(tokens, 768)
    expected = in_fours(x, dtype, dot_instruction()) @ to_float32(stored, dtype).T
    for op in ops.Linear(), experts.ExpertLinear(tokens):
        y = product(op, INT8, x, (stored, (43, 768), dtype), (tokens, 43))
        assert_close(y, expected, FORWARD_TOLERANCE)
    x[-1, 70] = np.nan
    assert np.isnan(product(ops.Linear(), INT8, x, (stored, (43, 768), dtype), (tokens, 43))[-1]).all()


@pytest.mark.parametrize("workers", [1, 64])
def test_experts_of_any_load_give_the_bits_of_their_own_products(workers):
    """One expert is cut into several tasks, one has no routes, and the depth takes two blocks."""
    bounds = np.int32([0, 500, 500, 507, 600])
    stored = random_blocks(np.random.default_rng(0), (4 * 160, 2304), DType.Q4_K, 3)
    x = normal(600, 2304)
    weight = stored, (4 * 160, 2304), DType.Q4_K
    (y,) = run_op(experts.ExpertLinear(600), INT8, [((600, 160),)], x, weight, bounds, workers=workers)
    for expert in 0, 2, 3:
        rows = slice(*bounds[expert : expert + 2])
        own = stored[160 * expert :][:160], (160, 2304), DType.Q4_K
        np.testing.assert_array_equal(y[rows], product(ops.Linear(), INT8, x[rows], own, y[rows].shape))


@pytest.mark.parametrize("tokens", [5, 32])
def test_int8_rounds_both_operands_of_five_tokens_or_more(tokens):
    stored = random_blocks(np.random.default_rng(0), (43, 512), DType.Q4_K, 3)
    x = normal(tokens, 512)
    y = product(ops.Linear(), INT8, x, (stored, (43, 512), DType.Q4_K), (tokens, 43))
    expected = expected_product(micro_kernel_for("int8"), x, to_float32(stored, DType.Q4_K).T)
    assert_close(y, expected, FORWARD_TOLERANCE)


@pytest.mark.parametrize("tokens", [1, 3, 9, 20])
@pytest.mark.parametrize("outputs", [1, 45])
def test_a_few_tokens_each_get_the_bias(tokens, outputs):
    x = normal(tokens, 70)
    stored = from_float32(normal(outputs, 70), DType.F16)
    bias = normal(outputs)
    (y,) = run_op(ops.Linear(), EXACT, [((tokens, outputs),)], x, (stored, stored.shape, DType.F16), bias)
    assert_close(y, np.float64(x) @ to_float32(stored, DType.F16).T + bias, FORWARD_TOLERANCE)


@pytest.mark.usefixtures("bf16_anywhere")
@pytest.mark.parametrize("trains", [False, True])
def test_bf16_rounds_all_three_products_of_the_nodes_that_allow_it(trains):
    x = normal(40, 70)
    weight = normal(45, 70)
    dy = normal(40, 45)
    for op, inputs, a, b in [
        (ops.Linear(), (x, weight), x, weight.T),
        (ops.LinearBackwardInput(), (dy, weight), dy, weight),
        (ops.LinearBackwardWeight(), (dy, x), dy.T, x),
        (experts.ExpertLinearBackwardWeight(), (dy, x), dy.T, x),
    ]:
        expected = expected_product(BF16_TWIN if trains else FLOAT32, a, b)
        result = product(op, Precision(training="bf16"), *inputs, expected.shape, trains)
        assert_close(result, expected, FORWARD_TOLERANCE)


def head_gradients(op, precision, dtype):
    """The logits spread widely, so a few of them carry nearly all of each row's gradient."""
    x = normal(50, 128)
    weight = (from_float32(normal(2000, 128) * 0.3, dtype), (2000, 128), dtype)
    shapes = [((50,),), ((50,), DType.I32), (x.shape,)]
    if isinstance(op, ops.OutputLossBackward):
        shapes.append(((2000, 128),))
    targets = np.arange(0, 2000, 40, dtype=np.int32)
    return run_op(op, precision, shapes, x, weight, targets, np.int32([50]), np.ones(50, np.float32))[2:]


def relative_error(actual, exact):
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


@pytest.mark.skipif(not has_products("int8"), reason="this processor has no int8 products")
def test_the_heads_peaked_gradient_survives_int8():
    op = ops.OutputLossBackwardInput(0.0, None)
    (dx,), (exact,) = (head_gradients(op, precision, DType.Q8_0) for precision in (INT8, EXACT))
    assert 0 < relative_error(dx, exact) < 0.03


@pytest.mark.usefixtures("bf16_anywhere")
def test_the_heads_gradients_survive_bf16():
    results = (
        head_gradients(ops.OutputLossBackward(0.0, None), precision, DType.F32) for precision in (BF16, EXACT)
    )
    assert all(0 < relative_error(*pair) < 0.01 for pair in zip(*results, strict=True))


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
