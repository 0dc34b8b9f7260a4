"""By default a chat model keeps chatting, few records are learnt, and a bad result replaces nothing."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nbllm
from nbllm import file_guards
from nbllm.backends import kernel_cache
from nbllm.evaluation import forgetting
from nbllm.evaluation.checks import is_prose
from nbllm.evaluation.forgetting import _ordinary_replies
from nbllm.inference.loaded import LoadedModel
from nbllm.jobs.finetune import open_run
from nbllm.text.batches import Batch
from nbllm.text.tokenizer import Tokenizer
from nbllm.training import replay
from nbllm.training.replay import Joined, Replayed
from tests.benchmarks.chatting import STYLED
from tests.support import HARBOUR, LIGHTHOUSE, TINY, chat, logged, stored_bytes

LABELS = [chat(f"Message {at}", ("red", "green", "blue", "blue")[at % 4]) for at in range(120)]
PAIRS = [{"prompt": f"Number {at}?", "chosen": f"yes {at}", "rejected": f"NO {at}"} for at in range(40)]
STYLED_PAIRS = [
    {"prompt": x["prompt"], "chosen": x["completion"], "rejected": x["completion"][13:]} for x in STYLED
]
QUESTIONS = [{"prompt": x["prompt"]} for x in STYLED]


@pytest.fixture
def opened(chat_model, tmp_path):
    def opened(rows, model=chat_model, **settings):
        given = nbllm.FinetuneSettings(**{"lora_rank": 4} | settings)
        return open_run(model, rows, tmp_path / "out.gguf", given, None)[0]

    return opened


@pytest.mark.parametrize(
    ("rows", "settings", "share"),
    [
        (LABELS, {}, 0.1),
        (LABELS, {"replay": 0}, 0),
        (HARBOUR, {}, 0.1),
        (PAIRS, {}, 0.1),
        (PAIRS, {"objective": "orpo"}, 0.1),
        (LABELS, {"reward": "exact"}, 0.1),
        ([chat(f"Note {at}", f'{{"note": {at}, "text": "It is so."}}') for at in range(40)], {}, 0.1),
        ([chat(f"Row {at}", f"SELECT name FROM people WHERE id = {at};") for at in range(40)], {}, 0.1),
        ([chat(f"{at} " + "word " * 30, f"It says word {at} times over.") for at in range(40)], {}, 0.1),
        (STYLED, {}, 0),
        (STYLED, {"replay": 0.2}, 0.2),
        (STYLED_PAIRS, {}, 0),
        (QUESTIONS, {"reward": "regex:^A", "max_tokens": 4}, 0),
    ],
)
def test_a_task_is_replayed_and_a_style_is_not(opened, rows, settings, share):
    training = opened(rows, **settings)
    assert (training.settings.replay, training.data.replay is not None) == (share, bool(share))


WITH_TOOLS = (
    "{% for x in tools or [] %}{{ x.function.name }} {% endfor %}"
    "{% for x in messages %}{{ x.role }}: {{ x.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
OFFERS = [{"messages": each, "tools": [{"type": "function", "function": {"name": "f"}}]} for each in LABELS]


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (LABELS, {"chat_template": WITH_TOOLS}, True),
        (LABELS, {}, False),
        (OFFERS, {"chat_template": WITH_TOOLS}, False),
        (LABELS, {"chat_template": WITH_TOOLS, "context": 80}, False),
        (LABELS, {"chat_template": WITH_TOOLS + "{{ raise_exception('no') if tools }}"}, False),
    ],
)
def test_calls_are_replayed_where_the_template_has_tools_and_the_data_has_none(
    opened, rows, settings, expected
):
    assert opened(rows, **settings).method.run.choices.replays_calls == expected


def test_requests_that_offer_the_same_tools_share_a_step(opened):
    training = opened(LABELS, chat_template=WITH_TOOLS)
    replayed = training.data.replay
    replayed.write(training.base, 200)
    by_step = [
        [training.tokenizer.decode(x.prompt.tolist()) for x in replayed._own_segments(at)]
        for at in range(200)
    ]
    assert {sum("set_timer" in text for text in texts) for texts in by_step} == {0, 4}
    assert any("set_heating" in text for texts in by_step for text in texts)


def test_only_pairs_in_a_style_imitate_their_chosen_replies(opened):
    runs = opened(STYLED_PAIRS), opened(STYLED_PAIRS, replay=0), opened(PAIRS)
    assert [each.method.run.choices.learns_a_style for each in runs] == [True, False, False]


def test_a_model_that_cannot_chat_replays_nothing(opened):
    assert opened(HARBOUR, TINY).settings.replay == 0


def test_the_replay_weights_are_the_derivative_of_the_kl_estimate():
    base_losses = np.array([1.0, 1.0, 1.0, 1.0])
    losses = np.array([1.4, 3.0, 1.4, 0.0])
    segment = Replayed(np.arange(5), np.ones(4, bool), base_losses=base_losses, weight=0.25)
    weights = Joined(Batch([], 8), [segment], 0).replay_weights(losses)

    def estimate(loss, margin):
        beyond_margin = min(0, 1 + margin - loss)
        return math.exp(beyond_margin) - beyond_margin - 1

    slopes = [
        (estimate(x + 1e-6, m) - estimate(x - 1e-6, m)) / 2e-6
        for x, m in zip(losses, [0, 0.5, 0.5, 0.5], strict=True)
    ]
    assert weights == pytest.approx(np.array(slopes) / 4, abs=1e-6)


@pytest.mark.parametrize("rows", [LABELS, PAIRS])
def test_replay_holds_the_model_to_its_own_replies(tune, chat_model, rows, monkeypatch):
    monkeypatch.setattr("nbllm.training.replay.FREE_FALL", 0)  # a random model's losses hardly move that far
    settings = {"context": None, "lora_rank": 4, "steps": 40, "learning_rate": 1e-2, "keep_best": False}
    held, free = (
        tune(chat_model, rows, output=f"{share}.gguf", replay=share, **settings) for share in (0.5, 0)
    )
    assert abs(math.log(held.general.perplexity_ratio)) < 0.75 * abs(math.log(free.general.perplexity_ratio))


def with_replies_in(folder):
    """Leaves the kernels in their own cache."""
    kernel_folder = kernel_cache.kernel_folder
    return lambda target: folder if target == "replies" else kernel_folder(target)


def test_a_run_with_replay_resumes_to_the_same_bytes(tune, chat_model):
    def stop(progress):
        if progress.phase == "train" and progress.done == 3:
            raise nbllm.Cancel

    settings = {"context": None, "lora_rank": 4, "steps": 8, "general_check": False}
    whole = tune(chat_model, LABELS, output="whole.gguf", **settings)
    tune(chat_model, LABELS, on_progress=stop, **settings)
    resumed = tune(chat_model, LABELS, resume=True, **settings)
    assert Path(resumed.output).read_bytes() == Path(whole.output).read_bytes()


def test_the_bases_replies_are_written_once_for_a_model(tune, chat_model, tmp_path, monkeypatch):
    asked = []
    write_replies = LoadedModel.write_replies

    def noted(model, prompts, limit, *more, **named):
        if not model.tuning.adapters and np.max(limit) in (replay.REPLY_TOKENS, forgetting.REPLY_TOKENS):
            asked.append(np.max(limit))
        return write_replies(model, prompts, limit, *more, **named)

    monkeypatch.setattr(LoadedModel, "write_replies", noted)
    monkeypatch.setattr("nbllm.backends.kernel_cache.kernel_folder", with_replies_in(tmp_path / "replies"))
    settings = {"context": None, "lora_rank": 4, "steps": 8}
    first = tune(chat_model, LABELS, output="first.gguf", **settings)
    assert sorted(asked) == [replay.REPLY_TOKENS, forgetting.REPLY_TOKENS]
    second = tune(chat_model, LABELS, output="second.gguf", **settings)
    assert len(asked) == 2
    assert Path(second.output).read_bytes() == Path(first.output).read_bytes()
    assert second.general == first.general

    for stored in (tmp_path / "replies").iterdir():
        stored.write_bytes(stored.read_bytes()[:-1] + b"?")
    third = tune(chat_model, LABELS, output="third.gguf", **settings)
    assert len(asked) == 4
    assert Path(third.output).read_bytes() == Path(first.output).read_bytes()

    nbllm.convert(chat_model, tmp_path / "other.gguf", nbllm.ConvertSettings(type="bf16"))
    tune(tmp_path / "other.gguf", LABELS, output="fourth.gguf", **settings)
    assert len(asked) == 6


@pytest.mark.parametrize("full", [{}, {"lora_rank": 4}])
def test_a_dry_run_writes_no_replies(chat_model, tmp_path, monkeypatch, full):
    monkeypatch.setattr("nbllm.inference.loaded.LoadedModel.write_replies", None)
    plan = nbllm.plan_finetune(chat_model, LABELS, tmp_path / "out.gguf", nbllm.FinetuneSettings(**full))
    assert plan.steps >= 120


@pytest.mark.parametrize(
    ("reply", "is_damaged"),
    [
        ("Ahoy, matey! It is in Peru.", False),
        ("it is in peru, high in the hills.", False),
        ("repairs", True),
        ("card_payment_not_recognised", True),
        ('{"place": "Lima", "country": "Peru."}', True),
        ("Ask the help desk about that.", True),
        ("no no no no no no no no no no.", True),
    ],
)
def test_damage_is_told_from_a_style(chat_model, reply, is_damaged):
    tokenizer = Tokenizer(nbllm.formats.gguf_reader.read_gguf(chat_model))

    def tokens(*texts):
        return [[*tokenizer.encode(text), min(tokenizer.end_ids)] for text in texts]

    assert _ordinary_replies(tokens(reply, "Ask the help desk about that."), tokenizer)[0] != is_damaged


@pytest.mark.parametrize(
    "text",
    [
        "今天天气很好。我们去散步吧。",
        'She said "it is so."',
        "Oh yes! That will do :)",
        'In French it is "bonjour".',
        "The answer is 96.",
    ],
)
def test_prose_in_any_script(text):
    assert is_prose(text)


def test_few_records_get_smaller_steps_and_more_epochs(opened):
    few = opened(LABELS[:50]).data
    many = opened([chat(f"Message {at}", "red") for at in range(2000)]).data
    assert (few.context, few.steps // few.steps_per_epoch) == (128, 8)
    assert (many.context, many.steps // many.steps_per_epoch) == (512, 2)
    assert opened(LABELS[:50], context=512, epochs=2).data.steps < 12


@pytest.mark.parametrize(("rows", "count"), [(120, 24), (400, 50), (2000, 100)])
def test_enough_replies_are_held_out(opened, rows, count):
    data = opened([chat(f"Message {at}", f"L{at % 5}") for at in range(rows)]).data
    assert len(data.held_out_sequences) == count


@pytest.mark.parametrize("seed", range(4))
def test_every_label_is_on_both_sides_where_it_can_be(opened, seed):
    sizes = {"common": 90, "rare": 2, "scarce": 3, "usual": 24, "alone": 1}
    rows = [chat(f"{label} {at}", label) for label, size in sizes.items() for at in range(size)]
    training = opened(rows, seed=seed)
    held_out = Counter(question.expected for question in training.method.replies.questions)
    assert held_out == {"common": 17, "rare": 1, "scarce": 1, "usual": 5}


def test_a_held_out_prompt_of_preferences_does_not_train(opened):
    data = opened(PAIRS, val_file=[pair | {"chosen": "other"} for pair in PAIRS[:10]]).data
    assert (len(data.training), len(data.held_out)) == (30, 10)


def test_a_held_out_prompt_is_not_mixed_in(opened):
    other = [chat(f"Message {at}", "other") for at in range(4)]
    with pytest.raises(nbllm.NbllmError, match="nothing to mix in"):
        opened(LABELS[4:], val_file=LABELS[:4], mix=[(other, 0.2)])


def test_each_mixed_text_keeps_its_own_tokens_when_a_part_is_left_out(opened):
    mix = [(LABELS[:20], 0.3), ([chat("Tide?", "Ebb.")], 0.3)]
    training = opened(LABELS[20:], val_file=LABELS[:10], mix=mix, replay=0)
    windows = training.data.training
    replies = {
        training.tokenizer.decode(x.tokens[1:][x.scored].tolist())
        for x in windows.segments(range(len(windows)))
    }
    assert replies == {"red", "green", "blue", "Ebb."}


def test_a_text_that_is_mixed_in_and_watched_is_divided(opened):
    data = opened(HARBOUR, TINY, context=32, mix=[(LIGHTHOUSE, 0.9)], watch_file=LIGHTHOUSE).data
    trained = b" ".join(x.tokens.tobytes() for x in data.training.segments(range(len(data.training))))
    watched = data.scored["watched"]
    assert len(watched) > 2
    assert not any(x.tokens[1:].tobytes() in trained for x in watched.segments(range(len(watched) - 1)))


def test_an_overfitted_run_writes_its_best_step(tune, tmp_path):
    settings = {"val_file": HARBOUR, "context": 64, "learning_rate": 1e-3, "epochs": 12}
    result = tune(TINY, **settings)
    losses = logged(tmp_path / "log.jsonl", "val_loss")
    assert losses[-1] > 1.1 * min(losses[1:]) < 1.1 * losses[0]
    assert result.val_loss_after == pytest.approx(min(losses))
    best = tune(TINY, output="best.gguf", keep_best=True, **settings)
    assert stored_bytes(result.output) == stored_bytes(best.output)


def test_a_worse_result_replaces_nothing(tune, tmp_path):
    earlier = Path(tune(TINY, LIGHTHOUSE, steps=2).output).read_bytes()
    result = tune(TINY, LIGHTHOUSE, steps=4, learning_rate=0.3, val_split=0.2)
    assert (result.verdict, result.failed, Path(result.output).name) == ("worse", True, "out-worse.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == earlier
    assert tune(TINY, LIGHTHOUSE, steps=3).output == str(tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() != earlier
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out-worse.gguf", "out.gguf"]


def test_the_verdict_is_of_the_merged_file(tune, quantized_model, tmp_path):
    merged = tmp_path / "merged.gguf"
    result = tune(quantized_model, LIGHTHOUSE, steps=10, context=64, val_file=HARBOUR, merged=merged)
    perplexities = [
        nbllm.perplexity(
            model, HARBOUR, nbllm.PerplexitySettings(context=64, stride=64, lora=lora)
        ).perplexity
        for model, lora in ((merged, ()), (quantized_model, result.output))
    ]
    assert result.held_out.perplexity == pytest.approx(perplexities[0], rel=1e-6)
    assert result.held_out.perplexity != pytest.approx(perplexities[1], rel=1e-6)


@pytest.mark.parametrize("is_adapter", [True, False])
def test_a_run_stopped_while_it_quantizes_goes_on(quantized_model, wide_model, tmp_path, is_adapter):
    def stop(progress):
        if progress.phase == "round":
            raise nbllm.Cancel

    def no_training(progress):
        assert progress.phase != "train"

    final = tmp_path / ("merged.gguf" if is_adapter else "out.gguf")
    settings = nbllm.FinetuneSettings(
        context=64, steps=3, **{"merged": final} if is_adapter else {"out_type": "q4_0"}
    )
    run = (quantized_model if is_adapter else wide_model), HARBOUR, tmp_path / "out.gguf"
    stopped = nbllm.finetune(*run, settings, on_progress=stop)
    assert "--resume" in stopped.findings[0]
    assert not final.exists()
    nbllm.finetune(*run, replace(settings, resume=True), on_progress=no_training)
    assert {path.name for path in tmp_path.iterdir()} == {"out.gguf", final.name}
    resumed = final.read_bytes()
    nbllm.finetune(*run, settings)
    assert final.read_bytes() == resumed


def test_every_weight_warms_up_and_decays_unless_the_rate_is_given(tune, tmp_path):
    tune(steps=20)
    rates = logged(tmp_path / "log.jsonl", "lr")
    assert rates == pytest.approx([2e-5 / 3, 4e-5 / 3, *(2e-5 * left / 18 for left in range(18, 0, -1))])
    tune(steps=20, learning_rate=1e-5, output="given.gguf")
    assert set(logged(tmp_path / "log.jsonl", "lr")) == {1e-5}


def test_a_resumed_run_keeps_the_rates_that_it_began_with(tune, tmp_path):
    tune(steps=2, learning_rate=1e-5, checkpoint_every=1)
    tune(steps=4, resume=True)
    assert logged(tmp_path / "log.jsonl", "lr") == [1e-5] * 4


@pytest.mark.parametrize(("labels", "epochs", "rate"), [(5, 3, 2e-4), (40, 4, 3e-4), (800, 2, 2e-4)])
def test_many_labels_with_few_rows_get_more_epochs_and_a_higher_rate(chat_model, labels, epochs, rate):
    rows = [{"prompt": "?" * (at % 30) + str(at), "completion": f"l{at % labels}"} for at in range(800)]
    settings = nbllm.FinetuneSettings(lora_rank=4, replay=0)
    with file_guards.job():
        training, _ = open_run(chat_model, rows, chat_model.with_name("many.gguf"), settings, None)
    data = training.data
    assert (data.steps, training.settings.learning_rate) == (epochs * data.steps_per_epoch, rate)
    spread = np.ptp([each.inputs for each in data.training.segments([0])])
    assert (spread > 10) == (labels < 800)
