"""GRPO as a user runs it. tests/peers/test_trl.py checks its arithmetic."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from nbllm import NbllmError
from nbllm.inference.decoder import Decoder
from nbllm.inference.sampling import PolicySampler
from nbllm.methods.rewards import advantages_of
from tests.support import TINY, changes, chat, json_lines, logged, relative_error, size_without_history

PROMPTS = [{"prompt": f"Say something about {at}.", "level": at} for at in range(24)]


def low_tokens(completion_ids, **_):
    return [float(np.mean(np.less(ids, 80))) for ids in completion_ids]


@pytest.fixture
def reward(tune, chat_model, tmp_path):
    def reward(rows=PROMPTS, model=chat_model, **settings):
        usual = {"reward": low_tokens, "max_tokens": 4, "learning_rate": 1e-2, "steps": 4, "val_split": 0.25}
        usual |= {"context": None, "general_check": False}
        return tune(model, json_lines(tmp_path / "rows.jsonl", rows), **usual | settings)

    return reward


@pytest.mark.parametrize("settings", [{}, {"model": TINY, "lora_rank": 4, "steps": 12}, {"beta": 0.01}])
def test_it_learns_from_the_reward_alone(reward, tmp_path, settings):
    result = reward(**{"steps": 30} | settings)
    assert (result.objective, result.verdict, result.reward.count) == ("grpo", "better", 6)
    assert result.reward.before < 0.5 < 0.9 < result.reward.after
    held_out = logged(tmp_path / "log.jsonl", "val_reward")
    assert (held_out[0], held_out[-1]) == (result.reward.before, result.reward.after)
    sampled = logged(tmp_path / "log.jsonl", "reward")
    assert np.mean(sampled[-5:]) > np.mean(sampled[:5]) + 0.05


def test_the_sampler_follows_the_whole_distribution():
    shares, sampler = np.array([0.5, 0.3, 0.15, 0.04, 0.01]), PolicySampler([0], banned=[0])
    counts = Counter(sampler.choose(np.log(shares).astype(np.float32), []) for _ in range(20_000))
    assert [counts[token] / 20_000 for token in range(5)] == pytest.approx([0, *2 * shares[1:]], abs=0.01)
    assert counts[0] == 0


def test_advantages():
    assert advantages_of(np.array([1.0, 3, np.nan])) == pytest.approx([-0.70706, 0.70706, 0], abs=1e-5)
    assert not advantages_of(np.array([0.1, 0.1, 0.1, np.nan])).any()


@pytest.mark.parametrize("slots", [1, 3, 64])
def test_a_group_reads_its_prompt_once_and_writes_what_lone_sequences_would(reward, monkeypatch, slots):
    written, read, decoder_read = [], [], Decoder.read

    def recording(completion_ids, **_):
        written.append(completion_ids)
        return low_tokens(completion_ids)

    def counting(self, program, tokens, *place):
        read.append(len(tokens))
        return decoder_read(self, program, tokens, *place)

    rows = [{"prompt": f"{at} " + "long " * 30 * at} for at in range(3)]
    settings = {"rows": rows, "reward": recording, "steps": 1, "val_split": 0, "generations": 4, "replay": 0}
    monkeypatch.setattr("nbllm.inference.generator.MOST_SLOTS", 1)
    reward(**settings)
    monkeypatch.setattr("nbllm.inference.generator.MOST_SLOTS", slots)
    monkeypatch.setattr(Decoder, "read", counting)
    reward(**settings)
    assert written[:3] == written[3:]
    assert sum(read) < sum(len(row["prompt"]) + 40 for row in rows)


def test_equal_rewards_cost_no_backward_pass_and_are_reported(reward, chat_model, caplog):
    result = reward(reward="regex:never written", steps=6, profile=True)
    assert result.tokens_trained == 0
    assert not [each for each in result.profile if "Backward" in each.op]
    assert not any(change.any() for change in changes(result, chat_model).values())
    assert "nearly nothing to learn from" in caplog.text
    assert result.summary.advice.startswith("In 100% of the groups every reply had the same reward")


@pytest.mark.parametrize("beta", [0, 0.5])
def test_the_layout_changes_nothing(reward, chat_model, beta):
    common = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 2, "beta": beta}
    layouts = {}, {"share_prefix": False, "micro_batch_size": 1, "recompute": True}
    expected, actual = (changes(reward(**common, **layout), chat_model) for layout in layouts)
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-3


def test_with_beta_a_new_adapter_needs_no_second_model(plan, chat_model):
    def weights(**settings):
        found = plan(chat_model, PROMPTS, context=None, reward="json", max_tokens=4, **settings)
        assert found.estimated_seconds > 0
        return sum(usage.get("weights", 0) for usage in found.buffers.values())

    assert weights(lora_rank=2, beta=0.1) == weights(lora_rank=2) + 64  # a body has its own RoPE frequencies
    assert weights(beta=0.1) == pytest.approx(2 * weights(), rel=0.05)


def test_with_beta_a_given_adapter_is_the_reference(reward, tmp_path):
    first = reward(lora_rank=2, output="first.gguf")
    losses = []
    for beta in (0, 100):
        reward(lora=first.output, beta=beta, steps=2)
        losses.append(logged(tmp_path / "log.jsonl", "loss"))
    assert losses[0][0] == pytest.approx(losses[1][0], abs=1e-6)
    assert losses[0][1] < losses[1][1] - 1e-3


def test_a_function_gets_what_trl_gives_it(reward):
    calls = []

    def function(**arguments):
        calls.append(arguments)
        return low_tokens(**arguments)

    reward([{"prompt": chat("Why?"), "label": True}], reward=function, steps=1, val_split=0, generations=2)
    (call,) = calls
    assert (call["prompts"], call["label"]) == ([chat("Why?")] * 2, [True] * 2)
    assert [[turn["role"] for turn in each] for each in call["completions"]] == [["assistant"]] * 2
    assert (call["trainer_state"].global_step, call["trainer_state"].max_steps) == (0, 1)


def test_checks_and_functions_add_up_by_their_weights(reward, tmp_path):
    (tmp_path / "my.py").write_text("async def level(level, **_):\n    return [1 for _ in level]\n")
    rewards = [f"{tmp_path / 'my.py'}:level:-2.5", "regex:(?s).*:4", ("contains", 100)]
    rows = [row | {"completion": "never written"} for row in PROMPTS]
    result = reward(rows, reward=rewards, steps=1, report=tmp_path / "page.html")
    assert result.reward.before == result.reward.after == 1.5
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count("After, reward 1.5") == 12 and "--reward contains:100" in page


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: [math.nan] * 8, r"returned \[nan"),
        (lambda: [math.inf] * 8, r"returned \[inf"),
        (lambda: [1.0], "one finite number for each completion"),
        (lambda: ["1"] * 8, "one finite number for each completion"),
    ],
)
def test_a_bad_reward_names_the_row_and_the_run_goes_on_once_it_is_mended(reward, failure, message):
    is_mended = False

    def function(level, **arguments):
        return failure() if level[0] == 9 and not is_mended else low_tokens(**arguments)

    settings = {"reward": function, "val_split": 0, "shuffle": False}
    with pytest.raises(
        NbllmError, match=f"rows.jsonl.* 10: function .*{message}.*checkpoint of step 2 .* is intact"
    ):
        reward(**settings)
    is_mended = True
    resumed, whole = reward(**settings, resume=True), reward(**settings, output="whole.gguf")
    assert Path(resumed.output).read_bytes() == Path(whole.output).read_bytes()


def test_another_reward_is_another_run(reward):
    reward(checkpoint_every=1)
    with pytest.raises(NbllmError, match=r"the choice of rewards \(or -n\) differs"):
        reward(reward="json", resume=True)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (PROMPTS, {"reward": "exact"}, "has no reply for --reward exact"),
        (PROMPTS, {"reward": "missing.py:score"}, "there is no file missing.py"),
        (PROMPTS, {"reward": "regex:("}, "reward"),
        (PROMPTS, {"reward": "json:0"}, "WEIGHT other than 0"),
        (PROMPTS, {"generations": 1}, "generations"),
    ],
)
def test_what_cannot_work_is_refused_before_training(reward, rows, settings, message):
    with pytest.raises(NbllmError, match=message):
        reward(rows, **settings)


def test_a_text_file_has_a_prompt_in_each_line(tune, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Why?\nHow?\n\nWhen?\nWho?\n")
    assert tune(TINY, path, reward="json", max_tokens=2, steps=1, val_split=0.5).reward.count == 2
    path.write_text("Why " * 500)
    with pytest.raises(NbllmError, match="does not fit a window"):
        tune(TINY, path, reward="json", context=16)


def test_a_time_limit_leaves_some_held_out_prompts_unasked(reward, monkeypatch):
    monkeypatch.setattr("nbllm.training.pace.EVALUATION_SHARE", 1e-12)
    assert reward(max_time="1h", generations=2, batch_samples=2).reward.count == 4


def test_a_merged_file_is_judged_by_its_reward(reward, quantized_model, tmp_path, monkeypatch):
    monkeypatch.setattr("nbllm.quantizing.calibration.REPLY_TOKENS", 2)
    result = reward(model=quantized_model, learning_rate=2e-3, steps=12, merged=tmp_path / "one.gguf")
    assert result.merged_gain_kept > 0.5
    assert size_without_history(result.merged) == pytest.approx(
        size_without_history(quantized_model), abs=256
    )
    assert any("earns a held-out reward of" in line for line in result.findings)


def test_it_checks_for_forgetting(reward):
    assert reward(general_check=True, keep_best=True).general.units >= 4
