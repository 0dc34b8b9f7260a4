"""The loss against a teacher, and every gradient of it, beside PyTorch's."""

import gguf
import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.snapshot import Description, Snapshot
from nbllm.models.weights import Tuning, Weights
from nbllm.quantizing.calibration import RoundingData
from tests.peers.families import load_model, logits_of, save_model, token_losses, torch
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


def test_the_scales_and_norms_of_a_quantized_file(tmp_path, device, monkeypatch, record_property):
    """One step of SGD leaves the gradient in the checkpoint."""
    monkeypatch.setattr("nbllm.training.distilling.AdamW", Sgd)
    monkeypatch.setattr(RoundingData, "is_narrow", False)
    teacher = save_model(folder := tmp_path / "model", hidden_size=96, intermediate_size=64, head_dim=16)
    (text := tmp_path / "text.txt").write_text(HARBOUR.read_text()[:90])
    common, rate = {"type": "q4_0", "context": 128, "val_file": HARBOUR}, 64
    nbllm.quantize(folder, text, rounded := tmp_path / "rounded.gguf", nbllm.QuantizeSettings(**common))
    nbllm.convert(rounded, tmp_path / "student", nbllm.ConvertSettings(to="hf"))
    student = load_model(tmp_path / "student")
    divergence(student, teacher, nbllm.tokenize(folder, text).tokens, 2).backward()

    saving = {"checkpoint_dir": tmp_path / "saved", "distill_temp": 2, "learning_rate": rate}
    nbllm.quantize(
        folder, text, tmp_path / "x", nbllm.QuantizeSettings(**common, **saving, **device, steps=1)
    )
    saved, before = Snapshot(tmp_path / "saved" / "latest.checkpoint", Description), weights_of(rounded)
    errors = []
    for name, gradient in in_gguf_layout(student, lambda x: x.grad).items():
        if gradient.ndim == 1:
            held = Weights(read_gguf(rounded), Tuning(trained={name}, keeps_types=True))
            unit = held.plain(name, *gradient.shape).unit
            ours, theirs = before[name] / unit - saved.tensor(name).load(), gradient * unit
        elif name.startswith("blk"):
            assert read_gguf(rounded).tensors[name].dtype is gguf.GGMLQuantizationType.Q4_0
            ours = 1 - saved.tensor(f"{name}.factors").load()
            theirs = (gradient * before[name]).reshape(*ours.shape, 32).sum(axis=2)
        else:
            continue
        errors.append(relative_error(ours / rate, theirs))
    record_property("worst_gradient_error", float(max(errors)))
    assert len(errors) == 3 * 9 + 1
    assert max(errors) < 1e-4
