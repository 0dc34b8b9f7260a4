"""A KV cache on disk, with its tokens and a digest of the model that it belongs to."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from nbllm.errors import NbllmError
from nbllm.formats.mapped import MappedFile
from nbllm.formats.output import check_space
from nbllm.formats.snapshot import PROMPT_CACHE, Snapshot, write_snapshot
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import KvCache
from nbllm.runtime.program import Program
from nbllm.text.tokenizer import shared_start

log = logging.getLogger(__name__)


class _Description(msgspec.Struct):
    model: str
    tokens: list[int]
    has_states: bool = False


@contextmanager
def _with_suggestion() -> Iterator[None]:
    try:
        yield
    except NbllmError as error:
        raise NbllmError(f"{error} Give --prompt-cache another name, or delete that file.") from None


def _opened(path: Path) -> Snapshot[_Description]:
    if MappedFile.at(path).bytes[:4] == b"nsgg":
        raise NbllmError(f"{path} is a prompt cache of llama.cpp's, whose format nbllm does not read.")
    return Snapshot(path, _Description, PROMPT_CACHE)


class PromptCache:
    def __init__(self, path: Path, identity: str) -> None:
        """A file that is there and cannot be used is an error, so that it is never overwritten."""
        self._path = path
        self._identity = identity
        with _with_suggestion():
            self._snapshot = _opened(path) if path.exists() else None
            saved = self._snapshot.description if self._snapshot else _Description(identity, [])
            if saved.model != identity:
                raise NbllmError(f"{path} belongs to another model, or to other adapters or RoPE factors.")
        self._tokens = saved.tokens
        self._has_states = saved.has_states

    def usable_for(self, prompt: Sequence[int]) -> int:
        """The prompt's last token must go through the model in any case, to give the first logits."""
        shared = shared_start(self._tokens, prompt[:-1])
        return 0 if self._has_states and shared < len(self._tokens) else shared

    def restore(self, program: Program, cache: KvCache, count: int) -> None:
        if self._snapshot and count:
            for state in cache.states.values():
                with _with_suggestion():
                    program.write(state, self._snapshot.load(state.name, state))
            for tensor in cache.tensors.values():
                with _with_suggestion():
                    saved = self._snapshot.load(tensor.name, Tensor("", (len(self._tokens), tensor.shape[1])))
                program.write(tensor, np.pad(saved[:count], [(0, tensor.shape[0] - count), (0, 0)]))
            log.info("Restored %d tokens of the prompt from %s.", count, self._path)
        self._snapshot = None  # not every system can replace a file that is mapped

    def save(self, program: Program, cache: KvCache, tokens: list[int]) -> None:
        def rows_of(tensor: Tensor, count: int) -> StoredTensor:
            return StoredTensor((count, tensor.shape[1]), tensor.dtype, lambda: program.read(tensor)[:count])

        if cache.states or tokens != self._tokens[: len(tokens)]:
            stored = {name: rows_of(tensor, len(tokens)) for name, tensor in cache.tensors.items()}
            stored |= {name: rows_of(state, state.shape[0]) for name, state in cache.states.items()}
            check_space(self._path, sum(each.nbytes for each in stored.values()))
            description = {"model": self._identity, "tokens": tokens, "has_states": bool(cache.states)}
            write_snapshot(self._path, stored, description, PROMPT_CACHE)
