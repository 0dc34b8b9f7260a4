"""Output files: checked before the work starts, and either written whole or not at all."""

import gc
import json
import logging
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nbllm import file_guards
from nbllm.dtypes import DType
from nbllm.errors import NbllmError, WriteError
from nbllm.file_guards import partial_name
from nbllm.formats.ollama.store import PREFIX, store_folders
from nbllm.formats.stored_tensor import NotFiniteTensorError, StoredTensor, require_finite
from nbllm.settings import PathLike
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

#: The file that each staged result may replace, and whose permissions it has from the start.
STAGED_FOR: dict[Path, Path] = {}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a failure of the system under the file's name."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def side_output() -> Iterator[None]:
    """Turns a failure to write into a warning, so that it does not cost the job its result."""
    try:
        yield
    except WriteError as error:
        log.warning("%s The run goes on without it.", str(error))


def _is_same_file(other: object, target: Path) -> bool:
    """Tells whether a path or an open stream, such as a redirected standard input, is the target."""
    if isinstance(other, str | os.PathLike):
        with suppress(OSError, ValueError):  # it is missing, or no name of a file at all
            return Path(other).resolve() == target or target.samefile(other)
    elif hasattr(other, "fileno"):
        with suppress(OSError, ValueError):
            return os.path.samestat(os.fstat(other.fileno()), target.stat())
    return False


def refuse_ollamas_folder(path: Path, inputs: Sequence[object]) -> None:
    if any(isinstance(each, str) and each.startswith(PREFIX) for each in inputs):
        for store in store_folders():
            if path.resolve().is_relative_to(store.resolve()):
                raise NbllmError(
                    f"Cannot write {path}: {store} is Ollama's own folder. Choose another place."
                )


def rehearse_writing(target: Path) -> None:
    """Tries the last step of a write early, as some systems refuse a name only when a file gets it."""
    trial = partial_name(target)
    trial.mkdir()
    try:
        (trial / "empty").touch()
        (trial / "empty").replace(trial / target.name)
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def check_output(path: Path, others: Sequence[object] = ()) -> None:
    """Fails unless `path` can be written without replacing any of `others`."""
    with writing(path):
        target = path.resolve()
        if target.is_dir():
            raise NbllmError(f"Cannot write {path}: it is a folder. Give a file name.")
        if target.exists() and not target.is_file():
            raise NbllmError(f"Cannot write {path}: it is not a regular file.")
        if not target.parent.is_dir():
            raise NbllmError(f"Cannot write {path}: the folder {target.parent} does not exist.")
        # A loaded model stands for its files.
        files = [file for each in others for file in getattr(each, "paths", [each])]
        for other in (*files, *file_guards.other_inputs()):
            if _is_same_file(other, target):
                name = other if isinstance(other, str | os.PathLike) else "the input stream's file"
                raise NbllmError(
                    f"Writing {path} would overwrite {name}, which this run uses. Choose another name."
                )
        refuse_ollamas_folder(path, others)
        rehearse_writing(target)


def claim_outputs(
    paths: Sequence[PathLike | None], inputs: Sequence[object], data: Sequence[object] = ()
) -> None:
    """Checks outputs and locks them against other runs. They must differ, and lie in no data folder."""
    for at, path in enumerate(paths):
        if path is not None:
            check_output(Path(path), [*inputs, *paths[:at]])
            for each in (each for each in data if isinstance(each, str | os.PathLike)):
                if Path(each).resolve() in Path(path).resolve().parents:
                    raise NbllmError(f"A later run would read {path} as data, so keep it outside {each}.")
    for path in filter(None, paths):
        file_guards.claim(Path(path))


def unused_name(path: Path, may_reuse: Callable[[Path], bool] = lambda _: False) -> Path:
    """Names an output that the user did not name: `path`, or else NAME-2, NAME-3 and so on."""
    name = path
    number = 1
    while os.path.lexists(name) and not may_reuse(name):
        number += 1
        name = path.with_stem(f"{path.stem}-{number}")
    if name != path:
        log.info("%s exists already and is kept, so this run writes %s.", path, name)
    return name


def check_space(path: Path, size: int, what: str = "") -> None:
    free = shutil.disk_usage(path.resolve().parent).free
    if size > free:
        subject = what or f"Cannot write {path}: it"
        raise NbllmError(
            f"{subject} takes {format_bytes(size)}, and {format_bytes(free)} is free on the disk."
        )


