"""--matmul auto: what it chooses, and that a run keeps its precision."""

import functools

import pytest

import nbllm
from nbllm import NbllmError
from nbllm.backends.cpu.gemm.micro_kernels import fastest_products, has_products
from tests.support import HARBOUR, stored_bytes
from tests.training.test_resuming import cancel_at

pytestmark = pytest.mark.usefixtures("rounding_by_default")
needs_int8 = pytest.mark.skipif(not has_products("int8"), reason="this processor has no int8 products")


@pytest.fixture
def tune(tune):
    """Products of up to 32 rows are never rounded to bf16."""
    return functools.partial(tune, context=64, val_split=0.2)


def content(result):
    return stored_bytes(result.output)


@needs_int8
def test_auto_rounds_the_steps_of_a_quantized_model(tune, quantized_model):
    auto, rounded, exact = (
        tune(quantized_model, output=f"{matmul}.gguf", matmul=matmul, steps=3)
        for matmul in ("auto", "int8", "f32")
    )
    assert (auto.matmul, rounded.matmul, exact.matmul) == ("int8", "int8", "f32")
    assert content(auto) == content(rounded) != content(exact)


def test_a_float_models_held_out_scores_stay_exact(tune):
    auto, exact = (tune(matmul=matmul, steps=1) for matmul in ("auto", "f32"))
    assert auto.val_loss_before == exact.val_loss_before


@needs_int8
def test_perplexity_rounds_only_where_its_error_bar_hides_that(quantized_model, wide_model, monkeypatch):
    def scored(**settings):
        return nbllm.perplexity(quantized_model, HARBOUR, nbllm.PerplexitySettings(context=64, **settings))

    auto = scored()
    exact = scored(matmul="f32")
    assert (auto.matmul, exact.matmul) == ("int8", "f32")
    assert 0 < abs(auto.perplexity - exact.perplexity) < exact.stderr / 4
    assert scored(compare=[wide_model]).matmul == "f32"
    monkeypatch.setattr("nbllm.jobs.perplexity.MOST_TOKENS_FOR_INT8", auto.tokens_scored - 1)
    assert scored().matmul == fastest_products(quantized=False)


@pytest.mark.parametrize("matmul", ["int8", "bf16"])
def test_scores_with_kept_weights_have_the_same_bits(quantized_model, matmul, monkeypatch, caplog):
    caplog.set_level("INFO")
    settings = nbllm.PerplexitySettings(context=64, micro_batch_size=64, matmul=matmul)
    kept = nbllm.perplexity(quantized_model, HARBOUR, settings)
    assert ("of spare memory" in caplog.text) == has_products(matmul)
    monkeypatch.setattr("nbllm.planning.budget.PACKED_SHARE", 0)
    assert nbllm.perplexity(quantized_model, HARBOUR, settings).running_perplexity == kept.running_perplexity


@needs_int8
def test_generation_rounds_by_default_and_says_so(quantized_model, caplog):
    caplog.set_level("INFO")
    auto, exact = (
        nbllm.generate(quantized_model, "The ", nbllm.GenerateSettings(max_tokens=4, temperature=0, matmul=x))
        for x in ("auto", "f32")
    )
    assert caplog.text.count("int8 products") == 1
    assert auto.text == exact.text


@needs_int8
def test_a_quantized_model_is_scored_with_the_products_of_its_steps(tune, quantized_model, tmp_path):
    auto, rounded = (
        tune(quantized_model, output=f"{matmul}.gguf", matmul=matmul, steps=3, merged=tmp_path / "one.gguf")
        for matmul in ("auto", "int8")
    )
    assert auto.held_out == rounded.held_out


@needs_int8
def test_spare_memory_keeps_the_weights_packed_and_changes_no_bit(tune, quantized_model, monkeypatch, caplog):
    caplog.set_level("INFO")
    kept = tune(quantized_model, output="kept.gguf", steps=4)
    assert "of spare memory" in caplog.text
    caplog.clear()
    monkeypatch.setattr("nbllm.planning.budget.PACKED_SHARE", 0)
    assert content(tune(quantized_model, steps=4)) == content(kept)
    assert "of spare memory" not in caplog.text


def test_auto_is_the_default_and_goes_by_the_weights(tune, quantized_model):
    assert tune(steps=1).matmul == fastest_products(quantized=False)
    assert tune(quantized_model, steps=1).matmul == fastest_products(quantized=True)
    assert tune(quantized_model, steps=1, full=True).matmul == fastest_products(quantized=False)


def test_a_line_search_stays_exact(tune, quantized_model):
    assert tune(quantized_model, optimizer="lbfgs", steps=1, lora_rank=1).matmul == "f32"


@needs_int8
@pytest.mark.parametrize(
    ("matmul", "first", "later"), [(None, "int8", "f32"), (None, "f32", "int8"), ("f32", "f32", "int8")]
)
def test_a_run_resumes_in_the_precision_that_it_began_in(
    tune, quantized_model, monkeypatch, matmul, first, later
):
    monkeypatch.setattr("nbllm.training.resolving.fastest_products", lambda _: first)
    whole = tune(quantized_model, output="whole.gguf", steps=4, matmul=matmul)
    tune(quantized_model, on_progress=cancel_at(2), steps=4, matmul=matmul)
    monkeypatch.setattr("nbllm.training.resolving.fastest_products", lambda _: later)
    resumed = tune(quantized_model, resume=True, steps=4)
    assert (resumed.matmul, content(resumed)) == (first, content(whole))


def test_another_precision_is_refused_on_resuming(tune):
    tune(on_progress=cancel_at(1), matmul="f32")
    with pytest.raises(NbllmError, match="--matmul was f32 and is now bf16"):
        tune(resume=True, matmul="bf16")
