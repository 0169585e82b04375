"""What `orthostrat doctor` looks for and tries, and how it isolates each probe in processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

from orthostrat._cli.doctor import mpi
from orthostrat._cli.doctor.probes import REPORT_PREFIX
from orthostrat._job import launchers
from orthostrat._launch import processes
from orthostrat._launch.supervisor import rank_environments


@dataclass(frozen=True)
class Finding:
    """One line of the report. Its fields are those of the JSON."""

    status: str
    summary: str = ""
    version: str | None = None
    path: str | None = None
    error: str | None = None
    cost: str | None = None
    remedy: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


class Component(NamedTuple):
    """Something to look for, with the probe of the same name."""

    label: str
    cost: str
    remedy: str
    """How to get it, when it is missing."""
    needs: str = ""
    """An earlier component, without which there is no point in looking."""


EXCLUSIVE = "two ranks cannot share the only GPU, as its compute mode is exclusive"
_NO_MPI = "No CPU tensors between hosts."

COMPONENTS = {
    "orthostrat": Component("orthostrat", "Nothing works.", "pip install ."),
    "driver": Component(
        "CUDA driver",
        "No CUDA tensors.",
        "install NVIDIA's driver, or pass the GPUs into the container",
    ),
    "gpus": Component(
        "GPUs", "No CUDA tensors.", "check nvidia-smi and CUDA_VISIBLE_DEVICES", needs="driver"
    ),
    "nccl": Component(
        "NCCL",
        "No CUDA tensors between ranks.",
        "pip install nvidia-nccl-cu13 (-cu12 for CUDA 12), or set ORTHOSTRAT_NCCL_LIBRARY",
    ),
    "nvrtc": Component(
        "NVRTC",
        "No GradientSync or ShardedParameters on CUDA tensors.",
        "pip install nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 for CUDA 12)",
    ),
    "mpi4py": Component("mpi4py", _NO_MPI, "pip install mpi4py"),
    "mpi": Component("MPI library", _NO_MPI, "pip install mpich", needs="mpi4py"),
    "mpiexec": Component(
        "mpiexec", "No CPU tensors between hosts, unless srun starts MPI.", "pip install mpich"
    ),
    "numpy": Component("NumPy", "No NumPy arrays.", "pip install numpy"),
    "torch": Component("PyTorch", "No torch tensors.", "pip install torch"),
    "paddle": Component("Paddle", "No Paddle tensors.", "pip install paddlepaddle"),
    "cupy": Component("CuPy", "No CuPy arrays.", "pip install cupy-cuda13x (12x for CUDA 12)"),
    "jax": Component("JAX", "No JAX arrays as inputs.", "pip install jax"),
}

# What would make a probe part of the user's job, or have it write to that job's files.
_JOB_PREFIXES = (
    *("ORTHOSTRAT_", "MASTER_", "TORCHELASTIC_", "PADDLE_", "OMPI_COMM_", "PMI_", "PMIX_"),
    *("SLURM_", "NCCL_COMM_ID", "NCCL_HOSTID", "NCCL_SOCKET_", "NCCL_DEBUG"),
    *("NCCL_TOPO_DUMP_", "NCCL_GRAPH_DUMP_"),
)
_LOOPBACK_ONLY = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}
# A probe finds modules where this process does, and not in the working directory.
_PROBE = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from orthostrat._cli.doctor.probes import main; main(sys.argv[1], float(sys.argv[2]))"
)
# By exit code, lowest first: a crash explains a peer's exception, and either explains its wait.
_EXIT_PRECEDENCE = {1: 1, None: 2, 0: 3}
_POLL_SECONDS = 0.01
_LAST_LINES, _LONGEST_LINE = 3, 400


def confined_environ() -> dict[str, str]:
    """This process's variables, for one that is in no job and must stay off the network."""
    places = {
        name
        for launcher in launchers.LAUNCHERS
        for name in (launcher.rank, launcher.size, launcher.local_size, *launcher.local_rank)
    }
    kept = {
        name: value
        for name, value in os.environ.items()
        if name == "ORTHOSTRAT_NCCL_LIBRARY"
        or not (name in places or name.startswith(_JOB_PREFIXES))
    }
    return kept | _LOOPBACK_ONLY | {"NCCL_DEBUG": "WARN"}


class Job(NamedTuple):
    """The processes that run one probe."""

    environments: list[dict[str, str]]
    summary: str = ""
    details: Mapping[str, Any] = {}
    likely_cause: str = ""
    """The likely cause, should it fail."""
    scratch_variables: tuple[str, ...] = ()
    """These are set to a directory that is removed afterwards, as a killed job leaves files."""


def _missing(found: Callable[[str], Finding], *names: str) -> str:
    labels = [COMPONENTS[name].label for name in names if found(name).status != "ok"]
    return "needs " + " and ".join(labels) if labels else ""


def _shm_job(found: Callable[[str], Finding]) -> Job | str:
    return Job(rank_environments(confined_environ(), 2, share_gpu=False), "2 ranks", {"ranks": 2})


def _nccl_job(found: Callable[[str], Finding]) -> Job | str:
    if missing := _missing(found, "gpus", "nccl"):
        return missing
    devices = found("gpus").details["devices"]
    shared = len(devices) == 1
    if shared and devices[0]["exclusive"]:
        return EXCLUSIVE
    where = "sharing GPU 0 (as with --share-gpu)" if shared else "on GPUs 0 and 1"
    environments = rank_environments(confined_environ(), 2, share_gpu=shared)
    return Job(environments, f"2 ranks {where}", {"ranks": 2, "shared_gpu": shared})


