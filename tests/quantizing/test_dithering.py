"""Merging by moving codes at random or by noise shaping, checked against the gguf package's decoders."""

import functools
import itertools
import math
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import nbllm
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.dithering import bind_gains
from nbllm.dtypes import DType
from nbllm.evaluation.measures import Measure
from nbllm.formats.adapter import as_adapter, new_adapter_file
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.grid import LAYOUTS
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.inference.scoring import UnitLosses
from nbllm.models.loading import open_adapters, open_model
from nbllm.quantizing.algebra import Algebra
from nbllm.quantizing.dithering import Dithering
from nbllm.quantizing.kept import kept_of_loss
from nbllm.quantizing.merging import MOST_PLAIN_NOISE
from nbllm.quantizing.shaping import Sketch, token_factors
from tests.models.zoo import random_gguf
from tests.support import HARBOUR, LIGHTHOUSE, TINY, edited, random_adapter, stored_bytes, weights_of

NAME = "blk.0.ffn_down.weight"


def floats(tensor):
    return gguf.dequantize(tensor.load(), tensor.dtype).astype(np.float64)


def correlated_inputs(seed, tokens=400, columns=512):
    """A few directions and a few columns hold most of the energy, as in a real model."""
    fixed = np.random.default_rng(0)
    directions = fixed.normal(size=(4, columns))
    sizes = np.where(fixed.random(columns) < 0.01, 8, 1)
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(tokens, 4)) @ directions + random.normal(size=(tokens, columns))
    return (inputs * sizes).astype(np.float32)


def sketch_of(right, inputs):
    sketch = Sketch(right, Algebra(CpuBackend()))
    for part in np.array_split(inputs, 2):
        sketch.add(part)
    return sketch


@pytest.fixture
def dithered(tmp_path, wide_model):
    """Gives a weight before and after, its update, and the merge's own measure of its loss."""

    def dithered(dtype, share_of_step, threads=1, inputs=None):
        tensor = read_gguf(wide_model).tensors[NAME].as_type(dtype)
        base = open_model(edited(wide_model, tmp_path / "base.gguf", tensors={NAME: tensor}))
        before = floats(base.tensors[NAME])
        step = math.sqrt(12) * np.std(before - weights_of(wide_model)[NAME])
        path = random_adapter(tmp_path / "lora.gguf", wide_model, [NAME], rank=1, alpha=1.0, spread=1.0)
        halves = weights_of(path)
        strength = float(share_of_step * step)
        update = strength * halves[f"{NAME}.lora_b"].astype(np.float64) @ halves[f"{NAME}.lora_a"]
        dithering = Dithering(base, open_adapters(base, [(path, strength)]), threads, seed=0)
        sketches = {} if inputs is None else {(NAME, 0): sketch_of(halves[f"{NAME}.lora_a"], inputs)}
        return base.tensors[NAME], dithering.model(sketches).tensors[NAME], update, dithering

    return dithered


@pytest.mark.parametrize("dtype", LAYOUTS, ids=lambda dtype: dtype.name)
def test_a_small_update_is_kept_on_average_and_the_scales_stay(dithered, dtype):
    base, merged, update, dithering = dithered(dtype, 0.1)
    change = floats(merged) - floats(base)
    kept = (change * update).sum() / np.square(update).sum()
    # A weight at the end of its range cannot move outwards, and Q2_K has only four levels.
    assert (0.7 if dtype is DType.Q2_K else 0.85) < kept < 1.03
    assert 0.03 < np.mean(change != 0) < 0.1
    assert dithering.loss.tuning_lost == pytest.approx(max(0, 1 - kept), abs=2e-3)
    error = np.linalg.norm(change - update) / np.linalg.norm(update)
    assert dithering.loss.rounding_error == pytest.approx(error, rel=2e-3)
    assert (change * update >= 0).all()


@pytest.mark.parametrize("dtype", [DType.Q8_0, DType.Q6_K, DType.IQ4_NL], ids=lambda dtype: dtype.name)
def test_an_update_of_several_steps_is_followed(dithered, dtype):
    base, merged, update, _ = dithered(dtype, 1.5)
    assert np.corrcoef((floats(merged) - floats(base)).ravel(), update.ravel())[0, 1] > 0.85


