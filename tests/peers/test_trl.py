"""Each preference loss and GRPO's, with every gradient, beside TRL's own trainers.

Both take steps of SGD on the same rows. The last step is compared, as only then does the model differ from
its reference.
"""

import asyncio
import sys
import threading
from unittest import mock

import numpy as np
import pytest

import nbllm
from nbllm.evaluation.reward_function import RewardFunction
from nbllm.methods.rewards import _Policy
from tests.evaluation.test_reward_functions import FILE, NAMES, questions_of
from tests.peers.families import load_model, save_model, transformers
from tests.peers.test_pytorch import in_gguf_layout
from tests.support import HARBOUR, chat, logged, relative_error, weights_of

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = HARBOUR.read_text().split()
PROMPTS = [" ".join(WORDS[20 * at :][: 4 + 2 * at]) for at in range(4)]
PAIRS = [
    {
        "prompt": prompt,
        "chosen": " " + " ".join(WORDS[200 + 9 * at :][: 2 + at]),
        "rejected": " " + " ".join(WORDS[300 + 9 * at :][: 4 - at]),
    }
    for at, prompt in enumerate(PROMPTS)
]
LABELLED = [
    {"prompt": x["prompt"], "completion": x["chosen"], "label": at != 1} for at, x in enumerate(PAIRS)
]
GENERATIONS = 3


class Recorder(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        self.gradients = in_gguf_layout(model, lambda x: x.grad)


@pytest.fixture
def compare(tmp_path, device, record_property):
    save_model(folder := tmp_path / "model")

    def compare(make_trainer, config, rows, rate, beta, rows_at_once=4, config_changes=(), **settings):
        arguments = config(
            tmp_path / "trl", max_steps=2, per_device_train_batch_size=rows_at_once, optim="sgd", beta=beta,
            learning_rate=rate, lr_scheduler_type="constant", max_grad_norm=0, logging_steps=1, use_cpu=True,
            bf16=False, gradient_checkpointing=False, save_strategy="no", report_to="none", disable_tqdm=True,
            **dict(config_changes),
        )  # fmt: skip
        tokenizer, recorder = transformers.AutoTokenizer.from_pretrained(folder), Recorder()
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.bos_token = None  # the vocabulary asks for none, but TRL's ORPO would put one first
        parts = {
            "args": arguments,
            "train_dataset": datasets.Dataset.from_list(rows),
            "callbacks": [recorder],
        }
        trainer = make_trainer(model=load_model(folder), processing_class=tokenizer, **parts)
        trainer.train()

        # KTO's baseline depends on the order of the rows, and TRL shuffles them once.
        rows, weights = parts["train_dataset"].shuffle(seed=arguments.seed).to_list(), []
        for steps in (1, 2):
            ours = nbllm.FinetuneSettings(
                steps=steps, optimizer="sgd", learning_rate=rate, grad_clip=0, beta=beta, val_split=0,
                shuffle=False, replay=0, log=tmp_path / "log", **device, **settings,
            )  # fmt: skip
            weights.append(weights_of(nbllm.finetune(folder, rows, tmp_path / "out.gguf", ours).output))
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        assert logged(tmp_path / "log", "loss") == pytest.approx(losses, rel=1e-4)
        assert recorder.gradients.keys() == weights[0].keys()
        worst = max(
            relative_error((weights[0][name] - weights[1][name]) / rate, gradient)
            for name, gradient in recorder.gradients.items()
        )
        record_property("worst_gradient_error", float(worst))
        assert worst < 1e-4
        return trainer.state.log_history[1]

    return compare


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_dpo(compare, micro_batch_size):
    compare(trl.DPOTrainer, trl.DPOConfig, PAIRS, 0.5, 0.02, micro_batch_size=micro_batch_size)


def test_orpo(compare):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    compare(ORPOTrainer, ORPOConfig, PAIRS, 0.5, 0.7, objective="orpo")


def test_kto(compare):
    last_step = compare(trl.KTOTrainer, trl.KTOConfig, LABELLED, 0.5, 0.05, objective="kto")
    assert last_step["kl"] > 0.1


def fixed_replies(prompt):
    """Those to the third prompt earn the same."""
    at = PROMPTS.index(prompt)
    return [[10 + at + 7 * number, *[30 + number] * (at + number), 2] for number in range(GENERATIONS)]


def length(completion_ids, level, **_):
    return [float(len(ids) ** 2) if x != 2 else 1.0 for ids, x in zip(completion_ids, level, strict=True)]


def parity(completion_ids, level, **_):
    return [None if x >= 2 else float(ids[0] % 2) for ids, x in zip(completion_ids, level, strict=True)]


@pytest.mark.parametrize("beta", [0, 0.3])
def test_grpo(compare, beta, monkeypatch):
    def rollouts(self, done, windows, runner):
        return [fixed_replies(self.data.questions[window].text) for window in windows]

    def their_rollouts(prompts, trainer):
        replies = [fixed_replies(prompt)[at % GENERATIONS] for at, prompt in enumerate(prompts)]
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": prompt_ids, "completion_ids": replies, "logprobs": None}

    def trainer(**parts):
        return trl.GRPOTrainer(reward_funcs=[length, parity], rollout_func=their_rollouts, **parts)

    monkeypatch.setattr(_Policy, "rollouts", rollouts)
    rows = [{"prompt": prompt, "level": at} for at, prompt in enumerate(PROMPTS)]
    theirs = {"num_generations": GENERATIONS, "reward_weights": [1, 20]}
    ours = {"generations": GENERATIONS, "reward": [length, (parity, 20)], "max_tokens": 8}
    compare(trainer, trl.GRPOConfig, rows, 0.5, beta, 4 * GENERATIONS, theirs, **ours)


@pytest.mark.parametrize("prompt", ["Q?", chat("Q?")], ids=["text", "turns"])
def test_reward_functions_give_trls_rewards(chat_model, prompt):
    from accelerate import Accelerator
    from trl import GRPOTrainer

    rows = [{"prompt": prompt, "task": task} for task in ("math", "art")]
    questions = questions_of(chat_model, rows)
    ours = [RewardFunction(f"{FILE}:{name}", questions, "--reward") for name in NAMES]
    replies = ["a b", "c", "d a e"]
    tokens = [[5, 6], [7], [8, 9, 10]]
    completions = replies if isinstance(prompt, str) else [chat("", reply)[1:] for reply in replies]
    # TRL's method needs only these parts of its trainer.
    trainer = mock.Mock(
        accelerator=Accelerator(cpu=True),
        reward_funcs=[getattr(sys.modules[FILE.stem], name) for name in NAMES],
        reward_func_names=NAMES,
        reward_processing_classes=[None] * len(NAMES),
        state=mock.Mock(global_step=3, max_steps=9),
        environments=None,
        async_loop=asyncio.new_event_loop(),
    )
    trainer.args.report_to = []
    threading.Thread(target=trainer.async_loop.run_forever, daemon=True).start()
    for row, question in zip(rows, questions, strict=True):
        found = [each(question, replies, tokens, 3, 9) for each in ours]
        with mock.patch.object(sys.modules[FILE.stem], "ONE_AT_A_TIME", asyncio.Semaphore(9)):
            theirs = GRPOTrainer._calculate_rewards(trainer, [row] * 3, [prompt] * 3, completions, tokens)
        np.testing.assert_array_equal(np.array(found, np.float32).T, theirs.numpy())
    trainer.async_loop.call_soon_threadsafe(trainer.async_loop.stop)
