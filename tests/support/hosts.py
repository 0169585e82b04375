"""Two hosts on one machine: namespaces with names of their own, joined by a veth pair.

They share files, as hosts with a network file system do, except /etc/hosts and /dev/shm. They reach
nothing but each other. A namespace has no name, so it ends with its last process.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.processes import DEADLINE, run_together, wait_until

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
INTERFACE = "wire"

# `cat` holds the namespaces until this process closes its stdin, or dies.
_BOOT = """hostname "$0" && mount --bind hosts /etc/hosts && mount -t tmpfs tmpfs /dev/shm &&
ip link set lo up && echo up && exec cat"""


class NotPermittedError(Exception):
    pass


class Host:
    def __init__(self, name, directory):
        self.name, self.address = name, ADDRESSES[name]
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", _BOOT, name],
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (answer := self.holder.stdout.readline()) != "up\n":
            raise NotPermittedError(answer + self.holder.communicate(timeout=DEADLINE)[0])
        self.network = os.readlink(f"/proc/{self.holder.pid}/ns/net")

    def command(self, *arguments):
        """A command that runs the given one on this host, in the hosts' directory."""
        enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount", "--wd"]
        return [*enter, *map(str, arguments)]

    def ip(self, arguments):
        command = self.command("ip", *arguments.split())
        result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
        if result.returncode:
            raise NotPermittedError(result.stderr)
        return result.stdout

    def processes(self):
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(path / "ns/net") == self.network:
                    yield int(path.name)

    def close(self):
        # The holder goes last: after it, the kernel may give its network's number to another.
        while pids := set(self.processes()) - {self.holder.pid}:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.holder.communicate(timeout=DEADLINE)


class Hosts:
    def __init__(self, directory, alpha, beta):
        self.directory, self.alpha, self.beta = directory, alpha, beta
        alpha.ip(f"link add {INTERFACE} type veth peer name {INTERFACE} netns {beta.holder.pid}")
        for host in self:
            host.ip(f"link set {INTERFACE} addrgenmode none")
            host.ip(f"address add {host.address}/24 dev {INTERFACE}")
            host.ip(f"link set {INTERFACE} up")
        # The kernel takes up to a second over this, and MPICH ignores the link until then.
        wait_until(lambda: all("state UP" in host.ip(f"link show {INTERFACE}") for host in self))
        self.agent = self._write_agent()

    def __iter__(self):
        return iter((self.alpha, self.beta))

    def _write_agent(self):
        """Stands in for `ssh [options] host words`, which has a shell there run the words."""
        lines = ["#!/bin/sh", 'while [ "${1#-}" != "$1" ]; do shift; done', "host=$1", "shift"]
        lines += [
            f'[ "$host" = {host.name} ] && exec {shlex.join(host.command("sh", "-c"))} "$*"'
            for host in self
        ]
        agent = self.directory / "agent"
        agent.write_text("\n".join([*lines, 'echo "no host is named $host" >&2', "exit 255\n"]))
        agent.chmod(0o755)
        return agent

    def run(self, command_on, env, timeout=DEADLINE):
        """Run `command_on(index)` on both hosts at once, and return the two CompletedProcesses."""
        commands = [host.command(*command_on(index)) for index, host in enumerate(self)]
        return run_together(commands, env, timeout=timeout)

    def mpi_job(self, mpi, ranks_per_host, *python_args, env=None):
        """A command and its environment. The first ranks are on alpha, and the others on beta."""
        slots = ",".join(f"{host.name}:{ranks_per_host}" for host in self)
        in_blocks = ["--map-by", f"ppr:{ranks_per_host}:node"]
        options = {
            "mpich": ["-launcher", "ssh", "-launcher-exec", self.agent, "-hosts", slots],
            "openmpi": ["--prtemca", "plm_ssh_agent", self.agent, "--host", slots, *in_blocks],
        }[mpi.name]
        command = [mpi.mpiexec, *options, "-n", 2 * ranks_per_host, mpi.python, *python_args]
        environ = mpi.environ(INTERFACE) | {"TMPDIR": str(self.directory)} | (env or {})
        return self.alpha.command(*command), environ

    def mpiexec(self, mpi, ranks_per_host, *python_args, env=None, timeout=DEADLINE):
        """Like `mpi.run`, on both hosts."""
        command, environ = self.mpi_job(mpi, ranks_per_host, *python_args, env=env)
        return run_together([command], environ, timeout=timeout)[0]


@contextlib.contextmanager
def two_hosts():
    """Skips the test where they cannot be made. Leaving kills whatever runs on them."""
    with contextlib.ExitStack() as stack:
        # Not under tmp_path, which is too long for a socket's name.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        table = {"localhost": "127.0.0.1"} | ADDRESSES
        (directory / "hosts").write_text("".join(f"{a} {name}\n" for name, a in table.items()))
        try:
            pair = [stack.enter_context(contextlib.closing(Host(n, directory))) for n in ADDRESSES]
            hosts = Hosts(directory, *pair)
        except (NotPermittedError, FileNotFoundError) as error:
            pytest.skip(f"cannot make hosts of network namespaces: {str(error).strip()}")
        yield hosts
