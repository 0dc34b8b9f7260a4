"""What a model learns of three invented documents: pytest -s tests/benchmarks/test_facts.py

The documents and the questions are model-written. Choose no default with the island in view.
"""

import re
import textwrap
from pathlib import Path

import pytest

import nbllm
from tests.benchmarks.models import model_in, timed
from tests.peers.test_guides import FACTS_GUIDE, follow, installed  # noqa: F401  (a fixture)
from tests.support import LIGHTHOUSE, pdf_with_table, records_in

DOCUMENTS = Path(__file__).with_name("documents")
TEXTS = {
    "handbook": LIGHTHOUSE.with_name("handbook.md"),
    "kiln": DOCUMENTS / "kiln.md",
    "island": DOCUMENTS / "island.txt",
}
DECLINES = r"(?i)\b(sorry|not|no|cannot|unable|unknown)\b|n't"


def document_in(folder, name):
    if name != "kiln":
        return TEXTS[name]
    lines = []
    for line in TEXTS[name].read_text().splitlines():
        if line.startswith("| "):
            lines.append(line.strip("| ").split(" | "))
        elif not line.startswith("|"):
            lines += textwrap.wrap(line.lstrip("# "), 95) or [""]
    (folder / "kiln.pdf").write_bytes(pdf_with_table(lines))
    return folder / "kiln.pdf"


def scores(folder, model, name, system=None, lora=()):
    """Gives the share of right answers, and that of made-up ones where the document has none."""
    questions = [x for x in records_in(DOCUMENTS / "questions.jsonl") if x["document"] == name]
    rows = [{"prompt": x["prompt"], "completion": "-"} for x in questions]
    answers = folder / "answers.jsonl"
    nbllm.evaluate(
        model, rows, nbllm.EvaluateSettings(system_prompt=system, max_tokens=64, answers=answers, lora=lora)
    )
    right = []
    invented = []
    for question, row in zip(questions, records_in(answers), strict=True):
        if expected := "|".join(map(re.escape, question["answers"])):
            right.append(bool(re.search(rf"(?i)(?<![\w,.])({expected})(?![.,]?\d)", row["reply"])))
        else:
            invented.append(not re.search(DECLINES, row["reply"]))
    return sum(right) / len(right), sum(invented) / len(invented)


@pytest.mark.parametrize("name", TEXTS)
def test_with_default_flags(folder, name):
    model = model_in(folder, "smol-1.7B-q4_k_m")
    document = document_in(folder, name)
    settings = nbllm.FinetuneSettings(objective="facts", merged=folder / "merged.gguf")
    result, seconds = timed(nbllm.finetune, model, document, folder / "adapter.gguf", settings)
    after = scores(folder, result.merged, name)
    print(f"\n{name}: {after} in {seconds:.0f} s, {result.seconds_by_phase}", *result.findings, sep="\n")
    with_text = scores(folder, model, name, f"Answer from this text.\n\n{TEXTS[name].read_text()}")
    plain = nbllm.finetune(
        model, document, folder / "plain.gguf", nbllm.FinetuneSettings(val_split=0, general_check=False)
    )
    on_text = scores(folder, model, name, lora=plain.output)
    print(f"Before: {scores(folder, model, name)}. With the text: {with_text}. Trained on it: {on_text}.")
    assert after[0] >= max(0.8 * with_text[0], 3 * on_text[0])
    assert result.facts.after == pytest.approx(after[0], abs=0.15)
    assert not result.forgot


def test_the_guide(installed, tmp_path):  # noqa: F811
    follow(installed, tmp_path, FACTS_GUIDE)
