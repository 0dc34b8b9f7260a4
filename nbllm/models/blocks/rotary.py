"""Rotary positions: how fast each pair of a head's columns turns, under each kind of scaling."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks.core import Blocks
from nbllm.models.hyperparameters import Hyperparameters

SCALINGS = ("none", "linear", "yarn", "longrope")
#: YaRN leaves alone the pairs that turn more than the first so many times in the original context, and fully
#: slows those that turn less than the second.
YARN_FAST = 32.0
YARN_SLOW = 1.0
YARN_DAMPING = "rope.scaling.yarn_log_multiplier"
SECTIONS = "rope.dimension_sections"
LOCAL_BASE = "rope.freq_base_swa"
#: llama.cpp rounds a context up to a multiple of this before it chooses LongRoPE's factors.
CONTEXT_UNIT = 256


def read_base(size: Hyperparameters, key: str) -> float:
    base = size.number(key, 0.0) or 10_000.0
    if base <= 1:
        raise size.refuse(key, "and must be above 1")
    return base


def still_pairs(sections: Sequence[int], pairs: int, interleaved: bool) -> tuple[int, ...]:
    """Lists the pairs that multimodal RoPE does not turn.

    A model with vision deals its pairs out to an image's three axes, which in a text are all the position.
    In llama.cpp, a pair that gets none of the three does not turn. Qwen3-VL has two, among its slowest.
    """
    sections = [*sections, 0, 0, 0]
    places = {pair: pair % max(1, sum(sections)) for pair in range(pairs)}
    if interleaved:
        return tuple(pair for pair, place in places.items() if place >= 3 * sections[place % 3])
    return tuple(pair for pair, place in places.items() if place >= sum(sections[:3]))


@dataclass(frozen=True)
class RopeSettings:
    #: How many of a head's columns turn.
    columns: int
    base: float
    scaling: str
    #: Positions are divided by this.
    stretch: float
    magnitude: float
    original_context: int
    #: The pairs that do not turn, though they lie among those columns.
    still: tuple[int, ...] = ()

    @classmethod
    def read(cls, size: Hyperparameters, damped: bool = False) -> "RopeSettings":
        """Reads a model's RoPE. Few architectures heed YARN_DAMPING in llama.cpp, so `damped` asks for it."""
        columns = size.count("rope.dimension_count", size.head_size)
        scaling = size.get("rope.scaling.type", str, "linear")
        if size.head_size % 2 or columns % 2 or columns > size.head_size:
            raise size.model.error(
                f"RoPE cannot rotate {columns} dimensions of heads of size {size.head_size}."
            )
        if scaling not in SCALINGS:
            raise size.refuse("rope.scaling.type", f"and nbllm knows {', '.join(SCALINGS)}")
        size.require("rope.scaling.yarn_beta_fast", YARN_FAST)
        size.require("rope.scaling.yarn_beta_slow", YARN_SLOW)
        stretch = size.number("rope.scaling.factor", size.number("rope.scale_linear", 1.0)) or 1.0
        magnitude = size.number("rope.scaling.attn_factor", 1.0)
        if damped:
            damping = size.number(YARN_DAMPING, 0.0)
            if scaling == "yarn":
                magnitude /= 1 + 0.1 * damping * math.log(max(1, stretch))
        base = read_base(size, "rope.freq_base")
        original = size.count("rope.scaling.original_context_length", 0, least=0) or size.context
        return cls(columns, base, scaling, 1.0 if scaling == "none" else stretch, magnitude, original)

    @property
    def frequencies(self) -> Array:
        """The frequency of each pair before any scaling."""
        return np.asarray(self.base ** -(np.arange(0, self.columns, 2) / self.columns))

    @property
    def scaled_magnitude(self) -> float:
        if self.scaling != "yarn":
            return self.magnitude
        return self.magnitude * (1 + 0.1 * math.log(max(1, self.stretch)))

    def _pair_with(self, turns: float) -> float:
        """Returns the fractional index of the pair that turns so many times in the original context."""
        return self.columns / 2 * math.log(self.original_context / (turns * math.tau), self.base)

    @property
    def scaled_frequencies(self) -> Array:
        if self.scaling != "yarn":
            return self.frequencies / self.stretch
        first = max(0, math.floor(self._pair_with(YARN_FAST)))
        last = min(self.columns - 1, math.ceil(self._pair_with(YARN_SLOW)))
        slowed = np.clip((np.arange(self.columns // 2) - first) / max(1e-3, last - first), 0, 1)
        return np.asarray(self.frequencies * (1 - slowed + slowed / self.stretch))


class Rope:
    """Applies rotary positions to queries or keys. All its calls share one table of angles."""

    def __init__(
        self,
        blocks: Blocks,
        halves: bool,
        factors: bool = False,
        settings: RopeSettings | None = None,
        head_size: int | None = None,
    ) -> None:
        """A pair is a column from each of two `halves`, or else two neighbours.

        With `factors`, the file may hold a divisor for each pair, as Llama 3's and LongRoPE's do.
        """
        self._blocks = blocks
        self.settings = settings or RopeSettings.read(blocks.size)
        self._distance = self.settings.columns // 2 if halves else 1
        self.head_size = head_size or blocks.size.head_size
        frequencies = self.settings.scaled_frequencies / (self._factors() if factors else 1)
        frequencies[list(self.settings.still)] = 0
        # Gemma 4 stops pairs with a factor of 1e30, whose sines would make slow subnormal numbers.
        self._frequencies = np.where(frequencies < 1e-25, 0, frequencies)

    def _factors(self) -> Array | float:
        blocks = self._blocks
        if blocks.has("rope_factors_long"):
            short = self._read_factors("rope_factors_short.weight")
            long = self._read_factors("rope_factors_long.weight")
            allocated = math.ceil(blocks.context / CONTEXT_UNIT) * CONTEXT_UNIT
            return long if allocated > self.settings.original_context else short
        return self._read_factors("rope_freqs.weight") if blocks.has("rope_freqs") else 1.0

    def _read_factors(self, name: str) -> Array:
        factors = self._blocks.weights.stored(name, (self.settings.columns // 2,)).floats()
        if not (factors > 0).all():
            raise self._blocks.model.error(f"{name} has a factor that is not positive.")
        return factors

    @functools.cached_property
    def _table(self) -> Tensor:
        blocks = self._blocks
        op = ops.RopeTable(self.head_size, self._distance, self.settings.scaled_magnitude)
        positions = blocks.input("positions")
        frequencies = blocks.constant("rope_freqs", self._frequencies)
        return blocks.apply(op, positions, frequencies, name="rope_table")

    def __call__(self, x: Tensor) -> Tensor:
        return self._blocks.apply(ops.Rope(self._distance), x, self._table)


def sectioned_rope(blocks: Blocks, interleaved: bool) -> Rope:
    settings = RopeSettings.read(blocks.size)
    still = still_pairs(blocks.size.numbers(SECTIONS), settings.columns // 2, interleaved)
    return Rope(blocks, halves=True, settings=replace(settings, still=still))
