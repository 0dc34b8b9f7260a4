"""Makes the tokenizer files of a transformers folder from a GGUF's metadata."""

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, processors

from nbllm.formats.huggingface import as_json
from nbllm.formats.model_file import ModelFile
from nbllm.text.bpe import BytePairEncoder, checked_merges
from nbllm.text.character_bpe import CharacterPairEncoder
from nbllm.text.special import token_types
from nbllm.text.tokenizer import Tokenizer

_TEMPLATE = "tokenizer.chat_template"


def _byte_level(model: ModelFile, ids: dict[str, int], encoder: BytePairEncoder) -> tokenizers.Tokenizer:
    theirs = tokenizers.Tokenizer(
        models.BPE(ids, checked_merges(model, ids), ignore_merges=encoder.family.whole_words)
    )
    theirs.pre_tokenizer, theirs.decoder = encoder.family.build(), decoders.ByteLevel()
    return theirs


def _by_characters(ids: dict[str, int], merges: list[tuple[str, str]], prefixes: int) -> tokenizers.Tokenizer:
    theirs = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    theirs.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * prefixes + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    theirs.decoder = decoders.Sequence([*steps, decoders.Strip(" ", prefixes)])
    return theirs


def _sentencepiece(
    model: ModelFile, ids: dict[str, int], ours: Tokenizer
) -> tuple[tokenizers.Tokenizer, bytes]:
    """The second result is tokenizer.model, which alone can hold the scores."""
    from nbllm.text.spm import empty_description, scores_of

    scores, kinds = scores_of(model, len(ours.tokens)), token_types(model, len(ours.tokens))
    description = empty_description(adds_space=bool(ours.encoder.prefix))
    for token, score, kind in zip(ours.tokens, scores, kinds, strict=True):
        description.pieces.add(piece=token, score=score, type=kind or TokenType.NORMAL)
    best_first = sorted(
        (token for token, at in ids.items() if kinds[at] == TokenType.NORMAL), key=lambda x: -scores[ids[x]]
    )
    halves = ((token[:at], token[at:]) for token in best_first for at in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    return _by_characters(ids, merges, len(ours.encoder.prefix)), description.SerializeToString()


def _templates(model: ModelFile) -> str | list[dict[str, str]] | None:
    names = [key[len(_TEMPLATE) + 1 :] for key in model.metadata if key.startswith(f"{_TEMPLATE}.")]
    default = model.get(_TEMPLATE, str, "") or None
    named = [{"name": name, "template": model.get(f"{_TEMPLATE}.{name}", str)} for name in names]
    return [*([{"name": "default", "template": default}] if default else []), *named] if named else default


def export_vocabulary(model: ModelFile) -> tuple[dict[str, bytes], dict[str, int | None]]:
    """The files by name, and the ids that config.json repeats."""
    ours, files = Tokenizer(model), {}
    ids = {token: number for number, token in enumerate(ours.tokens)}
    if isinstance(ours.encoder, BytePairEncoder):
        theirs = _byte_level(model, ids, ours.encoder)
    elif isinstance(ours.encoder, CharacterPairEncoder):
        theirs = _by_characters(ids, checked_merges(model, ids), 0)
    else:
        theirs, files["tokenizer.model"] = _sentencepiece(model, ids, ours)
    special = ours.special
    theirs.add_tokens(
        [
            AddedToken(
                token, special=at in special.control, rstrip=at in special.swallowing, normalized=False
            )
            for at, token in special.spellings.items()
        ]
    )
    added = {role: at for role, at in (("bos", ours.bos), ("eos", ours.eos)) if at is not None}
    if added:
        names = {role: ours.tokens[at] for role, at in added.items()}
        sequence = [names.get(role, role) for role in ("bos", "$A", "eos") if role in (*names, "$A")]
        theirs.post_processor = processors.TemplateProcessing(
            sequence, special_tokens=[(x, ids[x]) for x in names.values()]
        )
    files["tokenizer.json"] = theirs.to_str().encode()
    config: dict[str, object] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **ours.named_tokens,
        "chat_template": _templates(model),
    }
    config |= {f"add_{role}_token": role in added for role in ("bos", "eos")}
    files["tokenizer_config.json"] = as_json(
        {key: value for key, value in config.items() if value is not None}
    )
    roles = {"bos": "bos", "eos": "eos", "pad": "padding"}
    return files, {f"{name}_token_id": ours.named_id(role) for name, role in roles.items()}
