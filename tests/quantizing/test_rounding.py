"""One matrix's rounding, against float64 NumPy and the gguf package."""

import gguf
import numpy as np
import pytest

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DType
from nbllm.formats.grid import LAYOUTS, Grid, rounded_to_nearest
from nbllm.quantizing.algebra import Algebra
from nbllm.quantizing.moments import Moments
from nbllm.quantizing.rounding import Rounder
from tests.support import relative_error

every_type = pytest.mark.parametrize("dtype", LAYOUTS, ids=lambda dtype: dtype.name)


def layer(rows=70, columns=256, tokens=3000):
    """Its inputs are correlated and of unlike sizes, as a model's are."""
    random = np.random.default_rng(0)
    x = random.normal(size=(tokens, 24)) @ random.normal(size=(24, columns))
    x = (x + random.normal(size=x.shape)) * np.exp(random.normal(size=columns) / 2)
    return np.float32(x), np.float32(random.normal(size=(rows, columns)))


def prepared(x, lacking=None, workers=2, statistics="f32"):
    algebra = Algebra(CpuBackend(workers), statistics)
    moments = Moments(algebra, x.shape[1], {} if lacking is None else {"w": lacking.shape[1]})
    for batch, rows in enumerate(np.array_split(np.arange(len(x)), 4)):
        moments.add(batch, x[rows], {} if lacking is None else {"w": lacking[rows]})
    damped = moments.damped(None)
    return moments, damped, Rounder(damped, algebra)


def meant(grid, levels):
    groups = levels.reshape(*grid.scales.shape, -1)
    return (groups * grid.scales[..., None] + grid.offsets[..., None]).reshape(levels.shape)


@pytest.mark.parametrize("columns", [5, 48, 203, 650])
def test_second_moments_and_their_factor(columns):
    x, _ = layer(columns=columns)
    damped, exact = prepared(x)[1], np.float64(x).T @ x
    off_diagonal = 1 - np.eye(columns)
    assert relative_error(damped * off_diagonal, exact * off_diagonal) < 1e-6
    assert (damped.diagonal() > 1.01 * exact.diagonal()).all()
    factor = damped.copy()
    Algebra(CpuBackend()).factor(factor)
    assert relative_error(factor, np.linalg.cholesky(np.float64(damped))) < 1e-4


def test_without_refining_the_levels_are_those_of_gptq(monkeypatch):
    monkeypatch.setattr("nbllm.quantizing.rounding.SWEEPS", 0)
    x, weights = layer(columns=640)
    _, damped, rounder = prepared(x)
    grid, levels = rounder.round(weights, DType.Q4_0)

    order = np.argsort(-damped.diagonal(), kind="stable")
    spread = np.linalg.cholesky(np.linalg.inv(np.float64(damped)[np.ix_(order, order)])).T
    left, scales = np.float64(weights[:, order]), np.repeat(grid.scales, 32, axis=1)[:, order]
    expected = np.empty_like(left)
    for j in range(len(order)):
        expected[:, j] = np.rint(left[:, j] / scales[:, j]).clip(-8, 7)
        error = (left[:, j] - expected[:, j] * scales[:, j]) / spread[j, j]
        left[:, j:] -= np.outer(error, spread[j, j:])
    # One near tie that float32 breaks the other way changes the rest of its row.
    assert (levels[:, order] == expected).all(axis=1).mean() > 0.9


@every_type
def test_each_step_lowers_the_outputs_error_and_the_bytes_hold_what_was_meant(monkeypatch, dtype):
    monkeypatch.setattr("nbllm.quantizing.moments.DAMPING_FOR_CHANCE", 0.2)  # its own part cannot be lowered
    x, weights = layer()
    _, damped, rounder = prepared(x)
    results = [gguf.dequantize(rounded_to_nearest(weights, dtype, None, CpuBackend()), dtype)]
    for sweeps in (0, 1, 2):
        monkeypatch.setattr("nbllm.quantizing.rounding.SWEEPS", sweeps)
        grid, levels = rounder.round(weights, dtype)
        results.append(gguf.dequantize(grid.packed(levels), dtype))
        assert (results[-1] == meant(grid, levels)).all()
    costs = [((each - weights) @ np.float64(damped) * (each - weights)).sum() for each in results]
    assert costs[3] < costs[2] < costs[1] < 0.5 * costs[0]


@every_type
def test_the_nearest_level_is_the_nearest(dtype):
    _, weights = layer(rows=3)
    grid, layout = Grid.searched(weights, dtype, None, CpuBackend()), LAYOUTS[dtype]
    options = layout.uneven or range(layout.levels[0], layout.levels[1] + 1)
    least = np.min([abs(meant(grid, np.full(weights.shape, x)) - weights) for x in options], axis=0)
    errors = abs(meant(grid, grid.nearest_levels(weights, CpuBackend())) - weights)
    assert errors == pytest.approx(least, abs=1e-6)


@every_type
def test_rows_of_zeros_and_inputs_that_are_always_zero(dtype):
    x, weights = layer(rows=4)
    x[:, :200], weights[0], weights[1, :64] = 0, 0, 0
    for inputs in (x, 0 * x):
        with np.errstate(all="ignore"):
            grid, levels = prepared(inputs)[2].round(weights, dtype)
        values = gguf.dequantize(grid.packed(levels), dtype)
        assert not values[0].any()
        assert relative_error(values, weights) < 0.5


def test_values_near_mxfp4s_grid_go_back_to_it():
    stored = gguf.dequantize(gguf.quantize(layer()[1], DType.MXFP4), DType.MXFP4)
    for factor in (0.99, 1, 1.01):
        rounded = rounded_to_nearest(stored * np.float32(factor), DType.MXFP4, None, CpuBackend())
        assert (gguf.dequantize(rounded, DType.MXFP4) == stored).all()


def test_the_threads_do_not_change_the_result():
    x, weights = layer(rows=200)
    first, second = (prepared(x, workers=workers)[2].round(weights, DType.Q4_K) for workers in (1, 5))
    assert (first[0].packed(first[1]) == second[0].packed(second[1])).all()


def test_the_correction_is_ridge_regression_where_the_halves_agree():
    half, weights = layer(tokens=500)
    x = np.repeat(half[None], 4, axis=0).reshape(-1, 256)
    lacking = x @ weights.T / 10
    moments, damped, rounder = prepared(x, lacking)
    expected = np.linalg.solve(np.float64(damped), np.float64(x).T @ lacking).T
    assert relative_error(rounder.correction(*moments.missed["w"]), expected) < 1e-3


@pytest.mark.parametrize("statistics", ["int8", "bf16"])
def test_rough_statistics_round_as_well_as_exact_ones(statistics):
    x, weights = layer()
    x[::500, 3] *= 1000  # real models have a few such values
    lacking = x @ np.roll(weights, 1).T / 20

    def outputs_error(products):
        moments, _, rounder = prepared(x, lacking, statistics=products)
        grid, levels = rounder.round(weights + rounder.correction(*moments.missed["w"]), DType.Q4_K)
        return np.square(np.float64(x) @ (meant(grid, levels) - weights).T - lacking).sum()

    assert outputs_error(statistics) < 1.05 * outputs_error("f32")


def test_the_correction_does_not_fit_noise():
    x, weights = layer()
    noise = np.float32(np.random.default_rng(1).normal(size=(len(x), len(weights))) * 30)
    moments, damped, rounder = prepared(x, noise)
    fitted = np.linalg.solve(np.float64(damped), x.T @ noise)
    correction = rounder.correction(*moments.missed["w"])
    assert np.linalg.norm(correction) < 0.2 * np.linalg.norm(fitted)
