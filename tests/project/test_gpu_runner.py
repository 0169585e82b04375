"""`make test-gpu`'s runner, on the stand-in: its order, its deadlines and its report."""

import os
import re
import subprocess
import sys
import time

import pytest
import standin
from support.devices import needs_standin
from support.frameworks import needs_torch
from support.paths import BENCHMARKS, TESTS
from support.processes import DEADLINE, all_ended, clean_environ, wait_until
from support.real_gpus import INCOMPLETE, schedule

pytestmark = needs_standin

CONFTEST = "from support.real_gpus import configure as pytest_configure, pytest_addoption"
HEAD = """
import os, pathlib, time, pytest

def note(text):
    if os.environ["RANK"] == "0":
        with open("order", "a") as file:
            print(text, file=file)

def hang():
    pathlib.Path("draft" + os.environ["RANK"]).write_text(str(os.getpid()))
    os.rename("draft" + os.environ["RANK"], "pid" + os.environ["RANK"])
    time.sleep(600)
"""
PASS_FAIL_HANG_AND_MORE = """
@pytest.mark.gpus(2)
def test_passes(): pass

@pytest.mark.gpus(2)
def test_fails():
    print("a clue")
    assert 6 * 7 == 41

@pytest.mark.gpus(2)
def test_hangs(): hang()

@pytest.mark.gpus(2)
def test_later(): pass
"""
XDIST = ["--numprocesses=1", "--dist=loadgroup"]


class Suite:
    def __init__(self, folder):
        self.folder = folder
        self.environ = clean_environ() | standin.environment(devices=1)
        self.environ["PYTHONPATH"] += f":{TESTS}"
        self.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
        (folder / "conftest.py").write_text(CONFTEST)
        (folder / "pytest.ini").write_text("[pytest]\naddopts = -p orthostrat._pytest_plugin")

    def add(self, name, source):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(HEAD + source)

    def start(self, *options):
        command = [sys.executable, "-m", "pytest", "--real-gpus", "--gpu-reports=out", *options]
        with (self.folder / "log").open("w") as log:
            return subprocess.Popen(
                command, cwd=self.folder, env=self.environ, stdout=log, stderr=log
            )

    def run(self, *options):
        with self.start(*options) as process:
            try:
                return process.wait(3 * DEADLINE)
            finally:
                process.kill()

    def read(self, name):
        return (self.folder / name).read_text()

    def states(self, name="tests"):
        lines = re.findall(r"^(left out|\w+) .* \S+::(\S+)$", self.read(f"out/{name}.txt"), re.M)
        return {test: state for state, test in lines}


@pytest.fixture
def suite(tmp_path):
    return Suite(tmp_path)


@pytest.mark.parametrize(
    ("options", "queues"), [pytest.param([], "32", marks=pytest.mark.slow), (XDIST, "1")]
)
def test_basic_tests_come_first_and_none_may_skip(suite, options, queues):
    suite.add(
        "gpu/test_gpu_streams.py",
        """
@pytest.mark.parametrize("n", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (1, 2, 8)])
def test_sizes(n): note(f"{n} ranks, {os.environ['CUDA_DEVICE_MAX_CONNECTIONS']} queues")
""",
    )
    suite.add(
        "a/test_last.py",
        """
@pytest.mark.gpus(2)
def test_shares(): note("NCCL_HOSTID" in os.environ)

@pytest.mark.gpus(1)
def test_skips(): pytest.skip("no JAX")

def test_on_cpus(): note("never")
""",
    )
    suite.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = queues
    assert suite.run(*options) == 1, suite.read("log")
    order = [f"2 ranks, {queues} queues", "True", f"1 ranks, {queues} queues"]
    assert suite.read("order").splitlines() == order
    name = f"tests-connections-{queues}"
    passed = dict.fromkeys(["test_sizes[1]", "test_sizes[2]", "test_shares"], "passed")
    assert suite.states(name) == passed | {"test_skips": "FAILED"}
    assert "others: 1 passed, 1 FAILED\nother sizes: 1 passed" in suite.read("log")
    assert suite.read(f"out/{name}-rest.txt") == "a/test_last.py::test_skips\n"


def test_a_failure_is_printed_at_once_and_sigkill_leaves_a_report_and_no_rank(suite):
    suite.add("test_some.py", PASS_FAIL_HANG_AND_MORE)
    pids, report = [suite.folder / f"pid{rank}" for rank in (0, 1)], suite.folder / "out/tests.txt"
    with suite.start(*XDIST) as process:
        try:
            wait_until(lambda: all(path.exists() for path in [*pids, report]))
            wait_until(lambda: suite.states().get("test_hangs") == "unfinished")
        finally:
            process.kill()
    wait_until(lambda: all_ended([int(path.read_text()) for path in pids]))
    assert suite.states() == {
        "test_passes": "passed",
        "test_fails": "FAILED",
        "test_hangs": "unfinished",
        "test_later": "left out",
    }
    for text in (suite.read("log"), report.read_text()):
        assert "assert (6 * 7) == 41" in text
        assert "a clue" in text
    assert "or was killed" in report.read_text()


