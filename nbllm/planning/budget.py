"""Chooses the first way of running a job that fits in memory, before anything is allocated."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from nbllm import cluster, host
from nbllm.backends.cpu.compiler import has_cached_kernels
from nbllm.backends.cpu.gemm.panels import KeptWeights
from nbllm.dtypes import BLOCK_TYPES
from nbllm.errors import TooLittleMemoryError
from nbllm.planning.placement import Machine, Placed, Workload
from nbllm.runtime.backend import CPU_MAPPED, Backend, HostBuffer
from nbllm.runtime.precision import EXACT, Precision
from nbllm.runtime.program import Program, Timing
from nbllm.settings import MachineSettings
from nbllm.units import format_bytes, format_largest

log = logging.getLogger(__name__)

#: The process's growth, beside its tensors, when it loads the kernels and when it must compile them.
LOADING_KERNELS = 45 * 2**20
COMPILING_KERNELS = 180 * 2**20
PROCESS = "Python and kernels"
PACKED = "packed weights"
#: Packed weights take at most this share of the memory that a plan leaves over.
PACKED_SHARE = 0.5
#: They pay only for passes that have few rows, and only if there are several.
MOST_ROWS_TO_KEEP_PACKED = 1024
LEAST_PASSES_TO_KEEP_PACKED = 4
#: Fewer rows than this do not repay packing the weights; more only take memory.
EFFICIENT_ROWS = 512


def pays_to_keep_packed(rows: float, passes: int) -> bool:
    return rows <= MOST_ROWS_TO_KEEP_PACKED and passes >= LEAST_PASSES_TO_KEEP_PACKED


def host_limit(settings: MachineSettings) -> tuple[int, str]:
    """The bytes that this process may have, and the words that say so in a refusal."""
    if settings.max_memory:
        return settings.max_memory, f"--max-memory is {format_bytes(settings.max_memory)}"
    limit = host.resident_memory() + host.available_memory() // cluster.current().local_size
    return limit, f"it can have {format_bytes(limit)}"


def micro_batches(settings: MachineSettings, context: int, available: int) -> list[int]:
    """Lists the numbers of windows that may go through the model at once, in order of preference."""

    def even(tokens: int) -> int:  # padding is not free
        batches = -(-available // max(1, tokens // context))
        return -(-available // batches)

    if settings.micro_batch_size == 0:  # llama.cpp's way to ask for the whole batch
        return [available]
    if settings.micro_batch_size is not None:
        return [even(settings.micro_batch_size)]
    return list(dict.fromkeys(even(EFFICIENT_ROWS // parts) for parts in (1, 2, 4, EFFICIENT_ROWS)))


@dataclass(frozen=True)
class Plan[Work: Workload]:
    work: Work
    placed: Placed
    threads: int
    #: Bytes of host memory by purpose, for the whole process.
    on_host: Counter[str]
    fits_host: bool
    #: The plan fits the host if the system drops the mapped weights' pages, and reads them again in every
    #: pass.
    fits_by_paging: bool
    packed: KeptWeights | None = None

    @property
    def runs(self) -> bool:
        return (self.fits_host or self.fits_by_paging) and not self.placed.refused

    @property
    def planned_bytes(self) -> int:
        return self.placed.memory.total + self.on_host[PROCESS] + self.on_host[PACKED]

    def bytes_in(self, card: Backend | None) -> int:
        return self.placed.memory.size(card.buffer_type) if card else self.on_host.total()

    @property
    def scarce_bytes(self) -> int:
        """The bytes that the plan needs of the memory that is short: a card's, or else the host's."""
        return self.bytes_in(self.placed.refused)


def _has_quantized_weights_on_host[Work: Workload](plan: Plan[Work]) -> bool:
    homes = plan.placed.memory.schedule.homes
    quantized = (weight for weight in plan.work.weights.values() if weight.dtype in BLOCK_TYPES)
    return any(isinstance(homes.get(weight), HostBuffer) for weight in quantized)


class Budget:
    def __init__(
        self,
        settings: MachineSettings,
        assumed_gpu_memory: int | None = None,
        cpu_default: Precision = EXACT,
        is_strict: bool = True,
        packed: KeptWeights | None = None,
    ) -> None:
        """Unless it `is_strict`, work that cannot keep to --max-memory runs in its leanest way.

        `packed` has the weights that another plan keeps for the same model.
        """
        self.machine = Machine(settings, assumed_gpu_memory, cpu_default)
        self.machine.cpu.kept = packed
        resident = host.resident_memory() + (packed.room if packed else 0)
        self._process = resident + (LOADING_KERNELS if has_cached_kernels() else COMPILING_KERNELS)
        self._is_explicit = settings.max_memory is not None
        self._is_soft = self._is_explicit and not is_strict
        self._limit, self._limit_in_words = host_limit(settings)

    def _weigh[Work: Workload](self, work: Work, placed: Placed) -> Plan[Work]:
        usage = placed.memory.usage
        host_buffers = (usage[buffer] for buffer in usage if isinstance(buffer, HostBuffer))
        on_host = sum(host_buffers, Counter({PROCESS: self._process}))
        excess = on_host.total() - self._limit
        by_paging = not self._is_explicit and excess <= placed.memory.size(CPU_MAPPED)
        return Plan(work, placed, self.machine.cpu.workers, on_host, excess <= 0, by_paging)

    def choose[Work: Workload](self, candidates: Iterable[Work]) -> Plan[Work]:
        """Plans the first candidate that fits.

        Failing that, it takes the plan with most layers on a card, or else the smallest.
        """
        plans = []
        for work in candidates:
            plan = self._weigh(work, self.machine.place(work))
            plans.append(plan)
            if plan.fits_host and not plan.placed.shortage:
                return plan
        if fitting := [plan for plan in plans if plan.runs and plan.fits_host]:
            return max(fitting, key=lambda plan: plan.placed.gpu_layers)
        return min(plans, key=lambda plan: (not plan.runs, plan.scarce_bytes))

    def with_packed_weights[Work: Workload](self, plan: Plan[Work]) -> Plan[Work]:
        """Spends spare memory on speed, for work that makes many passes of few rows."""
        cpu = self.machine.cpu
        if cpu.kept:
            return plan
        graphs = plan.placed.memory.schedule.splits.values()
        nodes = (
            node for splits in graphs for split in splits if split.backend is cpu for node in split.nodes
        )
        room = max(0, int(PACKED_SHARE * (self._limit - plan.on_host.total())))
        mapped = {x for x, home in plan.placed.memory.schedule.homes.items() if home is CPU_MAPPED}
        on_host = plan.on_host + Counter({PACKED: cpu.keep_packed_weights(nodes, mapped, room)})
        return replace(plan, on_host=on_host, packed=cpu.kept)

    @contextmanager
    def packing_weights[Work: Workload](self, plan: Plan[Work], pays: bool) -> Iterator[Plan[Work]]:
        """Gives a plan whose packed weights last only as long as the program that is started from it."""
        shared = self.machine.cpu.kept
        try:
            yield self.with_packed_weights(plan) if pays else plan
        finally:
            self.machine.cpu.kept = shared

    def _allows[Work: Workload](self, plan: Plan[Work]) -> bool:
        return plan.runs or (self._is_soft and not plan.placed.refused)

    def refusal[Work: Workload](self, plan: Plan[Work], suggestions: Callable[[], str]) -> str | None:
        if self._allows(plan):
            return None
        if plan.placed.refused:
            return f"{plan.placed.shortage} {suggestions()}"
        return (
            f"This run needs at least {format_bytes(plan.on_host.total())} of memory "
            f"({format_largest(plan.on_host)}), and {self._limit_in_words}. {suggestions()}"
        )

    def checked[Work: Workload](self, plan: Plan[Work], suggestions: Callable[[], str]) -> Plan[Work]:
        """Tests any card that the plan uses, which may move the work to the CPU."""
        if self._allows(plan):
            plan = self._weigh(plan.work, self.machine.tested(plan.work, plan.placed))
        if problem := self.refusal(plan, suggestions):
            raise TooLittleMemoryError(problem)
        asked = self.machine.settings.matmul
        if asked == "int8" and not _has_quantized_weights_on_host(plan):
            log.warning("--matmul int8 changes nothing here: the CPU has no quantized weights to work on.")
        elif asked not in (None, "f32") and all(each.precision == EXACT for each in plan.placed.backends):
            log.warning("--matmul %s changes nothing here: no device in use has instructions for it.", asked)
        return plan


def note_compromises[Work: Workload](plan: Plan[Work]) -> None:
    if plan.placed.shortage:
        log.info("%s", plan.placed.shortage)
    if not plan.fits_host:
        log.warning("The frozen weights do not fit in memory, so every pass will read them from disk.")


def start[Work: Workload](
    plan: Plan[Work], quietly: bool = False, timings: list[Timing] | None = None
) -> Program:
    memory = plan.placed.memory
    if not quietly:
        note_compromises(plan)
        sizes = ", ".join(f"{each.name} {format_bytes(memory.size(each))}" for each in memory.usage)
        if plan.on_host[PACKED]:
            sizes += f", and {format_bytes(plan.on_host[PACKED])} of spare memory for speed"
        uses = cluster.current().gather((" and ".join(map(str, plan.placed.backends)), sizes))
        for devices, count in Counter(devices for devices, _ in uses).items():
            ranks = f" on {count} of {len(uses)} ranks" if len(uses) > 1 else ""
            log.info("Using %s%s. Memory: %s.", devices, ranks, dict(uses[::-1])[devices])
    return Program(memory, timings)
