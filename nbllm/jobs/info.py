"""Describes a model or an adapter, and how nbllm has tuned it."""

from dataclasses import dataclass
from typing import Any

import msgspec

from nbllm import file_guards
from nbllm.formats.adapter import as_adapter
from nbllm.formats.chat_format import TEMPLATE_KEY, ChatFormat, bare_template
from nbllm.formats.file_types import shares_by_type
from nbllm.formats.model_file import ROPE_FACTORS
from nbllm.formats.rounds import rounds_of
from nbllm.formats.stored_tensor import element_count
from nbllm.models.loading import find_file, is_adapter
from nbllm.settings import PathLike


@dataclass(frozen=True, kw_only=True)
class Info:
    model: str
    architecture: str
    is_adapter: bool
    #: An adapter's largest rank.
    rank: int | None
    parameters: int
    size_bytes: int
    #: The share of the parameters that each type has.
    tensor_types: dict[str, float]
    #: The longest text that it was made for, in tokens.
    context: int | None
    template: str | None
    #: The one that a chat gets if it has none of its own.
    system_prompt: str | None
    #: An entry for each round of tuning, the earliest first.
    history: list[dict[str, Any]]


@file_guards.job()
def info(model: PathLike) -> Info:
    """Reads no weights, so it also describes a model that nbllm cannot run."""
    file = find_file(model, tokenizes=False)
    ranks = [pair.rank for pair in as_adapter(file).pairs.values()] if is_adapter(file) else []
    history = [msgspec.to_builtins(each) for each in rounds_of(file)]
    for entry in history:
        del entry["trained"]
    return Info(
        model=file.name,
        architecture=file.architecture,
        is_adapter=is_adapter(file),
        rank=max(ranks, default=None),
        parameters=element_count(x for name, x in file.tensors.items() if not name.startswith(ROPE_FACTORS)),
        size_bytes=sum(path.stat().st_size for path in set(file.paths)),
        tensor_types=shares_by_type(file.tensors),
        context=file.get(f"{file.architecture}.context_length", int, 0) or None,
        template=bare_template(file) if TEMPLATE_KEY in file.metadata else None,
        system_prompt=ChatFormat.of_model(file).system_prompt,
        history=history,
    )