@pytest.mark.slow
def test_a_hang_fails_at_its_own_deadline_and_the_rest_can_be_run_again(suite):
    suite.add("test_some.py", PASS_FAIL_HANG_AND_MORE)
    assert suite.run(*XDIST, "--gpu-test-seconds=8") == 1
    assert "did not end within 8 s" in suite.read("out/tests.txt")
    assert suite.states()["test_later"] == "passed"
    suite.add("test_some.py", PASS_FAIL_HANG_AND_MORE.replace("41", "42").replace("hang()", "pass"))
    assert suite.run(*XDIST, "@out/tests-rest.txt") == 0, suite.read("log")
    assert suite.states() == {"test_fails": "passed", "test_hangs": "passed"}


@pytest.mark.slow
def test_the_run_ends_at_its_deadline(suite):
    suite.add("test_some.py", PASS_FAIL_HANG_AND_MORE.replace("41", "42"))
    assert suite.run(*XDIST, f"--gpu-deadline={time.time() + 40}") == INCOMPLETE
    assert list(suite.states().values()) == ["unfinished", "left out", "passed", "passed"]
    assert "Cut off at the deadline" in suite.read("log")
    wait_until(lambda: all_ended([int(suite.read("pid0"))]))


@pytest.mark.slow
def test_a_test_that_cannot_finish_in_time_is_not_started(suite):
    slow = "\nfrom support.real_gpus import schedule\nschedule.RANK_SECONDS = 1000"
    (suite.folder / "conftest.py").write_text(CONFTEST + slow)
    tests = (f"@pytest.mark.gpus({n})\ndef test_{name}(): pass\n" for name, n in ("a1", "b2", "c1"))
    suite.add("test_some.py", "".join(tests))
    assert suite.run(f"--gpu-deadline={time.time() + 1500}") == INCOMPLETE
    assert suite.states() == {"test_a": "passed", "test_b": "left out", "test_c": "left out"}
    assert "Ran out of time" in suite.read("out/tests.txt")


def test_without_a_gpu_the_report_says_so(suite):
    suite.environ |= standin.environment(devices=0)
    assert suite.run() == pytest.ExitCode.USAGE_ERROR
    assert "There is no GPU" in suite.read("out/tests.txt")


def test_every_stage_names_files_that_exist():
    patterns = " ".join(schedule.STAGES.values()).split()
    assert [each for each in patterns if not any(TESTS.glob(f"{each}.py"))] == []


@pytest.mark.slow
def test_the_smoke_stage_runs_and_the_whole_plan_fits_in_eight_minutes(suite):
    def run(*options):
        command = [sys.executable, "-m", "pytest", "--real-gpus", *options]
        command.append(f"--gpu-reports={suite.folder}")
        environ = os.environ | standin.environment(devices=1)
        subprocess.run(command, cwd=TESTS.parent, env=environ, check=True, timeout=400)
        return suite.read("tests.txt")

    report = run("tests/gpu/test_gpu_smoke.py", "-k", "no_framework")
    assert "smoke: 1 passed" in report
    assert "GPU: Stand-in GPU, 80 GiB" in report
    run("--collect-only", "-qq")
    # The build, the smoke stage and collecting take up to two minutes.
    serial = int(re.search(r"in about (\d+) s", suite.read("tests.txt"))[1])
    workers = int(re.search(r"GPU_JOBS \?= (\d+)", (TESTS.parent / "gpu.mk").read_text())[1])
    assert serial / workers < 360


@needs_torch
@pytest.mark.slow
def test_the_benchmark_stops_a_job_at_its_deadline_and_says_what_it_left_out(tmp_path):
    (tmp_path / "rank.py").write_text("import time; time.sleep(600)")
    program = f"""if True:
        import time, gpu
        gpu.torch.cuda.device_count, gpu.__file__ = lambda: 1, {str(tmp_path / "rank.py")!r}
        gpu.MOST_SECONDS = gpu.LEAST_SECONDS = 1
        times = iter([0, 100])
        gpu.time = type("Clock", (), {{"time": lambda: next(times)}})
        gpu.main(100)"""
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=BENCHMARKS,
        env=clean_environ(),
        capture_output=True,  # It ends only once the ranks have.
        text=True,
        timeout=3 * DEADLINE,
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-2:] == [
        "The job of 2 ranks: stopped after 1 s, so its last rows are left out.",
        "The job of 4 ranks: left out, as no time was left.",
    ]
