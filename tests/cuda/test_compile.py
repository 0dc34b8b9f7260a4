"""The kernels as a card would get them. This needs the cuda extra and no card."""

import importlib.metadata
import re
import tempfile
from pathlib import Path

import pytest

from nbllm import NbllmError
from nbllm.backends.cpu.backend import KERNELS as CPU_KERNELS
from nbllm.backends.cuda.arguments import VIEW
from nbllm.backends.cuda.backend import KERNELS as CUDA_KERNELS
from nbllm.backends.cuda.compiler import assemble, kernel
from nbllm.backends.cuda.gemm.product import FORMS, form_name
from nbllm.backends.cuda.toolkit import COMPILED
from nbllm.graph import fused
from tests.support import run

needs_compiler = pytest.mark.skipif(not COMPILED, reason="needs the cuda extra, outside the simulator")
#: Turing, Ampere, Hopper and Blackwell. The other cards of those families run with -m other_processors.
CAPABILITIES = [(7, 5), (8, 0), (9, 0), (12, 0)]
CAPABILITIES += [
    pytest.param(each, marks=pytest.mark.other_processors)
    for each in [(8, 6), (8, 9), (10, 0), (10, 3), (12, 1)]
]


def instructions_of(binary):
    """Lists the instructions as opcodes and operands, and the place of each label among them."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    program = next(file.locate() for file in files if file.stem == "nvdisasm" and file.parent.name == "bin")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(binary)
        listing = run(program, "-c", path)
    instructions = []
    labels = {}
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


def test_every_op_with_a_cpu_kernel_has_a_cuda_one_for_the_same_types():
    cpu, cuda = (
        {op: each.weight for op, each in table.implementations.items() if op.__module__ != fused.__name__}
        for table in (CPU_KERNELS, CUDA_KERNELS)
    )
    assert cuda == cpu


@needs_compiler
@pytest.mark.parametrize("capability", CAPABILITIES, ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("name", kernel.by_name)
def test_a_kernel_assembles_with_no_float64_and_no_spills(name, capability):
    if not kernel.by_name[name].runs_on(capability):
        pytest.skip("such a card lacks its instructions")
    ptx = kernel.by_name[name].ptx()
    assert ".f64" not in ptx
    binary, log = assemble(ptx, capability, "-verbose", "-Xptxas=-v", "-no-cache")
    assert binary.startswith(b"\x7fELF")
    assert name.encode() in binary
    # A stack frame would mean that an array meant for registers is in memory.
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}
    assert "Potential Performance Loss" not in log


@needs_compiler
@pytest.mark.parametrize("name", kernel.by_name)
def test_a_kernel_takes_the_parameters_that_the_driver_packs(name):
    expected = []
    for kind in kernel.by_name[name].signature:
        scalars = {"int64": ["u64"], "int32": ["u32"], "float32": ["f32"], "bool": ["u8"]}
        scalars[VIEW.name] = ["u64"] + ["u32"] * 4
        expected += scalars.get(kind.name) or ["u64"] * (5 + 2 * kind.ndim)
    assert re.findall(r"\.param \.(\w+) \w+", kernel.by_name[name].ptx()) == expected


@needs_compiler
@pytest.mark.parametrize(
    "name", [name for name in kernel.by_name if re.match("(matmul|attention)(?!.*delta)", name)]
)
def test_the_tiled_kernels_use_vector_loads(name):
    assert "ld.global.v4.f32" in kernel.by_name[name].ptx()
    assert "ld.shared.v4.f32" in kernel.by_name[name].ptx()


#: The instructions for sm_90 in the main loops of the stand-alone kernels that these were ported from. Those
#: take only whole tiles of one layout, with no addend, prefix or cap. A GEMM has one for each form.
GEMM_LOOPS = {
    "mma_256x128": (125, 127, 125),
    "mma_128x128": (241, 243, 244),
    "mma_64x128": (158, 159, 165),
    "mma_64x64": (106, 106, 112),
    "wgmma_128x256": (60, 60, 60),
    **dict.fromkeys(["wgmma_128x128", "wgmma_64x128", "wgmma_64x64"], (59, 59, 59)),
}
LOOPS = {
    **{
        tile + form_name(x): [size]
        for tile in GEMM_LOOPS
        for x, size in zip(FORMS, GEMM_LOOPS[tile], strict=True)
    },
    "flash_forward_64": [499],
    "flash_backward_queries_64": [250],
    "flash_backward_keys_64": [597],
    "flash_forward_128": [684],
    "flash_backward_queries_128": [332],
    "flash_backward_keys_128": [953],
    "lora_project": [76],
    "lora_gradients": [90],
    "matvec_q4_k_4x2": [503],
    "matvec_q4_k_8x2": [928],
    "matvec_q4_k_8x8": [928],
    "cross_entropy_f16": [243, 286],
}


@needs_compiler
@pytest.mark.parametrize("name", LOOPS)
def test_a_main_loop_is_hardly_longer_than_the_one_that_was_measured(name):
    opcode = {"wgmma": "HGMMA", "matvec": "FFMA", "cross": "MUFU.EX2"}.get(name.partition("_")[0], "HMMA")
    lengths = sorted(main_loops(kernel.by_name[name].binary((9, 0)), opcode))
    assert all(lengths[at] <= 1.1 * size for at, size in enumerate(LOOPS[name]))


@needs_compiler
@pytest.mark.parametrize("name", [name for name in kernel.by_name if re.match("matvec|decode_att", name)])
def test_generations_kernels_index_no_tuple_by_branching(name):
    """Indexing by branches takes hundreds of labels, and makes generation much slower."""
    _, labels = instructions_of(kernel.by_name[name].binary((9, 0)))
    assert len(labels) < 150


@needs_compiler
def test_a_card_that_the_assembler_does_not_know_is_a_clear_error():
    with pytest.raises(NbllmError, match=r"could not compile zero .*-ngl 0"):
        kernel.by_name["zero"].binary((99, 9))
