"""Makes the tokenizer metadata of a GGUF: from a Hugging Face folder, or for a new model."""

import json
import logging
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import gguf
import tokenizers
from gguf import TokenType

from nbllm.errors import NbllmError
from nbllm.formats.huggingface import GENERATION_FILE, TEMPLATE_FILE, read_json
from nbllm.text.bpe import BYTE_LETTERS, PRE_TOKENIZERS
from nbllm.text.special import PHI3_PLAIN, SUPPRESSED_KEY, is_named_phi3

log = logging.getLogger(__name__)

#: The token, its type and its SentencePiece score.
Entry = tuple[str, TokenType, float]
Entries = dict[int, Entry]

END_OF_TEXT = "<|endoftext|>"
#: llama.cpp's chat parser must see these in a reply, so its converter makes them no control tokens.
_GEMMA4_VISIBLE = {'<|"|>'} | {
    form.format(name) for name in ("channel", "tool_call", "tool_response") for form in ("<|{}>", "<{}|>")
}
# Tells the known pre-tokenizers apart, from each other and from others in use.
_PROBE = (
    "It's HE'LL we've 1  12345678 ３４ ½ x2 camelCaseWord (a+b)=`c`... /a/b/ éÉé"
    + "\n\n \n\t  é é 中文かな हिन्दी 🦙!\r\n  end  "
)


def _add_tokens(writer: gguf.GGUFWriter, entries: Entries, size: int, with_scores: bool) -> None:
    rows = [entries.get(number, (f"[PAD{number}]", TokenType.UNUSED, -1e4)) for number in range(size)]
    writer.add_token_list([token for token, _, _ in rows])
    writer.add_token_types([int(kind) for _, kind, _ in rows])
    if with_scores:
        writer.add_token_scores([float(score) for _, _, score in rows])


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _merges(description: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in description["model"]["merges"]]


def _identify_pre_tokenizer(path: Path, description: dict[str, Any]) -> str:
    try:
        theirs = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the library has no narrower type
        raise NbllmError(f"{path} is not a tokenizer that can be loaded ({error}).") from None
    if theirs.normalizer is not None and theirs.normalizer.normalize_str(_PROBE) != _PROBE:
        log.warning("%s normalizes text before splitting it. A GGUF does not, here or in llama.cpp.", path)

    def pieces(pre_tokenizer: Any) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(_PROBE)] if pre_tokenizer else []

    expected = pieces(theirs.pre_tokenizer)
    known = set(PRE_TOKENIZERS.values())
    families = set()
    for family in known:
        if expected in (pieces(family.build()), pieces(family.build(original=True))):
            families.add(family)
    alike = [name for name, family in PRE_TOKENIZERS.items() if family in families]
    if not alike:
        raise NbllmError(f"{path} splits text in an unknown way. Known: {', '.join(sorted(PRE_TOKENIZERS))}.")
    whole_words = bool(description["model"].get("ignore_merges"))
    return next((name for name in alike if PRE_TOKENIZERS[name].whole_words == whole_words), alike[0])


def _from_sentencepiece_model(path: Path) -> tuple[Entries, bool]:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise NbllmError(f"{path} is not a SentencePiece model.") from None
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        log.warning(
            "%s is not of the BPE kind. A GGUF merges as if it were, so some tokens will differ.", path
        )
    # GGUF numbers its token types as SentencePiece does.
    entries = {at: (piece.piece, TokenType(piece.type), piece.score) for at, piece in enumerate(model.pieces)}
    return entries, model.normalizer_spec.add_dummy_prefix


