"""The number of ranks changes no result. Each launch does many jobs, as starting one takes seconds."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.snapshot import Snapshot
from nbllm.training import distributed
from nbllm.training.checkpoints.schema import Checkpoint
from tests.cluster.launching import finish, nbllm_on, needs_mpi, on_ranks
from tests.support import (
    HARBOUR,
    LIGHTHOUSE,
    TINY,
    json_lines,
    logged,
    relative_error,
    require_cards,
    weights_of,
)

pytestmark = needs_mpi
SGD = nbllm.FinetuneSettings(
    context=32, batch_size=96, steps=5, optimizer="sgd", learning_rate=0.1, devices=(), out_type="f32"
)
ADAMW = replace(SGD, optimizer="adamw", learning_rate=1e-3, checkpoint_every=9)
TRAININGS = {
    "full": SGD,
    "chosen layers": replace(SGD, last_layers=1, momentum=0.5, weight_decay=0.1),
    "lora": replace(SGD, lora_rank=3),
    "accumulated": replace(SGD, batch_size=7 * 32, micro_batch_size=32, recompute=True, grad_clip=0.5),
    "taught": replace(SGD, teacher=TINY, distill_weight=0.5, distill_temp=2, micro_batch_size=32),
    "adafactor": replace(SGD, optimizer="adafactor", learning_rate=1e-2),
    "uneven masks": replace(SGD, val_split=0, shuffle=False),
}
# A step of 2 leaves one of three ranks idle, and one of 5 gives some ranks two micro-batches.
FEEDBACK = replace(SGD, context=64, batch_size=None, batch_samples=2, val_split=0.3, steps=3)
TRAININGS |= {
    "dpo": replace(FEEDBACK, objective="dpo"),
    "orpo": replace(FEEDBACK, objective="orpo", batch_samples=5, micro_batch_size=1),
    "kto": replace(FEEDBACK, objective="kto", batch_samples=5, micro_batch_size=1, lora_rank=3),
    "grpo": replace(FEEDBACK, reward="regex:e", generations=4, max_tokens=3),
    "grpo with beta": replace(
        FEEDBACK, reward="regex:e", generations=4, max_tokens=3, beta=0.1, micro_batch_size=1
    ),
}
STATES = {"adamw": ADAMW, "adamw8bit": replace(ADAMW, optimizer="adamw8bit", dtype="bf16")}


def all_jobs(folder, shared):
    folder.mkdir(exist_ok=True)
    results = {}
    for name, settings in (TRAININGS | STATES).items():
        data = shared / "samples.jsonl" if name == "uneven masks" else HARBOUR
        data = shared / "pairs.jsonl" if not settings.method.packs_windows else data
        results[name] = nbllm.finetune(
            TINY, data, folder / name, replace(settings, log=folder / f"{name}.log")
        )
    for name, settings in STATES.items():
        results[f"{name} state"] = nbllm.plan_finetune(TINY, HARBOUR, folder / "x", settings).buffers["CPU"][
            "state"
        ]
    scoring = nbllm.PerplexitySettings(context=64, chunks=11, micro_batch_size=128, devices=())
    variants = {
        "compared": {"compare": shared / "q4_0.gguf", "token_losses": folder / "tokens"},
        "strided": {"stride": 40},
        "one window": {"chunks": 1},
        "writes logits": {"kl_divergence_base": folder / "logits"},
        "reads logits": {"kl_divergence_base": folder / "logits", "kl_divergence": True},
    }
    for name, changes in variants.items():
        model = shared / "q4_0.gguf" if name == "reads logits" else TINY
        results[name] = nbllm.perplexity(model, LIGHTHOUSE, replace(scoring, **changes))
    results["choices"] = nbllm.choice_accuracy(TINY, shared / "tasks.jsonl", nbllm.ChoiceSettings(devices=()))
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("ranks"), LIGHTHOUSE.read_text().split()
    samples = [
        {"prompt": " ".join(words[at : at + 8 - at]), "completion": " x" * (1 + 2 * at)} for at in range(7)
    ]
    json_lines(folder / "samples.jsonl", samples)
    pairs = [
        {"prompt": " ".join(words[at : at + 4]), "chosen": f" {words[at + 4]}", "rejected": " x y"}
        for at in range(12)
    ]
    json_lines(folder / "pairs.jsonl", pairs)
    tasks = [
        {"question": " ".join(words[at : at + 30]), "choices": words[at + 30 : at + 33], "answer": 0}
        for at in range(20)
    ]
    json_lines(folder / "tasks.jsonl", tasks)
    nbllm.convert(TINY, folder / "q4_0.gguf", nbllm.ConvertSettings(type="q4_0"))
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return all_jobs(folder / "1", folder)


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, folder, alone):
    """Each rank's results."""
    return on_ranks(request.param, all_jobs, folder / str(request.param), folder)


