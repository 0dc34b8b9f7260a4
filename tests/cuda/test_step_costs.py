"""The launches and bytes of a LoRA step of the `1b` preset on a card. This only plans, so it needs no card.

The yardstick is a stand-alone step for the same shape, written kernel by kernel, whose speed was measured.
"""

import pytest

import nbllm
from nbllm.backends.cuda.driver.card import SketchCard
from nbllm.backends.cuda.driver.commands import calls_of
from nbllm.formats.file_types import as_file_type
from nbllm.methods.supervised import CrossEntropy
from nbllm.models.body import Body
from nbllm.models.random_model import random_model
from nbllm.models.selection import choose_weights
from nbllm.planning.placement import Machine
from nbllm.runtime.backend import CPU
from nbllm.runtime.program import Program
from nbllm.training.optimizers.base import optimizer_class
from nbllm.training.optimizers.schedule import Schedule
from nbllm.training.resolving import with_rates
from nbllm.training.step import Step

LAYERS = 16
WIDTH = 2048
INNER = 8192
QKV = 3072
VOCABULARY = 128_256


def yardsticks_launches(tokens):
    """A layer has 13 forwards and 16 backwards, less three in the first. A chunk of the head has three."""
    return 2 + 29 * LAYERS - 3 + 2 + 3 * -(-tokens // 2048) + 1


def yardsticks_bytes(tokens):
    """Each kernel reads and writes each of its activations once, in bf16."""
    products = (WIDTH + QKV) + 2 * WIDTH + (WIDTH + 2 * INNER) + (INNER + WIDTH)
    norms = 2 * 4 * WIDTH
    rope = 2 * QKV
    forward = products + norms + rope + (QKV + WIDTH) + 3 * INNER
    backward = products + norms + rope + (QKV + 3 * WIDTH) + (2 * QKV) + 5 * INNER
    thin = 2 * products
    head = WIDTH + 7 * WIDTH + 2 * WIDTH + 4 * VOCABULARY
    return 2 * tokens * (LAYERS * (forward + backward + thin) + head)


class Hopper(SketchCard):
    """A card that records the kernels that it is told to run."""

    def allocate_page_locked(self, size):
        return CPU.allocate(size)

    def run(self, launches):
        self.calls = launches


@pytest.fixture
def step_of(monkeypatch):
    """Gives the kernel calls of a step with default settings, and the bytes that it plans on the card."""
    card = Hopper("CUDA0", "card", 80 * 2**30, (9, 0), 132, 528)
    monkeypatch.setattr("nbllm.planning.placement.find_cards", lambda *_: [card])
    model = as_file_type(random_model(nbllm.InitSettings(preset="1b")), "q4_k_m")
    settings = with_rates(nbllm.FinetuneSettings(), model)

    def step_of(tokens):
        weights = choose_weights(model, settings)
        optimizer = optimizer_class(settings)(weights.trained, settings, Schedule(settings, 10))
        step = Step(Body(weights, tokens, min(tokens, 512)), CrossEntropy(None, settings), optimizer)
        for weight in weights.values():
            weight.load = None
        machine = Machine(settings)
        program = Program(machine.place(step).memory)
        calls = []
        for graph in step.graph_order(1):
            program.run(graph)
            calls += calls_of(card.calls)
        return calls, program.plan.size(machine.gpus[0].buffer_type)

    return step_of


@pytest.mark.parametrize(("tokens", "pytorchs_mib"), [(512, 5716), (8192, 20_360)])
def test_launches_and_memory(step_of, tokens, pytorchs_mib):
    """PyTorch's memory was measured on an H100."""
    calls, planned = step_of(tokens)
    print(f"\n{len(calls)} launches for {yardsticks_launches(tokens)}, in {planned / 2**20:,.0f} MiB")
    assert len(calls) <= 1.3 * yardsticks_launches(tokens)
    assert planned <= 0.6 * pytorchs_mib * 2**20


def test_every_operand_of_a_product_begins_on_a_cache_line(step_of):
    products = [call for call in step_of(512)[0] if call.function.name.startswith("wgmma")]
    assert {array.address % 128 for call in products for array in call.arrays if array.rows >= 512} == {0}


@pytest.mark.parametrize(("tokens", "heads_rows"), [(480, 480), (7168, 1792)])
def test_the_bytes_of_activations_moved(step_of, tokens, heads_rows):
    """No weight has so many rows, which tells the activations apart."""
    arrays = [array for call in step_of(tokens)[0] for array in call.arrays]
    moved = sum(array.nbytes for array in arrays if array.rows in (tokens, heads_rows))
    print(f"\n{moved / yardsticks_bytes(tokens):.3f} of the yardstick's bytes")
    assert 0.9 <= moved / yardsticks_bytes(tokens) <= 1.3