def test_no_code_of_q8_0_becomes_minus_128(dithered):
    blocks = dithered(DType.Q8_0, 100)[1].load().reshape(-1, 34)
    assert blocks[:, 2:].view(np.int8).min() == -127


def test_the_noise_is_the_added_error_over_that_of_quantizing(dithered, wide_model):
    base, merged, update, dithering = dithered(DType.Q8_0, 0.05)
    added = np.square(floats(merged) - floats(base) - update).sum()
    own = np.square(floats(base) - weights_of(wide_model)[NAME]).sum()
    assert dithering.loss.noise == pytest.approx(added / own, rel=0.06)


@pytest.mark.parametrize("inputs", [None, correlated_inputs(1)], ids=["plain", "shaped"])
def test_the_threads_change_no_byte(dithered, inputs):
    one, three = (dithered(DType.Q4_K, 0.1, threads, inputs)[1].load().tobytes() for threads in (1, 3))
    assert one == three


@pytest.mark.parametrize("share_of_step", [0.01, 0.03, 0.1])
@pytest.mark.parametrize("dtype", [DType.Q4_0, DType.Q4_K, DType.Q6_K, DType.IQ4_NL], ids=lambda x: x.name)
def test_shaping_keeps_the_update_with_less_noise_on_inputs_that_it_has_not_seen(
    dithered, dtype, share_of_step
):
    unseen = correlated_inputs(2).T
    errors = []
    for inputs in (None, correlated_inputs(1)):
        base, merged, update, dithering = dithered(dtype, share_of_step, inputs=inputs)
        change = floats(merged) - floats(base)
        errors.append(np.square((change - update) @ unseen).sum())
    assert errors[1] < errors[0] / 3
    assert np.vdot(change @ unseen, update @ unseen) / np.square(update @ unseen).sum() == pytest.approx(
        1, abs=0.1
    )
    error = np.linalg.norm(change - update) / np.linalg.norm(update)
    assert dithering.loss.rounding_error == pytest.approx(error, rel=2e-3)


def with_massive_tokens(inputs):
    """As in the second layer of SmolLM2-1.7B, where nine tokens of 1,760 have 98% of the energy."""
    inputs = inputs.copy()
    inputs[:3, [7, 90, 300]] = np.float32([[3e4, 3e3, 0], [3e4, 0, 1e3], [2e4, 2e3, 1e3]])
    return inputs


def error_on(inputs, base, merged, update, _):
    return np.square((floats(merged) - floats(base) - update) @ inputs.T).sum()


def test_a_few_massive_tokens_do_not_spoil_the_others(dithered):
    inputs = with_massive_tokens(correlated_inputs(1))
    scaled = inputs * token_factors(NAME, inputs, np.arange(len(inputs)))
    plain, shaped = (
        error_on(correlated_inputs(2), *dithered(DType.Q4_0, 0.03, inputs=x)) for x in (None, scaled)
    )
    assert shaped < plain / 3


def test_feedback_that_runs_away_gives_way_to_dithering(dithered):
    inputs = with_massive_tokens(correlated_inputs(1))
    plain, guarded = (dithered(DType.Q4_0, 0.03, inputs=x)[1].load() for x in (None, inputs))
    np.testing.assert_array_equal(guarded, plain)


def test_the_value_of_the_first_token_is_kept_far_better_than_others(dithered):
    inputs = correlated_inputs(1)
    errors = []
    for name in (NAME, "blk.0.attn_v.weight"):
        scaled = inputs * token_factors(name, inputs, np.arange(len(inputs)))
        errors.append(error_on(inputs[:1], *dithered(DType.Q4_0, 0.03, inputs=scaled)))
    assert errors[1] < errors[0] / 10


