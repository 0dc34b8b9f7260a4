"""A real card, through CUDA's driver API.

A split is captured as one CUDA graph. Numba's own launcher types and unpacks every array on every call,
which takes longer than most of a small model's kernels run.
"""

import ctypes
import functools
import logging
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from nbllm.backends.cuda.arguments import VIEW, float_bits
from nbllm.backends.cuda.driver.card import TENSOR_MAP_BYTES, Card, CardError, Command, Kernel
from nbllm.backends.cuda.driver.commands import Call, Copy, SideBySide, dependencies
from nbllm.backends.cuda.driver.memory import CardArray, host_bytes, view_of
from nbllm.dtypes import Array, Shape
from nbllm.errors import NbllmError
from nbllm.runtime.backend import Launch

log = logging.getLogger(__name__)

_SUCCESS = driver.CUresult.CUDA_SUCCESS
#: A graph's copy is a row of a matrix, whose pitch has 31 bits.
LONGEST_COPY = 2**30


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status is driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise CardError(
            f"CUDA ran out of memory in {function.__name__}", "Lower -ngl, or close other programs"
        )
    if status is not _SUCCESS:
        raise CardError(f"CUDA's {function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def _note_no_graph(cause: str) -> None:
    log.warning("%s, so kernels are launched one by one, which is slower.", cause)


def _pack_arguments(signature: Sequence[Any], arguments: Sequence[Any]) -> tuple[int, object]:
    """Packs a kernel's parameters in Numba's ABI, and returns the address of their pointers and its owner."""
    words: list[int] = []
    for kind, value in zip(signature, arguments, strict=True):
        if kind == VIEW:
            words += view_of(value)
        elif isinstance(value, CardArray):
            if (kind.ndim, kind.dtype.name) != (len(value.shape), value.element.name):
                raise TypeError(f"{value.element} {value.shape} was given for {kind}")
            owners = [0, 0]  # meminfo and parent, which mean nothing on a card
            size = math.prod(value.shape)
            words += [*owners, size, value.element.itemsize, value.address, *value.shape, *value.strides]
        else:
            words.append(float_bits(value) if kind.name == "float32" else int(value))
    packed = np.array(words, np.int64)  # each in the low bytes of a word
    pointers = packed.ctypes.data + 8 * np.arange(len(words), dtype=np.int64)
    return pointers.ctypes.data, (packed, pointers)


def _pieces(copy: Copy) -> Iterator[Any]:
    for start in range(0, copy.size, LONGEST_COPY):
        piece = driver.CUDA_MEMCPY3D()
        piece.srcMemoryType = piece.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        piece.srcDevice = copy.source + start
        piece.dstDevice = copy.target + start
        piece.WidthInBytes = piece.srcPitch = piece.dstPitch = min(LONGEST_COPY, copy.size - start)
        piece.Height = piece.srcHeight = piece.dstHeight = piece.Depth = 1
        yield piece


class DriverCard(Card):
    def __init__(self, number: int) -> None:
        self._device = _call(driver.cuDeviceGet, number)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, self._device)
        self._stream = driver.CUstream(0)
        self._functions: dict[str, Any] = {}
        self._enter()
        model = _call(driver.cuDeviceGetName, 128, self._device).split(b"\0")[0].decode()
        uuid = _call(driver.cuDeviceGetUuid, self._device).bytes.hex()
        multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        super().__init__(
            name=f"CUDA{number}",
            model=model,
            free_memory=self.measure_free_memory(),
            capability=(
                self._attribute("COMPUTE_CAPABILITY_MAJOR"),
                self._attribute("COMPUTE_CAPABILITY_MINOR"),
            ),
            multiprocessors=multiprocessors,
            resident_blocks=4 * multiprocessors,
            identity=f"{uuid}-{_call(driver.cuDriverGetVersion)}",
        )

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, attribute, self._device))

    def _enter(self) -> None:
        _call(driver.cuCtxSetCurrent, self._context)

    def _release(self, free: Any, address: object) -> None:
        # The collector may call this between two launches on another card.
        driver.cuCtxPushCurrent(self._context)
        free(address)
        driver.cuCtxPopCurrent()

    def measure_free_memory(self) -> int:
        self._enter()
        return int(_call(driver.cuMemGetInfo)[0])

    def allocate(self, size: int) -> tuple[int, object]:
        self._enter()
        address = int(_call(driver.cuMemAlloc, size))
        owner = ctypes.c_void_p(address)
        weakref.finalize(owner, self._release, driver.cuMemFree, address)
        self.run([lambda: _call(driver.cuMemsetD8, address, 0, size)])
        return address, owner

    def allocate_page_locked(self, size: int) -> Array:
        self._enter()
        address = int(_call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_PORTABLE))
        array = host_bytes(address, size)
        weakref.finalize(array, self._release, driver.cuMemFreeHost, address)
        array[:] = 0
        return array

    def copy(self, target: int, source: int, size: int) -> None:
        _call(driver.cuMemcpyAsync, target, source, size, self._stream)

    def tensor_map(self, address: int, shape: Shape, stride: int, size: int, box_rows: int) -> Array:
        self._enter()
        kinds = driver.CUtensorMapDataType
        encoded = _call(
            driver.cuTensorMapEncodeTiled,
            kinds.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 if size == 2 else kinds.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            2,
            address,
            [driver.cuuint64_t(shape[1]), driver.cuuint64_t(shape[0])],
            [driver.cuuint64_t(stride)],
            [driver.cuuint32_t(128 // size), driver.cuuint32_t(box_rows)],
            [driver.cuuint32_t(1)] * 2,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return host_bytes(encoded.getPtr(), TENSOR_MAP_BYTES).copy()

    def _function(self, function: Kernel) -> Any:
        if function.name not in self._functions:
            self._enter()
            module = _call(driver.cuModuleLoadData, function.binary(self.capability))
            loaded = _call(driver.cuModuleGetFunction, module, function.name.encode())
            if function.shared:  # more than 48 KiB must be asked for
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call(driver.cuFuncSetAttribute, loaded, limit, function.shared)
            self._functions[function.name] = loaded
        return self._functions[function.name]

    def bind(self, function: Kernel, grid: tuple[int, ...], arguments: Sequence[Any]) -> Launch:
        address, owner = _pack_arguments(function.signature, arguments)
        fixed = (
            self._function(function),
            *grid,
            function.threads,
            1,
            1,
            function.shared,
            self._stream,
            address,
            0,
        )

        def launch(keep_alive: object = owner) -> None:
            _call(driver.cuLaunchKernel, *fixed)

        return launch

    def _add(self, graph: Any, command: Command, after: list[Any]) -> list[Any]:
        """Adds a command to a CUDA graph, and returns the new nodes."""
        where = graph, after, len(after)
        if isinstance(command, Copy):
            return [_call(driver.cuGraphAddMemcpyNode, *where, x, self._context) for x in _pieces(command)]
        if isinstance(command, SideBySide):
            return [node for call in command.calls for node in self._add(graph, call, after)]
        assert isinstance(command, Call)
        node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func = self._function(command.function)
        node.gridDimX, node.gridDimY, node.gridDimZ = command.grid
        node.blockDimX = command.function.threads
        node.blockDimY = 1
        node.blockDimZ = 1
        node.sharedMemBytes = command.function.shared
        node.kernelParams, _owner = _pack_arguments(command.function.signature, command.arguments)
        return [_call(driver.cuGraphAddKernelNode, *where, node)]

    def capture(self, commands: Sequence[Command]) -> Sequence[Launch]:
        try:
            return [self._as_graph(commands)]
        except CardError as error:
            _note_no_graph(error.cause)
            return commands

    def _as_graph(self, commands: Sequence[Command]) -> Launch:
        self._enter()
        graph = _call(driver.cuGraphCreate, 0)
        nodes: list[list[Any]] = []
        try:
            for command, earlier in zip(commands, dependencies(commands), strict=True):
                nodes.append(self._add(graph, command, [node for at in earlier for node in nodes[at]]))
            executable = _call(driver.cuGraphInstantiate, graph, 0)
        finally:
            driver.cuGraphDestroy(graph)

        def launch(keep_alive: object = commands) -> None:
            _call(driver.cuGraphLaunch, executable, self._stream)

        weakref.finalize(launch, self._release, driver.cuGraphExecDestroy, executable)
        return launch

    def run(self, launches: Sequence[Launch]) -> None:
        self._enter()
        for launch in launches:
            launch()
        _call(driver.cuCtxSynchronize)


def count_cards() -> int:
    try:
        status = driver.cuInit(0)[0]
    except RuntimeError:  # the bindings could not load the driver's library
        raise NbllmError("no NVIDIA driver is installed") from None
    if status is not _SUCCESS:
        raise NbllmError(f"the NVIDIA driver reports {status.name}")
    supported = _call(driver.cuDriverGetVersion) // 1000
    needed = driver.CUDA_VERSION // 1000
    if supported < needed:  # it would refuse every kernel, in words that name no cause
        raise NbllmError(
            f"the NVIDIA driver is for CUDA {supported}, and the installed packages are for CUDA {needed}; "
            "update the driver"
        )
    return int(_call(driver.cuDeviceGetCount))


open_card = functools.cache(DriverCard)
