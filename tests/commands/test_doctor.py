"""`orthostrat doctor` on machines that have nothing, everything, or something broken."""

import ctypes.util
import errno
import json
import os
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
import standin
from support.devices import needs_standin
from support.mpis import MPICH, OPENMPI, on_mpis
from support.paths import DOCS
from support.processes import DEADLINE, all_ended, clean_environ, loopback_only, wait_until

from orthostrat import _cli
from orthostrat._cli.doctor import checks, probes
from orthostrat._interop import libraries

# Without site-packages, so that it finds only what a test puts in its way.
BARE = [sys.executable, "-S", "-m", "orthostrat", "doctor"]
FRAMEWORKS = ("numpy", "torch", "paddle", "cupy", "jax")
FIELDS = {"status", "summary", "version", "path", "error", "cost", "remedy", "details"}
HANG = "import os, time; open({!r}, 'w').write(f'{{os.getpid()}}\\n'); time.sleep(600)"


@pytest.fixture
def environ(tmp_path):
    """Packages and programs are looked for in `tmp_path`."""
    variables = clean_environ() | {"PATH": str(tmp_path), "COLUMNS": "80"}
    return variables | {"PYTHONPATH": f"{variables['PYTHONPATH']}:{tmp_path}"}


def run(environ, *options, command=BARE, **settings):
    done = subprocess.run(
        [*command, *options], env=environ, capture_output=True, timeout=3 * DEADLINE, **settings
    )
    assert done.stderr == b""
    return done.returncode, done.stdout.decode()


def examine(environ, *options, **settings):
    """The components and the backends, having checked the report's shape and the exit code."""
    code, text = run(environ, "--json", *options, **settings)
    report = json.loads(text)
    assert list(report) == ["schema", "ok", "components", "backends"]
    assert list(report["backends"]) == ["shm", "nccl", "mpi"]
    findings = [*report["components"].values(), *report["backends"].values()]
    for finding in findings:
        assert set(finding) == FIELDS
        assert bool(finding["error"]) == (finding["status"] == "failed")
        assert bool(finding["cost"]) == bool(finding["remedy"]) == (finding["status"] == "missing")
    failed = any(finding["status"] == "failed" for finding in findings)
    assert (report["schema"], report["ok"], code) == (1, not failed, int(failed))
    return report["components"], report["backends"]


def statuses(findings, *names):
    return [findings[name]["status"] for name in names or findings]


def package(folder, name, source):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(source)


def library(path, source, *options):
    command = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", "-o", path]
    subprocess.run(
        [*command, "-xc", "-", "-xnone", *options], input=source.encode(), check=True, timeout=60
    )


def test_a_machine_with_nothing_is_healthy_and_is_told_what_it_lacks(environ, tmp_path):
    if any(map(ctypes.util.find_library, ("cuda", "nccl", "nvrtc"))):
        pytest.skip("this system has a CUDA driver, an NCCL or an NVRTC of its own")
    (tmp_path / "torch").mkdir()  # A mere folder is no package.
    found, tried = examine(environ)
    assert set(statuses(found, "driver", "nccl", "nvrtc", "mpi4py", *FRAMEWORKS)) == {"missing"}
    assert statuses(found, "orthostrat", "gpus", "mpi") == ["ok", "skipped", "skipped"]
    assert statuses(tried) == ["ok", "skipped", "skipped"]
    manual = (DOCS / "troubleshooting.md").read_text()
    assert [name for name in [*found, *tried, *FIELDS] if f"`{name}`" not in manual] == []

    code, text = run(environ)
    assert code == 0
    assert "\nNumPy            missing  No NumPy arrays. Remedy: pip install numpy\n" in text
    assert "\nshm all-reduce   ok       2 ranks, 65,536 sums correct\n" in text
    assert max(len(line) for line in text.splitlines() if "/" not in line) <= 80


def test_what_is_installed_here_is_found(environ):
    found, _ = examine(environ, command=[sys.executable, *BARE[2:]])
    assert found["numpy"]["version"] == np.__version__
    assert found["numpy"]["path"] == os.path.dirname(np.__file__)
    assert "failed" not in statuses(found)
    if wheel := os.fsdecode(libraries.nccl_paths()[1]):
        assert found["nccl"]["path"] == os.path.realpath(wheel)
        assert found["nccl"]["details"] == {"source": "wheel"}
    if wheel := os.fsdecode(libraries.nvrtc_path()):
        assert found["nvrtc"]["path"] == os.path.realpath(wheel)
        assert found["nvrtc"]["details"] == {"source": "wheel"}


