"""Which tensors train, and whether directly or through an adapter."""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from nbllm.dtypes import dtype_named
from nbllm.errors import NbllmError
from nbllm.formats.adapter import HALVES, Adapter
from nbllm.formats.model_file import EMBEDDING, HEAD, ModelFile, block_of
from nbllm.models.body import Body
from nbllm.models.loading import open_adapter
from nbllm.models.lora import new_adapter
from nbllm.models.weights import Tuning, Weights
from nbllm.settings import FinetuneSettings
from nbllm.settings.training import DEFAULT_LORA_RANK

log = logging.getLogger(__name__)


def _matching(flag: str, patterns: Sequence[str], names: Sequence[str], among: str) -> list[str]:
    for pattern in patterns:
        if not any(re.search(pattern, name) for name in names):
            kinds = dict.fromkeys(re.sub(r"^blk\.\d+\.", "blk.N.", name) for name in names)
            raise NbllmError(f"{flag} '{pattern}' matches no tensor {among}: {', '.join(kinds)}.")
    return [name for name in names if any(re.search(pattern, name) for pattern in patterns)]


def _after_the_blocks(body: Body) -> list[str]:
    """The final norm, and a head that is not the embedding. Weights are in the order of their first use."""
    return list(itertools.takewhile(lambda name: block_of(name) is None, reversed(list(body.weights))))


def _narrowed(names: list[str], body: Body, settings: FinetuneSettings, among: str) -> list[str]:
    """Each of the settings can only take names away."""
    frozen = set(_matching("--freeze", settings.freeze, names, among))
    if last := settings.last_layers:
        blocks = body.blocks.size.layers
        if last > blocks:
            raise NbllmError(f"--last-layers is {last}, and the model has {blocks} blocks.")
        kept = range(blocks - last, blocks)
        final = _after_the_blocks(body)
        names = [name for name in names if block_of(name) in kept or name in final]
        among += " and within --last-layers"
    if settings.train:
        names = _matching("--train", settings.train, names, among)
    names = [name for name in names if name not in frozen]
    if settings.tensor_filter:
        names = list(filter(settings.tensor_filter, names))
    if not names:
        raise NbllmError("Every tensor is frozen or filtered out, so there is nothing to train.")
    return names


def _lora_targets(body: Body, settings: FinetuneSettings) -> list[str]:
    if not settings.lora_targets:
        return [name for name in body.blocks.linear_weights if not name.endswith(body.blocks.spared)]
    # llama.cpp cannot run an adapter on an embedding that is also the head.
    possible = ([EMBEDDING] if HEAD in body.weights else []) + body.blocks.linear_weights
    return _matching("--lora-targets", settings.lora_targets, possible, "that can take an adapter")


def _continued(model: ModelFile, settings: FinetuneSettings) -> Adapter:
    assert settings.lora is not None
    adapter = open_adapter(model, settings.lora)
    adapter.require_only_pairs("trained further")
    for name, pair in adapter.pairs.items():
        rank = pair.rank
        if settings.lora_rank not in (None, rank):
            raise adapter.file.error(f"{name} has rank {rank}, which --lora-rank cannot change.")
        if settings.lora_alpha and abs(settings.lora_alpha / rank - pair.scale) > 1e-6 * pair.scale:
            raise adapter.file.error(f"its alpha is {pair.scale * rank:g}, which --lora-alpha cannot change.")
    return adapter


def uses_lora(model: ModelFile, settings: FinetuneSettings) -> bool:
    return settings.asks_for_lora or (model.is_quantized and not settings.full)


def _tuning(model: ModelFile, settings: FinetuneSettings) -> Tuning:
    body = Body(Weights(model))
    dtype = dtype_named(settings.dtype)
    if not uses_lora(model, settings):
        names = _narrowed(list(body.weights), body, settings, "of the model")
        return Tuning((), frozenset(names), dtype)
    if settings.lora is None:
        names = _narrowed(_lora_targets(body, settings), body, settings, "that LoRA would change")
        rank = settings.lora_rank or DEFAULT_LORA_RANK
        adapter = new_adapter(model, names, rank, settings.lora_alpha or 2 * rank, settings.seed)
    else:
        adapter = _continued(model, settings)
        among = "that can train in the adapter"
        names = [name for name in adapter.pairs if name != HEAD]
        if settings.lora_targets:
            names = _matching("--lora-targets", settings.lora_targets, names, among)
        names = _narrowed(names, body, settings, among)
    return Tuning((adapter,), frozenset(name + end for name in names for end in HALVES), dtype)


def choose_weights(model: ModelFile, settings: FinetuneSettings, keeps_signs: bool = True) -> Weights:
    """Gives the run's one set of weights. Building a body finds them all."""
    return Body(Weights(model, replace(_tuning(model, settings), keeps_signs=keeps_signs))).weights


def announce(model: ModelFile, settings: FinetuneSettings, tuning: Tuning) -> None:
    if not tuning.adapters:
        if model.is_quantized:
            log.info("The quantized tensors that train are widened to %s.", settings.dtype)
        return
    if not settings.asks_for_lora:
        log.info("The model is quantized, so this trains a LoRA adapter. --full trains the model itself.")
    if HEAD in tuning.adapters[0].pairs:
        log.info("The adapter's pair for %s is applied and kept, but does not train.", HEAD)
