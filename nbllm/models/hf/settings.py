"""Converts a whole config.json to a GGUF's settings, and back."""

import math

import numpy as np

from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.model_file import HEAD
from nbllm.models.architectures import architecture_of, architectures
from nbllm.models.counterparts.attention import read_rope, write_rope
from nbllm.models.counterparts.counterpart import TANH_GELU, Config, Counterpart, Entries
from nbllm.models.hyperparameters import WINDOW, Hyperparameters

_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_LIMITS = {
    "vocab_size": 2**22,
    "block_count": 2**14,
    "attention.key_length": 1024,
    "expert_count": 2**14,
    "embedding_length": 2**20,
    "feed_forward_length": 2**20,
    "attention.head_count": 2**20,
}
_TIED = "tie_word_embeddings"
_OPTIONAL = (
    "feed_forward_length",
    "attention.head_count_kv",
    "attention.key_length",
    WINDOW,
    "final_logit_softcapping",
)


def _is_fraction(key: str) -> bool:
    return key.endswith(("epsilon", "softcapping", "scale"))


def counterpart_for(name: str, given: Entries) -> tuple[str, Counterpart, Config]:
    """Returns a config.json's GGUF architecture, its counterpart, and the text model's entries."""
    known = [(key, each) for key, module in architectures().items() for each in module.COUNTERPARTS]
    suitable = [(key, each) for key, each in known if not each.marker or each.marker in given]
    for architecture, counterpart in sorted(suitable, key=lambda pair: not pair[1].marker):
        text = (given.get("text_config") or {}) if counterpart.other_parts else {}
        tied = {_TIED: True} if given.get(_TIED) else {}  # either part may say so
        config = Config(name, _DEFAULTS | counterpart.defaults | given | text | tied)
        if counterpart.model_type == given.get("model_type") and counterpart.suits(config):
            return architecture, counterpart, config
    types = ", ".join(sorted({counterpart.model_type for _, counterpart in known}))
    raise NbllmError(f"{name}: its architecture {given.get('model_type')!r} is unknown. Known: {types}.")


def _check_fixed(counterpart: Counterpart, config: Config) -> None:
    is_mxfp4 = config.section("quantization_config").get("quant_method") == "mxfp4"
    takes_mxfp4 = counterpart.experts and counterpart.experts.may_be_mxfp4
    if config.get("quantization_config") and not (is_mxfp4 and takes_mxfp4):
        raise config.error("its weights are quantized for transformers. Give the original, or a GGUF.")
    for key, supported in counterpart.fixed.items():
        if supported is TANH_GELU and config.get(key) == "gelu":
            config.note_exact_gelu()
        else:
            config.require(key, *supported)


def read_settings(counterpart: Counterpart, config: Config) -> tuple[Entries, dict[str, Array]]:
    """Converts a configuration to GGUF's settings, and any tensors that GGUF has in place of settings."""
    _check_fixed(counterpart, config)
    settings: Entries = {"vocab_size": int(config["vocab_size"])}
    for key, names in counterpart.settings.items():
        value = config.get(names) if key in _OPTIONAL else config[names]
        if value is not None:
            settings[key] = float(value) if _is_fraction(key) else int(value)
    if settings.get("block_count", 0) >= _LIMITS["block_count"]:  # `read` may list the blocks
        raise config.error(f"its configuration has {settings['block_count']} blocks, which cannot be right.")
    own = counterpart.read(config)
    tensors = {key: value for key, value in own.items() if isinstance(value, np.ndarray)}
    settings |= {key: value for key, value in own.items() if value is not None and key not in tensors}
    width = settings["embedding_length"]
    heads = settings["attention.head_count"]
    context = settings["context_length"]
    settings.setdefault("feed_forward_length", 4 * width)
    settings.setdefault("attention.head_count_kv", heads)
    head_size = int(settings.get("attention.key_length") or width // heads)
    settings["attention.key_length"] = head_size
    settings["attention.value_length"] = head_size
    if counterpart.scalings is not None:
        rope, factors = read_rope(config, counterpart.scalings, head_size, context)
        settings |= rope
        tensors = factors | tensors
    for key, value in settings.items():
        numbers = value if isinstance(value, list) else [value]
        limit = _LIMITS.get(key, 2**31 if isinstance(value, list) else 2**32)
        if not isinstance(value, str) and not all(0 <= each < limit for each in numbers):
            raise config.error(f"its configuration makes {key} {value}, which cannot be right.")
    window = config.get("sliding_window") if config.get("use_sliding_window") is not False else None
    if WINDOW not in settings and (window or math.inf) < context:
        config.note(
            f"transformers attends to a window of {window:,} tokens. "
            "A GGUF attends to all, here and in llama.cpp."
        )
    return settings, tensors


def _written(counterpart: Counterpart, size: Hyperparameters) -> Entries:
    implied = {
        "attention.head_count_kv": size.kv_heads,
        "attention.key_length": size.head_size,
        "block_count": size.layers,
    }
    config: Entries = {"architectures": [counterpart.model_class], "model_type": counterpart.model_type}
    config[_TIED] = HEAD not in size.model.tensors
    for key, names in counterpart.settings.items():
        if _is_fraction(key):  # the shortest decimal that gives the same float32
            value = float(str(np.float32(size.number(key, 0.0))))
        else:
            value = implied.get(key) or size.get(key, int, 0)
        if value or key not in _OPTIONAL:
            config[names.split()[0]] = value
    config |= {key: supported[0] for key, supported in counterpart.fixed.items()}
    return config | counterpart.write(size)


def counterpart_of(size: Hyperparameters) -> Counterpart:
    candidates = architecture_of(size.model).COUNTERPARTS
    return next(each for each in candidates if each.suits(Config(size.model.name, _written(each, size))))


def write_settings(counterpart: Counterpart, size: Hyperparameters) -> Entries:
    rope = {} if counterpart.scalings is None else write_rope(size, counterpart.scalings)
    written = {"vocab_size": size.vocabulary} | rope | _written(counterpart, size)
    # Reading it back finds what it cannot say, and reports where transformers will differ.
    *_, config = counterpart_for(size.model.name, written)
    for key, value in read_settings(counterpart, config)[0].items():
        given = size.model.metadata.get(f"{size.model.architecture}.{key}")
        ours = given.value if given else value
        if key == "block_count":
            ours = size.layers
        elif key == "attention.head_count_kv" and isinstance(ours, list) and not isinstance(value, list):
            ours = size.kv_heads
        elif isinstance(ours, list) and isinstance(value, list):
            ours = ours[: len(value)]  # the rest is for draft blocks
        is_unset = key.endswith("scale") and not ours
        # A mixture with no dense layer records a width that nothing uses.
        is_unset |= key == "feed_forward_length" and "blk.0.ffn_down.weight" not in size.model.tensors
        is_unset |= key == "full_attention_interval" and size.has("attention.recurrent_layers")
        if not key.startswith(("rope.", WINDOW)) and not is_unset and not np.allclose(ours, value, 1e-6, 0):
            raise size.refuse(key, f"and transformers' {counterpart.model_type} can have only {value} here")
    return written