@needs_standin
@pytest.mark.parametrize(("devices", "version"), [(1, "2.14.3"), (8, None)])
def test_nccl_is_tried_on_two_gpus_or_on_the_only_one(environ, devices, version):
    paths = standin.build(version)
    found, tried = examine(environ | standin.environment(version, devices))
    assert found["driver"]["path"] == str(paths.cuda)
    assert found["nccl"]["path"] == str(paths.nccl)
    assert version in (None, found["nccl"]["version"])
    gpu = {"name": "Stand-in GPU", "memory_bytes": 80 << 30, "compute_capability": "9.0"}
    listed = [gpu | {"index": index, "exclusive": False} for index in range(devices)]
    assert found["gpus"]["details"] == {"devices": listed}
    assert found["gpus"]["summary"] == f"{devices} x Stand-in GPU, 80 GiB, compute capability 9.0"
    assert statuses(tried) == ["ok", "ok", "skipped"]
    assert tried["nccl"]["details"] == {"ranks": 2, "shared_gpu": devices == 1}
    assert ("sharing" in tried["nccl"]["summary"]) == (devices == 1)


@needs_standin
@pytest.mark.ranks(2)
def test_the_nccl_trial_breaks_none_of_the_drivers_rules():
    standin.load()
    probes._PROBES["try_nccl"]()
    assert standin.counters()["ncclAllReduce"] == 2  # The second compares the calls.
    assert standin.violations() == []


@needs_standin
def test_a_driver_that_sees_no_gpu_is_no_failure(environ):
    found, tried = examine(environ | standin.environment(devices=0))
    assert found["nvrtc"]["summary"] == "13.0 (system)"
    assert statuses(found, "driver", "gpus", "nccl") == ["ok", "missing", "ok"]
    assert tried["nccl"]["summary"] == "needs GPUs"


def test_an_exclusive_gpu_is_not_shared():
    gpus = checks.Finding("ok", details={"devices": [{"exclusive": True}]})
    assert "exclusive" in checks.TRIALS["nccl"](lambda name: gpus)


@needs_standin
def test_the_users_job_and_network_settings_do_not_reach_a_probe(environ, tmp_path):
    package(tmp_path, "numpy", "import json, os; __version__ = json.dumps(dict(os.environ))")
    job = {
        "RANK": "7",
        "WORLD_SIZE": "junk",
        "MASTER_PORT": "1",
        "PMI_FD": "99",
        "SLURM_PROCID": "3",
        "PADDLE_TRAINER_ID": "2",
        "OMPI_COMM_WORLD_RANK": "1",
        "ORTHOSTRAT_BACKEND": "dry",
        "ORTHOSTRAT_STORE": str(tmp_path / "store"),
        "NCCL_HOSTID": "one",
        "NCCL_COMM_ID": "127.0.0.1:1",
        "NCCL_DEBUG_FILE": str(tmp_path / "log"),
    }
    tuning = {"NCCL_SOCKET_IFNAME": "absent0", "NCCL_P2P_DISABLE": "1"}
    found, tried = examine(environ | standin.environment(devices=1) | job | tuning)
    assert statuses(tried) == ["ok", "ok", "skipped"]
    seen = json.loads(found["numpy"]["version"])
    assert not seen.keys() & job.keys()
    assert (seen["NCCL_SOCKET_IFNAME"], seen["NCCL_P2P_DISABLE"]) == ("lo", "1")


@needs_standin
def test_frameworks_say_which_cuda_and_nccl_they_bring(environ, tmp_path):
    nccl = str(standin.build("2.14.3").nccl)
    start = "from types import SimpleNamespace as N; __version__ = '1.2'\n"
    sources = {
        "torch": f"import ctypes; ctypes.CDLL({nccl!r}); version = N(cuda='12.8')",
        "paddle": "version = N(cuda=lambda: 'False')",
        "cupy": "cuda = N(driver=N(get_build_version=lambda: 12060), runtime=N(is_hip=False))",
        "jax": "",
        "jax_cuda13_plugin": "",
    }
    for name, source in sources.items():
        package(tmp_path, name, start + source)
    found, _ = examine(environ)
    cuda = [found[name]["details"]["cuda"] for name in FRAMEWORKS[1:]]
    assert cuda == ["12.8", None, "12.6", "13"]
    assert found["torch"]["details"]["nccl"] == {"version": "2.14.3", "path": nccl}
    assert found["torch"]["summary"] == "1.2, for CUDA 12.8, with NCCL 2.14.3"
    assert found["paddle"]["summary"] == "1.2, without CUDA"


