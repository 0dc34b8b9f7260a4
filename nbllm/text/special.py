"""The tokens that are cut out of a text before it is encoded, as llama.cpp chooses them."""

import itertools

from gguf import TokenType

from nbllm.formats.model_file import ModelFile

#: A stretch of text, or a special token.
type Part = str | int

# These are control tokens, whatever type the file gives them.
_END_MARKERS = (
    "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> <end_of_turn> "
    "<end_of_utterance> </s> <eos> <turn|> <|tool_response> <EOT> _<EOT> [EOT] [EOS] "
    "<|return|> <|call|> <|calls|> <|flush|> <｜end▁of▁sentence｜>"
)
# So are these, unless the file names the token for their role under one of these keys.
_INFILL_MARKERS = {
    "fim_pre prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|>",
    "fim_suf suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|>",
    "fim_mid middle": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_ALWAYS_USER_DEFINED = {"<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"}
SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
#: In a model that is named after Phi-3, every special token but these swallows the white space after it.
PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")


def is_named_phi3(name: str) -> bool:
    return "phi-3" in name.lower() or "phi3" in name.lower()


def token_types(model: ModelFile, count: int) -> list[int]:
    if "tokenizer.ggml.token_type" not in model.metadata:
        return [TokenType.NORMAL] * count
    return model.get_list("tokenizer.ggml.token_type", int, length=count)


def _cut_at(parts: list[Part], token: str, number: int) -> list[Part]:
    cut: list[Part] = []
    for part in parts:
        if not isinstance(part, str):
            cut.append(part)
            continue
        first, *rest = part.split(token)
        cut.append(first)
        for piece in rest:
            cut += [number, piece]
    return cut


class SpecialTokens:
    def __init__(self, model: ModelFile, tokens: list[str]) -> None:
        # In Gemma 4, which this token tells, </s> is only HTML.
        plain = "</s>" if "<|tool_response>" in tokens else ""
        endings = set(_END_MARKERS.split())
        promoted = set(endings)
        for roles, markers in _INFILL_MARKERS.items():
            if not any(f"tokenizer.ggml.{role}_token_id" in model.metadata for role in roles.split()):
                promoted.update(markers.split())
        controls = {int(TokenType.CONTROL), int(TokenType.UNKNOWN)}
        user_defined = int(TokenType.USER_DEFINED)
        #: The text of each special token, by its id.
        self.spellings: dict[int, str] = {}
        #: The control tokens, which are recognized in a text only on request.
        self.control: set[int] = set()
        for number, (token, kind) in enumerate(zip(tokens, token_types(model, len(tokens)), strict=True)):
            is_control = (kind in controls or token in promoted) and token not in _ALWAYS_USER_DEFINED
            is_special = is_control or kind == user_defined or token in _ALWAYS_USER_DEFINED
            if is_special and token not in ("", plain):
                self.spellings[number] = token
                if is_control:
                    self.control.add(number)
        spelt = set(self.spellings.values())
        if spelt >= {"<|return|>", "<|call|>"} or spelt >= {"<|calls|>", "<|flush|>"}:
            endings.remove("<|end|>")  # in gpt-oss and Solar it only ends the reasoning
        self.end_markers = {at for at, token in self.spellings.items() if token in endings}
        is_phi3 = is_named_phi3(model.get("general.name", str, ""))
        self.swallowing = {at for at, token in self.spellings.items() if is_phi3 and token not in PHI3_PLAIN}
        # A vocabulary can have thousands of special tokens, but they begin in few ways.
        self._by_start: dict[str, list[tuple[int, int]]] = {}
        for number, token in self.spellings.items():
            self._by_start.setdefault(token[:4], []).append((-len(token.encode()), number))

    def cut(self, text: str, parse_control: bool) -> list[Part]:
        """Cuts a text at its special tokens, the longest first. Together the parts spell the text."""
        text.encode()  # half of a surrogate pair raises here, and not somewhere in a library
        parts: list[Part] = [text]
        possible = (each for start, group in self._by_start.items() if start in text for each in group)
        for _, number in sorted(possible):
            token = self.spellings[number]
            if (parse_control or number not in self.control) and token in text:
                parts = _cut_at(parts, token, number)
        return [part for part in parts if part != ""]

    def after_swallowing(self, parts: list[Part]) -> list[Part]:
        """Strips the white space after each token that swallows it. Some parts may become empty."""
        if not self.swallowing:
            return parts
        return [
            part.lstrip(" \t\n\r\v\f") if previous in self.swallowing and isinstance(part, str) else part
            for previous, part in itertools.pairwise(["", *parts])
        ]
