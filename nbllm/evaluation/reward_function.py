"""Calls a user's function that scores replies, in the way that TRL calls a reward function."""

import asyncio
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import numbers
import os
import reprlib
import sys
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from nbllm.datasets.chat.questions import Question
from nbllm.errors import NbllmError, RewardError
from nbllm.settings.checks import Check, function_of, name_of

#: The sums and squares of larger scores could overflow.
LARGEST_SCORE = 1e30


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keeps standard output for the result, also from the processes that a function starts."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _is_importable_by_name(path: Path) -> bool:
    """A file such as random.py must not take the place of the module that has its name."""
    importlib.invalidate_caches()
    found = importlib.machinery.PathFinder.find_spec(path.stem)
    origins = [found and found.origin]
    if path.stem in sys.modules:
        origins.append(getattr(sys.modules[path.stem], "__file__", None))
    return path.stem not in sys.stdlib_module_names and set(origins) == {str(path)}


@functools.cache
def _module(path: Path, source: bytes) -> ModuleType:
    """Runs a file once, as a module that finds the files beside it, and that a process pool can find."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = path.stem
    if not _is_importable_by_name(path):
        name = f"nbllm_check_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _loaded(check: str, flag: str) -> Callable[..., Any]:
    path, name = function_of(check)
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        raise NbllmError(f"{flag} {check}: there is no file {path}.")
    try:
        with _output_to_stderr():
            function = getattr(_module(Path(path).resolve(), Path(path).read_bytes()), name, None)
    except (Exception, SystemExit) as error:
        raise NbllmError(f"{flag} {check}: loading {path} raised {type(error).__name__}: {error}") from None
    if not callable(function):
        raise NbllmError(f"{flag} {check}: {path} has no function {name}.")
    return function  # type: ignore[no-any-return]


@functools.cache
def _event_loop() -> tuple[ThreadPoolExecutor, asyncio.Runner]:
    """A client or a semaphore works with only one loop. A notebook's main thread runs another already."""
    return ThreadPoolExecutor(1), asyncio.Runner()


def _awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    thread, runner = _event_loop()
    return thread.submit(runner.run, coroutine).result()


def _to_python(value: Any) -> Any:
    """Converts NumPy and PyTorch values to lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_score(value: Any) -> bool:
    return isinstance(value, numbers.Real) and -LARGEST_SCORE <= float(value) <= LARGEST_SCORE


class RewardFunction:
    """A call has the replies to one row, so that an error can name it."""

    def __init__(self, check: Check, questions: Sequence[Question], flag: str) -> None:
        self._function = check if callable(check) else _loaded(check, flag)
        self._name = name_of(check)
        self._columns = dict.fromkeys(key for each in questions for key in each.record if key != "prompt")
        self._parameters = inspect.signature(self._function).parameters
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        #: What the function has given to `log_metric`, by name.
        self.metrics = defaultdict[str, list[float]](list)

    def _log_metric(self, name: str, value: Any) -> None:
        if _is_score(number := _to_python(value)):
            self.metrics[str(name)].append(float(number))

    def __call__(
        self,
        question: Question,
        replies: Sequence[str],
        tokens: Sequence[list[int]] | None,
        step: int = 0,
        steps: int = 1,
    ) -> list[float | None]:
        """Scores the replies, with None for one that the function does not apply to."""
        row = {key: question.record.get(key) for key in self._columns}
        row["prompts"] = question.messages if question.is_conversational else question.text
        arguments: dict[str, Any] = {key: [value] * len(replies) for key, value in row.items()}
        arguments["completions"] = [
            [{"role": "assistant", "content": reply}] if question.is_conversational else reply
            for reply in replies
        ]
        if tokens is not None:
            arguments["completion_ids"] = list(map(list, tokens))
        arguments["trainer_state"] = SimpleNamespace(global_step=step, max_steps=steps)
        arguments["log_metric"] = self._log_metric
        arguments["log_extra"] = lambda column, values: None  # it fills a table that only TRL has
        taken = {key: x for key, x in arguments.items() if self._takes_any or key in self._parameters}
        try:
            with _output_to_stderr():
                result = self._function(**taken)
                if inspect.iscoroutine(result):
                    result = _awaited(result)
        except (Exception, SystemExit) as error:
            raise RewardError(
                f"{question.origin}: {self._name} raised {type(error).__name__}: {error}."
            ) from None
        values = (
            list(map(_to_python, _to_python(result))) if isinstance(_to_python(result), list | tuple) else []
        )
        if len(values) != len(replies) or not all(x is None or _is_score(x) for x in values):
            raise RewardError(
                f"{question.origin}: {self._name} returned {reprlib.repr(result)}. "
                "It must return a list with one finite number for each completion, or None in its place."
            )
        return [None if value is None else float(value) for value in values]
