"""DPO or GRPO with a LoRA adapter, in nbllm or in TRL. It prints its speed and its peak memory.

Arguments: dpo or grpo; a GGUF for nbllm, or for TRL one of PRECISIONS; and the steps.
"""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import nbllm
from nbllm.host import peak_memory
from tests.support import PAIRS, QUESTIONS, SMOLLM, chat

PRECISIONS = ("f32", "autocast", "bf16")
#: In a step.
PAIR_COUNT, PROMPT_COUNT, GENERATIONS, REPLY_TOKENS = 8, 4, 8, 32


def rows_of(objective, steps):
    """One epoch of them. The chat template is applied to lists of turns."""
    path, count = (PAIRS, PAIR_COUNT) if objective == "dpo" else (QUESTIONS, PROMPT_COUNT)
    rows = map(json.loads, path.read_text().splitlines()[: steps * count])
    return [{key: chat(x) if key == "prompt" else chat("", x)[1:] for key, x in row.items()} for row in rows]


def characters(completions, **_):
    """It differs within every group, so that nbllm can skip no backward pass."""
    return [len(each[0]["content"]) + at / 100 for at, each in enumerate(completions)]


def with_nbllm(objective, model, steps, folder, on_step):
    more = {"reward": characters, "max_tokens": REPLY_TOKENS} if objective == "grpo" else {}
    settings = nbllm.FinetuneSettings(
        epochs=1, val_split=0, replay=0, shuffle=False, general_check=False, devices=(), **more
    )

    def on_progress(progress):
        if progress.phase == "train" or (progress.phase == "reference" and progress.done > 1):
            on_step(progress.phase)
        elif progress.phase == "reference":
            on_step("start")

    nbllm.finetune(model, rows_of(objective, steps), folder / "out.gguf", settings, on_progress=on_progress)


def with_trl(objective, precision, steps, folder, on_step):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            on_step("train")

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    common = {
        "output_dir": folder, "num_train_epochs": 1, "use_cpu": True, "bf16": precision == "autocast",
        "gradient_checkpointing": False, "save_strategy": "no", "logging_strategy": "no", "report_to": "none",
        "disable_tqdm": True, "optim": "adamw_torch_fused",
    }  # fmt: skip
    parts = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(f"{SMOLLM}-Instruct", dtype=dtype),
        "train_dataset": datasets.Dataset.from_list(rows_of(objective, steps)),
        "peft_config": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        "callbacks": [Clock()],
    }
    if objective == "dpo":
        trl.DPOTrainer(args=trl.DPOConfig(per_device_train_batch_size=PAIR_COUNT, **common), **parts).train()
    else:
        sizes = {"num_generations": GENERATIONS, "max_completion_length": REPLY_TOKENS}
        config = trl.GRPOConfig(per_device_train_batch_size=PROMPT_COUNT * GENERATIONS, **sizes, **common)
        trl.GRPOTrainer(args=config, reward_funcs=characters, **parts).train()


def measure(objective, way, steps):
    """The first step is a warm-up. A step's share of the reference's pass counts with it."""
    clock = []

    def on_step(phase):
        clock.append((phase, time.perf_counter()))

    with tempfile.TemporaryDirectory() as folder:
        train = with_trl if way in PRECISIONS else with_nbllm
        train(objective, way, steps, Path(folder), on_step)
    spans = [(phase, end - start) for (_, start), (phase, end) in itertools.pairwise(clock)]
    reference, trained = ([x for phase, x in spans if phase == kind] for kind in ("reference", "train"))
    seconds = sum(reference) + sum(trained[1 - steps :])
    count = PAIR_COUNT if objective == "dpo" else PROMPT_COUNT * GENERATIONS
    return {"per_second": (steps - 1) * count / seconds, "peak_memory_mib": peak_memory() / 2**20}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:3], int(sys.argv[3]))))
