"""Turns -ngl, -dev and -ot into a memory plan that fits the cards."""

from __future__ import annotations

import bisect
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, cast

from nbllm import cluster
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.gemm.micro_kernels import has_products
from nbllm.backends.cuda.driver.card import Card, CardError
from nbllm.backends.cuda.driver.discovery import find_cards
from nbllm.backends.cuda.driver.memory import PageLockedBuffer
from nbllm.errors import NbllmError
from nbllm.formats.model_file import HEAD, block_of
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Tensor
from nbllm.models.weights import Weights
from nbllm.runtime.backend import CPU, CPU_MAPPED, Backend, BufferType
from nbllm.runtime.planner import MemoryPlan, plan_memory
from nbllm.runtime.precision import EXACT, Precision, Products
from nbllm.runtime.scheduler import Placement, schedule
from nbllm.settings import MachineSettings
from nbllm.units import format_bytes, format_largest

if TYPE_CHECKING:
    from nbllm.backends.cuda.backend import CudaBackend

log = logging.getLogger(__name__)


class Workload(Protocol):
    weights: Weights
    graphs: dict[str, Graph]
    #: Tensors to keep in host memory, wherever their weights are.
    on_host: list[Tensor]
    #: A tied head has no weight of its own to follow, so these results say what runs where a head would lie.
    at_head: list[Tensor]


@dataclass
class Placed:
    memory: MemoryPlan
    gpu_layers: int
    #: Why the cards cannot take all the layers that were wanted.
    shortage: str | None = None
    #: The card that this plan overfills, where fewer layers are not allowed or do not help.
    refused: CudaBackend | None = None

    @property
    def backends(self) -> list[Backend]:
        """The back ends that run at least one node."""
        graphs = self.memory.schedule.splits.values()
        return list(dict.fromkeys(split.backend for splits in graphs for split in splits))

    @property
    def main_backend(self) -> Backend:
        """A card if one is used, and otherwise the CPU."""
        return min(self.backends, key=lambda backend: backend.buffer_type is CPU)


class _Placer:
    """Places a workload's weights.

    Layers are counted as llama.cpp counts them: the blocks, and then the head as one more.
    """

    def __init__(self, work: Workload, machine: Machine) -> None:
        self.work = work
        self.cpu = machine.cpu
        self.gpus = machine.gpus
        self.buffers = machine.buffers
        self.layers = 2 + max(block_of(name) or 0 for name in work.weights)
        self.overridden = self._match_overrides(machine.settings)

    def _match_overrides(self, settings: MachineSettings) -> dict[str, BufferType]:
        overridden: dict[str, BufferType] = {}
        for pattern, buffer in settings.overrides():
            if buffer not in self.buffers:
                known = ", ".join(self.buffers)
                raise NbllmError(f"-ot names the buffer {buffer}, and this run has only {known}.")
            matched = [name for name in (*self.work.weights, HEAD) if pattern.search(name)]
            if not matched:
                raise NbllmError(
                    f"-ot '{pattern.pattern}' matches no tensor. They have names like blk.0.attn_q.weight."
                )
            overridden = dict.fromkeys(matched, self.buffers[buffer]) | overridden  # the first match wins
        return overridden

    def _layer_of(self, name: str) -> int:
        block = block_of(name)
        if block is not None:
            return block
        return self.layers - 1 if name.startswith("output") else -1

    def plan(self, gpu_layers: int, gpus: Sequence[CudaBackend]) -> Placed:
        """Divides the last `gpu_layers` layers among the cards, in proportion to their memory."""
        shares = list(itertools.accumulate(gpu.card.usable_memory for gpu in gpus))
        first = self.layers - gpu_layers
        weights = self.work.weights

        def buffer_of(name: str) -> BufferType:
            layer = max(0, self._layer_of(name)) if first == 0 else self._layer_of(name)
            if name in self.overridden:
                return self.overridden[name]
            if layer >= first:
                middle = (layer - first + 0.5) / gpu_layers
                return gpus[bisect.bisect(shares, middle * shares[-1])].buffer_type
            return CPU_MAPPED if name in weights.mapped else CPU

        def beside(name: str) -> BufferType:
            return CPU if (buffer := buffer_of(name)) is CPU_MAPPED else buffer

        pins = {weight: buffer_of(name) for name, weight in weights.items()}
        pins |= {weights[half]: beside(name) for half, name in weights.adapted.items()}
        pins |= dict.fromkeys(self.work.on_host, CPU) | dict.fromkeys(self.work.at_head, beside(HEAD))
        used = [gpu for gpu in self.gpus if gpu.buffer_type in pins.values()]
        staging = self.buffers[PageLockedBuffer.NAME] if used else CPU
        placement = Placement([self.cpu, *used], pins, staging)
        return Placed(plan_memory(schedule(self.work.graphs, placement)), gpu_layers)

    def overfull(self, placed: Placed) -> CudaBackend | None:
        overfull = (gpu for gpu in self.gpus if placed.memory.size(gpu.buffer_type) > gpu.card.usable_memory)
        return next(overfull, None)

    def best_plan(self, gpu_layers: int, spread: bool) -> Placed:
        """Uses one card if that fits, because several take turns and are slower."""
        placed = self.plan(gpu_layers, self.gpus if spread else self.gpus[:1])
        return self.plan(gpu_layers, self.gpus) if len(self.gpus) > 1 and self.overfull(placed) else placed

    def most_that_fit(self, below: int, spread: bool) -> int:
        """Finds the most layers that fit on the cards, or −1 if not even the overrides fit by themselves."""

        def too_large(count: int) -> bool:
            return self.overfull(self.best_plan(count, spread)) is not None

        return bisect.bisect_left(range(below), True, key=too_large) - 1


