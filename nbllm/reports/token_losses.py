"""A JSON Lines file with a line for each scored token, in the order of the text."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nbllm.evaluation.comparison import Paired
from nbllm.evaluation.texts import Texts
from nbllm.formats.output import atomic_write
from nbllm.inference.scoring import Scored

TOKEN_LOSSES_VERSION = 1


def write_token_losses(path: Path, texts: Texts, scored: Scored, pairs: Sequence[Paired]) -> None:
    spell = functools.cache(lambda token: texts.tokenizer.spell(token).decode(errors="backslashreplace"))
    places = texts.places
    tokens = texts.tokens
    owners = texts.files_at(texts.places)
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        for at in np.argsort(places, kind="stable"):
            name, start = texts.files[owners[at]]
            token = int(tokens[at])
            line = {"file": name, "position": int(places[at] - start), "token": token, "text": spell(token)}
            line |= {"loss": scored.losses[at], "top": bool(scored.hits[at])}
            if pairs:
                line["compared"] = [
                    {
                        "loss": each.scored.losses[at],
                        "change": each.scored.losses[at] - each.reference_losses[at],
                        "kl_divergence": each.divergences[at],
                    }
                    for each in pairs
                ]
            file.write(json.dumps(line | {"version": TOKEN_LOSSES_VERSION}) + "\n")
