"""DPO, ORPO and KTO as a user runs them. tests/peers/test_trl.py checks their arithmetic."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import nbllm
from nbllm import NbllmError
from nbllm.jobs.finetune import open_run
from nbllm.methods.preferences import pairs_among
from nbllm.text.batches import Segment
from tests.support import HARBOUR, SHAPES, changes, chat, json_lines, logged, relative_error

PAIRS = [
    {"prompt": f"What is number {at}?", "chosen": f"yes {at}", "rejected": f"NOT {at}"} for at in range(40)
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in PAIRS
    for side in ("chosen", "rejected")
]
CASES = {"dpo": PAIRS, "orpo": PAIRS, "kto": LABELLED}


@pytest.fixture
def prefer(tune, chat_model):
    def prefer(rows=PAIRS, model=chat_model, **settings):
        usual = {
            "context": None,
            "learning_rate": 3e-3,
            "steps": 6,
            "val_split": 0.25,
            "general_check": False,
        }
        return tune(model, rows, **usual | settings)

    return prefer


@pytest.fixture
def sides(chat_model, tmp_path):
    """Each reply of the data as its prompt's text and its own, and whether it was rejected."""

    def sides(rows, **settings):
        source = json_lines(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        settings = nbllm.FinetuneSettings(val_split=0, **settings)
        with nbllm.file_guards.job(dry_run=True):
            training = open_run(chat_model, source, tmp_path / "out.gguf", settings, None)[0]
            replies = list(map(training.data.reply, range(len(training.data.is_rejected))))
        spelt = training.tokenizer.decode
        return [
            (spelt(x.prompt.tolist()), spelt(x.tokens[len(x.prompt) :].tolist()), is_rejected)
            for x, is_rejected in zip(replies, training.data.is_rejected.tolist(), strict=True)
        ]

    return sides


@pytest.mark.parametrize("lora_rank", [None, 4])
@pytest.mark.parametrize("objective", CASES)
def test_it_learns_to_rank_the_held_out_pairs(prefer, objective, lora_rank, tmp_path):
    result = prefer(CASES[objective], objective=objective, lora_rank=lora_rank, steps=12, learning_rate=1e-2)
    ranking = result.preferences
    assert (result.objective, result.answers, result.reward) == (objective, None, None)
    assert (ranking.count, ranking.accuracy) == (10, 1)
    assert ranking.interval == pytest.approx((0.7225, 1), abs=1e-4)
    assert ranking.margin == pytest.approx(logged(tmp_path / "log.jsonl", "val_margin")[-1], rel=1e-3)
    if objective != "orpo":
        assert (ranking.accuracy_before, result.verdict) == (0.5, "better")
        assert logged(tmp_path / "log.jsonl", "margin")[0] == 0


def test_pairs_mean_dpo_and_labels_do_not_mean_kto(prefer):
    assert prefer().objective == "dpo"
    assert prefer(LABELLED).objective == "sft"
    assert prefer(objective="sft").preferences is None


def test_kto_takes_a_pair_as_a_good_and_a_bad_row(prefer, chat_model):
    common = {"objective": "kto", "optimizer": "sgd", "learning_rate": 0.3, "val_split": 0, "steps": 1}
    expected = changes(prefer(LABELLED[:8], batch_samples=8, **common), chat_model)
    actual = changes(prefer(PAIRS[:4], batch_samples=4, **common), chat_model)
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-3


@pytest.mark.parametrize("objective", CASES)
@pytest.mark.parametrize("other", [{"share_prefix": False}, {"micro_batch_size": 1, "recompute": True}])
def test_the_layout_changes_nothing(prefer, chat_model, objective, other):
    common = {"objective": objective, "optimizer": "sgd", "learning_rate": 0.3, "steps": 3}
    expected, actual = (changes(prefer(CASES[objective], **common, **x), chat_model) for x in ({}, other))
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-3


@pytest.mark.parametrize("objective", CASES)
def test_a_pair_computes_its_prompt_once(prefer, objective, monkeypatch):
    computed, run_batch = set(), nbllm.inference.scoring.run_batch

    def counting(body, program, graph, batch):
        computed.update([batch.length] if graph == "gradients" else [])
        run_batch(body, program, graph, batch)

    monkeypatch.setattr("nbllm.inference.scoring.run_batch", counting)
    prefer([PAIRS[0]], objective=objective, val_split=0, steps=1, replay=0)
    prompt = len("_user\nWhat is number 0?_\n_assistant\n")
    assert prompt + 2 * len("yes 0") <= computed.pop() <= prompt + 2 * len("yes 0") + 4


def test_no_prompt_is_both_trained_on_and_held_out(chat_model, tmp_path):
    rows = [pair | {"rejected": f"no {number}"} for pair in PAIRS[:10] for number in range(3)]
    with nbllm.file_guards.job(dry_run=True):
        data = open_run(chat_model, rows, tmp_path / "x", nbllm.FinetuneSettings(val_split=0.3), None)[0].data
        parts = [x.segments(range(len(x))) for x in (data.training, data.held_out)]
    trained, held_out = ({segment.prompt.tobytes() for segment in part} for part in parts)
    assert (len(trained), len(held_out), len(parts[1]), trained & held_out) == (7, 3, 18, set())


@pytest.mark.parametrize("objective", CASES)
def test_it_resumes_to_the_same_bytes_and_scores_no_reference_again(prefer, objective):
    def cancel(progress):
        if progress.phase == "train" and progress.done == 2:
            raise nbllm.Cancel

    common, phases = {"rows": CASES[objective], "objective": objective}, set()
    whole = prefer(**common, output="whole.gguf")
    assert prefer(**common, on_progress=cancel).status == "cancelled"
    resumed = prefer(**common, resume=True, on_progress=lambda progress: phases.add(progress.phase))
    assert Path(resumed.output).read_bytes() == Path(whole.output).read_bytes()
    assert (resumed.preferences, "reference" in phases) == (whole.preferences, False)


def test_a_resumed_run_may_go_on_to_pairs_that_have_no_reference_yet(prefer):
    whole = prefer(output="whole.gguf", replay=0)
    prefer(steps=2, checkpoint_every=1, replay=0)
    assert Path(prefer(resume=True, replay=0).output).read_bytes() == Path(whole.output).read_bytes()


def test_a_time_limit_ends_the_reference_early(prefer, monkeypatch):
    monkeypatch.setattr("nbllm.methods.preferences.SCORING_SHARE", 1e-9)
    result = prefer(max_time="1h", batch_samples=2)
    assert (result.status, result.steps) == ("completed", 1)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"prompt": chat("Why?"), "chosen": chat("", "So.")[1:], "rejected": chat("", "No.")[1:]},
        {"chosen": chat("Why?", "So."), "rejected": chat("Why?", "No.")},
        {"prompt": "Why?", "chosen": chat("Why?", "So."), "rejected": chat("Why?", "No.")},
        {"question": "Why?", "Chosen": "So.", "Rejected": "No."},
    ],
)
def test_the_shapes_of_a_pair(sides, row):
    prompt = "user\nWhy?\nassistant\n"
    assert sides([row]) == [(prompt, "So.", False), (prompt, "No.", True)]


