"""The work of nbllm's commands, in transformers.

Arguments: finetune, lora, perplexity or generate; a hub id or one of nbllm's presets; the device, context and
steps; f32, autocast or bf16; and the mode.
"""

import json
import sys
import time
from unittest import mock

import torch
import transformers

from nbllm.host import peak_memory
from nbllm.settings.writing import PRESETS
from tests.benchmarks.turns import end_step, median_step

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


def cross_entropy(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def prepare(job, name, device, context, precision, mode):
    """The vocabulary's size, and a function that does the job on a batch of windows."""
    with torch.device(device):  # only here, as it slows every call
        model = load(name).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    loss_of = cross_entropy
    if "compiled" in mode:
        torch.compiler.reset()
        loss_of = torch.compile(cross_entropy, dynamic=False)
        for layer in model.model.layers:  # they share one compilation, where the whole model takes minutes
            layer.compile(dynamic=False)
    if job == "lora":
        import peft

        adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_captured = "captured" in mode
    optimizer = torch.optim.AdamW(trained, lr=1e-5, weight_decay=0, fused=True, capturable=is_captured)
    scored = context // 2 - 1 if job == "perplexity" else context

    def step(windows):
        with (
            torch.inference_mode(job == "perplexity"),
            torch.autocast(device, torch.bfloat16, precision == "autocast", cache_enabled=not is_captured),
        ):
            logits = model(windows[:, :-1], logits_to_keep=scored).logits
            loss = loss_of(logits, windows[:, -scored:])
        del logits
        if job != "perplexity":
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return model.config.vocab_size, step


def captured(step, window):
    """The step as one CUDA graph, which takes the host's speed out of the comparison."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    # While it is captured, transformers would make a mask, and lose the fastest attention.
    with mock.patch("transformers.models.llama.modeling_llama.create_causal_mask", return_value=None):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                step(window)
        with torch.cuda.graph(graph, stream=stream):
            loss = step(window)

    def replay(tokens):
        window.copy_(tokens)
        graph.replay()
        return loss

    replay.keep_alive = step
    return replay


def measure(job, name, device, context, steps, precision="f32", mode="eager", windows=1):
    """The mode is eager, or else names compiled (with torch.compile), captured (as a CUDA graph) or both."""
    if job == "generate":
        return generate(load(name), steps)
    vocabulary, step = prepare(job, name, device, context, precision, mode)
    batches, clock = torch.randint(vocabulary, (steps, windows, context + 1), device=device), []
    if "captured" in mode:
        step = captured(step, batches[0].clone())
    for batch in batches:
        step(batch).item()  # waits for a GPU, as nbllm does at the end of a step
        clock.append(time.perf_counter())
        end_step()
    return {
        "tokens_per_s": windows * context / median_step(clock),
        "peak_memory_mib": (torch.cuda.max_memory_allocated() if device == "cuda" else peak_memory()) / 2**20,
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:4], *map(int, sys.argv[4:6]), *sys.argv[6:])))
