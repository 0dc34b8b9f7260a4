"""A card's default step is as near to the exact one as PyTorch's is in bf16."""

import statistics

import numpy as np
import pytest

import nbllm
from nbllm.models.loading import open_model
from tests.peers.families import load_model, save_model, torch
from tests.support import HARBOUR, relative_error, require_cards, weights_of

pytestmark = pytest.mark.cuda
#: Sizes that are whole chunks, so that the activations are bf16.
SIZES = {"hidden_size": 96, "intermediate_size": 104}


def their_gradient(folder, tokens, dtype):
    model = load_model(folder).to(dtype)
    logits = model(torch.tensor(tokens[:-1])[None]).logits[0].float()
    torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).backward()
    return np.concatenate([each.grad.float().numpy() for each in model.parameters()], axis=None)


def our_gradient(folder, text, output, **placement):
    settings = nbllm.FinetuneSettings(
        context=32,
        steps=1,
        val_split=0,
        shuffle=False,
        optimizer="sgd",
        learning_rate=1,
        out_type="f32",
        **placement,
    )
    after = weights_of(nbllm.finetune(folder, text, output, settings).output)
    return np.concatenate(
        [x.floats() - after[name] for name, x in open_model(folder).tensors.items()], axis=None
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gemma2", {}),
        ("gemma4_text", {}),
        ("gemma4_text-experts", {"moe_intermediate_size": 24, "top_k_experts": 5}),
        ("qwen3_moe", {"moe_intermediate_size": 40, "num_experts_per_tok": 7}),
        ("qwen3_5_text", {}),
        ("qwen3_5_moe_text", {"moe_intermediate_size": 24, "num_experts_per_tok": 7}),
        ("gpt_oss", {"num_experts_per_tok": 5}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_gradients_error_is_no_more_than_pytorchs(tmp_path, family, changes):
    """Each token takes every expert, because it is chance whether rounding changes a choice among them."""
    if not require_cards()[0].has_tensor_cores:
        pytest.skip("needs compute capability 8.0")
    folder, text, output = tmp_path / "model", tmp_path / "text.txt", tmp_path / "out.gguf"
    save_model(folder, family, torch.bfloat16, **SIZES | changes)
    ours, theirs = [], []
    for start in range(0, 1000, 200):
        text.write_text(HARBOUR.read_text()[start:][:300])
        tokens = nbllm.tokenize(folder, text).tokens[:33]
        rounded, exact = (their_gradient(folder, tokens, dtype) for dtype in (torch.bfloat16, torch.float32))
        theirs.append(relative_error(rounded, exact))
        rounded, exact = (our_gradient(folder, text, output, gpu_layers=layers) for layers in ("all", 0))
        ours.append(relative_error(rounded, exact))
    print(f"\n{family}: {statistics.median(ours):.3f}, and PyTorch {statistics.median(theirs):.3f}")
    assert 0 < statistics.median(ours) < 1.25 * statistics.median(theirs)