def test_two_texts_have_their_common_beginning_as_the_prompt(sides):
    found = sides([{"chosen": "The sky is blue.", "rejected": "The sky is green."}])
    assert found == [("The sky is", " blue.", False), ("The sky is", " green.", True)]


def test_pairs_and_labels_in_a_spreadsheet(sides, tmp_path):
    (tmp_path / "pairs.csv").write_text("\ufeffprompt;chosen;rejected\r\nWhy?;So.;No.\r\n", "utf-8")
    (tmp_path / "labels.csv").write_text("prompt,completion,label\nWhy?,So.,TRUE\nWhy?,No.,0\n")
    assert sides(tmp_path / "pairs.csv") == sides(tmp_path / "labels.csv", objective="kto")
    assert [reply for _, reply, _ in sides(SHAPES / "dpo-sharegpt.json")][::2] == ["42", "48"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"prompt": "Why?", "chosen": "So.", "rejected": "So."},
            "its chosen and rejected replies are the same",
        ),
        ({"prompt": "Why?", "chosen": "So."}, "it has no rejected reply"),
        ({"prompt": "Why?", "chosen": " ", "rejected": "No."}, "its chosen reply is empty"),
        ({"prompt": "Why?", "chosen": "So.", "rejected": None}, "rejected reply"),
        ({"prompt": "", "chosen": "So.", "rejected": "No."}, "prompt"),
        (
            {"chosen": chat("Why?", "So."), "rejected": chat("How?", "No.")},
            "not two replies to the same turns",
        ),
        ({"prompt": "Why?", "completion": "So."}, "it is no pair"),
    ],
)
def test_a_bad_pair_is_named(sides, row, message):
    with pytest.raises(NbllmError, match=f"rows.jsonl.* 3: .*{message}"):
        sides([*PAIRS[:2], row])
    assert len(sides([*PAIRS[:2], row], skip_invalid=True)) == 4