def _mpi_job(found: Callable[[str], Finding]) -> Job | str:
    if missing := _missing(found, "mpi4py") or _missing(found, "mpi", "mpiexec"):
        return missing
    mpiexec, family = str(found("mpiexec").path), found("mpiexec").details["family"]
    if not family:
        return "only the mpiexec of MPICH or Open MPI can be kept to this host"
    launch = f"{shlex.quote(mpiexec)} {mpi.FAMILIES[family].options} -n 2"
    return Job(
        [mpi.confine(confined_environ()) | {mpi.LAUNCH: launch}],
        "2 ranks under mpiexec",
        {"ranks": 2},
        likely_cause=mpi.mismatch(family, mpiexec, found("mpi").details["vendor"]),
        scratch_variables=("TMPDIR", "OMPI_MCA_btl_vader_backing_directory"),
    )


TRIALS: dict[str, Callable[[Callable[[str], Finding]], Job | str]] = {
    "shm": _shm_job,
    "nccl": _nccl_job,
    "mpi": _mpi_job,
}
"""For each backend, the job that runs the probe "try_<name>", or the reason why there is none."""


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # Not even SIGKILL frees it from a stuck driver.
        process.wait(1)


def _read(output: IO[bytes], code: int | None, timeout: float) -> Finding:
    """What a probe reported, and how it ended if it could not report that."""
    facts: dict[str, Any] = {}
    printed: list[str] = []
    output.seek(0)
    for raw in output:
        line = raw.decode(errors="replace").strip()
        if line.startswith(REPORT_PREFIX):
            if "error" in facts:  # Under mpiexec, the first rank's error explains the other's.
                continue
            with suppress(ValueError):  # It was killed in mid-line.
                facts |= json.loads(line.removeprefix(REPORT_PREFIX))
        elif line:
            printed = [*printed, line[:_LONGEST_LINE]][-_LAST_LINES:]
    if code == 0 and facts.get("status") in ("ok", "missing"):
        return Finding(**facts)
    if code is None:
        ending = f"did not finish in {timeout:g} s; if it is only slow, raise --timeout"
    else:
        ending = processes.describe_exit(code)
    error = "\n".join([facts.get("error") or f"the probe {ending}", *printed])
    facts |= {"status": "failed", "error": error}
    return Finding(**facts)


def _run(probe: str, job: Job, timeout: float) -> Finding:
    """Run a probe's processes until all have succeeded, one has failed or the time is up."""
    command = [sys.executable, "-c", _PROBE, probe, str(timeout), *sys.path]
    deadline = time.monotonic() + timeout
    with ExitStack() as cleanup:
        outputs, scratch = {}, {}
        if job.scratch_variables:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            scratch = dict.fromkeys(job.scratch_variables, folder)
        for environ in job.environments:
            output = cleanup.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                command,
                env=environ | scratch,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            cleanup.callback(_end, process)
            outputs[process] = output
        while True:
            codes = {process: process.poll() for process in outputs}
            if any(codes.values()) or None not in codes.values() or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        culprit = min(codes, key=lambda each: _EXIT_PRECEDENCE.get(codes[each], 0))
        _end(culprit)
        return _read(outputs[culprit], codes[culprit], timeout)


def find_gpus(timeout: float) -> list[dict[str, Any]]:
    """The GPUs, from a child, since a process that has started CUDA cannot fork ranks."""
    finding = _run("gpus", Job([confined_environ()]), timeout)
    return list(finding.details.get("devices", []))


def _catching_os_errors(check: Callable[[str], Finding], name: str) -> Finding:
    """A machine that is out of file descriptors or processes must still get a report."""
    try:
        return check(name)
    except OSError as error:
        return Finding("failed", error=f"the probe could not start: {error}")


def examine(timeout: float) -> tuple[dict[str, Finding], dict[str, Finding]]:
    """Look for every component and try every backend, each as soon as what it needs is known."""

    def found(name: str) -> Finding:
        return components[name].result()

    def look_for(name: str) -> Finding:
        _, cost, remedy, needs = COMPONENTS[name]
        if needs and found(needs).status != "ok":
            return Finding("skipped", f"needs {COMPONENTS[needs].label}")
        environ = confined_environ()
        if name == "mpiexec":
            environ["PATH"] = mpi.search_path(found("mpi").path)
        finding = _run(name, Job([environ]), timeout)
        if finding.status == "missing":
            return replace(finding, cost=cost, remedy=remedy)
        return finding

    def attempt(name: str) -> Finding:
        job = TRIALS[name](found)
        if isinstance(job, str):
            return Finding("skipped", job)
        finding = _run(f"try_{name}", job, timeout)
        if finding.error and job.likely_cause:
            finding = replace(finding, error=f"{job.likely_cause}\n{finding.error}")
        summary = ", ".join(filter(None, [job.summary, finding.summary]))
        return replace(finding, summary=summary, details=dict(job.details))

    with ThreadPoolExecutor(len(COMPONENTS) + len(TRIALS)) as pool:
        components = {}
        for name in COMPONENTS:
            components[name] = pool.submit(_catching_os_errors, look_for, name)
        trials = {name: pool.submit(_catching_os_errors, attempt, name) for name in TRIALS}
    backends = {name: trial.result() for name, trial in trials.items()}
    return {name: found(name) for name in COMPONENTS}, backends
