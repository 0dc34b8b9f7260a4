"""--last-layers, --train, --freeze and the filter."""

import re

import pytest

from nbllm import NbllmError
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from nbllm.training.step import GRADIENTS
from tests.support import TINY, changes, relative_error, stored_bytes
from tests.training.steps import adamw_step


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"last_layers": 1}, r"blk\.2\.|output"),
        ({"last_layers": 3}, r"blk|output"),
        ({"train": ["attn_[qv]", "^output.weight"]}, r".*attn_[qv]|output\.weight"),
        ({"train": "token_embd"}, "token_embd"),
        ({"freeze": ["norm", "token_embd"]}, r"(?!.*norm|token_embd)"),
        ({"last_layers": 2, "train": ["ffn"], "freeze": ["gate|norm"]}, r"blk\.[12]\.ffn_(up|down)"),
        ({"tensor_filter": lambda name: name.endswith("_k.weight")}, ".*attn_k"),
    ],
)
def test_the_chosen_tensors_change_and_the_others_keep_their_bytes(tune, quantized_model, settings, expected):
    result = tune(quantized_model, full=True, steps=2, weight_decay=0.1, learning_rate=1e-3, **settings)
    before, after, moved = (
        stored_bytes(quantized_model),
        stored_bytes(result.output),
        changes(result, quantized_model),
    )
    chosen = [name for name in before if re.match(expected, name)]
    assert [name for name in before if before[name] != after[name]] == chosen
    assert all(moved[name].any() for name in chosen)
    assert all(after[name][0] is (DType.F32 if "norm" in name else DType.F16) for name in chosen)
    assert result.trainable_parameters == sum(moved[name].size for name in chosen)


def test_a_tied_head_is_not_among_the_last_layers(tune):
    moved = changes(tune(TINY, last_layers=1, steps=1), TINY)
    assert {name.split(".")[0] for name in moved if moved[name].any()} == {"blk", "output_norm"}


def test_freezing_leaves_the_other_gradients_as_they_were(tune):
    common = {"steps": 1, "optimizer": "sgd", "learning_rate": 0.1}
    expected, actual = (changes(tune(TINY, freeze=each, **common), TINY) for each in ([], ["blk.[02]|embd"]))
    assert max(relative_error(actual[name], expected[name]) for name in actual if actual[name].any()) < 1e-6


def test_frozen_tensors_stay_mapped_and_have_no_state(plan, quantized_model):
    planned = plan(quantized_model, full=True, train="blk.2.ffn_up")
    assert planned.placement["CPU"] == ["blk.2.ffn_up.weight"]
    assert planned.buffers["CPU"]["state"] == 2 * 4 * 512 * 256
    assert planned.buffers["CPU_Mapped"]["weights"] < quantized_model.stat().st_size


def test_the_backward_pass_stops_at_the_lowest_trained_tensor():
    step = adamw_step(read_gguf(TINY), 8, last_layers=1)
    assert [node.op.name for node in step.graphs[GRADIENTS].nodes].count("AttentionBackward") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": ["attn", "q_proj"]}, "--train 'q_proj' matches no tensor .*blk.N.attn_q.weight"),
        ({"freeze": ["lm_head"]}, "--freeze 'lm_head' matches no tensor"),
        ({"last_layers": 1, "train": ["embd"]}, "matches no tensor of the model and within --last-layers"),
        ({"last_layers": 3}, "the model has 2 blocks"),
        ({"freeze": ["."]}, "nothing to train"),
        ({"tensor_filter": lambda _: False}, "nothing to train"),
        ({"train": ["("]}, "invalid pattern"),
        ({"lora_targets": ["token_embd"]}, "matches no tensor that can take an adapter"),
        ({"lora_rank": 2, "train": ["norm"]}, "matches no tensor that LoRA would change"),
    ],
)
def test_a_choice_that_cannot_work_is_refused_before_training(tune, tmp_path, settings, message):
    with pytest.raises(NbllmError, match=message):
        tune(**settings)
    assert list(tmp_path.iterdir()) == []