def test_shaping_keeps_the_rows_whose_update_is_small(tmp_path, wide_model):
    tensor = read_gguf(wide_model).tensors[NAME].as_type(DType.Q4_0)
    base = open_model(edited(wide_model, tmp_path / "base.gguf", tensors={NAME: tensor}))
    before = floats(tensor)
    step = math.sqrt(12) * np.std(before - weights_of(wide_model)[NAME])
    random = np.random.default_rng(0)
    right = random.normal(size=(2, 512)).astype(np.float32)
    # The first half of the rows has the first rank, and the second half has the other, a fifth as large.
    left = np.repeat(np.diag([0.15, 0.03]), 128, axis=0) * random.choice([-step, step], (256, 1))
    halves = StoredTensor.of(right), StoredTensor.of(left)
    adapter = as_adapter(new_adapter_file(base, {NAME: halves}, alpha=2))
    merged = Dithering(base, [adapter], 1, seed=0).model({(NAME, 0): sketch_of(right, correlated_inputs(1))})
    change, update = floats(merged.tensors[NAME]) - before, left @ right
    for rows in (slice(128), slice(128, None)):
        assert np.vdot(change[rows], update[rows]) / np.square(update[rows]).sum() == pytest.approx(
            1, abs=0.1
        )


@pytest.mark.parametrize("tokens", [5, 400])
def test_a_sketch_has_the_second_moments_along_the_adapter_even_if_its_rows_repeat(tokens):
    inputs = correlated_inputs(1, tokens)
    right = np.random.default_rng(3).normal(size=(3, 512)).astype(np.float32)[[0, 1, 2, 0]]
    directions = sketch_of(right, inputs).directions()
    exact = right.astype(np.float64) @ inputs.T @ inputs
    assert np.linalg.norm(right @ directions @ directions.T - exact) < 1e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("rank", [2, 70])
def test_the_gains_give_the_least_squares_change_of_the_next_weight(rank):
    random = np.random.default_rng(0)
    columns, count, done = 96, max(rank, 16), 40
    inputs, directions = (random.normal(size=(columns, n)).astype(np.float32) for n in (rank, count))
    own = random.uniform(0.5, 2, columns).astype(np.float32)
    gains, nearby = np.zeros((rank + count, 128), np.float32), np.zeros((columns, 64), np.float32)
    scratch = np.eye(count + 1, count, dtype=np.float32), np.zeros((count + 1, rank), np.float32)
    CpuBackend().run([bind_gains(gains, nearby, *scratch, inputs, directions, own)])

    left, sums = random.normal(size=rank), random.normal(size=count)
    roots = np.sqrt(own[done:])
    system = np.concatenate([directions[done:].T, np.diag(roots)])
    best = np.linalg.lstsq(system, np.concatenate([-sums, roots * (inputs[done:] @ left)]))[0]
    assert np.concatenate([left, sums]) @ gains[:, done] == pytest.approx(best[0], rel=1e-3)
    np.testing.assert_allclose(nearby[70], directions[70] @ gains[rank:, 64:], atol=1e-5)


def test_each_expert_is_shaped_and_keeps_its_own_update(tmp_path, monkeypatch):
    base = tmp_path / "base.gguf"
    nbllm.convert(
        random_gguf(tmp_path / "f32.gguf", "llama-experts"), base, nbllm.ConvertSettings(type="q8_0")
    )
    settings = nbllm.FinetuneSettings(context=64, steps=2, learning_rate=1e-3, val_split=0)
    adapter = nbllm.finetune(base, LIGHTHOUSE, tmp_path / "a.gguf", settings).output
    monkeypatch.setattr("nbllm.jobs.merge.MOST_NOISE", math.inf)
    name = "blk.0.ffn_up_exps.weight"
    before = weights_of(base)[name]
    exact = nbllm.merge(base, adapter, tmp_path / "x.gguf", nbllm.MergeSettings(type="f32"))
    update = weights_of(exact.output)[name] - before
    changes = []
    for limit in (MOST_PLAIN_NOISE, math.inf):
        monkeypatch.setattr("nbllm.quantizing.merging.MOST_PLAIN_NOISE", limit)
        changes.append(
            weights_of(nbllm.merge(base, adapter, tmp_path / f"{limit}.gguf").output)[name] - before
        )
    were_used = update.any(axis=(1, 2))
    assert were_used.sum() > 2
    for shaped, plain, own in zip(*(x[were_used] for x in (*changes, update)), strict=True):
        assert (shaped != plain).any()
        assert np.vdot(shaped, own) / np.vdot(own, own) == pytest.approx(1, abs=0.1)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("dithering") / "base.gguf"
    nbllm.convert(TINY, path, nbllm.ConvertSettings(type="q4_0"))
    return path


