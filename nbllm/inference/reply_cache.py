"""Keeps a model's replies to the general prompts on disk, so that a second run on it need not write them."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from nbllm.backends.cpu.target import PROCESSOR, WIDTH
from nbllm.backends.kernel_cache import cached_bytes
from nbllm.formats.snapshot import digest
from nbllm.inference.loaded import LoadedModel


def _arithmetic(model: LoadedModel) -> list[object]:
    """Gives what the last bits of a result depend on. The cache's folder is named after the kernels."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("models/**/*.py"), *package.glob("inference/*.py")])
    settings = model.settings
    devices = settings.gpu_layers, settings.devices, settings.override_tensors
    code = [source.read_text("utf-8") for source in sources]
    return [code, PROCESSOR, WIDTH, model.cpu_default, settings.matmul, devices]


def cached_answer[Answer](
    model: LoadedModel, question: object, kind: type[Answer], ask: Callable[[], Answer]
) -> Answer:
    """Calls `ask` only once for this model. `question` must hold all else that the answer depends on."""
    key = digest(model.digest, sorted(model.tokenizer.end_ids), question, _arithmetic(model))
    # MessagePack, unlike JSON, keeps a loss that is not finite.
    stored = cached_bytes(lambda: msgspec.msgpack.encode(ask()), "replies", key)
    return msgspec.msgpack.decode(stored, type=kind)
