"""Choice tasks that are cut from the sample text, and the files that hold them."""

import itertools
import random
import re
import struct

from tests.support import LIGHTHOUSE, json_lines


def tasks(count, choices=4, words=5):
    """Each has a beginning, endings of so many words, and the index of the one that the text has."""
    text, draw = re.findall(r"[A-Za-z]+", LIGHTHOUSE.read_text()), random.Random(0)
    while count:
        starts, right = draw.sample(range(8, len(text) - words), choices), draw.randrange(choices)
        endings = [" ".join(text[start : start + words]) for start in starts]
        if len(set(endings)) == choices:  # between equal endings, llama.cpp's rounding would decide
            count -= 1
            yield " ".join(text[starts[right] - 8 : starts[right]]), endings, right


def hellaswag(path, count):
    path.write_text(
        "".join(f"{line}\n" for x, endings, right in tasks(count) for line in (x, right, *endings))
    )
    return path


def winogrande(path, count):
    """llama.cpp drops a last row that has no newline, and takes one newline off."""
    rows = []
    for number, (before, endings, right) in enumerate(tasks(count, 2, 6)):
        (first, second), after = (x.split()[0] for x in endings), endings[right].partition(" ")[2]
        rows.append(f'{number},"{before} _ {after}, then.",{first},{second},{right + 1}\n')
    path.write_text("".join(rows) + "\n")
    return path


def as_json_lines(path, count):
    return json_lines(path, [{"question": q, "choices": x, "answer": a} for q, x, a in tasks(count, 3)])


def as_binary(path, count):
    def numbers(*values):
        return struct.pack(f"<{len(values)}i", *values)

    def string(text):
        return numbers(len(text.encode())) + text.encode()

    packed = [
        string(question)
        + numbers(3)
        + b"".join(map(string, endings))
        + numbers(*(at == right for at in range(3)), 0)
        for question, endings, right in tasks(count, 3)
    ]
    offsets = itertools.accumulate(map(len, packed[:-1]), initial=4 + 4 * count)
    path.write_bytes(numbers(count, *offsets) + b"".join(packed))
    return path
