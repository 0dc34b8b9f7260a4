"""The tokenizer that a GGUF's metadata describes, giving the tokens that llama.cpp gives."""

from typing import Protocol

import numpy as np
from gguf import TokenType

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile

# llama.cpp treats these as control tokens, whatever type the file gives them.
_END_MARKERS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
}


class Encoder(Protocol):
    """Turns text that has no special tokens into ids."""

    adds_bos: bool
    default_bos: int
    default_eos: int

    def encode(self, texts: list[str]) -> list[Array]: ...

    def spell(self, token: str) -> bytes: ...


def _make_encoder(model: ModelFile, tokens: list[str]) -> Encoder:
    # Each library is imported only for the vocabularies that need it.
    match model.get("tokenizer.ggml.model", str):
        case "gpt2":
            from nbllm.text.bpe import BytePairEncoder

            return BytePairEncoder(model, tokens)
        case "llama":
            from nbllm.text.spm import SentencePieceEncoder

            return SentencePieceEncoder(model, tokens)
        case other:
            raise model.error(
                f"its tokenizer {other!r} is unknown. Known: gpt2 (byte-level BPE), llama (SentencePiece)."
            )


class Tokenizer:
    def __init__(self, model: ModelFile) -> None:
        self.tokens: list[str] = model.get_list("tokenizer.ggml.tokens", str)
        try:
            "".join(self.tokens).encode()
        except UnicodeError:
            raise model.error("its vocabulary has a token that is not valid UTF-8.") from None
        self._encoder = _make_encoder(model, self.tokens)
        #: The ids that go before and after a whole text, or None where the vocabulary adds none.
        self.bos = self._added_id(model, "bos", self._encoder.adds_bos, self._encoder.default_bos)
        self.eos = self._added_id(model, "eos", False, self._encoder.default_eos)

        kinds = [TokenType.NORMAL] * len(self.tokens)
        if "tokenizer.ggml.token_type" in model.metadata:
            kinds = model.get_list("tokenizer.ggml.token_type", int, length=len(self.tokens))
        controls = {int(TokenType.CONTROL), int(TokenType.UNKNOWN)}
        pairs = list(enumerate(zip(self.tokens, kinds, strict=True)))
        self._control = {
            number for number, (token, kind) in pairs if kind in controls or token in _END_MARKERS
        }
        user_defined = int(TokenType.USER_DEFINED)
        special = self._control | {number for number, (_, kind) in pairs if kind == user_defined}
        self._special = sorted(special, key=lambda number: (-len(self.tokens[number].encode()), number))

    def _added_id(self, model: ModelFile, role: str, added: bool, default: int) -> int | None:
        if not model.get(f"tokenizer.ggml.add_{role}_token", bool, added):
            return None
        number = model.get(f"tokenizer.ggml.{role}_token_id", int, default)
        if not 0 <= number < len(self.tokens):
            raise model.error(
                f"its {role.upper()} token {number} is not among its {len(self.tokens):,} tokens."
            )
        return number

    def _cut_out_special(self, text: str, parse_special: bool) -> list[str | int]:
        """Longest first. User-defined tokens always count, and control tokens on request."""
        parts: list[str | int] = [text]
        for number in self._special:
            token = self.tokens[number]
            if token and (parse_special or number not in self._control) and token in text:
                cut: list[str | int] = []
                for part in parts:
                    for piece in part.split(token) if isinstance(part, str) else [part]:
                        cut += [piece, number]
                    cut.pop()
                parts = cut
        return [part for part in parts if part != ""]

    def encode(self, text: str, parse_special: bool = False) -> Array:
        """The text's ids, with nothing added."""
        parts = self._cut_out_special(text, parse_special)
        plain = iter(self._encoder.encode([part for part in parts if isinstance(part, str)]))
        pieces = [next(plain) if isinstance(part, str) else np.array([part], np.int32) for part in parts]
        return np.concatenate([np.empty(0, np.int32), *pieces])

    def encode_document(self, text: str, parse_special: bool = False) -> Array:
        """With the BOS and EOS that the vocabulary asks for, unless the text is empty."""
        ids = self.encode(text, parse_special)
        before, after = (
            np.array([added] if added is not None and text else [], np.int32)
            for added in (self.bos, self.eos)
        )
        return np.concatenate([before, ids, after])

    def spell(self, number: int) -> bytes:
        return self._encoder.spell(self.tokens[number])
