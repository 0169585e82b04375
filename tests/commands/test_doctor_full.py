"""`orthostrat doctor --full`, where all is well and where NCCL has been made to go wrong."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest
import standin
from support.devices import needs_standin
from support.frameworks import needs_torch
from support.hosts import two_hosts
from support.mpis import MPICH, OPENMPI, on_mpis
from support.paths import DOCS
from support.processes import DEADLINE, clean_environ

import orthostrat
from orthostrat._cli.bench.patterns import DTYPES, PERIOD
from orthostrat._cli.doctor import cases
from orthostrat._cli.doctor.cuda import Stream
from orthostrat._cli.doctor.memory import GpuMemory, HostMemory
from orthostrat._cli.doctor.values import FLOAT8, Reduction, first_difference, reductions_of

# Without site-packages, so with no framework.
FULL = [sys.executable, "-S", "-m", "orthostrat", "doctor", "--full"]
ON_HOST = ["starting", *dict(cases.checks(on_gpu=False))]
ON_GPUS = ["starting", *dict(cases.checks(on_gpu=True))]

PRELUDE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define IS_RANK(rank) (atoi(getenv("RANK")) == (rank))
#define ARGUMENTS void *in, void *out, size_t count, int type, int op, void *comm, void *stream
"""
# It takes int8 for uint8 in a maximum, and leaves the last element of a large broadcast out.
WRONG_RESULTS = """
int ncclReduceScatter(ARGUMENTS) {
    type += type == 0 && op == 2;
    return REAL(ncclReduceScatter)(in, out, count, type, op, comm, stream);
}
int ncclBroadcast(ARGUMENTS) {
    return REAL(ncclBroadcast)(in, out, count - (count > 1 << 20), type, op, comm, stream);
}
"""


def run(environ, *options, command=FULL):
    done = subprocess.run(
        [*command, *options], env=environ, capture_output=True, text=True, timeout=5 * DEADLINE
    )
    return done.returncode, done.stdout, done.stderr


def examine(environ, *options, **settings):
    code, text, errors = run(environ, "--json", *options, **settings)
    assert text, errors
    report = json.loads(text)
    failed = [name for name, check in report["checks"].items() if check["status"] == "failed"]
    assert (report["schema"], report["ok"], code) == (1, not failed, int(bool(failed))), errors
    return report, {name: report["checks"][name]["error"] for name in failed}


def on_standin(devices=2, version=None):
    return clean_environ() | standin.environment(version, devices)


def with_faulty_nccl(folder, source):
    real, faulty = standin.build().nccl, folder / "faulty.so"
    command = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", "-o", faulty, "-xc"]
    command += ["-", "-xnone", "-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}"]
    subprocess.run(command, input=PRELUDE + source, text=True, check=True, timeout=DEADLINE)
    return on_standin() | {"ORTHOSTRAT_NCCL_LIBRARY": str(faulty)}


@pytest.mark.slow
def test_without_gpus_it_checks_host_memory_and_says_so():
    code, text, errors = run(clean_environ() | {"CUDA_VISIBLE_DEVICES": ""})
    assert (code, errors) == (0, "")
    head, table, conclusion = text.split("\n\n")
    assert head.startswith(f"job          3 ranks on 1 host\northostrat   {orthostrat.__version__}")
    assert [line.split()[:2] for line in table.splitlines()] == [[name, "ok"] for name in ON_HOST]
    assert conclusion == "Every result in host memory was right. No GPU was found or checked.\n"
    assert len(text.splitlines()) < 25


