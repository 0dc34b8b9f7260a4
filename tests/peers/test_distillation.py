"""The loss against a teacher, and every gradient of it, beside PyTorch's."""

import pytest

import nbllm
from tests.peers.families import logits_of, save_model, token_losses, torch
from tests.peers.test_pytorch import in_gguf_layout
from tests.support import HARBOUR, logged, relative_error, weights_of

WINDOW = 48


def divergence(student, teacher, tokens, temperature):
    with torch.no_grad():
        theirs = torch.log_softmax(logits_of(teacher, tokens) / temperature, -1)
    ours = torch.log_softmax(logits_of(student, tokens) / temperature, -1)
    return torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)


@pytest.mark.parametrize(
    ("family", "is_tied", "temperature", "weight"),
    [("llama", True, 1, 1), ("llama", False, 2, 0.7), ("gemma2", True, 0.5, 0.4)],
)
def test_a_teacher_of_another_width(tmp_path, device, family, is_tied, temperature, weight, record_property):
    student = save_model(tmp_path / "student", tie_word_embeddings=is_tied)
    teacher = save_model(tmp_path / "teacher", family, hidden_size=96, tie_word_embeddings=is_tied)
    tokens = nbllm.tokenize(tmp_path / "student", HARBOUR).tokens[: WINDOW + 1]
    loss = weight * divergence(student, teacher, tokens, temperature)
    loss = loss + (1 - weight) * token_losses(student, tokens).mean()
    loss.backward()

    settings = nbllm.FinetuneSettings(
        teacher=tmp_path / "teacher", distill_temp=temperature, distill_weight=weight, context=WINDOW,
        steps=1, shuffle=False, val_split=0, optimizer="sgd", learning_rate=8, log=tmp_path / "log", **device,
    )  # fmt: skip
    after = weights_of(nbllm.finetune(tmp_path / "student", HARBOUR, tmp_path / "out.gguf", settings).output)
    assert logged(tmp_path / "log", "loss") == pytest.approx([loss.item()], rel=1e-5)
    before, gradients = (in_gguf_layout(student, part) for part in (lambda x: x, lambda x: x.grad))
    assert gradients.keys() == after.keys()
    worst = max(relative_error((before[name] - after[name]) / 8, gradients[name]) for name in gradients)
    record_property("worst_gradient_error", float(worst))
    assert worst < 1e-4