@pytest.fixture
def merged_run(tune, base, tmp_path, monkeypatch):
    monkeypatch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 2)
    settings = {"context": 128, "steps": 20, "learning_rate": 1e-4, "val_file": HARBOUR}
    return functools.partial(tune, base, LIGHTHOUSE, **settings, merged=tmp_path / "one.gguf")


def test_a_small_tuning_is_dithered_and_merge_gives_the_same_file_without_data(merged_run, base, tmp_path):
    result = merged_run()
    assert (result.merged_rounding, result.merged_gain_kept >= 0.97) == ("dithering", True)
    again = nbllm.merge(base, result.output, tmp_path / "again.gguf")
    assert (again.rounding, again.type, again.loses_tuning) == ("dithering", "q4_0", False)
    assert stored_bytes(again.output) == stored_bytes(result.merged) != stored_bytes(base)


def test_a_small_tuning_is_shaped_if_there_is_much_data(merged_run, monkeypatch):
    monkeypatch.setattr("nbllm.quantizing.merging.ALWAYS_SHAPED_TOKENS", 1000)
    assert merged_run().merged_rounding == "noise shaping"


def test_a_dithered_file_that_loses_something_is_made_again_and_scored_again(merged_run, monkeypatch):
    quick = merged_run()
    monkeypatch.setattr("nbllm.quantizing.kept.LEAST_GAIN_KEPT", 2.0)
    slow = merged_run()
    assert slow.merged_rounding == "error feedback"
    assert slow.val_loss_after != quick.val_loss_after
    scoring = nbllm.PerplexitySettings(context=128, stride=128)
    assert math.log(nbllm.perplexity(slow.merged, HARBOUR, scoring).perplexity) == pytest.approx(
        slow.val_loss_after
    )


@pytest.mark.parametrize("rate", [2.5e-4, 5.5e-4])
def test_a_larger_tuning_is_shaped(merged_run, base, tmp_path, rate):
    result = merged_run(learning_rate=rate)
    assert (result.merged_rounding, result.merged_gain_kept >= 0.97) == ("noise shaping", True)
    again = nbllm.merge(base, result.output, tmp_path / "again.gguf")
    assert (again.rounding, again.type, again.loses_tuning) == ("noise shaping", "q4_0", False)
    unreadable = edited(base, tmp_path / "other.gguf", {"tokenizer.ggml.model": "new"})
    assert nbllm.merge(unreadable, result.output, tmp_path / "third.gguf").rounding == "dithering"


@pytest.mark.parametrize(("lost", "gained", "is_whole"), [(3, 0, True), (9, 6, True), (8, 0, False)])
def test_answers_that_change_by_chance_do_not_make_the_file_again(lost, gained, is_whole):
    def measure(loss, rights):
        return Measure({"loss": UnitLosses([loss] * 80, [1] * 80)}, 80, {}, rights)

    unrounded = [True] * 60 + [False] * 20
    written = [False] * lost + [True] * (60 - lost + gained) + [False] * (20 - gained)
    measures = measure(5, [False] * 80), measure(0.2, unrounded), measure(0.2, written)
    assert kept_of_loss("x", *measures).is_whole == is_whole


def test_a_large_tuning_goes_straight_to_error_feedback(merged_run, caplog):
    with caplog.at_level("INFO", "nbllm"):
        assert merged_run(learning_rate=1e-2, keep_best=False).merged_rounding == "error feedback"
    assert "made again" not in caplog.text


def test_the_phases_add_up_to_the_runs_time(merged_run, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("nbllm.progress.time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    phases = merged_run().seconds_by_phase
    assert list(phases) == ["prepare", "train", "merge", "check"]
    assert min(phases.values()) > 0
    assert sum(phases.values()) == next(ticks) - 1
