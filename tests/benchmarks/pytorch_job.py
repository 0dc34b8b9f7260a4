"""The work of nbllm's commands, in transformers.

Arguments: finetune, compiled (the same under torch.compile), lora, perplexity or generate; a hub id or one of
nbllm's presets; the device, context and steps; and f32 (the default), autocast or bf16.
"""

import json
import sys
import time

import torch
import transformers

from nbllm.host import peak_memory
from nbllm.settings.writing import PRESETS
from tests.benchmarks.turns import end_step

transformers.logging.disable_progress_bar()


def load(name):
    if name not in PRESETS:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    size = PRESETS[name]
    config = transformers.LlamaConfig(
        vocab_size=size["vocabulary"],
        hidden_size=size["width"],
        intermediate_size=size["feed_forward"],
        num_hidden_layers=size["layers"],
        num_attention_heads=size["heads"],
        num_key_value_heads=size["kv_heads"],
        tie_word_embeddings=size["tied"],
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


class Clock(list):
    """As a streamer, it is given the prompt and then each token."""

    def put(self, _):
        self.append(time.perf_counter())

    def end(self):
        pass


def generate(model, tokens):
    clock, lengths = Clock(), {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(torch.arange(100, 108)[None], **lengths, do_sample=False, use_cache=True, streamer=clock)
    return {"tokens_per_s": (tokens - 1) / (clock[-1] - clock[1]), "peak_memory_mib": peak_memory() / 2**20}


def measure(job, name, device, context, steps, precision="f32"):
    torch.set_default_device(device)
    model = load(name).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    if job == "generate":
        return generate(model, steps)
    if job == "compiled":
        model.compile()
    if job == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, weight_decay=0, fused=True)
    scored = context // 2 - 1 if job == "perplexity" else context
    clock = []
    for window in torch.randint(model.config.vocab_size, (steps, context + 1)):
        with (
            torch.inference_mode(job == "perplexity"),
            torch.autocast(device, torch.bfloat16, precision == "autocast"),
        ):
            logits = model(window[None, :-1], logits_to_keep=scored).logits[0]
            loss = torch.nn.functional.cross_entropy(logits.float(), window[-scored:])
        del logits
        if job != "perplexity":
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for a GPU, as nbllm does at the end of a step
        clock.append(time.perf_counter())
        end_step()
    # The first step is left out, as a warm-up.
    return {
        "tokens_per_s": context * (steps - 1) / (clock[-1] - clock[0]),
        "peak_memory_mib": (torch.cuda.max_memory_allocated() if device == "cuda" else peak_memory()) / 2**20,
    }


print(json.dumps(measure(*sys.argv[1:4], *map(int, sys.argv[4:6]), *sys.argv[6:])))
