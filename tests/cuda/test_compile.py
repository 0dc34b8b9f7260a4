"""The kernels as a card would get them. This needs the cuda extra and no card."""

import re

import pytest

from nbllm import NbllmError
from nbllm.backends.cpu.backend import KERNELS as CPU_KERNELS
from nbllm.backends.cuda.backend import KERNELS as CUDA_KERNELS
from nbllm.backends.cuda.compiler import NEWEST_PTX, assemble, kernel
from nbllm.backends.cuda.toolkit import COMPILED

needs_compiler = pytest.mark.skipif(not COMPILED, reason="needs the cuda extra, outside the simulator")
#: Turing, Ampere, Hopper and Blackwell. The other cards of those families run with -m other_processors.
CAPABILITIES = [(7, 5), (8, 0), (9, 0), (12, 0)]
CAPABILITIES += [
    pytest.param(each, marks=pytest.mark.other_processors)
    for each in [(8, 6), (8, 9), (10, 0), (10, 3), (12, 1)]
]


def ptx_of(name, capability):
    return kernel.by_name[name].ptx(capability)


def test_every_op_with_a_cpu_kernel_has_a_cuda_one_for_the_same_types():
    cpu, cuda = (
        {op: each.weight for op, each in table.implementations.items()}
        for table in (CPU_KERNELS, CUDA_KERNELS)
    )
    assert cuda == cpu


@needs_compiler
@pytest.mark.parametrize("capability", CAPABILITIES, ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("name", kernel.by_name)
def test_a_kernel_assembles_with_no_float64_and_no_spills(name, capability):
    if capability < kernel.by_name[name].oldest:
        pytest.skip("such a card has no tensor cores for bf16")
    target = min(capability, NEWEST_PTX)
    ptx = ptx_of(name, target)
    assert ".target sm_{}{}".format(*target) in ptx
    assert ".f64" not in ptx
    binary, log = assemble(ptx, capability, "-verbose", "-Xptxas=-v", "-no-cache")
    assert binary.startswith(b"\x7fELF")
    assert name.encode() in binary
    # A stack frame would mean that an array meant for registers is in memory.
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}


@needs_compiler
@pytest.mark.parametrize("name", kernel.by_name)
def test_a_kernel_takes_the_parameters_that_the_driver_packs(name):
    expected = []
    for kind in kernel.by_name[name].signature:
        scalar = {"int64": "u64", "float32": "f32", "bool": "u8"}.get(kind.name)
        expected += [scalar] if scalar else ["u64"] * (5 + 2 * kind.ndim)
    assert re.findall(r"\.param \.(\w+) \w+", ptx_of(name, (8, 0))) == expected


@needs_compiler
@pytest.mark.parametrize(
    "name", [name for name in kernel.by_name if re.match("(matmul|attention)(?!.*(delta|bf16))", name)]
)
def test_the_tiled_kernels_use_vector_loads(name):
    assert "ld.global.v4.f32" in ptx_of(name, (8, 0))
    assert "ld.shared.v4.f32" in ptx_of(name, (8, 0))


@needs_compiler
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize(
    "name", [name for name in kernel.by_name if re.match("(matmul|attention).*bf16", name)]
)
def test_the_tensor_core_kernels_use_them(name, capability):
    instructions = ["mma.sync", "ldmatrix"] + ["cp.async"] * name.startswith("matmul")
    assert all(each in ptx_of(name, capability) for each in instructions)


@needs_compiler
def test_a_card_that_the_assembler_does_not_know_is_a_clear_error():
    with pytest.raises(NbllmError, match=r"could not compile zero .*-ngl 0"):
        kernel.by_name["zero"].binary((99, 9))