def _from_sentencepiece_json(description: dict[str, Any]) -> tuple[Entries, bool]:
    """transformers keeps no scores, but lists the merges from the best score down."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(_merges(description))))}
    entries = {}
    for token, number in description["model"]["vocab"].items():
        kind = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else TokenType.NORMAL
        entries[number] = (token, kind, -float(ranks.get(token, len(ranks))))
    steps = json.dumps([description.get("normalizer"), description.get("pre_tokenizer")])
    return entries, bool(re.search('"Prepend"|"prepend_scheme": "(first|always)"', steps))


def _added_tokens(folder: Path, description: dict[str, Any]) -> dict[int, dict[str, Any]]:
    config = _optional_json(folder / "tokenizer_config.json")
    listed = _optional_json(folder / "added_tokens.json")
    added = {number: {"content": token} for token, number in listed.items()}
    added |= {int(number): entry for number, entry in config.get("added_tokens_decoder", {}).items()}
    return added | {entry["id"]: entry for entry in description.get("added_tokens", [])}


def _added_entry(token: dict[str, Any], known: Entry | None) -> Entry:
    content = token["content"]
    _, kind, score = known or ("", TokenType.NORMAL, -1e3)
    if content in _GEMMA4_VISIBLE:
        return content, TokenType.USER_DEFINED, score
    # Models often forget to flag a marker as special, and llama.cpp's converter mends that too.
    if token.get("special") or re.fullmatch(r"<[|｜].*[|｜]>|<(pad|mask|unused\d+)>", content):
        return content, kind if kind is TokenType.UNKNOWN else TokenType.CONTROL, score
    return content.replace("▁", " "), TokenType.USER_DEFINED, score  # it is sought in the text as it is


def _mark_stripping(
    writer: gguf.GGUFWriter, folder: Path, added: Collection[dict[str, Any]], tokens: set[str]
) -> None:
    """Marks a model whose tokens swallow white space. GGUF has no flag, so llama.cpp goes by its name."""
    name = writer.kv_data[0]["general.name"]
    if not any(token.get("rstrip") or token.get("lstrip") for token in added) or is_named_phi3(name.value):
        return
    if tokens >= {*PHI3_PLAIN, "</s>"} and any(token.get("rstrip") for token in added):
        name.value += " (phi3)"
    else:
        log.warning(
            "%s has tokens that swallow white space. In a GGUF they do not, here or in llama.cpp.", folder
        )


def _special_tokens(folder: Path, description: dict[str, Any], size: int) -> gguf.SpecialVocab:
    """Reads the special tokens with the gguf package, from clean copies, as it fails on a BOM."""
    names = ("config.json", "tokenizer_config.json", "chat_template.json")
    texts = {name: json.dumps(read_json(folder / name)) for name in names if (folder / name).exists()}
    texts["tokenizer.json"] = json.dumps(description | {"model": {}})
    for template in (*folder.glob(TEMPLATE_FILE), *folder.glob("additional_chat_templates/*.jinja")):
        texts[str(template.relative_to(folder))] = template.read_text("utf-8-sig")
    with tempfile.TemporaryDirectory() as clean:
        for name, text in texts.items():
            Path(clean, name).parent.mkdir(exist_ok=True)
            Path(clean, name).write_text(text, "utf-8")
        return gguf.SpecialVocab(clean, n_vocab=size)


def import_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int, architecture: str) -> None:
    json_path = folder / "tokenizer.json"
    model_path = folder / "tokenizer.model"
    if not json_path.exists() and not model_path.exists():
        raise NbllmError(f"{folder} has neither tokenizer.json nor tokenizer.model.")
    description = _optional_json(json_path)
    kind = description["model"].get("type", "BPE") if description else None
    if kind != "BPE" and not model_path.exists():
        raise NbllmError(f"{json_path} is a {kind} tokenizer; nbllm knows BPE.")

    byte_level = kind == "BPE" and not description["model"].get("byte_fallback")
    if byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_identify_pre_tokenizer(json_path, description))
        writer.add_token_merges([" ".join(pair) for pair in _merges(description)])
        ids = description["model"]["vocab"]
        entries = {number: (token, TokenType.NORMAL, 0.0) for token, number in ids.items()}
    elif architecture == "gemma4" and kind == "BPE":
        entries, _ = _from_sentencepiece_json(description)
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(pair) for pair in _merges(description)])
        writer.add_add_space_prefix(False)
    else:
        if model_path.exists():
            entries, adds_space = _from_sentencepiece_model(model_path)
        else:
            entries, adds_space = _from_sentencepiece_json(description)
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(adds_space)
    added = _added_tokens(folder, description)
    entries |= {number: _added_entry(token, entries.get(number)) for number, token in added.items()}
    _mark_stripping(writer, folder, added.values(), {token for token, _, _ in entries.values()})
    if beyond := [entries[number] for number in entries if number >= size]:
        if any(entry[1] is TokenType.NORMAL for entry in beyond):
            raise NbllmError(
                f"{folder}: the tokenizer has {len(entries):,} tokens, and the model only {size:,}."
            )
        log.warning("%s: %d added tokens have no row in the model and are left out.", folder, len(beyond))
    _add_tokens(writer, entries, size, with_scores=not byte_level)

    special = _special_tokens(folder, description, size)
    if byte_level:
        special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)
    if architecture == "gemma4" and (folder / GENERATION_FILE).exists():  # as llama.cpp's converter has it
        listed = read_json(folder / GENERATION_FILE).get("suppress_tokens") or ()
        if suppressed := [int(number) for number in listed if 0 <= number < size]:
            writer.add_array(SUPPRESSED_KEY, suppressed)


def new_vocabulary(writer: gguf.GGUFWriter, size: int, text: str | None) -> None:
    """Writes a byte-level BPE, learnt from `text` if given, and padded with unused tokens to `size`."""
    tokens = [END_OF_TEXT, *BYTE_LETTERS.values()]
    merges = []
    if text is not None:
        learner = tokenizers.Tokenizer(tokenizers.models.BPE())
        learner.pre_tokenizer = PRE_TOKENIZERS["gpt-2"].build()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size - 1, initial_alphabet=tokens[1:], show_progress=False
        )
        learner.train_from_iterator(text.splitlines(keepends=True), trainer)
        merges = _merges(json.loads(learner.to_str()))
    merges = merges or [[BYTE_LETTERS[ord(" ")]] * 2]  # llama.cpp needs at least one
    tokens = list(dict.fromkeys([*tokens, *map("".join, merges)]))
    entries = {at: (token, TokenType.NORMAL, 0.0) for at, token in enumerate(tokens)}
    entries[0] = END_OF_TEXT, TokenType.CONTROL, 0.0
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    _add_tokens(writer, entries, size, with_scores=False)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