def test_a_pair_that_does_not_fit_is_left_out_whole(sides, caplog):
    assert len(sides([PAIRS[0], PAIRS[1] | {"rejected": "no " * 30}], context=64)) == 2
    assert "one of its two replies does not fit" in caplog.text


def test_a_pair_among_other_records_is_refused(prefer):
    with pytest.raises(NbllmError, match="is a preference pair, and the data does not begin with one"):
        prefer([{"prompt": "Why?", "completion": "So."}, *PAIRS])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stride": 8}, "stride does not apply to dpo"),
        ({"beta": 0}, "must be above 0"),
        ({"objective": "sft", "beta": 0.2}, "beta needs pairs"),
        ({"objective": "grpo"}, "needs --reward"),
        ({"generations": 4}, "needs --reward"),
        ({"batch_size": 64, "batch_samples": 2}, "cannot go with -b"),
    ],
)
def test_settings_that_do_not_apply(prefer, settings, message):
    with pytest.raises(NbllmError, match=message):
        prefer(**settings)


def test_it_warns_of_length_and_of_collapse(prefer):
    def warnings(result):
        return re.findall(r"Warning[^.]*", " ".join(result.findings))

    assert warnings(prefer()) == []
    longer = [pair | {"rejected": pair["rejected"] + " and more"} for pair in PAIRS]
    assert warnings(prefer(longer)) == ["Warning: length alone explains the ranking"]
    assert "chosen replies has collapsed" in warnings(prefer(learning_rate=1, beta=0.001))[0]


def test_labelled_rows_are_paired_by_prompt_first():
    replies = [Segment.of_reply([prompt], [9]) for prompt in (1, 2, 2, 3, 4)]
    assert pairs_among(replies, np.array([0, 1, 0, 1, 1])).tolist() == [[2, 1], [0, 3]]


def test_with_nothing_or_one_label_held_out_there_is_no_verdict(prefer):
    assert prefer(val_split=0).findings[0].startswith("Verdict: unclear. No data was held out")
    result = prefer(LABELLED[20:], objective="kto", val_file=LABELLED[:20:2])
    assert (result.preferences, "all have one label" in result.findings[0]) == (None, True)


def test_one_file_a_report_a_watched_text_and_the_check_for_forgetting(prefer, tmp_path):
    result = prefer(
        lora_rank=4, merged=tmp_path / "one.gguf", report=tmp_path / "page.html", watch_file=HARBOUR,
        general_check=True, keep_best=True, context=128,
    )  # fmt: skip
    assert result.merged_gain_kept == pytest.approx(1, abs=1e-3)
    assert result.watched.tokens > 1000 and result.general.units >= 4
    assert "Held-out pairs ranked rightly" in (tmp_path / "page.html").read_text()
    json.dumps(logged(tmp_path / "log.jsonl", "val_ranked"), allow_nan=False)


@pytest.mark.parametrize("more", [{"merged": "one.gguf"}, {"full": True, "out_type": "q8_0"}])
def test_a_quantized_result_is_judged_by_its_ranking(prefer, quantized_model, tmp_path, more, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 2)
    result = prefer(model=quantized_model, learning_rate=3e-4, **more)
    assert 0.8 < result.merged_gain_kept < 1.2
    assert any("ranks 100.0% of the pairs rightly" in line for line in result.findings)


def test_the_verdict_is_of_the_merged_file(prefer, quantized_model, tmp_path, monkeypatch):
    monkeypatch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 2)
    alone = prefer(model=quantized_model, learning_rate=3e-4).preferences
    result = prefer(model=quantized_model, learning_rate=3e-4, merged=tmp_path / "one.gguf")
    assert result.preferences.margin == pytest.approx(alone.margin * result.merged_gain_kept)
    assert result.preferences.margin != alone.margin


def test_the_plan_has_no_second_model(plan, chat_model):
    dpo, sft = (plan(chat_model, PAIRS, context=None, objective=x, steps=8) for x in ("dpo", "sft"))
    assert dpo.buffers["CPU"]["weights"] == sft.buffers["CPU"]["weights"]
    assert dpo.estimated_seconds > 0
