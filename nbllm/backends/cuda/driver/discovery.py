"""Finds the cards, quickly where there are none."""

import importlib
from collections.abc import Iterable

from nbllm.backends.cuda import INSTALLED, SIMULATED
from nbllm.backends.cuda.driver.card import OLDEST_CAPABILITY, Card, CardError
from nbllm.errors import NbllmError


def find_cards(names: Iterable[str] | None = None, turn: int | None = None) -> list[Card]:
    """Finds the usable cards, or those that are named, or the one whose `turn` it is.

    If there is none, it raises an error that says why.
    """
    if not INSTALLED:
        raise NbllmError("nbllm was installed without its cuda extra (pip install '.[cuda]')")
    if SIMULATED:
        from nbllm.backends.cuda.driver.simulator import SimulatedCard

        return [SimulatedCard()]
    try:
        return _real_cards(names, turn)
    except (ImportError, AttributeError, OSError) as error:  # as from packages that do not fit together
        raise NbllmError(f"the CUDA packages do not load ({error}); install '.[cuda]' again") from None


def _real_cards(names: Iterable[str] | None, turn: int | None) -> list[Card]:
    from nbllm.backends.cuda.driver import real_card

    cards: list[Card] = []
    reason = "the driver lists no such card"
    numbers = [
        number for number in range(real_card.count_cards()) if names is None or f"CUDA{number}" in names
    ]
    for number in numbers if turn is None or not numbers else [numbers[turn % len(numbers)]]:
        try:
            card = real_card.open_card(number)
            card.free_memory = card.measure_free_memory()
        except CardError as error:  # one card may be full, or reserved, while others are free
            reason = f"CUDA{number} cannot be opened: {error.cause}"
            continue
        if card.capability >= OLDEST_CAPABILITY:
            cards.append(card)
        else:
            reason = f"{card.model} is older than compute capability 7.5"
    if not cards:
        raise NbllmError(reason)
    importlib.import_module("nbllm.backends.cuda.toolkit")  # slow, so only once there is a card to use
    return cards
