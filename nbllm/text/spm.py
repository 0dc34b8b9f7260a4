"""SentencePiece BPE with byte fallback, as in Llama 2 and Mistral, run by the sentencepiece library."""

import numpy as np
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile
from nbllm.text.bpe import spell_piece

_Piece = ModelProto.SentencePiece


def scores_of(model: ModelFile, count: int) -> list[float]:
    if "tokenizer.ggml.scores" not in model.metadata:
        return [0.0] * count
    return model.get_list("tokenizer.ggml.scores", float, int, length=count)


def empty_description(adds_space: bool) -> ModelProto:
    description = ModelProto()
    description.trainer_spec.model_type = TrainerSpec.BPE
    description.trainer_spec.byte_fallback = True
    description.normalizer_spec.add_dummy_prefix = adds_space
    description.normalizer_spec.remove_extra_whitespaces = False
    return description


class SentencePieceEncoder:
    default_bos, default_eos, adds_bos = 1, 2, True
    spell = staticmethod(spell_piece)

    def __init__(self, model: ModelFile, tokens: list[str]) -> None:
        self._model = model
        self.prefix = " " if model.get("tokenizer.ggml.add_space_prefix", bool, True) else ""
        scores, ids = scores_of(model, len(tokens)), dict(zip(tokens, range(len(tokens)), strict=True))
        description = empty_description(adds_space=False)
        # The library insists on one unknown piece and all 256 bytes, so it gets a numbering of its own.
        description.pieces.add(piece=" unknown", type=_Piece.UNKNOWN)
        our_ids = [-1]
        for byte in range(256):
            description.pieces.add(piece=f"<0x{byte:02X}>", type=_Piece.BYTE)
            our_ids.append(ids.pop(f"<0x{byte:02X}>", -1))
        for token, number in ids.items():
            if token and "\0" not in token and " " not in token:  # no merge can form any other
                description.pieces.add(piece=token, score=scores[number])
                our_ids.append(number)
        self._our_ids = np.array(our_ids, np.int32)
        try:
            self._processor = SentencePieceProcessor(model_proto=description.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise model.error(f"its vocabulary is not a valid SentencePiece one ({error}).") from None

    def encode(self, texts: list[str]) -> list[Array]:
        encoded = [self._our_ids[self._processor.encode(text)] for text in texts]
        if any((ids < 0).any() for ids in encoded):
            raise self._model.error(
                "the text has a character for which its vocabulary has no token or bytes."
            )
        return encoded
