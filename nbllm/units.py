"""Sizes in bytes, as people write them."""

import re
from collections import Counter


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def format_largest(sizes: Counter[str]) -> str:
    return ", ".join(f"{format_bytes(size)} of {use}" for use, size in sizes.most_common(3))


def parse_bytes(text: str) -> int | None:
    """24G, 24GB and 24GiB all mean 24 · 2³⁰, as they do on a graphics card's box."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else None
