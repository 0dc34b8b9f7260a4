"""What the merged file has learnt with default flags: pytest -s tests/benchmarks/test_learning.py

These are test sets. Choose a default on rows of the training data, and come here only at the end.
The peers need scikit-learn.
"""

import random
import statistics

import pytest

import nbllm
from tests.benchmarks.learning_tasks import TASKS, chats_with_tools
from tests.benchmarks.models import model_in, timed
from tests.peers.tools import import_peer
from tests.support import records_in

SEEDS = {"135M": 3, "1.7B": 1}
TARGETS = {("135M", "banking77-10"): 0.82, ("135M", "banking77-20"): 0.87, ("135M", "banking77-all"): 0.925}
TARGETS |= {("1.7B", "banking77-10"): 0.86, ("1.7B", "banking77-20"): 0.9}
EMBEDDER = "sentence-transformers/all-mpnet-base-v2"


def score_of(model, rows, check):
    if check is None:
        return nbllm.perplexity(model, rows).perplexity
    return nbllm.evaluate(model, rows, nbllm.EvaluateSettings(check=check)).score


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("size", SEEDS)
def test_with_default_flags(folder, size, task):
    model = model_in(folder, f"smol-{size}-q4_k_m")
    train, test, check = TASKS[task]()
    scores = []
    for seed in range(SEEDS[size]):
        settings = nbllm.FinetuneSettings(seed=seed, merged=folder / "merged.gguf")
        result, seconds = timed(nbllm.finetune, model, train, folder / "adapter.gguf", settings)
        scores.append(score_of(result.merged, test, check))
        print(f"\n{size} on {task}: {scores[-1]:.4f} in {seconds:.0f} s, by {result.merged_rounding}", end="")
        assert (result.verdict, result.forgot) == ("better", False)
    print(f"\n{size} on {task}: a mean of {statistics.fmean(scores):.4f}")
    assert statistics.fmean(scores) >= TARGETS.get((size, task), 0)


def test_a_model_tuned_on_labels_still_calls_tools(folder):
    model = model_in(folder, "granite-350M-q4")
    settings = nbllm.FinetuneSettings(merged=folder / "merged.gguf")
    tuned = nbllm.finetune(model, TASKS["banking77-10"]()[0], folder / "adapter.gguf", settings)
    calls = nbllm.evaluate(model, list(chats_with_tools(60)), nbllm.EvaluateSettings(compare=[tuned.merged]))
    (after,) = calls.comparisons
    print("", *tuned.findings, *after.broken[:5], sep="\n")
    print(f"Right calls: {calls.score:.1%} before, {after.score:.1%} after, {len(after.broken)} broken")
    assert calls.score > 0.5
    assert len(after.broken) <= 0.05 * calls.count


def by_words(train, test):
    text = pytest.importorskip("sklearn.feature_extraction.text")
    grams = text.TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    return grams.fit_transform(train), grams.transform(test)


def by_embedder(train, test):
    torch, transformers = import_peer("torch"), import_peer("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER)

    @torch.no_grad()
    def embedded(texts):
        vectors = {}
        by_length = sorted(set(texts), key=len)
        for start in range(0, len(by_length), 64):
            batch = by_length[start : start + 64]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            vectors |= zip(batch, torch.nn.functional.normalize(sums).tolist(), strict=True)
        return [vectors[text] for text in texts]

    return embedded(train), embedded(test)


@pytest.mark.parametrize("features", [by_words, by_embedder])
@pytest.mark.parametrize("task", [name for name in TASKS if name.startswith("banking")])
def test_a_peer_with_logistic_regression(task, features):
    """Its time includes the features of the test rows."""
    train, test, _ = TASKS[task]()

    def score():
        learnt, asked = features(*([row["prompt"] for row in rows] for rows in (train, test)))
        regression = pytest.importorskip("sklearn.linear_model").LogisticRegression(C=30, max_iter=500)
        regression.fit(learnt, [row["completion"] for row in train])
        return regression.score(asked, [row["completion"] for row in test])

    right, seconds = timed(score)
    print(f"\n{features.__name__} on {task}: {right:.4f} in {seconds:.0f} s")
    assert right > 0.5


@pytest.mark.parametrize("seed", range(3))
def test_changed_labels_are_among_the_first_suspects(folder, seed):
    rows, _, _ = TASKS["banking77-20"]()
    labels = {row["completion"] for row in rows}
    draw = random.Random(seed)
    changed = draw.sample(rows, round(0.07 * len(rows)))
    right = {row["prompt"].strip(): row["completion"] for row in changed}
    for row in changed:
        row["completion"] = draw.choice(sorted(labels - {row["completion"]}))
    settings = nbllm.FinetuneSettings(seed=seed, suspects=folder / "suspects.jsonl")
    nbllm.finetune(model_in(folder, "smol-135M-q4_k_m"), rows, folder / "adapter.gguf", settings)
    first = records_in(settings.suspects)[: round(0.09 * len(rows))]
    found = [each for each in first if each["prompt"].strip() in right]
    mended = sum(each["suggested"] == right[each["prompt"].strip()] for each in found)
    print(f"\n{len(found)} of {len(changed)} changed labels are found, and {mended} get the right suggestion")
    assert len(found) >= 0.8 * len(changed)
