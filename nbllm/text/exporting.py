"""Makes the tokenizer files of a transformers folder from a GGUF's metadata."""

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, processors

from nbllm.formats.chat_format import TEMPLATE_KEY
from nbllm.formats.huggingface import GENERATION_FILE, as_json
from nbllm.formats.model_file import ModelFile
from nbllm.text.bpe import (
    BytePairEncoder,
    CharacterPairEncoder,
    byte_level_tokenizer,
    checked_merges,
    empty_description,
    scores_of,
)
from nbllm.text.special import token_types
from nbllm.text.tokenizer import Tokenizer


def _by_characters(ids: dict[str, int], merges: list[tuple[str, str]], prefixes: int) -> tokenizers.Tokenizer:
    theirs = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prepending = [normalizers.Prepend("▁")] * prefixes
    theirs.normalizer = normalizers.Sequence([*prepending, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    theirs.decoder = decoders.Sequence([*steps, decoders.Strip(" ", prefixes)])
    return theirs


def _sentencepiece(
    model: ModelFile, ids: dict[str, int], ours: Tokenizer
) -> tuple[tokenizers.Tokenizer, bytes]:
    """Returns the tokenizer, and the bytes of tokenizer.model, which alone can hold the scores."""
    scores = scores_of(model, len(ours.tokens))
    kinds = token_types(model, len(ours.tokens))
    description = empty_description(adds_space=bool(ours.encoder.prefix))
    for token, score, kind in zip(ours.tokens, scores, kinds, strict=True):
        description.pieces.add(piece=token, score=score, type=kind or TokenType.NORMAL)
    normal = [token for token, at in ids.items() if kinds[at] == TokenType.NORMAL]
    best_first = sorted(normal, key=lambda token: -scores[ids[token]])
    halves = ((token[:at], token[at:]) for token in best_first for at in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    return _by_characters(ids, merges, len(ours.encoder.prefix)), description.SerializeToString()


def _templates(model: ModelFile) -> str | list[dict[str, str]] | None:
    names = [key[len(TEMPLATE_KEY) + 1 :] for key in model.metadata if key.startswith(f"{TEMPLATE_KEY}.")]
    default = model.get(TEMPLATE_KEY, str, "") or None
    named = [{"name": name, "template": model.get(f"{TEMPLATE_KEY}.{name}", str)} for name in names]
    if not named:
        return default
    if default:
        named.insert(0, {"name": "default", "template": default})
    return named


def export_vocabulary(model: ModelFile) -> tuple[dict[str, bytes], dict[str, int | None]]:
    """Returns the tokenizer's files by name, and the token ids that config.json repeats."""
    ours = Tokenizer(model)
    files = {}
    ids = {token: number for number, token in enumerate(ours.tokens)}
    if isinstance(ours.encoder, BytePairEncoder):
        theirs = byte_level_tokenizer(model, ids, ours.encoder.family)
        theirs.decoder = decoders.ByteLevel()
    elif isinstance(ours.encoder, CharacterPairEncoder):
        theirs = _by_characters(ids, checked_merges(model, ids), 0)
    else:
        theirs, files["tokenizer.model"] = _sentencepiece(model, ids, ours)
    control = ours.special.control
    swallowing = ours.special.swallowing
    special_tokens = [
        AddedToken(token, special=at in control, rstrip=at in swallowing, normalized=False)
        for at, token in ours.special.spellings.items()
    ]
    theirs.add_tokens(special_tokens)
    added = {role: at for role, at in (("bos", ours.bos), ("eos", ours.eos)) if at is not None}
    if added:
        names = {role: ours.tokens[at] for role, at in added.items()}
        sequence = [names.get(role, role) for role in ("bos", "$A", "eos") if role in (*names, "$A")]
        framing = [(name, ids[name]) for name in names.values()]
        theirs.post_processor = processors.TemplateProcessing(sequence, special_tokens=framing)
    files["tokenizer.json"] = theirs.to_str().encode()
    config: dict[str, object] = {"tokenizer_class": "PreTrainedTokenizerFast", **ours.named_tokens}
    if templates := _templates(model):
        config["chat_template"] = templates
    config |= {f"add_{role}_token": role in added for role in ("bos", "eos")}
    files["tokenizer_config.json"] = as_json(config)
    roles = {"bos": "bos", "eos": "eos", "pad": "padding"}
    token_ids = {f"{name}_token_id": ours.named_id(role) for name, role in roles.items()}
    # transformers stops only at these, and llama.cpp at every end marker.
    end_ids = sorted(ours.end_ids, key=lambda number: (number != token_ids["eos_token_id"], number))
    suppressed = {"suppress_tokens": sorted(ours.suppressed_ids)} if ours.suppressed_ids else {}
    files[GENERATION_FILE] = as_json(token_ids | {"eos_token_id": end_ids or None} | suppressed)
    return files, token_ids
