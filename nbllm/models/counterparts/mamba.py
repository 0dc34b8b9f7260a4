"""A Mamba-2 layer in transformers, for the architectures that have one."""

import math

import numpy as np

from nbllm.models.blocks.recurrent import mamba_norm_shape
from nbllm.models.counterparts.counterpart import Config
from nbllm.models.counterparts.layouts import Layout
from nbllm.models.hyperparameters import Hyperparameters


def require_unlimited_steps(config: Config) -> None:
    """transformers 5 has its own way to write infinity in JSON."""
    config.require("time_step_limit", [0.0, math.inf], [0.0, {"__float__": "Infinity"}])


def modules(mixer: str) -> dict[str, str]:
    names = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
    return {ours: f"{mixer}.{theirs}" for ours, theirs in names.items()}


def tensors(mixer: str) -> dict[str, str]:
    return {"ssm_a": f"{mixer}.A_log", "ssm_d": f"{mixer}.D", "ssm_dt.bias": f"{mixer}.dt_bias"}


def layouts(size: Hyperparameters) -> dict[str, Layout]:
    heads = size.count("ssm.time_step_rank")
    return {
        "ssm_conv1d": Layout(has_middle_axis=True),
        "ssm_a": Layout(np.arange(heads), is_log_of_negation=True, folded=(heads, 1)),
        "ssm_d": Layout(folded=(heads, 1)),
        "ssm_norm": Layout(folded=mamba_norm_shape(size)),
    }


def has_convolution_bias(size: Hyperparameters) -> bool:
    return any(name.endswith("ssm_conv1d.bias") for name in size.model.tensors)