@pytest.mark.slow
def test_whatever_crashes_or_hangs_is_reported_and_the_rest_still_checked(environ, tmp_path):
    library(
        tmp_path / "libcuda.so.1",
        "#include <unistd.h>\n"
        "int cuDriverGetVersion(int *version) { *version = 12040; return 0; }\n"
        "int cuInit(void) { return pause(); }",
    )
    (tmp_path / "nccl.so").write_text("not a library")
    (tmp_path / "libnvrtc.so.13").write_text("not a library")
    package(tmp_path, "numpy", "raise ImportError('built for another \\udcff Python')")
    package(tmp_path, "torch", "import os; os.write(2, b'last words\\n'); os.abort()")
    package(tmp_path, "paddle", HANG.format(str(tmp_path / "pid")))
    package(tmp_path, "cupy", "raise SystemExit(0)")
    environ |= {
        "LD_LIBRARY_PATH": str(tmp_path),
        "ORTHOSTRAT_NCCL_LIBRARY": str(tmp_path / "nccl.so"),
    }
    found, tried = examine(environ, "--timeout", "6")
    assert found["driver"]["version"] == "12.4"
    assert found["gpus"]["error"] == found["paddle"]["error"]
    assert "did not finish in 6 s; if it is only slow, raise --timeout" in found["gpus"]["error"]
    assert all_ended([int((tmp_path / "pid").read_text())])
    assert "ORTHOSTRAT_NCCL_LIBRARY" in found["nccl"]["error"]
    assert found["numpy"]["error"] == "ImportError: built for another \udcff Python"
    assert found["torch"]["error"] == "the probe was killed by SIGABRT\nlast words"
    assert found["torch"]["path"] == str(tmp_path / "torch")
    assert found["cupy"]["error"] == "the probe exited with code 0"
    assert statuses(tried) == ["ok", "skipped", "skipped"]

    (tmp_path / "libcuda.so.1").write_text("not a library")
    (tmp_path / "paddle/__init__.py").unlink()
    code, text = run(environ)
    assert code == 1
    assert text.endswith("\nFailed: CUDA driver, NCCL, NVRTC, NumPy, PyTorch, CuPy.\n")


@needs_standin
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("return 0;", "wrong sum on rank "),
        ("return 3;", "with error 3"),
        ("__builtin_trap();", "the probe was killed by SIG"),
    ],
)
def test_an_nccl_that_loads_but_does_not_work_fails_its_trial(environ, tmp_path, body, complaint):
    real, faulty = standin.build().nccl, tmp_path / "faulty.so"
    linking = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}"]
    digests = "if (type == 5) { out[0] = out[1] = out[2] = 0; return 0; }"
    head = "int ncclAllReduce(long *in, long *out, long count, int type)"
    library(faulty, f"{head} {{ {digests} {body} }}", *linking)
    environ |= standin.environment() | {"ORTHOSTRAT_NCCL_LIBRARY": str(faulty)}
    found, tried = examine(environ)
    assert found["nccl"]["status"] == "ok"
    assert statuses(tried) == ["ok", "failed", "skipped"]
    assert complaint in tried["nccl"]["error"]


@pytest.mark.parametrize(
    ("problem", "status"),
    [
        ("libmpi.so.12: cannot open shared object file: No such file or directory", "missing"),
        ("libmpi.so.12: undefined symbol: fi_getinfo", "failed"),
    ],
)
def test_an_absent_mpi_library_is_told_from_a_broken_one(environ, tmp_path, problem, status):
    package(tmp_path, "mpi4py", "__version__ = '4.1'")
    (tmp_path / "mpi4py/MPI.py").write_text(f"raise ImportError({problem!r})")
    (tmp_path / "mpiexec").write_text("#!/bin/sh\necho 'mpiexec (Open MPI) 5.0.1'")
    (tmp_path / "mpiexec").chmod(0o755)
    found, tried = examine(environ)
    assert statuses(found, "mpi4py", "mpi", "mpiexec") == ["ok", status, "ok"]
    assert found["mpiexec"]["version"] == "5.0.1"
    assert tried["mpi"]["summary"] == "needs MPI library"
    if status == "missing":
        assert found["mpi"]["cost"] == "No CPU tensors between hosts."


