"""Logits files and choice tasks, beside llama-perplexity."""

import re

import pytest

import nbllm
from tests.evaluation import tasks
from tests.peers.tools import llama_output, needs_llama_cpp
from tests.support import HARBOUR, LIGHTHOUSE, TINY

pytestmark = needs_llama_cpp


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Both are F32."""
    base, tuned = (tmp_path_factory.mktemp("models") / "model.gguf" for _ in range(2))
    nbllm.convert(TINY, base)
    nbllm.finetune(base, LIGHTHOUSE, tuned, nbllm.FinetuneSettings(context=128, learning_rate=3e-4))
    return base, tuned


@pytest.mark.parametrize("context", [64, 33])
def test_each_reads_the_others_logits_file_and_finds_the_same_divergence(
    tmp_path, models, context, record_property
):
    (base, tuned), ours, theirs = models, tmp_path / "ours.kld", tmp_path / "theirs.kld"
    settings = nbllm.PerplexitySettings(context=context, kl_divergence_base=ours, compare=tuned)
    divergences = [nbllm.perplexity(base, HARBOUR, settings).comparisons[0].kl_divergence]
    common = ["-c", context, "-b", context, "--kl-divergence-base"]
    llama_output("Final estimate", "-m", base, "-f", HARBOUR, *common, theirs)
    assert ours.stat().st_size == theirs.stat().st_size
    for path in (ours, theirs):
        result = nbllm.perplexity(
            tuned, None, nbllm.PerplexitySettings(kl_divergence_base=path, kl_divergence=True)
        )
        output = llama_output("Same top p: ", "-m", tuned, *common, path, "--kl-divergence")
        divergences += [result.kl_divergence, float(re.search(r"Mean +KLD: +([\d.]+)", output)[1])]
        same_top = float(re.search(r"Same top p: +([\d.]+)", output)[1])
        assert 100 * result.against_base.same_top_token == pytest.approx(same_top, abs=1e-3)
    record_property("divergences", divergences)
    assert divergences == pytest.approx([divergences[0]] * 5, rel=0.01)


@pytest.mark.parametrize("count", [0, 100])
@pytest.mark.parametrize(
    ("kind", "write"),
    [("hellaswag", tasks.hellaswag), ("winogrande", tasks.winogrande), ("multiple-choice", tasks.as_binary)],
)
def test_every_task_is_answered_alike(tmp_path, models, kind, write, count, record_property):
    path, scored = write(tmp_path / "tasks", 150), count or 150
    ours = nbllm.choice_accuracy(models[1], path, nbllm.ChoiceSettings(kind=kind, tasks=count))
    flags = ["-bf" if kind == "multiple-choice" else "-f", path, f"--{kind}", f"--{kind}-tasks", scored]
    output = llama_output(f"\n{scored}\t", "-m", models[1], *flags, "-c", 512)
    running = [float(each) for each in re.findall(r"^\d+\t([\d.]+)", output, re.MULTILINE)]
    record_property("accuracies", (ours.accuracy, running[-1]))
    assert (ours.tasks, 100 * ours.accuracy) == (len(running), pytest.approx(running[-1], abs=1e-3))
    assert ours.chance < ours.accuracy < 1