@pytest.mark.parametrize("name", TRAININGS)
def test_each_tensor_changes_as_on_one_rank(alone, ranks, name, record_property):
    expected, actual, before = (weights_of(x) for x in (alone[name].output, ranks[0][name].output, TINY))
    changes = {x: (actual[x] - before.get(x, 0), expected[x] - before.get(x, 0)) for x in expected}
    worst = max(
        relative_error(ours, theirs) for ours, theirs in changes.values() if theirs.any() or ours.any()
    )
    record_property("worst_disagreement", float(worst))
    assert worst < 1e-3
    for key in ("loss", "grad_norm", "tokens", "val_loss", "val_objective", "margin", "reward"):
        expected, actual = (logged(Path(f"{each[name].output}.log"), key) for each in (alone, ranks[0]))
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6 if key == "margin" else 1e-12)
    assert all(each[name] == ranks[0][name] for each in ranks)


def test_the_masked_samples_end_an_epoch_with_a_single_window(folder, alone):
    lines = [json.loads(line) for line in (folder / "1" / "uneven masks.log").read_text().splitlines()]
    first_epoch = [line for line in lines if line["epoch"] == 1]
    assert len(first_epoch) < len(lines) and first_epoch[-1]["tokens_read"] <= 32
    assert len({line["tokens"] / line["tokens_read"] for line in first_epoch}) > 1


@pytest.mark.parametrize("name", STATES)
def test_each_rank_holds_its_share_of_the_state(alone, ranks, name):
    shares = [each[f"{name} state"] / alone[f"{name} state"] for each in ranks]
    assert shares == pytest.approx([1 / len(ranks)] * len(ranks), rel=0.02)


def test_a_checkpoint_has_the_whole_state(alone, ranks):
    expected, actual = (
        read_gguf(Path(x["adamw"].checkpoint, "latest.checkpoint")).tensors for x in (alone, ranks[0])
    )
    assert actual.keys() == expected.keys()
    moments = [name for name in expected if name.endswith(("mean", "variance"))]
    assert max(relative_error(actual[name].load(), expected[name].load()) for name in moments) < 1e-3


def resumed_in_steps(folder, steps):
    settings = replace(STATES["adamw8bit"], batch_size=32, threads=1, resume=True, steps=steps)
    return nbllm.finetune(TINY, HARBOUR, folder / "out.gguf", settings)


def test_rounding_draws_and_8_bit_blocks_do_not_depend_on_the_ranks(tmp_path):
    """A step of one window sums nothing, so its result is the same to the bit."""
    (whole := tmp_path / "whole").mkdir()
    expected = resumed_in_steps(whole, 6)
    resumed_in_steps(tmp_path, 2)
    on_ranks(3, resumed_in_steps, tmp_path, 4)
    actual = resumed_in_steps(tmp_path, 6)
    assert Path(actual.output).read_bytes() == Path(expected.output).read_bytes()
    assert Snapshot(Path(actual.checkpoint, "latest.checkpoint"), Checkpoint).description.steps_done == 6


@pytest.mark.parametrize("name", ["compared", "strided", "one window", "writes logits", "reads logits"])
def test_perplexity_is_that_of_one_rank(alone, ranks, name):
    for actual in (each[name] for each in ranks):
        assert actual.running_perplexity == pytest.approx(alone[name].running_perplexity, rel=1e-6)
        assert actual.tokens_scored == alone[name].tokens_scored
        for ours, theirs in zip(actual.comparisons, alone[name].comparisons, strict=True):
            assert ours.kl_divergence == pytest.approx(theirs.kl_divergence, rel=1e-4)
        assert (actual.kl_divergence or 0) == pytest.approx(alone[name].kl_divergence or 0, rel=1e-4)


def test_token_losses_and_choices_are_in_order(folder, alone, ranks):
    expected, actual = (logged(folder / str(count) / "tokens", "loss") for count in (1, len(ranks)))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert ranks[-1]["choices"] == alone["choices"]


@given(st.integers(1, 10**5), st.integers(1, 9))
def test_parts_cover_a_tensor_in_whole_blocks(size, ranks):
    parts = distributed.parts_of(size, ranks)
    assert [part.start for part in parts[1:]] == [part.stop for part in parts[:-1]]
    assert (parts[0].start, parts[-1].stop, len(parts)) == (0, size, ranks)
    assert all(part.start % 256 == 0 and len(part) < size / ranks + 256 for part in parts if part)


@pytest.mark.cuda
@pytest.mark.parametrize("placement", ["-ngl all", "-ngl 3 --offload-optimizer -ub 32"])
def test_each_rank_takes_a_card(placement):
    if (cards := require_cards())[0].model == "simulator":
        pytest.skip("too large for the simulator")
    expected = weights_of(
        nbllm.finetune(TINY, HARBOUR, "cpu.gguf", replace(SGD, steps=2, momentum=0.5)).output
    )
    line = (
        f"finetune -m {TINY} -f {HARBOUR} -c 32 -b 96 --steps 2 -opt sgd -lr 0.1 --momentum 0.5 --matmul f32"
    )
    code, _, err = finish(nbllm_on(*[f"{line} {placement} --out-type f32 -o cards.gguf"] * 2))
    assert code == 0, err
    actual, before = weights_of("cards.gguf"), weights_of(TINY)
    assert max(relative_error(actual[x] - before[x], expected[x] - before[x]) for x in before) < 1e-3
    assert ("CUDA0 (" in err, "CUDA1 (" in err, "CUDA_Host" in err) == (True, len(cards) > 1, True)
