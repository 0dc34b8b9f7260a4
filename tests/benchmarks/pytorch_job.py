"""The work of `nbllm finetune` or `nbllm perplexity` in transformers. Arguments: job, context, steps."""

import json
import sys
import time

import torch
import transformers

from nbllm.host import peak_memory
from tests.support import SMOLLM

job, context, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, use_cache=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0, fused=True)
scored = context if job == "finetune" else context // 2 - 1
clock = []
for window in torch.randint(model.config.vocab_size, (steps, context + 1)):
    with torch.inference_mode(job != "finetune"):
        logits = model(window[None, :-1], logits_to_keep=scored).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, window[-scored:])
    del logits
    if job == "finetune":
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    clock.append(time.perf_counter())
# The first step is left out, as a warm-up. nbllm's figure includes its own.
print(
    json.dumps(
        {
            "tokens_per_s": context * (steps - 1) / (clock[-1] - clock[0]),
            "peak_memory_mib": peak_memory() / 2**20,
        }
    )
)
