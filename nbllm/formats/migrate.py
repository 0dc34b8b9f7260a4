"""Reads what earlier releases stored. No other module knows the older versions of a file."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import gguf
import msgspec
import numpy as np
from msgspec import Meta, Struct

from nbllm.dtypes import Array, DType
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor

#: Version 1 of the checkpoint knew each setting by its flag.
_SETTINGS = {
    "-b": "batch_size",
    "-c": "context",
    "-decay-epochs": "decay_epochs",
    "-lr": "learning_rate",
    "-lr-min": "learning_rate_min",
    "-wd": "weight_decay",
}
#: Its sums by window were kept apart for each of these, which are now a text and a figure.
_TRACKS = {
    "held-out": ("held-out", "loss"),
    "watched": ("watched", "loss"),
    "divergence": ("held-out", "kl"),
    "objective": ("held-out", "objective"),
}


class _Identity(Struct):
    settings: dict[str, Any]
    contents: dict[str, Any]


class _Version1(Struct):
    """The fields that version 2 has in another form."""

    identity: _Identity
    date: str
    best_step: int | None
    unit_losses: list[tuple[Literal["held-out", "watched", "divergence", "objective"], int, Any]]
    right_answers: list[tuple[int, Any]] = []
    cpu_products: str | None = None
    #: It went up whenever the same files came to give other tokens.
    reading: int = 1
    #: The rate that the trials of -lr auto chose.
    learning_rate: Annotated[float, Meta(gt=0, lt=1e38)] | None = None
    keeps_signs: bool = False
    replay: list[Any] = []
    replay_losses: list[Any] = []
    reference: list[Any] = []
    held_out_reference: list[Any] = []


def _settings(old: _Version1) -> dict[str, Any]:
    """A setting that the checkpoint does not tell for certain is left out, and so is not compared."""
    settings: dict[str, Any] = {"objective": "sft", "replay": 0.0}
    for flag, value in old.identity.settings.items():
        settings[_SETTINGS.get(flag, flag.lstrip("-").replace("-", "_"))] = value
    if settings.get("learning_rate") == "auto":
        settings["learning_rate"] = old.learning_rate
    if settings.get("matmul") == "auto":
        settings["matmul"] = None
    elif settings.get("matmul") == "f32" and old.cpu_products is None:  # that also stood for the default
        del settings["matmul"]
    if settings["objective"] not in ("sft", "distill") or settings.get("optimizer") == "lbfgs":
        settings.pop("batch_size", None)  # it held the context where no -b was given
    if settings.get("batch_samples") is None:
        settings.pop("batch_samples", None)
    if old.reading < 3:
        settings["keep_best"] = old.best_step is not None
    settings["replay"] = settings["replay"] or 0.0
    return settings


def _measures(old: _Version1) -> list[Any]:
    units = defaultdict[tuple[str, int], dict[str, Any]](dict)
    for track, step, sums in old.unit_losses:
        text, figure = _TRACKS[track]
        units[text, step][figure] = sums
    rights = {("held-out", step): each for step, each in old.right_answers}
    return [
        (*key, {"units": each, "windows": 0, "figures": {}, "rights": rights.get(key, []), "is_whole": False})
        for key, each in units.items()
    ]


def checkpoint_of_version_1(description: Any) -> Any:
    """Gives its description as version 2 has it. That of the best weights has not changed."""
    if not isinstance(description, dict) or "identity" not in description:
        return description
    old = msgspec.convert(description, _Version1)
    settings = _settings(old)
    epochs = 100 if settings.get("optimizer") == "lbfgs" else 2
    run = {
        "settings": settings,
        "contents": old.identity.contents,
        "conventions": {
            "today": old.date,
            "keeps_signs": old.keeps_signs,
            "spaces_after_markers": not old.keeps_signs,
            "prompts_as_served": old.reading >= 3,
            "splits_by_prompt": old.reading >= 3,
        },
        "choices": {
            "cpu_products": old.cpu_products or "f32",
            "default_length": {"epochs": epochs, "most_epochs": epochs, "enough_steps": 0},
            "learns_a_style": old.identity.settings.get("--replay", 0) is None,
            "mixes_replay": bool(old.replay) and not old.replay_losses,
        },
    }
    return description | {
        "run": run,
        "measures": _measures(old),
        "method": {"reference": old.reference, "held_out_reference": old.held_out_reference},
        "reading": old.reading,
    }


# `quantize --steps` and `merge --steps` kept the rounded tensors in a cache, and trained their scales.

ROUNDED_FILE = "rounded.cache"
#: The place of a block's float16 scale, and the number of such values there.
_SCALES = {
    DType.Q4_0: (0, 1),
    DType.Q4_1: (0, 2),
    DType.Q5_0: (0, 1),
    DType.Q5_1: (0, 2),
    DType.Q8_0: (0, 1),
    DType.IQ4_NL: (0, 1),
    DType.IQ4_XS: (0, 1),
    DType.Q2_K: (80, 2),
    DType.Q3_K: (108, 1),
    DType.Q4_K: (0, 2),
    DType.Q5_K: (0, 2),
    DType.Q6_K: (208, 1),
}


class BestStep(Struct):
    best_step: int | None


def _rescaled(tensor: StoredTensor, factors: StoredTensor) -> StoredTensor:
    def load() -> Array:
        first, count = _SCALES[tensor.dtype]
        rows = np.array(tensor.load())
        blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.dtype][1])
        scales = blocks[:, first : first + 2 * count].view(np.float16)
        scales[:] = scales.astype(np.float32) * factors.load().reshape(scales.shape)
        return rows

    return StoredTensor(tensor.shape, tensor.dtype, load)


def with_trained_scales(model: ModelFile, trained: Mapping[str, StoredTensor]) -> ModelFile:
    """A matrix trained a factor for each of its scales, and a vector trained in units of its own size."""
    tensors = dict(model.tensors)
    for key, values in trained.items():
        name = key.removesuffix(".factors")
        own = tensors.get(name)
        if own and name == key and own.shape == values.shape:
            unit = 2 * 2.0 ** int(np.frexp(np.abs(own.floats()).mean())[1])
            tensors[name] = StoredTensor.of(values.load() * unit)
        elif own and own.dtype in _SCALES and math.prod(values.shape) == _count_scales(own):
            tensors[name] = _rescaled(own, values)
        else:
            raise NbllmError(f"The stopped run trained {name}, which does not fit {model.name}.")
    return replace(model, tensors=tensors)


def _count_scales(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) // gguf.GGML_QUANT_SIZES[tensor.dtype][0] * _SCALES[tensor.dtype][1]
