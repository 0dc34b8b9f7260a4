"""A teacher beside plain training: pytest -s tests/benchmarks/test_distilling.py"""

import pytest

from tests.benchmarks.models import command, model_in
from tests.support import public_data


@pytest.fixture(scope="module")
def texts(folder):
    """The run is judged on check.txt, and the figures are from like.txt."""
    wiki = public_data("wiki.test.raw").read_text()
    parts = {"train": wiki[:590_000], "check": wiki[700_000:712_000], "like": wiki[600_000:640_000]}
    for name, text in parts.items():
        (folder / f"{name}.txt").write_text(text)
    return folder


def test_distilgpt2_taught_by_gpt2(texts):
    flags = "-f train.txt --val-file check.txt --steps 40 --eval-every 0"
    taught = command(
        texts, "finetune", "distilgpt2", f"{flags} --teacher {model_in(texts, 'gpt2')} -o taught.gguf"
    )
    command(texts, "finetune", "distilgpt2", f"{flags} -o plain.gguf")
    print("", *taught["findings"], sep="\n")
    compared = " ".join(f"--compare {name}.gguf" for name in ("distilgpt2", "taught", "plain"))
    scores = command(texts, "perplexity", "gpt2", f"-f like.txt --chunks 8 --ppl-stride 512 {compared}")
    print(f"GPT-2: perplexity {scores['perplexity']:.2f}")
    for each in scores["comparisons"]:
        print(f"{each['model']}: KL {each['kl_divergence']:.4f}, perplexity {each['perplexity']:.2f}")
    _, with_teacher, plain = (each["kl_divergence"] for each in scores["comparisons"])
    assert with_teacher < plain