@needs_standin
@pytest.mark.slow
@pytest.mark.parametrize(("devices", "version"), [(1, "2.14.3"), (4, "2.28.9")])
def test_it_starts_a_rank_on_each_gpu_or_two_on_the_only_one(devices, version):
    report, failures = examine(on_standin(devices, version) | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    assert (failures, report["memory"], list(report["checks"])) == ({}, "gpu", ON_GPUS)
    assert report["checks"]["reductions"]["cases"] == (174 if version == "2.14.3" else 204)
    versions = report["versions"]
    assert (versions["job"], versions["NCCL"]) == (f"{max(devices, 2)} ranks on 1 host", version)
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in versions["settings"]


@needs_standin
@pytest.mark.ranks(3)
def test_the_checks_of_gpus_pass_and_break_none_of_the_drivers_rules():
    standin.load()
    trial, checks = cases.Trial(GpuMemory(orthostrat.get_local_rank())), dict(cases.checks(True))
    for name in ("connecting", "streams", "graph", "pipeline"):
        checks[name](trial)
    orthostrat.verify()
    assert (trial.wrong, standin.violations()) == ([], [])


@needs_standin
def test_wrong_results_are_named_and_every_other_check_passes(tmp_path):
    report, failures = examine(with_faulty_nccl(tmp_path, WRONG_RESULTS))
    assert list(failures) == ["operations", "reductions"]
    assert "broadcast of 1,048,577 x uint32: element 1048576 is " in failures["operations"]
    assert failures["reductions"].startswith("rank 0, reduce_scatter of int8 with max: element ")
    assert failures["reductions"].endswith("\n2 wrong results in all, on ranks 0, 1.")
    assert [check["status"] for check in report["checks"].values()].count("ok") == len(ON_GPUS) - 2
    manual = (DOCS / "troubleshooting.md").read_text()
    assert [name for name in [*report, *ON_GPUS] if f"`{name}`" not in manual] == []


@needs_standin
@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["another stream", "no wait", "no replay"])
def test_a_missing_order_or_replay_shows(fault, monkeypatch):
    standin.load()
    memory = GpuMemory(orthostrat.get_local_rank())
    trial, checks, world = cases.Trial(memory), dict(cases.checks(True)), orthostrat.get_group()
    checks["connecting"](trial)
    delays = ExitStack()

    def hold(stream, seconds):
        delays.enter_context(standin.Stream(memory.index, handle=stream.ptr).held())

    monkeypatch.setattr(Stream, "delay", hold)

    class Careless:
        rank, nranks, id = world.rank, world.nranks, world.id

        def all_reduce(self, tensor, sync_op=True, **options):
            if fault == "another stream":
                world.all_reduce(tensor, sync_op=False, stream=0).synchronize()
            else:
                world.all_reduce(tensor, sync_op=sync_op, **options)
            if sync_op or fault != "no wait":
                delays.close()
            return self

        def wait(self):
            pass

    if fault == "no replay":
        call = memory.driver.call
        memory.driver.call = lambda name, *rest: name == "cuGraphLaunch" or call(name, *rest)
        checks["graph"](trial)
    else:
        trial.group = Careless()
        checks["streams"](trial)
    delays.close()
    memory.release()
    assert len(trial.wrong) == {"another stream": 3, "no wait": 1, "no replay": 9}[fault]


@needs_standin
@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "fault", "complaint"),
    [
        (1, "pause()", "reduce of 1 x uint32: CollectiveTimeoutError"),
        (1, "return 3", "rank 1, reduce of 1 x uint32: BackendError"),
        (1, "__builtin_trap()", "rank 1 died"),
        # NCCL has connected by then, so the thread that hangs is the caller's own.
        (0, "if (++calls == 6) pause()", "uint32: TimeoutError: it hangs"),
        (1, "if (++calls == 6) pause()", "uint32: TimeoutError: it hangs"),
    ],
)
def test_a_hang_an_error_or_a_crash_ends_in_a_report(tmp_path, rank, fault, complaint):
    source = f"""
    int ncclReduce(void *a, void *b, size_t n, int c, int d, int e, void *f, void *g) {{
        static int calls;
        if (IS_RANK({rank})) {{ {fault}; }}
        return REAL(ncclReduce)(a, b, n, c, d, e, f, g);
    }}"""
    code, text, errors = run(with_faulty_nccl(tmp_path, source), "--timeout=10")
    print(text, errors)
    assert code != 0
    assert "\nNCCL         2." in text
    assert complaint in " ".join(text.split())
    assert re.search(r"\nFailed: (operations|reductions)\. Not run: ", text)


