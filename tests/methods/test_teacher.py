"""finetune --teacher."""

import logging
import math
import shutil

import gguf
import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.methods import distillation
from tests.support import (
    HARBOUR,
    LIGHTHOUSE,
    SMALL,
    TINY,
    chat,
    edited,
    json_lines,
    logged,
    random_adapter,
    relative_error,
    stored_bytes,
    weights_of,
)


@pytest.fixture
def taught(tune, quantized_model):
    """The teacher is ten times as wide as the student, and quantized."""
    return lambda **settings: tune(**{"teacher": quantized_model, "learning_rate": 3e-3} | settings)


@pytest.fixture
def teacher_tokens(monkeypatch):
    """The inputs of each batch that a teacher runs on."""
    counts, run_batch = [], distillation.run_batch

    def counting(body, program, graph, batch):
        counts.append(batch.inputs)
        run_batch(body, program, graph, batch)

    monkeypatch.setattr(distillation, "run_batch", counting)
    return counts


def divergence(teacher, student):
    settings = nbllm.PerplexitySettings(context=32, stride=32, compare=student)
    return nbllm.perplexity(teacher, HARBOUR, settings).comparisons[0]


def cancel_at(phase, done):
    def on_progress(progress):
        if progress.phase == phase and progress.done >= done:
            raise nbllm.Cancel

    return on_progress


@pytest.mark.parametrize("more", [{}, {"dtype": "bf16", "out_type": "f16"}], ids=["f32", "rounded"])
def test_the_verdict_has_the_divergence_that_perplexity_measures(
    taught, tmp_path, small_model, quantized_model, more
):
    result = taught(val_file=HARBOUR, report=tmp_path / "run.html", **more)
    before, after = (divergence(quantized_model, each) for each in (small_model, result.output))
    assert result.teacher.kl_divergence_before == pytest.approx(before.kl_divergence, rel=1e-5)
    assert result.teacher.kl_divergence == pytest.approx(after.kl_divergence, rel=1e-5)
    assert result.teacher.kl_divergence < 0.5 * result.teacher.kl_divergence_before
    assert result.val_loss_after == pytest.approx(after.loss, rel=1e-5)
    assert (result.objective, result.verdict) == ("distill", "better")
    assert result.summary.verdict_reason.startswith(
        f"Held-out KL divergence from the teacher: {before.kl_divergence:.4g} "
    )
    assert logged(tmp_path / "log.jsonl", "val_kl")[-1] == pytest.approx(after.kl_divergence, rel=0.01)
    assert "KL divergence from the teacher</th>" in (tmp_path / "run.html").read_text()
    assert not (tmp_path / "out.gguf.checkpoints").exists()


def test_the_verdict_and_the_best_step_follow_the_teacher_and_not_the_text(tune, small_model, wide_model):
    """An untrained teacher makes a trained student worse at the text."""
    result = tune(
        wide_model, teacher=small_model, val_file=HARBOUR, learning_rate=1e-4, steps=8, keep_best=True
    )
    assert (result.verdict, result.held_out.verdict, result.best_step) == ("better", "worse", 8)


def test_the_teacher_reads_each_window_once_and_only_those_that_are_used(taught, teacher_tokens):
    taught(epochs=3, val_split=0)
    assert sum(teacher_tokens) == 599
    teacher_tokens.clear()
    taught(steps=2, val_split=0, shuffle=False)
    assert sum(teacher_tokens) == 64


def test_only_the_teachers_head_is_in_the_students_memory(plan, quantized_model):
    alone, with_teacher = plan(), plan(teacher=quantized_model)
    head = read_gguf(quantized_model).tensors["output.weight"].nbytes
    assert with_teacher.buffers["CPU_Mapped"] == {"weights": pytest.approx(head, abs=64)}
    assert with_teacher.estimated_seconds > alone.estimated_seconds


def test_a_weight_of_zero_is_plain_training(taught, tune, small_model):
    ours, plain = weights_of(taught(distill_weight=0).output), weights_of(tune(learning_rate=3e-3).output)
    before = weights_of(small_model)
    assert max(relative_error(ours[name] - before[name], plain[name] - before[name]) for name in plain) < 1e-3


def test_replies_with_shared_prefixes_get_their_own_states(tune, tmp_path, chat_model):
    """A model that teaches itself has nothing to learn, unless a state is given to the wrong token."""
    rows = [{"messages": chat(f"Tell me about the number {n * 37}.", "x" * (1 + n % 5))} for n in range(40)]
    data = json_lines(tmp_path / "chats.jsonl", rows)
    tune(chat_model, data, teacher=chat_model, context=256, learning_rate=1e-12, general_check=False)
    assert max(map(abs, logged(tmp_path / "log.jsonl", "loss"))) < 1e-6


def test_an_adapter_of_the_student_can_teach(tune, tmp_path, small_model):
    adapter = random_adapter(tmp_path / "lora.gguf", small_model, ["blk.1.ffn_down.weight"], spread=0.3)
    result = tune(teacher=adapter, val_file=HARBOUR, learning_rate=1e-3)
    assert 0 < result.teacher.kl_divergence < 0.7 * result.teacher.kl_divergence_before


@pytest.mark.parametrize(("phase", "done"), [("teacher", 5), ("train", 7)])
def test_a_cancelled_run_goes_on_to_the_same_bytes_and_repeats_nothing(taught, teacher_tokens, phase, done):
    settings = {"steps": 25, "resume": True, "keep_best": True, "eval_every": 3, "micro_batch_size": 64}
    whole = taught(output="whole.gguf", **settings)
    once = sum(teacher_tokens)
    assert taught(on_progress=cancel_at(phase, done), **settings).status == "cancelled"
    resumed = taught(**settings)
    assert stored_bytes(resumed.output) == stored_bytes(whole.output)
    assert (resumed.teacher, sum(teacher_tokens)) == (whole.teacher, 2 * once)


