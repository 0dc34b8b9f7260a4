"""Seeded damage: to a file's bytes, and to what it says, with its checksums kept true."""

import json
import math
import struct
from dataclasses import replace

import gguf
import numpy as np

from nbllm.dtypes import DType, byte_size, view_as
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.snapshot import write_snapshot
from nbllm.formats.stored_tensor import StoredTensor

NUMBERS = [
    0,
    1,
    2,
    3,
    7,
    31,
    64,
    255,
    261,
    4096,
    2**16,
    2**24,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**40,
    2**63 - 1,
    -1,
]
FLOATS = [0.0, -1.0, 0.5, 1e-38, 1e-9, 1e9, 3e38, math.inf, math.nan]
TEXTS = ["", " ", "x", "yarn", "llama", "gpt2", "<s>", "\0", "a b", "{{", "é" * 300, "assistant", "_"]
MARKS = [
    b'"',
    b",",
    b"\n",
    b"\r",
    b"{",
    b"]",
    b"\\",
    b"\0",
    b"\xff",
    b"[" * 5000,
    b"9" * 5000,
    b"\\ud800",
    b"null",
]


def damaged_bytes(random, whole, within=None):
    """`within` is the length of the header, where most of the damage goes."""
    data = bytearray(whole)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        at = random.randrange(min(len(data), within if within and random.random() < 0.9 else len(data)) + 1)
        match random.randrange(7):
            case 0 | 1:
                data[at : at + 1] = [random.choice([0, 1, 2, 8, 9, 127, 255, random.randrange(256)])]
            case 2 | 3:
                size = random.choice([4, 8])
                data[at : at + size] = struct.pack("<q", random.choice(NUMBERS))[:size]
            case 4:
                data[at:at] = random.choice([*MARKS, data[at : at + random.randrange(200)]])
            case 5:
                del data[at : at + random.choice([1, 4, 30])]
            case 6:
                del data[at:]
    return bytes(data)


def _like(random, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice([*NUMBERS, *[value - 1, value + 1, value * 2, value // 2] * 4])
    return random.choice(FLOATS if isinstance(value, float) else TEXTS)


def damaged_value(random, value):
    """Changes, drops or repeats one part of a JSON value."""
    if isinstance(value, list | dict) and value and random.random() < 0.9:
        copy, key = (
            type(value)(value),
            random.choice(list(value) if isinstance(value, dict) else range(len(value))),
        )
        if (choice := random.random()) < 0.1:
            del copy[key]
        elif choice < 0.15 and isinstance(copy, list):
            copy.append(copy[key])
        else:
            copy[key] = damaged_value(random, copy[key])
        return copy
    if isinstance(value, int | float | str) and random.random() < 0.8:
        return _like(random, value)
    return random.choice(
        [None, [], {}, [[]], [1, 2], True, *(random.choice(x) for x in (NUMBERS, FLOATS, TEXTS))]
    )


def _typed(value):
    kinds = gguf.GGUFValueType
    by_type = {bool: kinds.BOOL, int: kinds.INT64, float: kinds.FLOAT32, str: kinds.STRING}
    first = (value or [0])[0] if isinstance(value, list) else value
    if type(first) not in by_type or (isinstance(value, list) and {type(x) for x in value} - {type(first)}):
        return None
    if isinstance(value, list):
        return gguf.GGUFValue(value, kinds.ARRAY, by_type[type(first)])
    return gguf.GGUFValue(value, by_type[type(first)])


def _damaged_tensors(random, tensors):
    tensors, name = dict(tensors), random.choice(list(tensors))
    shape, dtype = list(tensors[name].shape), tensors.pop(name).dtype
    match random.randrange(6):
        case 0:
            return tensors
        case 1:
            name = name.replace("0", random.choice(["1", "9", "99999999999"])).replace("weight", "bias")
        case 2:
            shape = random.choice([shape[::-1], shape[1:] or [1], [1, *shape], [2, *shape]])
        case 3 | 4:
            at = random.randrange(len(shape))
            shape[at] = max(
                1, random.choice([1, shape[at] - 1, shape[at] + 1, shape[at] * 2, shape[at] // 2])
            )
        case 5:
            dtype = random.choice([x for x in DType if shape[-1] % gguf.GGML_QUANT_SIZES[x][0] == 0])
    filled = np.full(byte_size(tuple(shape), dtype), random.choice([0, 0x11, 0x3C]), np.uint8)
    return tensors | {name: StoredTensor(tuple(shape), dtype, lambda: view_as(filled, tuple(shape), dtype))}


def damage_gguf(random, source, target):
    model = read_gguf(source)
    if random.random() < 0.3:
        header = source.stat().st_size - sum(tensor.nbytes for tensor in model.tensors.values())
        target.write_bytes(damaged_bytes(random, source.read_bytes(), header))
    elif random.random() < 0.3:
        write_gguf(replace(model, tensors=_damaged_tensors(random, model.tensors)), target)
    else:
        metadata = dict(model.metadata)
        for key in random.sample(
            sorted(metadata.keys() - {"general.architecture"}), random.choice([1, 1, 2])
        ):
            if value := _typed(damaged_value(random, metadata.pop(key).value)):
                metadata[key] = value
        write_gguf(replace(model, metadata=metadata), target)


def damage_snapshot(random, source, target, kind):
    if random.random() < 0.25:
        return damage_gguf(random, source, target)
    file = read_gguf(source)
    description, tensors = (
        json.loads(file.get(f"nbllm.{kind}.description", str)),
        dict([*file.tensors.items()][:-1]),
    )
    if random.random() < 0.2:
        return write_snapshot(target, _damaged_tensors(random, tensors), description, kind)
    return write_snapshot(target, tensors, damaged_value(random, description), kind)
