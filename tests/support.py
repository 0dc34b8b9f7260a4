"""Helpers that several test folders share."""

import io
import itertools
import json
import os
import shlex
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest

from nbllm import NbllmError
from nbllm.backends.cuda.driver.discovery import find_cards
from nbllm.dtypes import to_float32
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.rounds import HISTORY_KEY

ROOT = Path(__file__).parent.parent
TINY, LIGHTHOUSE, HARBOUR = (ROOT / "data" / name for name in ("tiny.gguf", "lighthouse.txt", "harbour.txt"))
PAIRS, QUESTIONS = (ROOT / "data" / name for name in ("pairs.jsonl", "questions.jsonl"))
#: Model-written records in the shapes that people's data has.
SHAPES = ROOT / "tests" / "datasets" / "records"
NBLLM = [sys.executable, "-m", "nbllm_cli"]
#: With this folder on its PYTHONPATH, a process takes --matmul auto to mean float32 on the CPU.
EXACT_SITE = ROOT / "tests" / "backends" / "exact_site"
SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
#: Awkward on purpose: no dimension is a multiple of a vector.
SMALL = {"width": 24, "feed_forward": 37, "layers": 2, "heads": 4, "kv_heads": 2, "vocabulary": 261}


def public_data(name):
    folder = os.environ.get("NBLLM_TEST_DATA")
    if not folder:
        pytest.skip("NBLLM_TEST_DATA does not name the folder of public texts and vocabularies")
    return Path(folder) / name


def require_cards():
    try:
        return find_cards()
    except NbllmError as reason:
        if os.environ.get("NBLLM_TEST_NEEDS_GPU"):
            raise
        pytest.skip(f"no GPU and no NUMBA_ENABLE_CUDASIM=1: {reason}")


def weights_of(path):
    tensors = read_gguf(Path(path)).tensors
    return {name: np.array(to_float32(tensor.load(), tensor.dtype)) for name, tensor in tensors.items()}


def json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*contents):
    """A user and an assistant, in turn."""
    return [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]


def replies_of(sample):
    """The text of each run of tokens that trains."""
    runs = itertools.groupby(zip(sample.pieces, sample.trained, strict=True), lambda pair: pair[1])
    return ["".join(piece for piece, _ in run) for trained, run in runs if trained]


def changes(result, model):
    before = weights_of(model)
    return {name: after - before[name] for name, after in weights_of(result.output).items()}


def stored_bytes(path):
    tensors = read_gguf(Path(path)).tensors
    return {name: (tensor.dtype, tensor.load().tobytes()) for name, tensor in tensors.items()}


def holding_out_what_trains():
    """A tiny model can only learn by heart, so a test of right answers must ask what it was taught."""
    return mock.patch("nbllm.datasets.pack.splitting._without", lambda corpus, *_: corpus.sequences)


def metadata_of(path, *but):
    """All of a file's metadata but its history and some keys, which it must have."""
    metadata = dict(read_gguf(Path(path)).metadata)
    metadata.pop(HISTORY_KEY, None)
    for key in but:
        del metadata[key]
    return metadata


def size_without_history(path):
    """It is exact to within the padding of the file's header, and 33 bytes for the key."""
    return Path(path).stat().st_size - len(read_gguf(Path(path)).get(HISTORY_KEY, str).encode())


def tensor_bytes(path):
    return sum(tensor.nbytes for tensor in read_gguf(Path(path)).tensors.values())


def random_adapter(path, base, names, rank=3, alpha=5.0, spread=0.05):
    """Written with the gguf package alone, as another tool would write it."""
    random, writer = np.random.default_rng(rank), gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name in names:
        rows, columns = read_gguf(base).tensors[name].shape
        shapes = [(rows, rank), (columns, rank)] if "token_embd" in name else [(rank, columns), (rows, rank)]
        for half, shape in zip("ab", shapes, strict=True):
            writer.add_tensor(f"{name}.lora_{half}", random.normal(0, spread, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def legacy_imatrix(path, entries, calls=4):
    """In llama.cpp's format from before GGUF."""
    parts = [struct.pack("<i", len(entries))]
    for name, values in entries.items():
        header = struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, len(values))
        parts += [header, np.float32(values).tobytes()]
    path.write_bytes(b"".join(parts))
    return path


def edited(source, target, metadata=None, tensors=None):
    """A copy of a GGUF with some entries replaced, or removed where they are None."""
    model = read_gguf(source)
    typed = {
        key: value if value is None else gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))
        for key, value in (metadata or {}).items()
    }
    kept = [
        {key: value for key, value in entries.items() if value is not None}
        for entries in (model.metadata | typed, model.tensors | (tensors or {}))
    ]
    draft = Path(f"{target}.draft")
    write_gguf(replace(model, metadata=kept[0], tensors=kept[1]), draft)
    del model, kept  # the target may be the source, and Windows replaces no file that is mapped
    return draft.replace(target)


def relative_error(actual, expected):
    """It is never NaN, which `max` would pass over."""
    error = np.linalg.norm(actual - expected)
    with np.errstate(all="ignore"):
        share = error / np.linalg.norm(np.asarray(expected, np.float64)) if error else 0.0
    return np.inf if np.isnan(share) else share


def records_in(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def logged(path, key):
    return [line[key] for line in map(json.loads, path.read_text().splitlines()) if key in line]


def pasted(line):
    """The words that this system's shell makes of a command that nbllm has printed."""
    if sys.platform == "win32":
        return [word.strip('"') for word in shlex.split(line, posix=False)]
    return shlex.split(line)


def run(*command, **options):
    """A program's standard output."""
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def pdf_with_table(lines):
    """A line that is a list is a table's row, whose cells have only white space between them."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.3, 11.7))
    for number, line in enumerate(lines):
        for column, text in enumerate([line] if isinstance(line, str) else line):
            figure.text(0.08 + 0.17 * column, 0.96 - 0.016 * number, text, size=9)
    with mpl.rc_context({"pdf.use14corefonts": True}):
        figure.savefig(content := io.BytesIO(), format="pdf")
    return content.getvalue()