@needs_standin
def test_a_gpu_without_nccl_fails_and_is_not_passed_off_as_a_host(tmp_path):
    report, failures = examine(on_standin() | {"ORTHOSTRAT_NCCL_LIBRARY": str(tmp_path / "none")})
    assert "ORTHOSTRAT_NCCL_LIBRARY" in failures["starting"]
    assert report["versions"]["GPU"].startswith("Stand-in GPU")
    assert {check["status"] for check in report["checks"].values()} == {"failed", "skipped"}


@needs_torch
@needs_standin
@pytest.mark.slow
def test_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    report, failures = examine(on_standin(), command=[*launcher, *FULL])
    assert (failures, report["memory"]) == ({}, "gpu")


@needs_standin
@pytest.mark.slow
@pytest.mark.parametrize("gpus_on_beta", [1, 0])
def test_on_two_hosts(gpus_on_beta):
    with two_hosts() as hosts:
        job = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "STANDIN_SOCKETS": str(hosts.directory)}
        job["ORTHOSTRAT_STORE"] = str(hosts.directory / "store")

        def command_on(host):
            gpus = standin.environment(devices=gpus_on_beta if host else 1)
            return ["env", f"RANK={host}", *(f"{k}={v}" for k, v in gpus.items()), *FULL]

        first, second = hosts.run(command_on, clean_environ() | job, timeout=5 * DEADLINE)
    assert first.stdout.startswith("job          2 ranks on 2 hosts\n"), first.stderr
    assert (first.returncode, second.returncode, second.stdout) == (*[1 - gpus_on_beta] * 2, "")
    ending = "on the GPUs was right" if gpus_on_beta else "no GPU is visible to rank 1, but"
    assert ending in first.stdout


@on_mpis(slow=[MPICH, OPENMPI])
def test_under_mpiexec_through_mpi(mpi):
    environ = {"ORTHOSTRAT_BACKEND": "mpi", "CUDA_VISIBLE_DEVICES": ""}
    result = mpi.run(2, *FULL[2:], env=environ, timeout=5 * DEADLINE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("Every result in host memory was right") == 1


@pytest.mark.ranks(2)
def test_a_write_past_the_end_shows():
    trial = cases.Trial(HostMemory())
    tensor = trial.tensor(DTYPES["uint8"], b"ab")
    tensor.bytes = 1
    trial.expect(tensor, b"a")
    assert trial.wrong == [": it wrote past the end of the tensor"]


@pytest.mark.parametrize("members", [2, 7])
def test_the_known_values_agree_with_numpy(members):
    functions = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum}
    functions |= {"min": np.minimum, "band": np.bitwise_and, "bor": np.bitwise_or}
    for dtype in [*map(DTYPES.get, ("bool", "int8", "uint32", "bfloat16", "complex64")), *FLOAT8]:
        name = dtype.name
        kind = np.dtype(getattr(ml_dtypes, name, name))
        for op in reductions_of(dtype, on_gpu=False):
            values = Reduction(dtype, op, members)
            inputs = np.array(
                [np.frombuffer(values.input(i, PERIOD), kind) for i in range(members)]
            )
            if op == "avg":
                right = inputs.astype("complex128" if dtype.scalars == 2 else float).mean(axis=0)
            else:
                right = functions.get(op, np.bitwise_xor).reduce(inputs, dtype=kind)
            found, known = right.astype(kind).tobytes(), values.result(PERIOD)
            assert first_difference(dtype, found, known, values.tolerance) == "", (name, op)
            assert first_difference(dtype, inputs[0].tobytes(), known, values.tolerance), (name, op)


@pytest.mark.gpus(1)
def test_on_real_gpus():
    report, failures = examine(os.environ, command=[sys.executable, *FULL[2:]])
    print(json.dumps(report, indent=1))
    assert (failures, report["memory"]) == ({}, "gpu")
