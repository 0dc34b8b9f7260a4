"""Translates RoPE and sliding windows between config.json and a GGUF's metadata and factor tensors."""

import math

import numpy as np

from nbllm.dtypes import Array
from nbllm.models.blocks.attention import sliding_blocks
from nbllm.models.blocks.rotary import LOCAL_BASE, YARN_DAMPING, YARN_FAST, YARN_SLOW, RopeSettings, read_base
from nbllm.models.counterparts.counterpart import ORIGINAL, Config, Entries
from nbllm.models.hyperparameters import Hyperparameters

ORIGINAL_KEY = "rope.scaling.original_context_length"
_PLAIN = "rope_freqs.weight"
_SHORT = "rope_factors_short.weight"
_LONG = "rope_factors_long.weight"


def _llama3_factors(
    frequencies: Array, factor: float, original: int, low: float = 1, high: float = 4
) -> Array:
    """Returns Llama 3's divisors: 1 for short wavelengths, `factor` for long ones, and a blend between."""
    unchanged = np.interp(original * frequencies / math.tau, [low, high], [0, 1])
    return np.asarray(1 / ((1 - unchanged) / factor + unchanged))


def _read_yarn(rope: Config, settings: RopeSettings, takes_mscale: bool) -> Entries:
    rope.require("beta_fast", YARN_FAST)
    rope.require("beta_slow", YARN_SLOW)
    if rope.get("truncate") is False:
        rope.note(
            "transformers lets YaRN's blend begin and end between two pairs. "
            "A GGUF rounds both ends to a whole pair, here and in llama.cpp."
        )
    if takes_mscale:
        rope.require("mscale", 1)
    else:
        rope.require("mscale_all_dim", 0)
    entries = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": settings.stretch,
        ORIGINAL_KEY: settings.original_context,
    }
    if magnitude := rope.get("attention_factor"):
        entries["rope.scaling.attn_factor"] = magnitude / settings.scaled_magnitude
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        entries[YARN_DAMPING] = float(rope["mscale_all_dim"])
    return entries


def _read_longrope(rope: Config, settings: RopeSettings) -> tuple[Entries, dict[str, Array]]:
    short = np.array(rope["short_factor"], np.float32)
    long = np.array(rope["long_factor"], np.float32)
    usual = math.sqrt(1 + math.log(max(1, settings.stretch)) / math.log(settings.original_context))
    entries = {"rope.scaling.attn_factor": float(rope.get("attention_factor") or usual)}
    if np.array_equal(short, long):
        return entries, {_PLAIN: short}
    rope.note(
        f"transformers takes LongRoPE's long factors in texts over {settings.original_context:,} tokens. "
        "A GGUF takes them for the whole run if its context does."
    )
    scaling = {"rope.scaling.type": "longrope", ORIGINAL_KEY: settings.original_context}
    return entries | scaling, {_SHORT: short, _LONG: long}


def read_rope(
    config: Config, scalings: tuple[str, ...], head_size: int, context: int
) -> tuple[Entries, dict[str, Array]]:
    """Converts a configuration's RoPE to GGUF's settings and tensors of factors."""
    rope = config.rope()
    kind = "longrope" if rope.get("long_factor") else rope["rope_type"]  # it has had three names
    known = ["default", "linear", "yarn", *(each for each in scalings if each not in ("partial", "mscale"))]
    if kind not in known:
        raise config.error(f"rope_type is {kind!r}, and its GGUF can express only {', '.join(known)}.")
    if "partial" not in scalings:
        rope.require("partial_rotary_factor", 1)
    columns = int(head_size * (rope.get("partial_rotary_factor") or 1))
    original = int(rope.get(ORIGINAL) or context)
    stretch = float(rope.get("factor") or context / original)
    settings = RopeSettings(columns, float(rope["rope_theta"]), kind, stretch, 1.0, original)
    entries: Entries = {"rope.freq_base": settings.base, "rope.dimension_count": columns}
    match kind:
        case "linear":
            return entries | {"rope.scaling.type": "linear", "rope.scaling.factor": stretch}, {}
        case "yarn":
            return entries | _read_yarn(rope, settings, "mscale" in scalings), {}
        case "llama3":
            low = rope.get("low_freq_factor") or 1
            high = rope.get("high_freq_factor") or 4
            return entries, {_PLAIN: _llama3_factors(settings.frequencies, stretch, original, low, high)}
        case "longrope":
            more, factors = _read_longrope(rope, settings)
            return entries | more, factors
    return entries, {}


