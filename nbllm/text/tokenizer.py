"""The tokenizer that a GGUF's metadata describes, giving the tokens that llama.cpp gives."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile
from nbllm.text.special import SUPPRESSED_KEY, Part, SpecialTokens

#: The characters that an encoder gets at once. That bounds its memory, and the wait for a signal.
_CALL_CHARACTERS = 2**19


def _in_calls(texts: Iterable[str]) -> Iterator[list[str]]:
    call = list[str]()
    size = 0
    for text in texts:
        if call and size + len(text) > _CALL_CHARACTERS:
            yield call
            call = []
            size = 0
        call.append(text)
        size += len(text)
    yield call


def _joined(pieces: Sequence[Array]) -> Array:
    return np.concatenate([np.empty(0, np.int32), *pieces])


def shared_start(a: Sequence[object], b: Sequence[object]) -> int:
    """Returns the length of the common prefix of two sequences."""
    for at, (ours, theirs) in enumerate(zip(a, b, strict=False)):
        if ours != theirs:
            return at
    return min(len(a), len(b))


def common_prefix(sequences: Sequence[list[int]]) -> list[int]:
    """Gives what all of them begin with. The first and the last in sorted order share the least."""
    first = min(sequences)
    return first[: shared_start(first, max(sequences))]


class Encoder(Protocol):
    """Turns text that has no special tokens into ids."""

    adds_bos: bool
    default_bos: int
    default_eos: int
    #: The text that goes before each stretch between special tokens.
    prefix: str

    def encode(self, texts: list[str]) -> list[Array]: ...

    def spell(self, token: str) -> bytes: ...


def _make_encoder(model: ModelFile, tokens: list[str]) -> Encoder:
    # Each library is imported only for the vocabularies that need it.
    match model.get("tokenizer.ggml.model", str):
        case "gpt2":
            from nbllm.text.bpe import BytePairEncoder

            return BytePairEncoder(model, tokens)
        case "llama":
            from nbllm.text.bpe import SentencePieceEncoder

            return SentencePieceEncoder(model, tokens)
        case "gemma4":
            from nbllm.text.bpe import CharacterPairEncoder

            return CharacterPairEncoder(model, tokens)
        case other:
            known = "gpt2 (byte-level BPE), llama (SentencePiece), gemma4"
            raise model.error(f"its tokenizer {other!r} is unknown. Known: {known}.")


class Tokenizer:
    def __init__(self, model: ModelFile) -> None:
        self.tokens: list[str] = model.get_list("tokenizer.ggml.tokens", str)
        try:
            "".join(self.tokens).encode()
        except UnicodeError:
            raise model.error("its vocabulary has a token that is not valid UTF-8.") from None
        self._model = model
        self.encoder = _make_encoder(model, self.tokens)
        #: The ids that go before and after a whole text, or None where the vocabulary adds none.
        self.bos = self._added_id("bos", self.encoder.adds_bos)
        self.eos = self._added_id("eos", False)
        self.special = SpecialTokens(model, self.tokens)

    def named_id(self, role: str) -> int | None:
        defaults = {"bos": self.encoder.default_bos, "eos": self.encoder.default_eos}
        number = self._model.get(f"tokenizer.ggml.{role}_token_id", int, defaults.get(role, -1))
        return number if 0 <= number < len(self.tokens) else None

    def _required_id(self, role: str) -> int:
        number = self.named_id(role)
        if number is None:
            given = self._model.get(f"tokenizer.ggml.{role}_token_id", int, -1)
            raise self._model.error(
                f"its {role.upper()} token {given} is not among its {len(self.tokens):,} tokens."
            )
        return number

    def _added_id(self, role: str, added: bool) -> int | None:
        is_added = self._model.get(f"tokenizer.ggml.add_{role}_token", bool, added)
        # Some Gemma 4 files say that they add no BOS. The model needs it, so llama.cpp overrules them.
        if role == "bos" and self._model.get("tokenizer.ggml.model", str) == "gemma4":
            is_added = True
        return self._required_id(role) if is_added else None

    def require_eos(self) -> int:
        return self._required_id("eos")

    @functools.cached_property
    def longest_token(self) -> int:
        """The most characters that one token can stand for."""
        return max(map(len, self.tokens))

    @functools.cached_property
    def end_ids(self) -> set[int]:
        """The tokens with which a model ends its text or its turn."""
        named = map(self.named_id, ("eos", "eot", "eom"))
        return self.special.end_markers | {number for number in named if number is not None}

    @functools.cached_property
    def suppressed_ids(self) -> set[int]:
        """The tokens that are never sampled, such as Gemma 4's for images. Scores still count them."""
        listed = self._model.get_list(SUPPRESSED_KEY, int) if SUPPRESSED_KEY in self._model.metadata else []
        return {number for number in listed if 0 <= number < len(self.tokens)}

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens under the names by which a chat template knows them."""
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {name: self.named_id(role) for name, role in roles.items()}
        return {f"{name}_token": self.tokens[number] for name, number in ids.items() if number is not None}

    def _encode_parts(self, parts: Sequence[Part], bare: Collection[int] = ()) -> list[Array]:
        """Encodes parts, with the vocabulary's prefix before each text but those at the indices `bare`."""
        texts = []
        for at, part in enumerate(parts):
            if isinstance(part, str):
                texts.append(self.encoder.prefix + part if part and at not in bare else part)
        plain = itertools.chain.from_iterable(map(self.encoder.encode, _in_calls(texts)))
        return [next(plain) if isinstance(part, str) else np.array([part], np.int32) for part in parts]

    def _parts(self, text: str, parse_special: bool) -> list[Part]:
        return self.special.after_swallowing(self.special.cut(text, parse_special))

    def encode(self, text: str, parse_special: bool = False) -> Array:
        """Encodes a text, with no BOS or EOS added."""
        return _joined(self._encode_parts(self._parts(text, parse_special)))

    def encode_many(self, texts: Sequence[str], parse_special: bool) -> list[list[int]]:
        """Encodes several texts, working out each stretch between special tokens only once."""
        parts = [self._parts(text, parse_special) for text in texts]
        stretches = list(dict.fromkeys(x for each in parts for x in each if isinstance(x, str)))
        known = {x: ids.tolist() for x, ids in zip(stretches, self._encode_parts(stretches), strict=True)}
        encoded = []
        for each in parts:
            ids: list[int] = []
            for part in each:
                ids += known[part] if isinstance(part, str) else [part]
            encoded.append(ids)
        return encoded

    def encode_continuations(self, texts: Sequence[str], parse_special: bool) -> list[Array]:
        """Encodes each text as if it came after the end of a word."""
        parts = [self._parts(text, parse_special) for text in texts]
        starts = [0, *itertools.accumulate(map(len, parts))]
        encoded = self._encode_parts([part for each in parts for part in each], bare=set(starts))
        return [_joined(encoded[start:stop]) for start, stop in itertools.pairwise(starts)]

    def end_of_first_marker(self, text: str) -> int | None:
        """Returns the offset just past a text's first control token."""
        offset = 0
        for part in self.special.cut(text, parse_control=True):
            offset += len(part if isinstance(part, str) else self.tokens[part])
            if part in self.special.control:
                return offset
        return None

    def spell(self, number: int) -> bytes:
        token = self.tokens[number]  # a special token is stored as it is written, with no mapping of bytes
        return token.encode() if number in self.special.spellings else self.encoder.spell(token)

    def spell_text(self, number: int) -> bytes:
        """Returns the bytes that a token adds to a text, which for a control token are none."""
        return b"" if number in self.special.control else self.spell(number)

    def decode(self, numbers: Iterable[int], with_markers: bool = False) -> str:
        """Decodes ids to text. Control tokens are kept only `with_markers`."""
        spell = self.spell if with_markers else self.spell_text
        return b"".join(map(spell, numbers)).decode(errors="replace")
