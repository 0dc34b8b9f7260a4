"""Recomputation, optimizer state and the memory budget."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nbllm
from nbllm import NbllmError, host
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.inference.generator import load_generator
from nbllm.models.weights import Weights
from nbllm.planning.budget import Budget
from nbllm.settings import MachineSettings
from nbllm.units import format_bytes
from tests.support import LIGHTHOUSE, TINY, edited, weights_of


def size(planned):
    return round(planned.planned_memory_mib * 2**20)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_size": 64, "micro_batch_size": 32},
        {"lora_rank": 4},
        {"last_layers": 2},
        {"dtype": "bf16", "optimizer": "adamw8bit"},
    ],
    ids=str,
)
def test_recomputation_gives_the_same_bytes(tune, settings):
    outputs = [
        Path(tune(TINY, steps=3, learning_rate=1e-3, recompute=each, **settings).output).read_bytes()
        for each in (False, True)
    ]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "adafactor", "sgd"])
@pytest.mark.parametrize("tied", [True, False])
def test_a_tall_embedding_goes_by_bands_to_the_same_bytes(tune, plan, tmp_path, tied, optimizer):
    model, vocabulary, width = tmp_path / "tall.gguf", 50_001, 36
    sizes = {"width": width, "feed_forward": 8, "layers": 1, "heads": 2, "kv_heads": 1}
    nbllm.init(model, nbllm.InitSettings(vocabulary=vocabulary, tied=tied, **sizes))
    common = {"optimizer": optimizer, "dtype": "bf16", "learning_rate": 1e-2, "val_split": 0}
    outputs = [Path(tune(model, steps=2, recompute=x, **common).output).read_bytes() for x in (False, True)]
    assert outputs[0] == outputs[1]
    whole, banded = (plan(model, recompute=x, **common).buffers["CPU"]["activations"] for x in (False, True))
    assert banded < 0.3 * vocabulary * width * 4 < 0.3 * whole


def test_recomputation_handles_views_of_a_fused_matrix(tune, tmp_path):
    weights, tensors = weights_of(TINY), {}
    for block in range(4):
        names = [f"blk.{block}.attn_{part}.weight" for part in "qkv"]
        fused = StoredTensor.of(np.vstack([weights[name] for name in names]))
        tensors |= dict.fromkeys(names) | {f"blk.{block}.attn_qkv.weight": fused}
    model = edited(TINY, tmp_path / "fused.gguf", tensors=tensors)
    outputs = [Path(tune(model, steps=2, recompute=each).output).read_bytes() for each in (False, True)]
    assert outputs[0] == outputs[1]


def test_with_recomputation_a_further_block_adds_one_activation(plan, tmp_path):
    def activations(layers):
        nbllm.init(tmp_path / "deep.gguf", nbllm.InitSettings(layers=layers))
        return plan(tmp_path / "deep.gguf", context=512, recompute=True).buffers["CPU"]["activations"]

    assert activations(24) - activations(4) == pytest.approx(20 * 512 * 128 * 4, rel=0.15)


@pytest.mark.parametrize(
    ("settings", "weight_bytes", "state_bytes"),
    [
        ({}, 4, 8),
        ({"optimizer": "sgd"}, 4, 0),
        ({"optimizer": "sgd", "momentum": 0.9}, 4, 4),
        ({"optimizer": "adamw8bit", "dtype": "bf16"}, 2, 2.03),
        ({"grad_clip": 1}, 4, 12),
    ],
    ids=str,
)
def test_bytes_per_parameter(plan, settings, weight_bytes, state_bytes):
    planned = plan(TINY, **settings)
    actual = [
        planned.buffers["CPU"].get(use, 0) / planned.trainable_parameters for use in ("weights", "state")
    ]
    assert actual == pytest.approx([weight_bytes, state_bytes], rel=0.01)


def test_lora_forms_no_gradient_of_a_weights_size(plan, quantized_model):
    assert plan(quantized_model, context=2, lora_rank=1).buffers["CPU"]["activations"] < 4 * 256 * 256


def test_a_tighter_limit_takes_a_smaller_micro_batch_and_then_recomputation(plan, steady_process):
    seen, limit = [], None
    with pytest.raises(NbllmError, match="needs at least"):
        while True:
            planned = plan(TINY, LIGHTHOUSE, context=128, batch_size=1024, max_memory=limit)
            assert limit is None or size(planned) <= limit
            seen.append((planned.micro_batch_size, planned.recompute))
            limit = size(planned) - 1
    assert seen[:3] == [(512, False), (256, False), (128, False)]
    assert seen[-1] == (128, True)


def test_a_whole_step_goes_at_once_where_summing_gradients_would_not_fit(plan, steady_process, tmp_path):
    nbllm.init(
        tmp_path / "large.gguf", nbllm.InitSettings(width=512, feed_forward=512, layers=8, type="bf16")
    )
    common = {"model": tmp_path / "large.gguf", "text": LIGHTHOUSE, "context": 512, "batch_size": 1024}
    summing = plan(recompute=True, **common)
    assert (summing.micro_batch_size, plan(max_memory=size(summing) - 1, **common).micro_batch_size) == (
        512,
        1024,
    )


def test_a_micro_batch_below_a_window_asks_for_recomputation(plan):
    assert [plan(micro_batch_size=tokens).recompute for tokens in (31, 32)] == [True, False]


def test_a_refusal_offers_each_leaner_way_with_its_size(tune, plan, steady_process, tmp_path):
    limit = size(plan(TINY, recompute=True, dtype="bf16", optimizer="adamw8bit"))
    with pytest.raises(NbllmError, match=r"needs at least .* of state.*--max-memory is") as refusal:
        tune(TINY, max_memory=limit)
    assert list(tmp_path.iterdir()) == []
    offers = dict(re.findall(r"[:;] (-[^;]*?) needs ([\d.]+ .iB(?: and fits)?)", str(refusal.value)))
    assert offers["--dtype bf16 -opt adamw8bit"] == f"{format_bytes(limit)} and fits"
    assert offers["--dtype bf16"] == format_bytes(size(plan(TINY, recompute=True, dtype="bf16")))
    assert {"-opt adamw8bit", "--dtype bf16 -opt adafactor", "--last-layers 1", "--lora-rank 16"} < set(
        offers
    )


def test_the_default_limit_is_what_is_free(tune, plan, steady_process, monkeypatch, caplog):
    monkeypatch.setattr("nbllm.host.available_memory", lambda: 1000)
    with pytest.raises(NbllmError, match="it can have 1000 B"):
        tune()
    assert not plan().fits
    assert "it can have 1000 B" in caplog.text


def test_frozen_weights_may_exceed_what_is_free_but_not_a_stated_limit(
    tune, plan, steady_process, monkeypatch, caplog
):
    limit = size(plan(TINY, last_layers=1)) - 1000
    with pytest.raises(NbllmError, match="needs at least"):
        tune(TINY, last_layers=1, max_memory=limit)
    monkeypatch.setattr("nbllm.host.available_memory", lambda: limit)
    assert tune(TINY, last_layers=1, steps=1).steps == 1
    assert "read them from disk" in caplog.text


def test_too_little_disk_is_found_before_training(tune, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(NbllmError, match=r"it takes .* is free"):
        tune()
    assert list(tmp_path.iterdir()) == []
    assert tune(lora_rank=1, steps=1).is_adapter


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 900, "a/memory.current": 500}),
        ("0::/outside/the/namespace", {"memory.max": 900, "memory.current": 500}),
        (
            "1:cpu:/\n4:memory:/a",
            {"memory/a/memory.limit_in_bytes": 900, "memory/a/memory.usage_in_bytes": 500},
        ),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_is_room(tmp_path, membership, files):
    prefix = "total_" * ("memory" in membership)
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
        (tmp_path / name).with_name("memory.stat").write_text(f"anon 470\n{prefix}inactive_file 30\n")
    assert list(host._container_room(tmp_path, membership)) == [430]


def test_memory_stays_flat_over_2000_steps(tune):
    """Only the log grows, by under a kilobyte a step."""
    resident = {}

    def note(progress):
        if progress.phase == "train" and progress.done in (200, 2000):
            resident[progress.done] = host.resident_memory()

    tune(steps=2000, checkpoint_every=150, keep_best=True, threads=1, on_progress=note)
    assert resident[2000] - resident[200] < 8 * 2**20


def test_the_checks_after_a_run_keep_within_its_limit_or_go_their_leanest_way(steady_process):
    weights = Weights(read_gguf(TINY))

    def slots(limit, is_strict=False):
        generator = load_generator(
            weights, 128, 16, Budget(MachineSettings(max_memory=limit), is_strict=is_strict), 64, quietly=True
        )
        return generator.cache.rows // 128

    assert [slots(limit) for limit in (2**30, 16 * 2**20, 1)] == [64, 16, 1]
    with pytest.raises(NbllmError, match="needs at least"):
        slots(1, is_strict=True)