def _as_llama3(factors: Array, settings: RopeSettings) -> Entries | None:
    """Recovers Llama 3's settings by trying the usual ones, as a GGUF keeps only the factors."""
    factor = float(factors.max())
    for original in (8192, *(2**power for power in range(4, 21))):
        if np.allclose(_llama3_factors(settings.frequencies, factor, original), factors, rtol=1e-5):
            bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            return {"rope_type": "llama3", "factor": factor, ORIGINAL: original} | bounds
    return None


def _scaling(size: Hyperparameters, settings: RopeSettings, scalings: tuple[str, ...]) -> Entries | None:
    tensors = size.model.tensors
    factors = [tensors[name].floats() for name in (_PLAIN, _SHORT, _LONG) if name in tensors]
    original = settings.original_context
    if factors:
        is_plain = len(factors) == settings.magnitude == settings.stretch == 1
        if "llama3" in scalings and is_plain and (found := _as_llama3(factors[0], settings)):
            return found
        slowing = settings.frequencies / settings.scaled_frequencies
        short = (factors[0] * slowing).tolist()
        long = (factors[-1] * slowing).tolist()
        lists = {"short_factor": short, "long_factor": long, "attention_factor": settings.scaled_magnitude}
        return {"rope_type": "longrope", "factor": size.context / original, ORIGINAL: original} | lists
    if settings.scaling == "yarn":
        magnitude = {"attention_factor": settings.scaled_magnitude} if settings.magnitude != 1 else {}
        return {"rope_type": "yarn", "factor": settings.stretch, ORIGINAL: original} | magnitude
    if settings.magnitude != 1:
        raise size.refuse("rope.scaling.attn_factor", "which transformers has only with YaRN or LongRoPE")
    return {"rope_type": "linear", "factor": settings.stretch} if settings.stretch != 1 else None


def write_rope(size: Hyperparameters, scalings: tuple[str, ...]) -> Entries:
    """Converts a GGUF's RoPE to the entries of transformers 4, which later versions read too."""
    settings = RopeSettings.read(size, damped="mscale" in scalings)
    scaling = _scaling(size, settings, scalings)
    entries = {"rope_theta": settings.base, "rope_scaling": scaling}
    if scaling and scaling["rope_type"] == "longrope":
        entries[ORIGINAL] = settings.original_context
    if settings.columns != size.head_size:
        entries["partial_rotary_factor"] = settings.columns / size.head_size
    return entries


def read_period(config: Config, usual: int) -> int:
    kinds = config.get("layer_types")
    if not kinds:
        return usual
    layers = config["num_hidden_layers"]
    sliding = [kind == "sliding_attention" for kind in kinds]
    for period in (usual, *range(layers + 1)):
        if sliding_blocks(layers, period) == sliding:
            return period
    raise config.error("layer_types does not repeat regularly, which its GGUF cannot express.")


def layer_types(windows: list[int]) -> list[str]:
    return ["sliding_attention" if window else "full_attention" for window in windows]


def require_one_rope(size: Hyperparameters) -> None:
    if size.has(LOCAL_BASE) and read_base(size, LOCAL_BASE) != read_base(size, "rope.freq_base"):
        raise size.refuse(LOCAL_BASE, "and transformers gives all of this model's blocks the same base")
