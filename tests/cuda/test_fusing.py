"""Whole steps on tensor cores, fused and in bf16, against the CPU's in float32."""

import numpy as np
import pytest

import nbllm
from nbllm.graph import fused, ops
from nbllm.runtime.program import Program
from tests.models.zoo import ZOO, random_gguf
from tests.support import HARBOUR, json_lines, random_adapter, relative_error, require_cards, weights_of

pytestmark = pytest.mark.cuda

#: A gradient passes through some tens of roundings to eight bits.
TOLERANCE = 2**-5
#: Some random models magnify those, as much in PyTorch: see tests/peers/test_bf16_gradients.py.
SENSITIVE = 0.15


@pytest.fixture(autouse=True)
def card():
    card = require_cards()[0]
    if not card.has_tensor_cores:
        pytest.skip("needs compute capability 8.0")
    return card


@pytest.fixture
def ran(monkeypatch):
    """The nodes of every graph that is planned."""
    nodes = []
    start = Program.__init__

    def note(program, plan, timings=None):
        nodes.extend(x for split in plan.schedule.splits.get("gradients", ()) for x in split.nodes)
        start(program, plan, timings)

    monkeypatch.setattr(Program, "__init__", note)
    return nodes


def trained_on_both(tmp_path, model, data=HARBOUR, gpu_layers="all", **options):
    options = {"context": 24, "steps": 1, "optimizer": "sgd", "learning_rate": 0.5} | options
    for placement in ({"devices": ()}, {"gpu_layers": gpu_layers}):
        settings = nbllm.FinetuneSettings(val_split=0, warmup=0, **options, **placement)
        yield weights_of(nbllm.finetune(model, data, tmp_path / "out.gguf", settings).output)


def errors_of_changes(before, expected, actual):
    changes = {
        name: (actual[name] - before.get(name, 0), expected[name] - before.get(name, 0)) for name in expected
    }
    whole = relative_error(*(np.concatenate(each, axis=None) for each in zip(*changes.values(), strict=True)))
    return whole, {name: relative_error(*pair) for name, pair in changes.items() if pair[1].any()}


@pytest.mark.parametrize("name", ZOO)
def test_every_architecture_gets_the_cpus_gradient(tmp_path, name, monkeypatch):
    # It is chance whether rounding changes a choice among experts, so each token takes them all.
    experts = {"expert_used_count": count} if (count := ZOO[name][0].get("expert_count")) else {}
    # So it is with the few values that pass Gemma 3n's cutoff. Its other blocks are Gemma 4's.
    monkeypatch.setattr("nbllm.models.architectures.gemma3n.SPARSE_BLOCKS", 0)
    model = random_gguf(tmp_path / "model.gguf", name, **experts)
    quantized = tmp_path / "q8_0.gguf"
    tolerance = SENSITIVE if name.startswith(("gemma3n", "gemma4", "qwen35")) else TOLERANCE
    nbllm.convert(model, quantized, nbllm.ConvertSettings(type="q8_0"))
    whole, _ = errors_of_changes(weights_of(model), *trained_on_both(tmp_path, model))
    assert 0 < whole < tolerance
    adapters = list(trained_on_both(tmp_path, quantized, recompute=True))
    b_halves = [{name: x for name, x in each.items() if name.endswith("lora_b")} for each in adapters]
    assert 0 < errors_of_changes({}, *b_halves)[0] < tolerance


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"grad_clip": 0},  # each factor is then updated inside the backward pass
        {"grad_clip": 0, "recompute": True, "offload_optimizer": True},
        {"batch_size": 72, "micro_batch_size": 48},
        {"gpu_layers": 3},
        {"override_tensors": ["attn_k=CPU"]},
        {"lora_targets": ["attn_q", "attn_v"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("rank", [3, 40])
def test_every_factor_of_a_folded_adapter_gets_its_gradient(tmp_path, quantized_model, ran, rank, options):
    names = [
        name for name, x in weights_of(quantized_model).items() if x.ndim == 2 and name.startswith("blk")
    ]
    adapter = random_adapter(tmp_path / "adapter.gguf", quantized_model, names, rank, spread=0.02)
    results = trained_on_both(tmp_path, quantized_model, lora=adapter, **options)
    _, errors = errors_of_changes(weights_of(adapter), *results)
    assert 0 < max(errors.values()) < TOLERANCE
    assert any(isinstance(node.op, fused.JoinedLinear) and node.op.parts > 1 for node in ran)
    assert any(isinstance(node.op, fused.FactorsBackward) and len(node.outputs) > 1 for node in ran)


def test_a_rank_too_large_to_fold_keeps_its_side_branch(tmp_path, quantized_model, ran):
    adapter = random_adapter(tmp_path / "a.gguf", quantized_model, ["blk.1.attn_v.weight"], 80, spread=0.02)
    _, errors = errors_of_changes(
        weights_of(adapter), *trained_on_both(tmp_path, quantized_model, lora=adapter)
    )
    assert 0 < max(errors.values()) < TOLERANCE
    assert not any(isinstance(node.op, fused.PackFactors) for node in ran)


def test_shared_prefixes_and_short_batches(tmp_path, wide_model, ran):
    records = [{"prompt": f"Which number is this? {3**at}", "completion": str(at)} for at in range(9)]
    samples = json_lines(tmp_path / "samples.jsonl", records)
    results = trained_on_both(tmp_path, wide_model, samples, context=64, batch_size=320, micro_batch_size=192)
    assert 0 < errors_of_changes(weights_of(wide_model), *results)[0] < TOLERANCE
    assert any(isinstance(node.op, ops.Attention) and node.inputs[0].dtype.name == "BF16" for node in ran)
