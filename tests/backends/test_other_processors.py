"""The micro-kernels of processors that this machine need not have: cross-compiled, and Arm's under QEMU."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from nbllm.backends.cpu.gemm.micro_kernels import MICRO_KERNELS
from nbllm.backends.cpu.target import arm_features
from tests.support import ROOT, run

pytestmark = pytest.mark.other_processors

X86 = "x86_64-unknown-linux-gnu"
ARM = "aarch64-unknown-linux-gnu"
MAC = "arm64-apple-darwin24.0.0"
ARM_KERNELS = [name for name in MICRO_KERNELS if name.startswith("Arm")]
#: Prints the LLVM IR of the named micro-kernel, before it is made into this machine's code.
SOURCE = """
import sys, numba
from numba.core import codegen
from nbllm.backends.cpu.gemm import tile
from nbllm.backends.cpu.gemm.micro_kernels import MICRO_KERNELS
from nbllm.backends.signatures import signature_of

def show(library):
    if "multiply" in library.name:
        print(library.get_llvm_str())
        sys.exit()
    finish(library)

finish = codegen.CPUCodeLibrary._finalize_final_module
codegen.CPUCodeLibrary._finalize_final_module = show
multiply = tile.multiply if sys.argv[1] == "float32" else MICRO_KERNELS[sys.argv[1]].multiply
options = dict(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
numba.njit([signature_of(multiply)], **options)(multiply)
"""
CHOICES = """
from nbllm.backends.cpu.gemm.micro_kernels import MICRO_KERNELS, fastest_products, micro_kernel_for
names = {micro: name for name, micro in MICRO_KERNELS.items()}
print(names[micro_kernel_for("int8")], names[micro_kernel_for("bf16")], sep=",", end=",")
print(fastest_products(quantized=True), fastest_products(quantized=False), sep=",")
"""


def assembly(source, triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, opt=3)
    module = binding.parse_assembly(source)
    module.triple = triple
    module.data_layout = str(machine.target_data)
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    ("name", "vectors", "cpu", "product", "sizes"),
    [
        ("float32", "avx512", "skylake-avx512", r"vfmadd\d+ps.*zmm", [24, 4 * 24]),
        ("float32", "neon", "neoverse-n1", r"fmla\s+v\d+\.4s", [24]),
        ("AVX-512 VNNI", "avx512", "znver4", r"vpdpbusd.*zmm", [4 * 24]),
        ("AVX-512 int8", "avx512", "skylake-avx512", r"vpmaddubsw.*zmm", [16]),
        ("AVX-VNNI", "avx2", "alderlake", r"\{vex\}\s+vpdpbusd.*ymm", [4 * 12]),
        ("AVX2 int8", "avx2", "znver3", r"vpmaddubsw.*ymm", [8]),
        ("Arm i8mm", "neon", "neoverse-v1", r"smmla", [24]),
        ("Arm sdot", "neon", "neoverse-n1", r"sdot", [24]),
        ("AVX-512 BF16", "avx512", "znver4", r"vdpbf16ps.*zmm", [4 * 24]),
        ("Arm bf16", "neon", "neoverse-v1", r"bfmmla", [24]),
    ],
    ids=lambda value: value if value in list(MICRO_KERNELS) else "",
)
def test_the_tile_stays_in_registers(name, vectors, cpu, product, sizes):
    # Tuned for this machine's processor, the loops might be unrolled further before they get to the other's.
    environment = os.environ | {"NBLLM_CPU_VECTORS": vectors, "NUMBA_CPU_NAME": "generic"}
    source = run(sys.executable, "-c", SOURCE, name, env=environment)
    triple, spill = (
        (ARM, r"\b[qds]\d+, \[sp") if vectors == "neon" else (X86, r"\(%rsp\).*[yz]mm|[yz]mm.*\(%rsp\)")
    )
    blocks = re.split(r"\n(?:\.LBB\w+:|\s+(?:j|b\.|cb)[a-z]+\s)", assembly(source, triple, cpu))
    loops = {len(re.findall(product, block)): block for block in blocks}
    assert sorted(count for count in loops if count >= sizes[0]) == sizes
    assert not any(re.search(spill, loops[count]) for count in sizes)


@pytest.mark.parametrize(
    ("cpu", "vectors", "features", "expected"),
    [
        ("x86-64", "sse", "sse2", "float32,float32,f32,f32"),
        ("znver3", "avx2", "avx2", "AVX2 int8,float32,int8,f32"),
        ("alderlake", "avx2", "avx2 avxvnni", "AVX-VNNI,float32,int8,f32"),
        ("skylake-avx512", "avx512", "avx2 avx512bw", "AVX-512 int8,float32,int8,f32"),
        (
            "sapphirerapids",
            "avx512",
            "avx2 avx512bw avx512vnni avx512bf16",
            "AVX-512 VNNI,AVX-512 BF16,int8,f32",
        ),
        ("znver4", "avx512", "avx2 avx512bw avx512vnni avx512bf16", "AVX-512 VNNI,AVX-512 BF16,int8,bf16"),
        ("znver4", "avx2", "avx2 avx512bw avx512vnni avx512bf16", "AVX2 int8,float32,int8,f32"),
        ("neoverse-n1", "neon", "dotprod", "Arm sdot,float32,int8,f32"),
        ("neoverse-v1", "neon", "dotprod i8mm bf16", "Arm i8mm,Arm bf16,int8,bf16"),
        ("apple-m4", "neon", "i8mm bf16", "Arm i8mm,Arm bf16,int8,f32"),
    ],
)
def test_each_processor_gets_its_fastest_kernels(rounding_by_default, cpu, vectors, features, expected):
    # Numba itself must keep this machine's design, so only nbllm is told of the other.
    pretend = f"""
import nbllm.backends.cpu.target as target
target.PROCESSOR, target.FEATURES = {cpu!r}, frozenset({features!r}.split())
"""
    environment = os.environ | {"NBLLM_CPU_VECTORS": vectors}
    assert run(sys.executable, "-c", pretend + CHOICES, env=environment).strip() == expected


@pytest.mark.parametrize(
    ("triple", "cpu", "listed", "expected"),
    [
        # As `sysctl hw.optional.arm` has FEAT_DotProd, FEAT_I8MM and FEAT_BF16 on those Macs.
        (MAC, "apple-m1", "", "dotprod"),
        (MAC, "apple-m2", "", "dotprod i8mm bf16"),
        (MAC, "apple-m3", "", "dotprod i8mm bf16"),
        (MAC, "apple-m4", "", "dotprod i8mm bf16"),
        (MAC, "generic", "", ""),
        (ARM, "cortex-a72", "+neon", ""),
        (ARM, "neoverse-n1", "+neon", "dotprod"),
        (ARM, "neoverse-v1", "+neon,-sve", "dotprod i8mm bf16"),
        (ARM, "neoverse-v2", "+neon,+sve,+sve2", "dotprod i8mm bf16"),
        (ARM, "neoverse-v1", "+neon,-i8mm", "dotprod bf16"),
    ],
)
def test_arms_features_are_known_by_the_processors_name(triple, cpu, listed, expected):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    assert arm_features(triple, cpu, listed) == set(expected.split())


def test_arm_kernels_under_qemu(tmp_path):
    """NBLLM_TEST_ARM names a folder that is set up as docs/internals/products.md says."""
    qemu = shutil.which("qemu-aarch64-static")
    folder = os.environ.get("NBLLM_TEST_ARM")
    if not qemu or not folder:
        pytest.skip("needs qemu-aarch64-static, and Python for Arm in the folder that NBLLM_TEST_ARM names")
    cpuinfo = tmp_path / "cpuinfo"  # of a Neoverse V1 without SVE
    cpuinfo.write_text("Features\t: fp asimd asimddp i8mm bf16\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n")
    python = Path(folder, "arm")
    site = Path(folder, "arm-site")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(site)]),
        "NBLLM_CPU_VECTORS": "neon",
        "LLVM_CPUINFO": str(cpuinfo),  # or else LLVM would read the host's
        "NUMBA_NUM_THREADS": "1",
    }
    emulator = [qemu, "-cpu", "max,sve=off", "-L", python / "aarch64-conda-linux-gnu/sysroot"]
    output = run(
        *emulator, python / "bin/python3", "-m", "tests.backends.rounded", *ARM_KERNELS, env=environment
    )
    assert output.splitlines() == [f"{name} agrees on aarch64" for name in ARM_KERNELS]
