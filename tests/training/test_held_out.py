"""Nothing that is held out trains, and right answers decide the verdict."""

import random

import pytest

import nbllm
from nbllm.evaluation.intervals import paired_difference
from nbllm.jobs.finetune import open_run
from tests.support import HARBOUR, LIGHTHOUSE, chat


def data_of(model, text, folder, **settings):
    given = nbllm.FinetuneSettings(replay=0, **settings)
    return open_run(model, text, folder / "out.gguf", given, None)[0].data


def prompts_of(windows):
    segments = map(windows.segment, windows.table)
    return [tuple(each.tokens[: each.scored.argmax() + 1]) for each in segments]


def test_repeated_rows_with_random_labels_score_at_chance(tmp_path, chat_model):
    choose = random.Random(0)
    rows = [chat(letter * 8, choose.choice("wxyz")) for letter in map(chr, range(33, 113))] * 8
    settings = nbllm.FinetuneSettings(
        steps=600, learning_rate=5e-3, schedule="linear", val_split=0.5, general_check=False, keep_best=False
    )
    result = nbllm.finetune(chat_model, rows, tmp_path / "out.gguf", settings)
    assert result.answers.count == 40
    assert result.answers.interval[0] < 0.25 < result.answers.interval[1]
    assert nbllm.evaluate(result.output, rows[:80]).score > 0.5  # it has learnt the rows that trained


def test_a_prompt_with_several_replies_is_on_one_side(tmp_path, chat_model):
    rows = [chat(f"Question {at % 10}", f"Reply {at}") for at in range(50)]
    data = data_of(chat_model, rows, tmp_path, val_split=0.2, share_prefix=False)
    training, held_out = prompts_of(data.training), prompts_of(data.held_out)
    assert (len(training), len(held_out), set(training) & set(held_out)) == (40, 10, set())


def test_replies_to_one_prompt_are_still_divided(tmp_path, chat_model):
    data = data_of(chat_model, [chat("A poem.", f"Rose {at}") for at in range(20)], tmp_path, val_split=0.2)
    assert len(data.held_out_sequences) == 4


def test_a_held_out_text_in_the_training_folder_does_not_train(tmp_path, chat_model):
    (folder := tmp_path / "texts").mkdir()
    (folder / "a.txt").write_text(HARBOUR.read_text()[:300].strip())
    (folder / "b.txt").write_text(LIGHTHOUSE.read_text()[:500].strip())
    data = data_of(chat_model, folder, tmp_path, val_file=folder / "b.txt")
    assert data.training.targets.sum() == len((folder / "a.txt").read_bytes())


def test_data_that_is_all_held_out_is_refused(tmp_path, chat_model):
    rows = [chat("Wind?", "West."), chat("Tide?", "Ebb.")]
    with pytest.raises(nbllm.NbllmError, match="nothing is left to train on"):
        data_of(chat_model, rows, tmp_path, val_file=rows)


def test_a_run_that_gets_nothing_right_is_not_called_better(tmp_path, chat_model):
    rows = [chat(f"Question {at}", f"It is {7919 * at}.") for at in range(60)]
    settings = nbllm.FinetuneSettings(steps=10, learning_rate=1e-2, val_split=0.3, general_check=False)
    result = nbllm.finetune(chat_model, rows, tmp_path / "out.gguf", settings)
    assert (result.held_out.verdict, result.answers.exact, result.verdict) == ("better", 0, "unclear")


def test_the_interval_of_counts_stays_open_when_all_rows_change_alike():
    """Bonett and Price's formula for 10 gained and none lost: 10/12 ± 1.96 × √((1 − (10/12)²) / 12)."""
    assert paired_difference([0] * 10, [1] * 10) == (1, (pytest.approx(0.5206, abs=1e-4), 1), "better")


def test_a_prompt_that_trains_too_is_on_one_side(tmp_path, chat_model):
    rows = [chat(f"Question {at % 10}", f"Reply {at}") for at in range(50)]
    data = data_of(chat_model, rows, tmp_path, val_split=0.2, train_on_prompts=True)
    held_out = data.held_out_sequences["sample"]
    assert (len(held_out), len(set(held_out % 10))) == (10, 2)
