"""A prefix that samples share is computed once, and that changes only the rounding."""

from dataclasses import replace

import numpy as np
import pytest

import nbllm
from nbllm.inference.scoring import TokenLosses
from tests.cluster.launching import needs_mpi, on_ranks
from tests.evaluation import tasks
from tests.models.zoo import RECURRENT, ZOO, random_gguf
from tests.support import TINY, json_lines, logged, relative_error, stored_bytes, weights_of

PREAMBLES = "Name the kind of this request: ", "Name the tone, and nothing else: "
#: The rate is high so that the update is not lost in the rounding of the weights.
STEP = nbllm.FinetuneSettings(
    context=96, batch_size=6 * 96, steps=1, optimizer="sgd", learning_rate=10, val_split=0, devices=()
)
#: Some samples fit the window and share, and the others are longer.
WINDOW = {"attention.sliding_window": 42}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """A token is a byte, so two samples fill a window."""
    random = np.random.default_rng(0)

    def letters(most):
        return "".join(random.choice(list("abcdef"), random.integers(1, most)))

    records = [{"prompt": PREAMBLES[at % 4 == 0] + letters(9), "completion": letters(5)} for at in range(24)]
    return json_lines(tmp_path_factory.mktemp("samples") / "samples.jsonl", records)


def zoo_model(folder, name):
    return random_gguf(
        folder / "model.gguf", name, **(WINDOW if name.startswith(("gemma", "gpt-oss", "olmo")) else {})
    )


def update(model, result):
    before = weights_of(model)
    return np.concatenate([x - before[name] for name, x in weights_of(result.output).items()], axis=None)


def work(result):
    """In proportion to the rows that went through the model."""
    return next(each.operations for each in result.profile if each.op == "Linear")


@pytest.mark.parametrize("name", ZOO)
def test_the_update_is_that_without_sharing(tmp_path, samples, name):
    model = zoo_model(tmp_path, name)

    def tune(output, **changes):
        return nbllm.finetune(model, samples, tmp_path / output, replace(STEP, profile=True, **changes))

    apart = tune("apart.gguf", share_prefix=False, micro_batch_size=0)
    at_once = tune("at_once.gguf", micro_batch_size=0)
    accumulated = tune("accumulated.gguf", micro_batch_size=96)
    for result in at_once, accumulated:
        assert relative_error(update(model, result), update(model, apart)) < 1e-5
        assert result.tokens_trained == apart.tokens_trained
    if name in RECURRENT:  # such layers cannot share
        assert stored_bytes(at_once.output) == stored_bytes(apart.output)
    else:
        assert work(at_once) < 0.8 * work(apart)


def tune_each(models, samples, output, settings):
    return [nbllm.finetune(model, samples, model.with_name(output), settings) for model in models]


@needs_mpi
def test_two_ranks_give_the_update_of_one_without_sharing(tmp_path_factory, samples):
    models = [zoo_model(tmp_path_factory.mktemp(name), name) for name in ZOO]
    shared, _ = on_ranks(2, tune_each, models, samples, "shared.gguf", replace(STEP, micro_batch_size=96))
    apart = tune_each(models, samples, "apart.gguf", replace(STEP, share_prefix=False))
    for model, ours, expected in zip(models, shared, apart, strict=True):
        assert relative_error(update(model, ours), update(model, expected)) < 1e-5, model


def test_prompts_that_train_count_for_every_sample(tune, samples):
    shared, apart = (
        tune(text=samples, output=f"{x}.gguf", context=96, steps=2, train_on_prompts=True, share_prefix=x)
        for x in (True, False)
    )
    assert stored_bytes(shared.output) == stored_bytes(apart.output)


def test_a_run_resumes_to_the_same_bytes_and_may_stop_sharing(tune, samples, tmp_path):
    common = {"text": samples, "context": 96, "batch_size": 3 * 96, "micro_batch_size": 96}
    common |= {"learning_rate": 1e-5, "checkpoint_every": 1, "resume": True}
    straight = tune(output="straight.gguf", steps=4, **common)
    losses, tokens = (logged(tmp_path / "log.jsonl", key) for key in ("loss", "tokens_read"))
    for output in "resumed.gguf", "changed.gguf":
        tune(output=output, steps=2, **common)
    assert stored_bytes(tune(output="resumed.gguf", steps=4, **common).output) == stored_bytes(
        straight.output
    )
    tune(output="changed.gguf", steps=4, share_prefix=False, **common)
    assert logged(tmp_path / "log.jsonl", "loss") == pytest.approx(losses, rel=1e-5)
    assert logged(tmp_path / "log.jsonl", "tokens_read") == tokens


def test_a_prefix_that_fills_most_of_a_window_gets_a_larger_micro_batch(plan, tmp_path):
    records = [{"prompt": "A long preamble. " * 25 + str(at), "completion": "yes"} for at in range(10, 30)]
    common = {"text": json_lines(tmp_path / "long.jsonl", records), "context": 512, "batch_size": 4096}
    shared, apart = plan(**common), plan(**common, share_prefix=False)
    assert shared.micro_batch_size == 2 * apart.micro_batch_size


def test_perplexity_gives_each_token_its_loss_without_sharing(small_model, samples, tmp_path):
    results, losses = [], []
    for share in True, False:
        path = tmp_path / f"{share}.jsonl"
        settings = nbllm.PerplexitySettings(token_losses=path, profile=True, share_prefix=share)
        results.append(nbllm.perplexity(small_model, samples, settings))
        losses.append(logged(path, "loss"))
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert work(results[0]) < 0.5 * work(results[1])


def test_the_choices_of_a_task_share_its_question(tmp_path, monkeypatch):
    rows, run = [], TokenLosses.run

    def counting(self, program, graph, batch):
        rows[-1] += batch.length
        return run(self, program, graph, batch)

    monkeypatch.setattr(TokenLosses, "run", counting)
    file, results = tasks.as_json_lines(tmp_path / "tasks.jsonl", 30), []
    for share in True, False:
        rows.append(0)
        results.append(nbllm.choice_accuracy(TINY, file, nbllm.ChoiceSettings(share_prefix=share)))
    assert results[0].accuracy == results[1].accuracy
    assert rows[0] < 0.7 * rows[1]
