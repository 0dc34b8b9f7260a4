"""Scores a model's replies with transformers. It takes the model, the rows, a limit and a precision."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH = 64


def main(name, path, tokens, precision):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, precision))
    rows = sorted(map(json.loads, Path(path).read_text().splitlines()), key=lambda row: len(row["prompt"]))
    right = 0
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        chats = [[{"role": "user", "content": row["prompt"]}] for row in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        written = model.generate(**inputs, max_new_tokens=int(tokens), do_sample=False)
        replies = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        right += sum(reply.strip() == row["completion"] for reply, row in zip(replies, batch, strict=True))
    print(right / len(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