@on_mpis(slow=[OPENMPI])
def test_mpi_is_tried_under_its_own_mpiexec_and_anothers_is_diagnosed(environ, tmp_path, mpi):
    other = OPENMPI if mpi is MPICH else MPICH
    if not other.mpiexec.exists():
        pytest.skip(f"it also needs {other.name}, which `make test` installs")
    (tmp_path / "mpi4py").symlink_to(next(mpi.prefix.glob("lib/*/site-packages/mpi4py")))
    (tmp_path / "tmp").mkdir()
    environ |= {"PATH": f"{other.mpiexec.parent}:{os.environ['PATH']}"}
    environ |= {"TMPDIR": str(tmp_path / "tmp")}
    # Either launcher would stop at a list of hosts that it cannot read.
    site = dict.fromkeys(["HYDRA_HOST_FILE", "PRTE_MCA_prte_default_hostfile"], "/absent")
    found, tried = examine(environ | site, command=[*loopback_only(), mpi.python, *BARE[1:]])
    vendor = found["mpi"]["details"]["vendor"]
    assert found["mpiexec"]["path"] == str(mpi.mpiexec)
    assert found["mpiexec"]["details"] == {"family": vendor}
    assert tried["mpi"]["error"] is None
    assert tried["mpi"]["summary"] == "2 ranks under mpiexec, 65,536 sums correct"

    # For a Python that the library is not beside, PATH decides.
    environ |= {"MPI4PY_LIBMPI": found["mpi"]["path"]}
    _, tried = examine(environ, command=[*loopback_only(), *BARE])
    assert tried["mpi"]["error"].startswith(f"{other.mpiexec} belongs to ")
    assert f"but mpi4py uses {vendor};" in tried["mpi"]["error"]
    assert list((tmp_path / "tmp").iterdir()) == []


def test_an_unknown_mpiexec_is_not_given_a_job():
    anything = checks.Finding("ok", details={"family": None})
    assert "can be kept to this host" in checks.TRIALS["mpi"](lambda name: anything)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_probes_end_with_the_doctor(environ, tmp_path, number):
    note = tmp_path / "pid"
    package(tmp_path, "torch", HANG.format(str(note)))

    def heed_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*BARE, "--timeout=600"], env=environ, preexec_fn=heed_ctrl_c) as doctor:
        try:
            wait_until(lambda: note.exists() and note.read_text().endswith("\n"))
            doctor.send_signal(number)
            assert doctor.wait(DEADLINE) == -number
        finally:
            doctor.kill()
    wait_until(lambda: all_ended([int(note.read_text())]))


@pytest.mark.parametrize("step", ["tempfile.TemporaryFile", "subprocess.Popen", "socket.socket"])
def test_a_probe_that_cannot_start_is_a_finding(step, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(checks, "COMPONENTS", {"numpy": checks.COMPONENTS["numpy"]})
    monkeypatch.setattr(checks, "TRIALS", {"shm": checks.TRIALS["shm"]})
    monkeypatch.setattr(step, refuse)
    found, tried = checks.examine(DEADLINE)
    assert found["numpy"].status == ("ok" if step == "socket.socket" else "failed")
    assert tried["shm"].status == "failed"
    assert tried["shm"].error == "the probe could not start: [Errno 24] Too many open files"


def test_a_reader_that_has_gone_causes_no_traceback(environ):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        done = subprocess.run(
            BARE, env=environ, stdout=pipe, stderr=subprocess.PIPE, timeout=3 * DEADLINE
        )
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


@pytest.mark.parametrize("timeout", ["0", "-1", "nan", "inf", "soon"])
def test_a_senseless_timeout_is_refused(timeout, capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["doctor", f"--timeout={timeout}"])
    assert f"at most 3600, not '{timeout}'" in capsys.readouterr().err


@pytest.mark.gpus(1)
def test_a_real_gpu_is_described_and_passes_its_trial():
    torch = pytest.importorskip("torch")
    # A rank's variables stay in, as in a shell inside a job.
    found, tried = examine(os.environ, command=[sys.executable, *BARE[2:]])
    print(json.dumps([found, tried], indent=1))
    assert statuses(found, "driver", "gpus", "nccl", "torch") == ["ok"] * 4
    assert statuses(tried) == ["ok", "ok", "skipped"]
    assert tried["nccl"]["details"]["shared_gpu"] == (torch.cuda.device_count() == 1)
    gpu, truth = found["gpus"]["details"]["devices"][0], torch.cuda.get_device_properties(0)
    assert (gpu["name"], gpu["memory_bytes"]) == (truth.name, truth.total_memory)
    assert gpu["compute_capability"] == f"{truth.major}.{truth.minor}"
    assert found["torch"]["details"]["cuda"] == torch.version.cuda
