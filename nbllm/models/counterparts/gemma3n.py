"""Gemma 3n in transformers, and the settings that llama.cpp assumes whatever a file says."""

from dataclasses import replace

import numpy as np

from nbllm.dtypes import Array
from nbllm.formats.model_file import PER_LAYER_EMBEDDING
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.blocks.attention import sliding_blocks, windows
from nbllm.models.blocks.rotary import LOCAL_BASE
from nbllm.models.counterparts import gemma4
from nbllm.models.counterparts.attention import layer_types, read_period
from nbllm.models.counterparts.counterpart import (
    GEMMA_MODULES,
    SETTINGS,
    TANH_GELU,
    Config,
    Counterpart,
    Entries,
    without,
)
from nbllm.models.hyperparameters import PATTERN, WINDOW, Hyperparameters

STREAMS = 4
LAUREL_RANK = 64
PER_LAYER_WIDTH = 256
LOGIT_CAP = 30.0
PERIOD = 5
#: So many of the first blocks have their own keys and values, and so many a sparse gate.
OWN_KV = 20
SPARSE_BLOCKS = 10
#: That gate leaves out 95% of a normal distribution, which lies below this many deviations.
CUTOFF = 1.6448533535003662
_SPARSITY = "activation_sparsity_scale"


def _sparsities(layers: int) -> list[float]:
    return [0.95 if number < SPARSE_BLOCKS else 0.0 for number in range(layers)]


def require_usual(size: Hyperparameters) -> None:
    size.require("altup.active_idx", 0)
    size.require("altup.num_inputs", STREAMS)
    size.require(gemma4.PER_LAYER, PER_LAYER_WIDTH)
    size.require("final_logit_softcapping", LOGIT_CAP)
    size.disregard(_SPARSITY, gemma4.SHARED)
    slides = [window > 0 for window in windows(size, PERIOD)]
    if size.layers > OWN_KV and slides[OWN_KV - 2 : OWN_KV] != [True, False]:
        raise size.refuse(
            PATTERN, f"and llama.cpp needs a sliding and then a wide block before block {OWN_KV}"
        )
    if size.is_list(PATTERN) and slides != sliding_blocks(size.layers, PERIOD):
        raise size.refuse(PATTERN, f"and llama.cpp takes every {PERIOD}th block as the wide one")


def _read(config: Config) -> Entries:
    layers = int(config["num_hidden_layers"])
    config.require("num_kv_shared_layers", max(0, layers - OWN_KV))
    config.require("activation_sparsity_pattern", _sparsities(layers))
    local = config.rope("sliding_attention")
    local.require("rope_type", "default")
    return {
        PATTERN: read_period(config, PERIOD),
        LOCAL_BASE: float(local.get("rope_theta") or config["rope_local_base_freq"]),
        "feed_forward_length": gemma4.once_if_equal(
            np.ravel(config["intermediate_size"]).astype(int).tolist()
        ),
    }


def _write(size: Hyperparameters) -> Entries:
    return {
        "layer_types": layer_types(windows(size, PERIOD)),
        "rope_local_base_freq": size.number(LOCAL_BASE, 10_000.0),
        "intermediate_size": size.by_layer("feed_forward_length"),
        "num_kv_shared_layers": max(0, size.layers - OWN_KV),
        "activation_sparsity_pattern": _sparsities(size.layers),
        "vocab_size_per_layer_input": size.vocabulary if size.model.tensors else None,
    }


def _completed(size: Hyperparameters) -> dict[str, StoredTensor]:
    """llama.cpp wants keys and values in every block, and a row of the blocks' embedding for every token."""
    tensors = size.model.tensors
    missing = {
        name: StoredTensor.of(np.zeros(tensors[f"blk.0.attn_{part}.weight"].shape, np.float32))
        for number in range(OWN_KV, size.layers)
        for part in ("k", "v", "k_norm")
        if (name := f"blk.{number}.attn_{part}.weight") not in tensors
    }
    table = tensors[PER_LAYER_EMBEDDING]
    added = max(0, size.vocabulary - table.shape[0])

    def load() -> Array:
        return np.pad(table.load(), [(0, added), (0, 0)])

    padded = StoredTensor((table.shape[0] + added, table.shape[1]), table.dtype, load)
    return missing | {PER_LAYER_EMBEDDING: padded if added else table}


_TEXT = Counterpart(
    "gemma3n_text",
    "Gemma3nForCausalLM",
    settings=without(SETTINGS, "feed_forward_length") | {WINDOW: "sliding_window"},
    defaults={
        "vocab_size": 262_400,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "sliding_window": 512,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    },
    fixed={
        "hidden_activation": TANH_GELU,
        "attention_bias": (False,),
        "altup_active_idx": (0,),
        "altup_correct_scale": (True,),
        "altup_num_inputs": (STREAMS,),
        "laurel_rank": (LAUREL_RANK,),
        "hidden_size_per_layer_input": (PER_LAYER_WIDTH,),
        "final_logit_softcapping": (LOGIT_CAP,),
    },
    modules=gemma4.PER_LAYER_MODULES,
    stacked_modules={
        "altup_proj": [f"model.altup_projections.{number}" for number in range(STREAMS - 1)],
        "altup_unembd_proj": [f"model.altup_unembed_projections.{number}" for number in range(STREAMS - 1)],
    },
    block_modules={
        **GEMMA_MODULES,
        **gemma4.PER_LAYER_BLOCK_MODULES,
        "altup_correct_coef": "altup.correction_coefs",
        "altup_predict_coef": "altup.prediction_coefs",
        "altup_router": "altup.modality_router",
        "altup_router_norm": "altup.router_norm",
        "laurel_l": "laurel.linear_left",
        "laurel_r": "laurel.linear_right",
        "laurel_post_norm": "laurel.post_laurel_norm",
    },
    block_tensors={"altup_correct_scale.weight": "altup.correct_output_scale"},
    read=_read,
    write=_write,
    completed=_completed,
)
COUNTERPARTS = (_TEXT, replace(_TEXT, model_type="gemma3n", other_parts=gemma4.OTHER_PARTS))
