"""Real MPI processes on this machine."""

import importlib.util
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import NBLLM, ROOT

MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs the mpi extra"
)
#: Far longer than any of these takes. It turns a hang into a failure.
LIMIT = 300


def start(*commands, **environment):
    """One command for each rank."""
    words = [word for command in commands for word in (":", "-n", "1", *map(str, command))][1:]
    environment = (
        os.environ
        | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "MPIEXEC_TIMEOUT": str(LIMIT),
        }
        | environment
    )
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([MPIEXEC, *words], env=environment, text=True, **pipes)


def nbllm_on(*lines, **environment):
    return start(*([*NBLLM, *shlex.split(line)] for line in lines), **environment)


def finish(process):
    out, err = process.communicate(timeout=LIMIT)
    return process.returncode, out, err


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
