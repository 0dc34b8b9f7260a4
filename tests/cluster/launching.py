"""Real MPI processes on this machine."""

import importlib.util
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import NBLLM, ROOT

#: NBLLM_TEST_MPI names the folder of another MPI than the extra's, such as Open MPI.
OTHER_MPI = os.environ.get("NBLLM_TEST_MPI")
_FOLDER = Path(OTHER_MPI, "bin") if OTHER_MPI else Path(sys.executable).parent
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(_FOLDER), os.environ["PATH"]]))
IS_OPEN_MPI = bool(MPIEXEC) and Path(MPIEXEC).with_name("ompi_info").exists()
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs the mpi extra"
)
#: Far longer than any of these takes. It turns a hang into a failure.
LIMIT = 300


def mpi_environment():
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "MPIEXEC_TIMEOUT": str(LIMIT),
    }
    if OTHER_MPI:
        environment["MPI4PY_LIBMPI"] = str(Path(OTHER_MPI, "lib"))
    if IS_OPEN_MPI:  # it refuses root, and more ranks than cores
        environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        environment["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    return environment


def start(*commands, launcher=(MPIEXEC,), **environment):
    """One command for each rank."""
    words = [word for command in commands for word in (":", "-n", "1", *map(str, command))][1:]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*launcher, *words], env=mpi_environment() | environment, text=True, **pipes)


def nbllm_on(*lines, **environment):
    return start(*([*NBLLM, *shlex.split(line)] for line in lines), **environment)


def finish(process):
    out, err = process.communicate(timeout=LIMIT)
    return process.returncode, out, err


def wait_for_steps(process, count, log=Path("log")):
    deadline = time.monotonic() + LIMIT
    while not (log.exists() and log.read_text().count('"step"') >= count):
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.01)


def on_ranks(count, function, *arguments):
    """Each rank's result of a function at the top of a test module."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        code, _, err = finish(start(*[[sys.executable, "-m", __name__, folder]] * count))
        assert code == 0, err
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


if __name__ == "__main__":
    from nbllm import cluster

    function, arguments = pickle.loads(Path(sys.argv[1], "call").read_bytes())
    Path(sys.argv[1], str(cluster.launched()[0])).write_bytes(pickle.dumps(function(*arguments)))
