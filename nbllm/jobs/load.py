"""Opens a model that stays in memory."""

from collections.abc import Sequence

from nbllm import file_guards
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.opening import open_with_adapters
from nbllm.settings import Adapters, MachineSettings, PathLike
from nbllm.settings.running import ModelSettings


@file_guards.job()
def load(
    model: PathLike,
    lora: Adapters = (),
    *,
    offline: bool = False,
    override_kv: Sequence[str] = (),
    ignore_keys: Sequence[str] = (),
) -> LoadedModel:
    """Gives a model for `generate`, `generate_replies`, `evaluate`, `perplexity` and `choice_accuracy`.

    The file is read once. The settings of each call choose the threads and the devices.
    """
    reading = ModelSettings(offline=offline, override_kv=override_kv, ignore_keys=ignore_keys)
    loaded = open_with_adapters(model, lora, reading, MachineSettings())
    loaded.stay_in_memory()
    return loaded
