"""Writes a release's files. Run it with that release installed, and never again after.

python -m tests.releases.pin tests/releases/COMMIT
"""

import json
import sys
from contextlib import chdir
from pathlib import Path

import nbllm
from tests.models.zoo import random_gguf
from tests.support import LIGHTHOUSE, chat, edited, json_lines

STOPPED_AFTER = 3
PROMPT = "The keeper climbed the stairs"
_COMMON = {"context": 32, "steps": 6, "eval_every": 2, "threads": 1, "devices": []}
_RATE = {"learning_rate": 0.01}
_THINKING = (
    "{{ 'Think.' if enable_thinking }}{% for x in messages %}{{ x.role }}: {{ x.content }} {% endfor %}"
)
_PROMPTING = {
    "chat_template": _THINKING + "{{ 'assistant: ' if add_generation_prompt }}",
    "system_prompt": "Add.",
}
_SAMPLES = _RATE | {"val_split": 0.3, "batch_samples": 2}
#: Each run's model, data and settings.
RUNS = {
    "adamw": ("model.gguf", "text.txt", _RATE | {"keep_best": True, "schedule": "cosine", "warmup": 2}),
    "adamw8bit": ("model.gguf", "text.txt", _RATE | {"optimizer": "adamw8bit", "dtype": "bf16"}),
    "sgd": ("model.gguf", "text.txt", {"optimizer": "sgd", "learning_rate": 0.1, "momentum": 0.9}),
    "lbfgs": ("model.gguf", "text.txt", {"optimizer": "lbfgs", "lbfgs_history": 2}),
    "lora": ("q8_0.gguf", "text.txt", _RATE | {"lora_rank": 2, "watch_file": "text.txt"}),
    "decays": ("qwen35.gguf", "text.txt", _RATE),
    "ollama": ("gemma3.gguf", "text.txt", _RATE | {"lora_rank": 2}),
    "chats": ("model.gguf", "messages.jsonl", _RATE | {"chat_template": "chatml", "context": 96}),
    "repeats": ("model.gguf", "repeated-rows.jsonl", _RATE | _PROMPTING | {"context": 96, "val_split": 0.3}),
    "dpo": ("model.gguf", "pairs.jsonl", _SAMPLES),
    "kto": ("model.gguf", "labels.jsonl", _SAMPLES | {"objective": "kto"}),
    "grpo": (
        "model.gguf",
        "prompts.jsonl",
        _SAMPLES | {"reward": "regex:^[a-z]", "max_tokens": 3, "generations": 4},
    ),
    "taught": ("model.gguf", "text.txt", _RATE | {"teacher": "adapter.gguf"}),
}


def cancel(progress):
    if (progress.phase, progress.done) == ("train", STOPPED_AFTER):
        raise nbllm.Cancel


def write_other_models():
    """A Qwen3.5, and a Gemma 3 with a mark of Ollama's and a SentencePiece vocabulary of bytes."""
    small = {"block_count": 1, "feed_forward_length": 8}
    heads = {"ssm.state_size": 2, "ssm.inner_size": 8, "rope.dimension_count": 2}
    random_gguf(Path("qwen35.gguf"), "qwen35", 8, **small, **heads)
    gemma = random_gguf(Path("gemma3.gguf"), "gemma3", 8, **small, **{"mm.tokens_per_image": 256})
    pieces = ["<unk>", "<s>", "</s>", "▁", "e", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {"model": "llama", "pre": None, "merges": None, "tokens": pieces, "scores": [0.0] * 261}
    vocabulary["token_type"] = [2, 3, 3, 1, 1] + [6] * 256
    edited(gemma, gemma, {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})


def write_inputs():
    shape = {"layers": 1, "heads": 2, "kv_heads": 1, "vocabulary": 261}
    nbllm.init("model.gguf", nbllm.InitSettings(width=8, feed_forward=12, **shape))
    nbllm.init("q8_0.gguf", nbllm.InitSettings(width=32, feed_forward=32, type="q8_0", **shape))
    write_other_models()
    Path("text.txt").write_bytes(LIGHTHOUSE.read_bytes()[:800])
    json_lines(Path("messages.jsonl"), [{"messages": chat(f"{x} + 1?", str(x + 1))} for x in range(8)])
    json_lines(
        Path("repeated-rows.jsonl"), [{"messages": chat(f"{x % 4} + 1?", str(x % 4 + 1))} for x in range(12)]
    )
    prompts = [{"prompt": f"{x} + 1?"} for x in range(12)]
    json_lines(Path("prompts.jsonl"), prompts)
    pairs = [row | {"chosen": str(x + 1), "rejected": str(x + 20)} for x, row in enumerate(prompts)]
    json_lines(Path("pairs.jsonl"), pairs)
    labelled = [
        row | {"completion": str(x + 1 + x % 2 * 20), "label": x % 2 == 0} for x, row in enumerate(prompts)
    ]
    json_lines(Path("labels.jsonl"), labelled)
    tasks = [{"question": f"{x} + 1 is", "choices": [str(x), str(x + 1)], "answer": 1} for x in range(4)]
    json_lines(Path("tasks.jsonl"), tasks)


def write_runs():
    """For each: a checkpoint from the middle, and the log and the result of the whole run."""
    runs = {}
    for name, (model, data, own) in RUNS.items():
        settings = _COMMON | own
        nbllm.finetune(model, data, f"{name}.gguf", nbllm.FinetuneSettings(log=f"{name}.jsonl", **settings))
        nbllm.finetune(model, data, f"{name}.gguf", nbllm.FinetuneSettings(**settings), on_progress=cancel)
        runs[name] = {"model": model, "data": data, "settings": settings}
    return runs


def write_adapter():
    settings = nbllm.FinetuneSettings(**_COMMON | _RATE, lora_rank=2)
    nbllm.finetune("model.gguf", "text.txt", "adapter.gguf", settings)


def write_other_files():
    scoring = nbllm.PerplexitySettings(
        context=32, chunks=1, compare="adapter.gguf", token_losses="token-losses.jsonl"
    )
    scored = nbllm.perplexity("model.gguf", "text.txt", scoring)
    writing = nbllm.GenerateSettings(temperature=0, max_tokens=4, prompt_cache="prompt.cache")
    written = nbllm.generate("adamw.gguf", PROMPT, writing)
    return {"adapter_perplexity": scored.comparisons[0].perplexity, "continuation": written.tokens}


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    with chdir(folder):
        write_inputs()
        write_adapter()
        facts = {"runs": write_runs(), "stopped_after": STOPPED_AFTER, "prompt": PROMPT} | write_other_files()
        Path("facts.json").write_text(json.dumps(facts, indent=1) + "\n")
