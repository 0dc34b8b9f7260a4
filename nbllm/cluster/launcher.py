"""Notices a launcher such as mpiexec, and joins its ranks. MPI is loaded only then."""

import contextvars
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nbllm.cluster.ranks import Ranks, as_current, current
from nbllm.errors import NbllmError
from nbllm.settings.base import Settings

#: The variables for the rank and the number of ranks: MPICH's and Intel's, Open MPI's, and srun's.
_VARIABLES = (
    ("PMI_RANK", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_IS_JOINED = contextvars.ContextVar("is_joined", default=False)


def launched() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks, as its launcher tells them."""
    if os.environ.get("NBLLM_MPI") == "0":
        return 0, 1
    for rank_variable, size_variable in _VARIABLES:
        rank = os.environ.get(rank_variable, "")
        size = os.environ.get(size_variable, "")
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


@contextmanager
def _mpi_job(size: int) -> Iterator[Ranks]:
    try:
        from nbllm.cluster.mpi import MpiRanks
    except (ImportError, RuntimeError) as error:  # the latter if mpi4py finds no MPI library
        raise NbllmError(
            f"This was started as {size} ranks, and MPI is not installed ({str(error).splitlines()[0]}). "
            "Run pip install '.[mpi]', or leave out mpiexec."
        ) from None
    ranks = MpiRanks()
    if ranks.size != size:
        raise NbllmError(
            f"This was started as {size} ranks, and MPI finds {ranks.size}. So the launcher is not that of "
            "the MPI library which mpi4py loads. Use its own mpiexec, or srun --mpi=pmi2."
        )
    with ranks.ending_together():
        yield ranks


@contextmanager
def joined() -> Iterator[Ranks]:
    """Makes all the ranks current, and ends with an error on all if it does on any. It may be nested."""
    size = launched()[1]
    logger = logging.getLogger("nbllm")
    with ExitStack() as stack:
        if size > 1 and not _IS_JOINED.get():
            stack.callback(_IS_JOINED.reset, _IS_JOINED.set(True))
            ranks = stack.enter_context(_mpi_job(size))
            stack.enter_context(as_current(ranks))
            if not ranks.is_first:
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield current()


@contextmanager
def together(job: str, settings: Settings) -> Iterator[Ranks]:
    """Joins the ranks for a job that they divide. Its settings decide when they meet, so those come first."""
    with joined() as ranks:
        ranks.require_same(lambda: {"its job": job})
        ranks.require_same(lambda: {f"the setting {name}": x for name, x in settings.shared().items()})
        yield ranks
