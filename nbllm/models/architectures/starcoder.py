"""StarCoder and SantaCoder: GPT-2's graph, usually with one KV head. StarCoder2 is another architecture."""

from dataclasses import replace

from nbllm.models.architectures import gpt2
from nbllm.models.counterparts.layouts import Layout, parts_from_groups

BIASED = gpt2.BIASED
forward = gpt2.forward

(_GPT2,) = gpt2.COUNTERPARTS
COUNTERPARTS = (
    replace(
        _GPT2,
        model_type="gpt_bigcode",
        model_class="GPTBigCodeForCausalLM",
        defaults=_GPT2.defaults | {"multi_query": True},
        layouts=lambda size: {"attn_qkv": Layout(parts_from_groups(size))},
        read=lambda config: {"attention.head_count_kv": 1 if config["multi_query"] else config["n_head"]},
        write=lambda size: {"multi_query": size.kv_heads == 1},
    ),
)