def test_a_damaged_or_missing_cache_is_computed_again(taught, tmp_path, caplog):
    settings = {"steps": 12, "resume": True, "checkpoint_dir": tmp_path / "saved"}
    expected = stored_bytes(taught(steps=12).output)
    taught(on_progress=cancel_at("train", 4), **settings)
    (cache,) = (tmp_path / "saved").glob("teacher-*.cache")
    content = bytearray(cache.read_bytes())
    content[len(content) // 2] ^= 1
    cache.write_bytes(content)
    taught(on_progress=cancel_at("train", 8), **settings)
    assert "does not match its checksum. The teacher computes those states again." in caplog.text
    cache.unlink()
    assert stored_bytes(taught(**settings).output) == expected


def test_a_kept_cache_serves_the_next_run_with_that_teacher_alone(
    taught, tmp_path, teacher_tokens, wide_model
):
    taught(checkpoint_dir=tmp_path / "saved")
    once = sum(teacher_tokens)
    taught(checkpoint_dir=tmp_path / "saved", learning_rate=1e-3, distill_temp=2)
    assert sum(teacher_tokens) == once
    with pytest.raises(NbllmError, match="the teacher differs"):
        taught(
            checkpoint_dir=tmp_path / "saved",
            learning_rate=1e-3,
            distill_temp=2,
            teacher=wide_model,
            resume=True,
        )
    taught(checkpoint_dir=tmp_path / "saved", teacher=wide_model)
    assert (sum(teacher_tokens), len(list((tmp_path / "saved").glob("teacher-*")))) == (2 * once, 1)


def test_under_max_time_the_teacher_stops_where_the_student_will(taught, monkeypatch, teacher_tokens, caplog):
    caplog.set_level(logging.INFO, "nbllm")
    monkeypatch.setattr(distillation, "step_seconds", lambda *_: 1000)
    result = taught(max_time=4500, val_split=0, shuffle=False, micro_batch_size=32)
    assert (result.steps, sum(teacher_tokens)) == (5, 5 * 32)
    assert "--max-time left room for 5 of the 38 steps." in caplog.text


def test_with_no_time_at_all_it_still_gives_a_result(taught):
    result = taught(max_time=1e-3, val_file=HARBOUR, micro_batch_size=32)
    assert (result.steps, result.held_out.units) == (1, 1)


def test_whole_batches_have_their_states(tune, quantized_model):
    result = tune(text=LIGHTHOUSE, teacher=quantized_model, watch_file=HARBOUR, optimizer="lbfgs", steps=3)
    assert result.teacher.kl_divergence < result.teacher.kl_divergence_before


def padded(source, target, count):
    """With unused tokens after its own, whose logits are not small."""
    model = read_gguf(source)
    tokens, kinds = (model.get(f"tokenizer.ggml.{key}", list) for key in ("tokens", "token_type"))
    table = weights_of(source)["token_embd.weight"]
    metadata = {
        "tokenizer.ggml.tokens": tokens + [f"[PAD{len(tokens) + at}]" for at in range(count)],
        "tokenizer.ggml.token_type": kinds + [int(gguf.TokenType.UNUSED)] * count,
        "llama.vocab_size": None,
    }
    return edited(
        source, target, metadata, {"token_embd.weight": StoredTensor.of(np.vstack([table, table[:count]]))}
    )


def test_the_padding_of_a_vocabulary_may_differ(tune, tmp_path, small_model):
    longer = padded(small_model, tmp_path / "longer.gguf", 29)
    assert tune(teacher=longer, steps=1).teacher.kl_divergence_before < 1e-6
    wasted = tune(longer, teacher=small_model, steps=1).teacher.kl_divergence_before
    assert wasted == pytest.approx(math.log(290 / 261), rel=0.1)


def test_another_vocabulary_is_refused_with_the_way_through_generate(taught):
    with pytest.raises(
        NbllmError, match=r"another vocabulary.*1,024 tokens against 261.*generate .* --prompts"
    ):
        taught(teacher=TINY)


def test_a_teacher_is_never_overwritten(taught, tmp_path, wide_model):
    with pytest.raises(NbllmError, match="would overwrite"):
        taught(teacher=shutil.copy(wide_model, tmp_path / "out.gguf"))


def test_a_damaged_teacher_is_named(taught, tmp_path, small_model):
    broken = {"output_norm.weight": StoredTensor.of(np.full(SMALL["width"], 3e38))}
    with pytest.raises(NbllmError, match=r"The teacher .*broken.gguf gives values that are not finite"):
        taught(teacher=edited(small_model, tmp_path / "broken.gguf", tensors=broken))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distill_temp": 2}, "distill_temp needs --teacher"),
        ({"distill_weight": 0.5}, "distill_weight needs --teacher"),
        ({"objective": "distill"}, "is distill, which needs --teacher"),
        ({"objective": "sft", "teacher": TINY}, "is sft, which has no use for --teacher"),
        ({"teacher": TINY, "distill_temp": 0}, "must be from 0.01 to 100"),
    ],
)
def test_settings_without_effect_are_refused(settings, message):
    with pytest.raises(NbllmError, match=message):
        nbllm.FinetuneSettings(**settings)
