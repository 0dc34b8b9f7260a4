"""Two hosts as network namespaces. Each has its own name and folders, and one link joins them."""

import json
import secrets
import shlex
import shutil
import subprocess
import time

import psutil
import pytest

from tests.cluster.launching import IS_OPEN_MPI, LIMIT, MPIEXEC, finish, needs_mpi, start, wait_for_steps
from tests.support import HARBOUR, NBLLM, TINY, logged, run

pytestmark = needs_mpi
TUNE = "finetune -m model.gguf -f text.txt -c 32 -b 64 -lr 1e-4 -dev none -o out.gguf --log log --json"
ADDRESSES = ("10.77.0.1", "10.77.0.2")
#: It stands in for ssh: it runs a shell command on the host that has the given address.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=${{1##*.}}
shift
exec ip netns exec {prefix}$host unshare --uts sh -c '
    hostname host$0 && mount --bind {folder}/$0 /mnt && mount -t tmpfs none /dev/shm && cd /mnt &&
    TMPDIR=/mnt/tmp exec sh -c "$*"' $host "$@"
"""


class Hosts:
    def __init__(self, folder):
        self.names = [f"nbllm-{folder.name}-{host}" for host in (1, 2)]
        self.folders = [folder / str(host) for host in (1, 2)]
        for each in self.folders:
            (each / "tmp").mkdir(parents=True)
            shutil.copy(TINY, each / "model.gguf")
            shutil.copy(HARBOUR, each / "text.txt")
        self.shell = folder / "remote-shell"
        self.shell.write_text(REMOTE_SHELL.format(prefix=self.names[0][:-1], folder=folder))
        self.shell.chmod(0o700)

    def connect(self):
        for name in self.names:
            run("ip", "netns", "add", name)
        first, second = self.names
        run("ip", "-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        for name, address in zip(self.names, ADDRESSES, strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            run("ip", "-n", name, "link", "set", "lo", "up")
        self.mend_link()

    def mend_link(self):
        for name in self.names:
            run("ip", "-n", name, "link", "set", "eth0", "up")
        while not all("state UP" in run("ip", "-n", name, "link", "show", "eth0") for name in self.names):
            time.sleep(0.1)

    def cut_link(self):
        run("ip", "-n", self.names[1], "link", "set", "eth0", "down")

    def has_ranks(self):
        pids = {int(pid) for name in self.names for pid in run("ip", "netns", "pids", name).split()}
        commands = [each.info["cmdline"] for each in psutil.process_iter(["cmdline"]) if each.pid in pids]
        return any(command and command[: len(NBLLM)] == NBLLM for command in commands)

    def remove(self):
        for name in self.names:
            subprocess.run(f"ip netns pids {name} | xargs -r kill -9; ip netns delete {name}", shell=True)

    def start(self, line):
        """Each rank's messages go to a file on its host, as nothing crosses a cut link."""
        if IS_OPEN_MPI:
            flags = ["--prtemca", "plm_ssh_agent", self.shell, "--map-by", "node"]
            flags += ["--host", ",".join(ADDRESSES)]
        else:
            flags = ["-launcher", "rsh", "-launcher-exec", self.shell, "-iface", "eth0"]
            flags += ["-hosts", ",".join(ADDRESSES)]
        rank = ["sh", "-c", 'exec "$@" 2>messages', "sh", *NBLLM, *shlex.split(line)]
        launch = shlex.join(map(str, ["exec", MPIEXEC, *flags]))
        launcher = [self.shell, ADDRESSES[0], f"{launch} -n 2 {shlex.join(rank)}"]
        # The hosts have one kernel, so the libraries would otherwise go through its memory.
        over_tcp = {"UCX_TLS": "tcp,self", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"}
        return start(launcher=launcher, NBLLM_MPI_TIMEOUT="10", **over_tcp)

    def messages(self):
        return [(folder / "messages").read_text() for folder in self.folders]


@pytest.fixture
def hosts(tmp_path):
    probe = ["unshare", "--net", "--mount", "--uts", "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    hosts = Hosts(tmp_path / secrets.token_hex(4))
    try:
        hosts.connect()
        yield hosts
    finally:
        hosts.remove()


def test_a_cut_link_ends_both_hosts_and_the_run_resumes(hosts):
    first, second = hosts.folders
    process = hosts.start(f"{TUNE} --steps 9999 --checkpoint-every 3")
    wait_for_steps(process, 8, first / "log")
    hosts.cut_link()
    deadline = time.monotonic() + LIMIT
    while hosts.has_ranks():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    said = hosts.messages()
    assert "Rank 0, on host1, has heard nothing from rank 1, on host2" in said[0]
    assert "in out.gguf.checkpoints is intact" in said[0]
    assert "Rank 1, on host2, has heard nothing from rank 0, on host1" in said[1]

    hosts.mend_link()  # Open MPI's launcher waits to hear from the other host
    assert finish(process)[0] != 0
    line = f"{TUNE} --steps {len(logged(first / 'log', 'loss')) + 5}"
    code, out, err = finish(hosts.start(f"{line} --resume"))
    assert (code, json.loads(out)["status"]) == (0, "completed"), err
    assert "Resuming after step" in hosts.messages()[0]
    assert sorted(path.name for path in second.iterdir()) == ["messages", "model.gguf", "text.txt", "tmp"]
    run(*NBLLM, *shlex.split(f"{line} -o whole.gguf --log whole"), cwd=second)
    assert logged(first / "log", "loss") == pytest.approx(logged(second / "whole", "loss"), abs=1e-4)
