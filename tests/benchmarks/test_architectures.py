"""LoRA on random models of half a billion parameters: pytest -s tests/benchmarks/test_architectures.py"""

import contextlib
import json
import shutil
import sys

import pytest

import nbllm
from tests.benchmarks.turns import alternate, in_turns, ratios, spread
from tests.peers.families import train_tokenizer, transformers
from tests.support import LIGHTHOUSE, NBLLM, ROOT, run

CONTEXT, ROUNDS = 512, 5
#: The blocks of Qwen3.5-0.8B and of a smaller Gemma 4 E2B, with a smaller vocabulary.
MODELS = {
    "qwen3_5_text": {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    "gemma4_text": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 20}
    | {"num_attention_heads": 8, "num_key_value_heads": 1, "final_logit_softcapping": 30.0}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 4}
    | {"num_kv_shared_layers": 10, "use_double_wide_mlp": True, "vocab_size_per_layer_input": 16_384},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_lora(benchmark, tmp_path, model_type):
    folder, model, text = tmp_path / "hf", tmp_path / "model.gguf", tmp_path / "text.txt"
    size = {"vocab_size": 16_384, "tie_word_embeddings": True} | MODELS[model_type]
    config = transformers.AutoConfig.for_model(model_type, **size)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    train_tokenizer(False).save_pretrained(folder)
    print(f"\n{model_type}: {nbllm.convert(folder, model).parameters:,} parameters")
    text.write_text(LIGHTHOUSE.read_text() * 5)

    ours = "finetune", model, text, json.dumps({"context": CONTEXT, "lora_rank": 16})
    theirs = "tests.benchmarks.pytorch_job", "lora", folder, "cpu", CONTEXT
    with contextlib.ExitStack() as processes:
        contestants = {
            "nbllm": in_turns(processes, "tests.benchmarks.nbllm_job", ours, CONTEXT),
            "PyTorch": in_turns(processes, theirs[0], [*theirs[1:], ROUNDS + 1], CONTEXT),
        }
        own, peer = alternate(benchmark, contestants, ROUNDS).values()
    print(f"{spread(own, 1)} tokens/s against {spread(peer, 1)}: {spread(ratios(own, peer), 2)}×")

    flags = f"-c {CONTEXT} --lora-rank 16 --steps 2 -val-split 0 -ngl 0 --json".split()
    commands = (
        [*NBLLM, "finetune", "-m", model, "-f", text, "-o", tmp_path / "a.gguf", *flags],
        [sys.executable, "-m", *theirs, 2],
    )
    own_peak, peer_peak = (json.loads(run(*each, cwd=ROOT))["peak_memory_mib"] for each in commands)
    print(f"{own_peak:,.0f} MiB against {peer_peak:,.0f}: {own_peak / peer_peak:.2f}×")
    shutil.rmtree(tmp_path)
    assert own_peak < peer_peak
