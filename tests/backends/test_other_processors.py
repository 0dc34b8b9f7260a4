"""Cross-compiles the micro-kernel and the byte products, for processors that this machine need not have."""

import ctypes
import os
import re
import sys

import numpy as np
import pytest
from llvmlite import binding, ir

from nbllm.backends.cpu.byte_products import METHODS, _portable
from nbllm.backends.cpu.target import FEATURES
from tests.support import run

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
MICRO_KERNEL = """
import numba
from nbllm.backends.cpu.tile import multiply
from nbllm.backends.signatures import signature_of
options = dict(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
compiled = numba.njit([signature_of(multiply)], **options)(multiply)
print(compiled.inspect_llvm(compiled.signatures[0]))
"""


def assembly(source, triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, opt=3)
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    ("vectors", "triple", "cpu", "product", "spill", "sizes"),
    [
        (
            "avx512",
            X86,
            "skylake-avx512",
            r"vfmadd\d+ps.*zmm",
            r"\(%r[sb]p\).*zmm|zmm.*\(%rsp\)",
            [24, 4 * 24],
        ),
        ("neon", ARM, "neoverse-n1", r"fmla\s+v\d+\.4s", r"\b[qds]\d+, \[sp", [24]),
    ],
    ids=["avx512", "neon"],
)
def test_the_tile_stays_in_registers(vectors, triple, cpu, product, spill, sizes):
    # Tuned for this machine's processor, the loops might be unrolled further before they get to the other's.
    environment = os.environ | {"NBLLM_CPU_VECTORS": vectors, "NUMBA_CPU_NAME": "generic"}
    source = run(sys.executable, "-c", MICRO_KERNEL, env=environment)
    blocks = re.split(r"\n\.LBB\w+:", assembly(source, triple, cpu))
    loops = {len(re.findall(product, block)): block for block in blocks}
    assert sorted(count for count in loops if count >= 24) == sizes
    assert not any(re.search(spill, loops[count]) for count in sizes)


def byte_products(lanes, emit):
    """The source of a function that takes the addresses of the sums and of the two factors."""
    module, vector = ir.Module(), ir.VectorType(ir.IntType(32), lanes)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()] * 3), "add")
    build = ir.IRBuilder(function.append_basic_block())
    build.store(
        emit(build, *(build.load(each, align=1) for each in function.args)), function.args[0], align=1
    )
    build.ret_void()
    return str(module)


@pytest.mark.parametrize(
    ("method", "triple", "cpu", "instruction"),
    [
        ("avx512vnni", X86, "znver4", r"vpdpbusd.*zmm"),
        ("avx512bw", X86, "skylake-avx512", r"vpmaddubsw.*zmm"),
        ("avxvnni", X86, "alderlake", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("avx2", X86, "znver3", r"vpmaddubsw.*ymm"),
        ("dotprod", ARM, "apple-m1", r"sdot"),
    ],
)
def test_byte_products_become_each_processors_instruction(method, triple, cpu, instruction):
    assert re.search(instruction, assembly(byte_products(*METHODS[method]), triple, cpu))


@pytest.mark.parametrize("method", [None, *(name for name in METHODS if name in FEATURES)])
def test_byte_products_are_exact_at_the_extremes(method):
    lanes, emit = METHODS[method] if method else (4, _portable)
    machine = binding.Target.from_default_triple().create_target_machine(
        features=",".join(f"+{each}" for each in FEATURES)
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(byte_products(lanes, emit)), machine)
    engine.finalize_object()
    add = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(engine.get_function_address("add"))
    random = np.random.default_rng(0)
    small, signed = (random.integers(least, 128, (lanes, 4), np.int8) for least in (0, -127))
    small[:2], signed[0], signed[1] = 127, 127, -127
    sums = np.full(lanes, 5, np.int32)
    add(*(each.ctypes.data for each in (sums, small, signed)))
    np.testing.assert_array_equal(sums, 5 + (small.astype(int) * signed).sum(axis=1))
