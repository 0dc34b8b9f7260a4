"""Sizes and durations, as people write them."""

import re
from collections import Counter

LARGEST_SIZE = 2**60


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def format_largest(sizes: Counter[str]) -> str:
    return ", ".join(f"{format_bytes(size)} of {use}" for use, size in sizes.most_common(3))


def parse_size(text: str) -> int:
    """24G, 24GB and 24GiB all mean 24 · 2³⁰, as they do on a graphics card's box."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    size = float(match[1]) * 1024 ** " KMGT".index(match[2] or " ") if match else 0
    lacks_unit = text.replace(".", "").isdecimal() and size < 2**20
    if size < 1 or lacks_unit:
        raise ValueError(f"must be a size such as 24G or 512M, not {text!r}")
    if size > LARGEST_SIZE:
        raise ValueError(f"must be a size of at most {LARGEST_SIZE // 2**40}T, not {text!r}")
    return int(size)


def parse_duration(text: str) -> float | None:
    """Seconds, from the likes of 90s, 10min, 1.5h and 1h30m."""
    units = {
        "s(?:ec(?:ond)?s?)?": 1,
        "m(?:in(?:ute)?s?)?": 60,
        "h(?:(?:ou)?rs?)?": 3600,
        "d(?:ays?)?": 86_400,
    }
    terms = (rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in reversed(units))
    match = re.fullmatch("".join(terms), text.strip().lower())
    if not match or not any(match.groups()):
        return None
    return sum(
        float(count or 0) * size for count, size in zip(match.groups(), reversed(units.values()), strict=True)
    )
