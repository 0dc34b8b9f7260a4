"""A job's hold on its files: it owns its outputs, and notices when an input changes."""

from nbllm.custody.job import (
    at_exit,
    claim,
    job,
    other_inputs,
    owns_outputs,
    protecting,
    require_unchanged,
    watch_mapping,
    watching,
)

__all__ = [
    "at_exit",
    "claim",
    "job",
    "other_inputs",
    "owns_outputs",
    "protecting",
    "require_unchanged",
    "watch_mapping",
    "watching",
]