def _needs_cuda(settings: MachineSettings) -> str | None:
    """The flag, if any, that names something which only a card provides."""
    named = [f"-ot names {buffer}" for _, buffer in settings.overrides() if buffer.startswith("CUDA")]
    return next(iter(named + [f"-dev names {name}" for name in settings.devices or ()]), None)


def _cards(settings: MachineSettings, assumed_memory: int | None) -> list[Card]:
    if (settings.gpu_layers == 0 and not _needs_cuda(settings)) or settings.devices in ((), []):
        return []
    turn = cluster.current().local_rank if cluster.current().local_size > 1 else None
    assumed = [Card("CUDA0", "assumed", assumed_memory)] if assumed_memory else []
    try:
        cards = assumed or find_cards(settings.devices, turn)
    except NbllmError as reason:
        if need := _needs_cuda(settings):
            raise NbllmError(f"{need}, but there is no usable GPU: {reason}.") from None
        if settings.gpu_layers != "auto":
            log.warning(
                "There is no usable GPU for -ngl %s: %s. Going on with the CPU.", settings.gpu_layers, reason
            )
        return []
    if turn is not None:
        return cards
    by_name = {card.name: card for card in cards}
    if missing := [name for name in settings.devices or () if name not in by_name]:
        raise NbllmError(f"-dev names {missing[0]}, which is not a usable GPU. `nbllm devices` lists them.")
    return [by_name[name] for name in dict.fromkeys(settings.devices or by_name)]


def _fit(placer: _Placer, settings: MachineSettings) -> Placed:
    wanted = settings.gpu_layers if isinstance(settings.gpu_layers, int) else placer.layers
    wanted = min(wanted, placer.layers) if placer.gpus else 0
    spread = bool(settings.devices)
    placed = placer.best_plan(wanted, spread)
    gpu = placer.overfull(placed)
    if gpu is None:
        return placed
    most = placer.most_that_fit(wanted, spread)
    needed = placed.memory.size(gpu.buffer_type)
    problem = (
        f"-ngl {wanted} needs {needed:,} bytes ({format_bytes(needed)}) on {gpu}, "
        f"which can give {format_bytes(gpu.card.usable_memory)}"
    )
    if most < 0:
        suggestion = "Not even -ngl 0 fits, so put fewer tensors there with -ot."
    elif settings.gpu_layers != "auto":
        parts = format_largest(placed.memory.usage[gpu.buffer_type])
        suggestion = f"The largest that fits is -ngl {most}. The need is mostly {parts}."
    else:
        return replace(placer.best_plan(most, spread), shortage=f"{problem}; using -ngl {most}.")
    return replace(placed, shortage=f"{problem}. {suggestion}", refused=gpu)


class Machine:
    """The back ends and buffer types that the settings allow."""

    def __init__(
        self, settings: MachineSettings, assumed_memory: int | None = None, cpu_default: Precision = EXACT
    ) -> None:
        """`cpu_default` is what --matmul auto means on the CPU."""
        self.settings = settings
        asked = cast(Products | None, settings.matmul)
        on_cpu = Precision(asked, asked) if asked else cpu_default
        self.cpu = CpuBackend(settings.threads, on_cpu if has_products(on_cpu.training) else EXACT)
        self.gpus: list[CudaBackend] = []
        self.buffers: dict[str, BufferType] = {CPU.name: CPU, CPU_MAPPED.name: CPU_MAPPED}
        cards = _cards(settings, assumed_memory)
        taken = [x for each in cluster.current().gather([card.identity for card in cards]) for x in each if x]
        for card in cards:  # ranks share one where there are too few
            card.free_memory //= max(1, taken.count(card.identity))
        if cards:
            from nbllm.backends.cuda.backend import CudaBackend  # imports numba.cuda, which takes a second

            precision = Precision(*cast(tuple[Products, Products], settings.products_on_tensor_cores))
            self.gpus = [CudaBackend(card, precision) for card in cards]
            self.buffers[PageLockedBuffer.NAME] = PageLockedBuffer(cards[0])
            self.buffers.update((gpu.name, gpu.buffer_type) for gpu in self.gpus)

    def place(self, work: Workload) -> Placed:
        return _fit(_Placer(work, self), self.settings)

    def tested(self, work: Workload, placed: Placed) -> Placed:
        """Tests any card that the plan uses. If one fails and none was asked for, the CPU takes over."""
        used = [gpu for gpu in self.gpus if gpu in placed.backends]
        if not used:
            return placed
        from nbllm.backends.cuda.first_use import falls_back

        try:
            has_changed = any(falls_back(gpu, placed.memory.schedule) for gpu in used)
        except CardError as error:
            if self.settings.gpu_layers != "auto" or _needs_cuda(self.settings):
                raise
            log.warning("%s. Going on with the CPU.", error.cause)
            return _Placer(work, self).plan(0, [])
        # The plainer kernels need another plan, and their own check.
        return self.tested(work, self.place(work)) if has_changed else placed
