"""What a PEFT adapter changes beside its pairs: saved modules, trainable tokens and DoRA's magnitudes.

A GGUF adapter cannot hold those. They become whole tensors that take the place of the base's.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbllm.dtypes import Array, DType, byte_size
from nbllm.formats.adapter import Pair
from nbllm.formats.huggingface import read_json
from nbllm.formats.model_file import EMBEDDING, HEAD, ModelFile
from nbllm.formats.stored_tensor import StoredTensor, piece_rows
from nbllm.models.counterparts.counterpart import Config, Link, bare
from nbllm.models.counterparts.layouts import Layout
from nbllm.models.hf.importing import Sources
from nbllm.models.hf.settings import counterpart_of
from nbllm.models.hf.stacks import Halves, unstacked, with_parts
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.models.lora import with_pairs

#: Where a module's own weight lies if PEFT has wrapped the module.
_WRAPPERS = ("", ".base_layer", ".token_adapter.base_layer")
#: llama.cpp refuses a head of their own in these.
_ALWAYS_TIED = ("gemma2",)


def _only_rounded(copy: StoredTensor, own: StoredTensor) -> bool:
    """Tells whether each row differs from the base's by no more than rounding can explain.

    The bound is that of a block with one large value, or else of bfloat16.
    """
    bits = byte_size((256,), own.dtype) / 32
    tolerance = 2 ** (2.25 - min(bits, 10))
    for theirs, ours in zip(copy.float_pieces(), own.float_pieces(), strict=True):
        # A block's scale is a float16, which cannot hold what an unused token's row may have.
        allowed = tolerance * np.linalg.norm(theirs, axis=1) + 1e-4
        if not (np.linalg.norm(theirs - ours, axis=1) <= allowed).all():
            return False
    return True


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return all(map(np.array_equal, first.float_pieces(), second.float_pieces()))


def _with_rows(tensor: StoredTensor, numbers: Array, values: Array) -> StoredTensor:
    def stream() -> Iterator[Array]:
        for rows, piece in zip(piece_rows(tensor.shape), tensor.float_pieces(), strict=True):
            result = np.array(piece)
            is_inside = (rows.start <= numbers) & (numbers < rows.stop)
            result[numbers[is_inside] - rows.start] = values[is_inside]
            yield result

    return StoredTensor.streamed(tensor.shape, DType.F32, stream)


def _decomposed(
    name: str, weight: StoredTensor, pair: Pair, magnitudes: Array
) -> tuple[StoredTensor, Halves]:
    """DoRA scales each output of weight + update to its magnitude, which scales both terms alike."""
    is_by_column = name == EMBEDDING

    @functools.cache
    def factors() -> Array:
        pieces = with_pairs(name, weight, [pair]).float_pieces()
        squares = [np.square(piece, dtype=np.float64).sum(axis=0 if is_by_column else 1) for piece in pieces]
        lengths = np.sqrt(np.sum(squares, axis=0) if is_by_column else np.concatenate(squares))
        return np.asarray(magnitudes.ravel() / lengths, np.float32)

    def stream() -> Iterator[Array]:
        for rows, piece in zip(piece_rows(weight.shape), weight.float_pieces(), strict=True):
            yield piece * (factors() if is_by_column else factors()[rows, None])

    b = StoredTensor(
        pair.b.shape, DType.F32, lambda: pair.b.floats() * factors().reshape(*magnitudes.shape, 1)
    )
    return StoredTensor.streamed(weight.shape, DType.F32, stream), (pair.a, b)


class WholeTensors:
    """Takes from a folder's tensors all that is not a pair."""

    def __init__(self, sources: Sources, base: ModelFile, config: Config) -> None:
        self._sources = sources
        self._base = base
        self._config = config
        size = Hyperparameters(base)
        self._links = list(counterpart_of(size).links(size))
        self._own = unstacked(size)
        self._is_tied = EMBEDDING in self._own and HEAD not in self._own
        self._changed: dict[str, StoredTensor] = {}
        for link in self._links:
            for ending in link.endings:
                self._take_copy(link, ending)
            self._take_tokens(link)

    def _is_saved(self, link: Link) -> bool:
        return link.sources[0].endswith(tuple(map(bare, self._config.get("modules_to_save") or ())))

    def _own_tensor(self, name: str) -> StoredTensor:
        if not self._base.tensors:
            raise self._config.error(f"it holds all of {name}, so give its base too: -m BASE --lora ADAPTER.")
        own = self._own.get(EMBEDDING if name == HEAD and self._is_tied else name)
        if own is None:
            raise self._config.error(f"it changes {name}, which {self._base.name} does not have.")
        return own

    def _current(self, name: str) -> StoredTensor:
        return self._changed.get(name) or self._own_tensor(name)

    def _take_copy(self, link: Link, ending: str) -> None:
        name = link.module + ending
        # Of a module that it trains, PEFT may save the original too.
        self._sources.take(link, ".original_module" + ending)
        copies = [self._sources.take(link, wrapper + ending) for wrapper in _WRAPPERS]
        copy = next(filter(None, copies), None)
        if copy is None:
            return
        own = self._own_tensor(name)
        has_tokens = name in (EMBEDDING, HEAD)
        if has_tokens and copy.shape[1:] == own.shape[1:] and copy.shape != own.shape:
            raise self._vocabulary_error(
                f"it has {copy.shape[0]:,} tokens, and the base has {own.shape[0]:,}"
            )
        if copy.shape != own.shape:
            raise self._config.error(f"its {name} has the shape {list(copy.shape)}, not {list(own.shape)}.")
        # PEFT saves these two whenever it adapts one of them, though they did not train.
        if not has_tokens or self._is_saved(link) or not _only_rounded(copy, own):
            self._changed[name] = copy

    def _take_tokens(self, link: Link) -> None:
        rows = self._sources.take(replace(link, layout=Layout()), ".token_adapter.trainable_tokens_delta")
        if rows is None:
            return
        name = f"{link.module}.weight"
        tensor = self._current(name)
        indices = self._config["trainable_token_indices"]
        if isinstance(indices, dict):
            own = (each for module, each in indices.items() if link.sources[0].endswith(bare(module)))
            indices = next(own, next(iter(indices.values())))  # a tied head has those of the embedding
        numbers = np.array(indices, int)
        if numbers.max() >= tensor.shape[0]:
            raise self._vocabulary_error(f"it trains token {numbers.max():,}, which the base does not have")
        if rows.shape != (len(numbers), tensor.shape[1]):
            raise self._config.error(f"its rows for {link.sources[0]} do not fit trainable_token_indices.")
        self._changed[name] = _with_rows(tensor, numbers, rows.floats())

    def _vocabulary_error(self, difference: str) -> Exception:
        return self._config.error(
            f"{difference}. Merge it with PEFT's merge_and_unload, save the model with its tokenizer, and "
            "give that folder as -m."
        )

    def require_same_tokens(self, folder: Path) -> None:
        """A new token may have taken a spare row, of which the base's tokenizer knows nothing."""
        if not self._changed.keys() & {EMBEDDING, HEAD} or not (folder / "tokenizer.json").exists():
            return
        tokens = self._base.get_list("tokenizer.ggml.tokens", str)
        for added in read_json(folder / "tokenizer.json").get("added_tokens", ()):
            if added["special"] and tokens[added["id"] : added["id"] + 1] != [added["content"]]:
                raise self._vocabulary_error(f"it adds the token {added['content']!r} to the base's")

    def _settle_head(self, halves: dict[str, Halves]) -> None:
        """Gives a tied model a head of its own if the two no longer change alike."""
        changed = self._changed
        embedding = next(link for link in self._links if f"{link.module}.weight" == EMBEDDING)
        if self._is_saved(embedding) and not self._config.get("ensure_weight_tying"):
            changed.setdefault(HEAD, self._own[EMBEDDING])
        if halves.keys() & {EMBEDDING, HEAD}:
            changed.setdefault(HEAD, self._current(EMBEDDING))
        elif HEAD in changed and _are_equal(changed[HEAD], self._current(EMBEDDING)):
            del changed[HEAD]
        if HEAD in changed and self._base.architecture in _ALWAYS_TIED:
            raise self._config.error(
                f"it makes the head differ from the embedding, which llama.cpp's {self._base.architecture} "
                "cannot run."
            )

    def finished(self, halves: dict[str, Halves], scale: float) -> dict[str, StoredTensor]:
        """Gives the tensors by their names in the base. With DoRA, it rescales the `halves` too."""
        if self._is_tied:
            self._settle_head(halves)
        for link in self._links:
            name = f"{link.module}.weight"
            rows_alone = replace(link, layout=Layout(link.layout.rows, link.layout.of))
            magnitudes = self._sources.take(rows_alone, ".lora_magnitude_vector") if name in halves else None
            if magnitudes:
                if magnitudes.shape != halves[name][1].shape[:-1]:
                    raise self._config.error(f"its magnitudes for {link.sources[0]} do not fit its pair.")
                pair = Pair(*halves[name], scale)
                self._changed[name], halves[name] = _decomposed(
                    name, self._current(name), pair, magnitudes.floats()
                )
        return with_parts(self._base, self._changed)
