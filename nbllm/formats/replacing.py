"""A result that is still to be judged is written beside an existing file, and replaces it only if good."""

import gc
import logging
import os
from pathlib import Path

from nbllm import custody
from nbllm.formats.output import STAGED_FOR, keep_permissions, sync_folder, writing

log = logging.getLogger(__name__)

#: With what is added to it, a stem of so many bytes stays within the 255 that systems allow.
_LONGEST_STEM = 220


def unused_sibling(path: Path, label: str) -> Path:
    """NAME-label beside `path`, or else NAME-label-2 and so on, with the same suffix."""
    stem = os.fsencode(path.stem)[:_LONGEST_STEM].decode(errors="ignore")
    name = path.with_name(f"{stem}-{label}{path.suffix}")
    number = 1
    while os.path.lexists(name):
        number += 1
        name = path.with_name(f"{stem}-{label}-{number}{path.suffix}")
    return name


def _beside_target(final: Path) -> Path:
    """A link may lead to another disk, and a file cannot be renamed across disks."""
    return final.resolve().with_name(final.name) if final.is_symlink() else final


def staging_path(final: Path) -> Path:
    """Where to write a result that may prove too bad to replace the file at `final`."""
    if not final.is_file():
        return final
    staged = unused_sibling(_beside_target(final), "new")
    custody.claim(staged)  # which also clears what a killed run left half written under that name
    target = staged.resolve()
    STAGED_FOR[target] = final.resolve()
    custody.at_exit(lambda: STAGED_FOR.pop(target, None))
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