def claim_new_folder(path: Path, inputs: Sequence[object] = ()) -> None:
    with writing(path):
        refuse_ollamas_folder(path, inputs)
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise NbllmError(
                f"Cannot write the folder {path}: something is there already. Choose another name."
            )
        if not path.resolve().parent.is_dir():
            raise NbllmError(f"Cannot write {path}: the folder {path.resolve().parent} does not exist.")
        rehearse_writing(path.resolve())
    file_guards.claim(path)


def sync_folder(folder: Path) -> None:
    """Flushes a folder, where the system can, so that a new name survives a loss of power."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def keep_permissions(replaced: Path, new: Path) -> None:
    with suppress(OSError):  # nothing is replaced, or the file system has no permissions
        shutil.copymode(replaced, new)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose file takes the name `path` only once it is whole and synced."""
    target = path.resolve()
    temporary = partial_name(target)
    replaced = STAGED_FOR.get(target, target)
    with writing(path):
        try:
            if replaced.exists():  # its permissions stay, and until then nobody else may read the new file
                temporary.touch(stat.S_IRUSR | stat.S_IWUSR)
            yield temporary
            _sync_file(temporary)
            keep_permissions(replaced, temporary)
            file_guards.require_unchanged()
            temporary.replace(target)
            sync_folder(target.parent)
        finally:
            with suppress(OSError):  # the next run on this output removes it
                temporary.unlink(missing_ok=True)


def write_json_lines(path: Path, records: Iterable[object], like: Path | None = None) -> None:
    """Writes a line for each record. The file gets the permissions of `like`, if that exists."""
    # Half of a surrogate pair has no UTF-8, and its escape is that of JSON.
    with atomic_write(path) as new, new.open("w", encoding="utf-8", errors="backslashreplace") as file:
        if like:
            keep_permissions(like, new)
        for record in records:
            print(json.dumps(record, ensure_ascii=False, default=str), file=file)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder that takes the name `path` once whole. It replaces only an empty one."""
    target = path.resolve()
    temporary = partial_name(target)
    with writing(path):
        try:
            temporary.mkdir()
            keep_permissions(target, temporary)
            yield temporary
            for file in temporary.iterdir():
                _sync_file(file)
            file_guards.require_unchanged()
            if target.exists():
                target.rmdir()
            temporary.rename(target)
            sync_folder(target.parent)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def write_tensor(file: BinaryIO, name: str, tensor: StoredTensor, path: Path) -> None:
    try:
        for piece in tensor.pieces():
            require_finite(piece, tensor.dtype)
            file.write(np.ascontiguousarray(piece).data)
    except NotFiniteTensorError:
        is_narrow = tensor.dtype not in (DType.F32, DType.BF16)
        hint = f" {tensor.dtype.name} ends at 65,504; try bf16 or f32." if is_narrow else ""
        raise NbllmError(
            f"{name} holds a value that is not finite, so {path} was not written.{hint}"
        ) from None


#: With what is added to it, a stem of so many bytes stays within the 255 that systems allow.
_LONGEST_STEM = 220


def unused_sibling(path: Path, label: str) -> Path:
    """Finds a free name beside a file: NAME-label, or else NAME-label-2 and so on, with its suffix."""
    stem = os.fsencode(path.stem)[:_LONGEST_STEM].decode(errors="ignore")
    name = path.with_name(f"{stem}-{label}{path.suffix}")
    number = 1
    while os.path.lexists(name):
        number += 1
        name = path.with_name(f"{stem}-{label}-{number}{path.suffix}")
    return name


def _beside_target(final: Path) -> Path:
    """Follows a link to its target's folder, since a file cannot be renamed across disks."""
    return final.resolve().with_name(final.name) if final.is_symlink() else final


def staging_path(final: Path) -> Path:
    """Returns where to write a result that must be judged before it replaces the file at `final`."""
    if not final.is_file():
        return final
    staged = unused_sibling(_beside_target(final), "new")
    file_guards.claim(staged)  # which also clears what a killed run left half written under that name
    target = staged.resolve()
    STAGED_FOR[target] = final.resolve()
    file_guards.at_exit(lambda: STAGED_FOR.pop(target, None))
    return staged


def settle(staged: Path, final: Path, is_good: bool) -> Path:
    """Gives a good result the name `final`, and a bad one a name of its own. Returns where it now is."""
    if staged == final:
        return final
    destination = final if is_good else unused_sibling(_beside_target(final), "worse")
    target = destination.resolve()
    gc.collect()  # Windows renames no mapped file, and a cycle of references can keep a map alive
    with writing(destination):
        keep_permissions(final, staged)
        staged.replace(target)
    sync_folder(target.parent)
    if not is_good:
        log.warning("%s is left as it was, and the new file is %s.", final, destination)
    return destination
