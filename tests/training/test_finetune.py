import io
import math
from pathlib import Path

import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from tests.support import (
    HARBOUR,
    LIGHTHOUSE,
    SMALL,
    TINY,
    changes,
    edited,
    logged,
    metadata_of,
    relative_error,
    weights_of,
)


def test_held_out_loss_falls_and_the_file_keeps_the_gain(tune):
    result = tune(TINY, LIGHTHOUSE, context=128, learning_rate=5e-4)
    assert result.val_loss_after < result.val_loss_before - 1
    again = tune(
        Path(result.output).rename(Path(result.output).with_name("in.gguf")), LIGHTHOUSE, context=128, steps=1
    )
    assert again.val_loss_before == result.val_loss_after


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adamw8bit", "adafactor"])
def test_every_tensor_changes(tune, tmp_path, tied, optimizer):
    model = tmp_path / "model.gguf"
    nbllm.init(model, nbllm.InitSettings(**SMALL, tied=tied, type="bf16"))
    moved = changes(tune(model, steps=2, optimizer=optimizer, learning_rate=0.1), model)
    assert len(moved) == 2 * 9 + 2 + (not tied)
    assert [name for name, change in moved.items() if not change.any()] == []


@pytest.mark.parametrize("micro_batch_size", [16, 32, 64])
def test_accumulated_and_single_batches_give_the_same_sgd_update(tune, micro_batch_size):
    """The text ends in a short window, so that a mean of means would show."""
    text = HARBOUR.read_text()[:330]
    common = {"batch_size": 160, "optimizer": "sgd", "learning_rate": 0.1, "steps": 3, "val_split": 0}
    common["out_type"] = "f32"
    whole = tune(TINY, io.StringIO(text), micro_batch_size=160, **common)
    assert whole.tokens_trained % 32
    expected = changes(whole, TINY)
    actual = changes(tune(TINY, io.StringIO(text), micro_batch_size=micro_batch_size, **common), TINY)
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [{}, {"shuffle": False, "dtype": "bf16", "optimizer": "adamw8bit"}, {"shuffle": False, "lora_rank": 3}],
    ids=str,
)
def test_a_run_repeats_byte_for_byte_and_the_seed_matters(tune, settings):
    outputs = [Path(tune(seed=seed, threads=3, **settings).output).read_bytes() for seed in (1, 1, 2)]
    assert outputs[0] == outputs[1] != outputs[2]


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_bf16_learns_from_steps_far_below_its_precision(tune, optimizer):
    common = {"model": TINY, "text": LIGHTHOUSE, "context": 128, "learning_rate": 2e-5}
    exact, narrow = tune(**common), tune(dtype="bf16", optimizer=optimizer, **common)
    gains = [result.val_loss_before - result.val_loss_after for result in (narrow, exact)]
    assert gains[0] > 0.95 * gains[1] > 0.2
    types = {(len(each.shape), each.dtype.name) for each in read_gguf(Path(narrow.output)).tensors.values()}
    assert types == {(1, "F32"), (2, "BF16")}


def test_all_metadata_and_untrained_tensors_are_kept(tune, tmp_path, small_model):
    extras = {
        "general.license": "mit",
        "tokenizer.chat_template": "{{ messages }}",
        "custom.list": [1.5, 2.5],
    }
    factors = {"rope_freqs.weight": StoredTensor.of(np.array([1, 2, 8]))}
    model = edited(small_model, tmp_path / "model.gguf", extras, factors)
    output = read_gguf(Path(tune(model, weight_decay=0.5).output))
    assert metadata_of(output.paths[0]) == read_gguf(model).metadata
    assert list(output.tensors) == list(read_gguf(model).tensors)
    assert output.tensors["rope_freqs.weight"].load().tolist() == [1, 2, 8]


def test_held_out_tokens_are_never_trained_and_are_scored_each_epoch(tune, tmp_path):
    result = tune(epochs=3, val_split=0.1)
    assert result.tokens_trained == 3 * (540 - 1)
    assert logged(tmp_path / "log.jsonl", "after_step") == [0, 17, 34, 51]
    assert logged(tmp_path / "log.jsonl", "val_loss")[::3] == [result.val_loss_before, result.val_loss_after]


def test_a_val_file_leaves_the_whole_text_to_train_on(tune):
    result = tune(epochs=1, val_file=io.StringIO("Some other text."))
    assert result.tokens_trained == 599
    assert result.val_loss_before == pytest.approx(math.log(261), rel=0.02)


def test_steps_override_epochs(tune, tmp_path):
    assert tune(steps=45, epochs=1, val_split=0).steps == 45
    assert logged(tmp_path / "log.jsonl", "epoch") == [1] * 19 + [2] * 19 + [3] * 7


@pytest.mark.parametrize("tokens", [2, 17, 18, 34])
@pytest.mark.parametrize("batch_size", [1, 2, 7, 300])
@pytest.mark.parametrize(("context", "lora_rank"), [(17, None), (17, 2), (256, 2)])
def test_any_sizes_train(tune, tokens, batch_size, context, lora_rank):
    sizes = {"context": context, "batch_size": batch_size, "lora_rank": lora_rank}
    result = tune(text=io.StringIO("x" * tokens), **sizes, val_split=0, epochs=1)
    assert (result.tokens_trained, result.val_loss_after) == (tokens - 1, None)


@pytest.mark.parametrize(
    ("text", "val_split", "message"),
    [
        ("", 0, "is empty"),
        (" \n\n", 0, "only white space"),
        ("x", 0, "only 1 of the 2 tokens"),
        ("xyz", 0.05, "has 3 tokens, and holding out 2 leaves nothing"),
        ("x" * 100, 0.999, "leaves nothing to train on"),
    ],
)
def test_too_little_text_is_refused(tune, tmp_path, text, val_split, message):
    with pytest.raises(NbllmError, match=message):
        tune(text=io.StringIO(text), val_split=val_split)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "sgd"},
        {"steps": 1},
        {"batch_size": 64, "micro_batch_size": 32},
        {"dtype": "bf16", "optimizer": "adamw8bit"},
        {"lora_rank": 2, "warmup": 0},
    ],
    ids=str,
)
def test_a_diverging_run_stops_and_keeps_the_old_file(tune, tmp_path, settings):
    (tmp_path / "out.gguf").write_text("old")
    with pytest.raises(NbllmError, match="not finite after step 1"):
        tune(learning_rate=1e30, **settings)
    assert (tmp_path / "out.gguf").read_text() == "old"


def test_progress_reports_every_step(tune):
    seen = []
    tune(steps=4, val_split=0, on_progress=seen.append)
    assert [(each.phase, each.done, each.total) for each in seen] == [("train", at, 4) for at in (1, 2, 3, 4)]


def test_a_400_layer_model_trains(tune, tmp_path):
    nbllm.init(tmp_path / "deep.gguf", nbllm.InitSettings(**SMALL | {"layers": 400}))
    result = tune(tmp_path / "deep.gguf", steps=8, learning_rate=1e-3)
    assert result.val_loss_after < result.val_loss_before - 0.1
    assert all(change.any() for change in changes(result, tmp_path / "deep.gguf").values())


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_activations_past_float16s_range_stay_finite(tune, tmp_path, small_model, dtype):
    huge = weights_of(small_model)["blk.0.ffn_down.weight"] * 1e10
    model = edited(
        small_model, tmp_path / "huge.gguf", tensors={"blk.0.ffn_down.weight": StoredTensor.of(huge)}
    )
    result = tune(model, dtype=dtype, steps=3, learning_rate=1e-3)
    assert result.val_loss_after < result.val_loss_before < 10
