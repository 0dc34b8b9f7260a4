"""What all the settings classes share: the types of paths, and the checks of ranges."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import BinaryIO, TextIO, TypeAlias

from nbllm.errors import SettingError

PathLike: TypeAlias = str | os.PathLike[str]
#: The path of a file or a folder, or an open stream such as `io.StringIO`.
TextSource: TypeAlias = PathLike | TextIO | BinaryIO
DataSource: TypeAlias = TextSource | Sequence[TextSource]
#: A LoRA adapter's path, or a list whose entries are paths or (path, strength) pairs. Their effects add up.
Adapters: TypeAlias = PathLike | Sequence[PathLike | tuple[PathLike, float]]

_OF_A_MACHINE = {"threads", "micro_batch_size", "max_memory", "recompute", "offline"}
_OF_A_MACHINE |= {"gpu_layers", "devices", "override_tensors", "offload_optimizer"}
#: The last is a function, and the tensors that it chooses are compared.
_FILES = {"val_file", "watch_file", "chat_template", "lora", "compare", "kl_divergence_base"}
_FILES |= {"log", "report", "modelfile", "token_losses", "checkpoint_dir", "tensor_filter"}


def compiled(setting: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise SettingError(setting, f"has the invalid pattern {pattern!r}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        pass

    def shared(self) -> dict[str, object]:
        """What the ranks of a job must agree on. Files may have other paths, and are compared apart."""
        values = {
            each.name: getattr(self, each.name) for each in fields(self) if each.name not in _OF_A_MACHINE
        }
        return {name: bool(value) if name in _FILES else value for name, value in values.items()}

    def _require(self, setting: str, holds: bool, rule: str) -> None:
        if not holds:
            raise SettingError(setting, f"must be {rule}, not {getattr(self, setting)!r}")

    def _require_counts(self, *settings: str, least: int = 1) -> None:
        for setting in settings:
            value = getattr(self, setting)
            holds = value is None or (hasattr(value, "__index__") and value >= least)
            self._require(setting, holds, f"a whole number from {least} up")

    def _require_one_of(self, setting: str, choices: tuple[str, ...]) -> None:
        is_default = getattr(self, setting) == getattr(type(self), setting)
        self._require(
            setting, is_default or getattr(self, setting) in choices, f"one of {', '.join(choices)}"
        )

    def _require_patterns(self, setting: str) -> None:
        if isinstance(patterns := getattr(self, setting), str):  # one pattern, not a list of letters
            object.__setattr__(self, setting, patterns := (patterns,))
        for pattern in patterns:
            compiled(setting, pattern)
