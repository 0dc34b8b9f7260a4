"""Finds the loops in a kernel's machine code, with NVIDIA's disassembler."""

import importlib.metadata
import re
import tempfile
from pathlib import Path

from tests.support import run


def instructions_of(binary):
    """Each as its opcode and operands, and the place of each label among them."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    program = next(file.locate() for file in files if file.stem == "nvdisasm" and file.parent.name == "bin")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(binary)
        listing = run(program, "-c", path)
    instructions, labels = [], {}
    for label, instruction in re.findall(
        r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) ?;", listing, re.M
    ):
        if label:
            labels[label] = len(instructions)
        elif instruction != "NOP":
            instructions.append(instruction)
    return instructions, labels


def main_loops(binary, opcode):
    """The lengths of the innermost loops that have that opcode, in their order."""
    instructions, labels = instructions_of(binary)
    jumps = ((at, re.match(r"BRA.*`\((\.L\w+)\)", each)) for at, each in enumerate(instructions))
    loops = [range(labels[jump[1]], at + 1) for at, jump in jumps if jump and labels[jump[1]] <= at]
    loops = [loop for loop in loops if any(instructions[at].startswith(opcode) for at in loop)]
    inner = [x for x in loops if not any(x != y and x.start <= y.start and y.stop <= x.stop for y in loops)]
    return [len(loop) for loop in inner]
