"""A real Slurm cluster on the two hosts of hosts.py, with a key and settings of its own."""

import contextlib
import os
import shutil

import pytest

from support.processes import clean_environ, run_together, started, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sinfo", "srun", "sbatch")
SETTINGS = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/state
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
SlurmdSpoolDir={0}/spool-%n
TmpFS=/dev/shm
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName=alpha,beta CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, hosts):
        self.hosts = hosts
        self.settings = {"SLURM_CONF": str(hosts.directory / "slurm.conf")}

    def run(self, *command, env):
        """Run srun, sbatch or the like on alpha."""
        return run_together([self.hosts.alpha.command(*command)], env | self.settings)[0]


@contextlib.contextmanager
def cluster(hosts):
    """Skips the test where Slurm is not installed."""
    if not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs Slurm; on Debian, install slurmctld, slurmd, slurm-client and munge")
    directory, slurm = hosts.directory, Slurm(hosts)
    (directory / "slurm.conf").write_text(SETTINGS.format(directory))
    # With no limits set, this plugin touches no cgroup. The other one needs systemd.
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "munge.key").write_bytes(os.urandom(128))
    files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files]
    environ = clean_environ() | slurm.settings
    with contextlib.ExitStack() as stack:
        stack.enter_context(started(hosts.alpha.command(*munged), environ))
        wait_until((directory / "munge.socket").exists)
        stack.enter_context(started(hosts.alpha.command("slurmctld", "-D"), environ))
        for host in hosts:
            stack.enter_context(started(host.command("slurmd", "-D"), environ))
        wait_until(lambda: slurm.run("sinfo", "-ho%D %T", env=environ).stdout == "2 idle\n")
        yield slurm
