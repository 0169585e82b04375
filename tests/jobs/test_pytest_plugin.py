"""The `ranks` and `gpus` marks, in pytest sessions of their own."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.paths import ROOT
from support.processes import DEADLINE, all_ended, clean_environ, wait_until

pytest_plugins = "pytester"

PLUGIN = ("-p", "orthostrat._pytest_plugin")
PRELUDE = """\
import os, signal, subprocess, sys, time, pytest, orthostrat
from pathlib import Path
ranks = pytest.mark.ranks
def rank():
    return int(os.environ["RANK"])
def note(name, text):
    with open(name, "a") as file:
        print(text, file=file, flush=True)
def barrier():
    orthostrat.get_group().barrier()
"""


@pytest.fixture
def write(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", clean_environ()["PYTHONPATH"])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini(f"[pytest]\nranks_timeout = {DEADLINE}")
    return lambda source: pytester.makepyfile(test_it=PRELUDE + textwrap.dedent(source))


@pytest.fixture
def run(pytester, write):
    """Runs a module and returns each test's deciding report."""

    def run(source, *arguments):
        write(source)
        reports = {}
        for report in pytester.inline_run(*PLUGIN, *arguments).getreports(
            "pytest_runtest_logreport"
        ):
            if report.when == "call" or not report.passed:
                reports[report.nodeid.partition("::")[2]] = report
        return reports

    return run


def outcomes(reports):
    return {
        name: "x" * hasattr(report, "wasxfail") + report.outcome for name, report in reports.items()
    }


def notes(name):
    return sorted(Path(name).read_text().splitlines()) if Path(name).exists() else []


def test_marks_apply_wherever_pytest_allows_them(run):
    source = """
        import unittest
        pytestmark = ranks(2)
        def check(size):
            assert orthostrat.get_group().all_gather_object(rank()) == list(range(size))
            note("jobs", os.environ["ORTHOSTRAT_JOB_ID"])
        def test_module(): check(2)
        @ranks(3)
        class TestClass:
            def test_inherits(self): check(3)
            @ranks(n=1)
            def test_overrides(self): check(1)
        class TestUnit(unittest.TestCase):
            def test_case(self): check(2)
        @ranks(3)
        @pytest.mark.parametrize("size", [3, pytest.param(4, marks=ranks(4))])
        def test_parameters(size): check(size)
        def test_deselected(): assert False
    """
    assert list(outcomes(run(source, "-k", "not deselected")).values()) == ["passed"] * 6
    assert (len(notes("jobs")), len(set(notes("jobs")))) == (15, 6)


def test_fixtures_run_on_every_rank_and_only_there(run, pytester):
    pytester.makeconftest("""
        import os, pytest
        @pytest.fixture(scope="module")
        def logged():
            who = os.environ.get("RANK", "parent")
            os.environ["ORTHOSTRAT_TIMEOUT"] = "12" if who != "parent" else "bad"
            yield
            del os.environ["ORTHOSTRAT_TIMEOUT"]
            with open("torn down", "a") as file:
                print(who, file=file)
    """)
    source = """
        def test_plain(logged): pass
        @ranks(2)
        def test_ranks(logged, tmp_path, tmp_path_factory, capfd, caplog, record_property):
            assert orthostrat.get_group().timeout == 12
            (tmp_path / str(rank())).touch()
            (tmp_path_factory.mktemp("own") / "file").touch(exist_ok=False)
            os.write(1, b"%d" % rank())
            barrier()
            assert sorted(os.listdir(tmp_path)) == ["0", "1"]
            assert capfd.readouterr().out == str(rank())
            record_property("answer", 42)
    """
    reports = run(source)
    assert outcomes(reports) == {"test_plain": "passed", "test_ranks": "passed"}
    assert reports["test_ranks"].user_properties == [("answer", 42)]
    assert notes("torn down") == ["0", "1", "parent"]


def test_a_failure_reads_as_plain_pytest_and_stops_the_rest(pytester, write):
    write("""
        import logging, warnings
        @pytest.fixture
        def resource():
            yield
            note("torn down", rank())
        @ranks(3)
        def test_fails(resource):
            print("said by", rank())
            logging.warning("logged by %d", rank())
            warnings.warn("old", DeprecationWarning)
            barrier()
            if rank() == 0:
                barrier()
            if rank() == 2:
                time.sleep(100)
            assert [1, 2] == [1, rank()]
        @ranks(2)
        def test_never_runs(): pass
    """)
    result = pytester.runpytest_inprocess(*PLUGIN, "-x", "-Wdefault", "--junitxml=report.xml")
    result.assert_outcomes(failed=1, warnings=1)
    result.stdout.fnmatch_lines(
        [
            ">*assert [[]1, 2] == [[]1, rank()]",
            "E*At index 1 diff: 2 != 1",
            "*- rank 1 of 3 failed first -*",
            "*- Captured stdout on rank 1 -*",
            "said by 1",
            "*logged by 1",
            "*- Captured stdout on rank 0 -*",
            "*DeprecationWarning: old",
            "FAILED test_it.py::test_fails - assert*",
        ]
    )
    assert notes("torn down") == ["0", "1", "2"]
    assert 'failures="1"' in Path("report.xml").read_text()


def test_the_root_cause_decides_even_when_it_is_reported_last(run):
    source = """
        def leave_slowly():
            barrier()
            if rank() == 0:
                barrier()
            orthostrat.shutdown()
            time.sleep(0.2)
        @ranks(2)
        def test_fails():
            leave_slowly()
            raise KeyError("the cause")
        @ranks(2)
        def test_skips():
            leave_slowly()
            pytest.skip("the reason")
        @ranks(2)
        def test_returns_early():
            rank() or barrier()
    """
    fails, skips, returns_early = run(source).values()
    assert fails.longrepr.reprcrash.message == "KeyError: 'the cause'"
    assert "rank 0 failed: orthostrat.PeerLostError" in fails.longreprtext
    assert skips.longrepr[2] == "Skipped: the reason"
    assert "PeerLostError" in returns_early.longrepr.reprcrash.message


def test_skips_xfails_and_fixture_errors(run):
    source = """
        pytestmark = ranks(2)
        xfail = pytest.mark.xfail
        @pytest.fixture
        def bad_setup(): assert rank() == 0
        @pytest.fixture
        def bad_teardown():
            yield
            assert rank() == 0
        @pytest.mark.skip
        def test_skip_mark(): assert False
        def test_skip(): pytest.skip() if rank() else time.sleep(100)
        def test_xfail(): pytest.xfail() if rank() else barrier()
        @xfail(strict=True)
        def test_xfail_on_one(): assert not rank() or time.sleep(0.1)
        @xfail
        def test_xfail_crash(): os._exit(1)
        @xfail(raises=KeyError)
        def test_wrong_error(): assert rank() == 0
        @xfail
        def test_xpass(): pass
        @xfail(strict=True)
        def test_strict_xpass(): pass
        def test_late_strict_xpass(request): request.applymarker(xfail(strict=True))
        def test_setup(bad_setup): barrier()
        def test_teardown(bad_teardown): pass
    """
    reports = run(source)
    assert outcomes(reports) == {
        "test_skip_mark": "skipped",
        "test_skip": "skipped",
        "test_xfail": "xskipped",
        "test_xfail_on_one": "xskipped",
        "test_xfail_crash": "xskipped",
        "test_wrong_error": "failed",
        "test_xpass": "xpassed",
        "test_strict_xpass": "failed",
        "test_late_strict_xpass": "failed",
        "test_setup": "failed",
        "test_teardown": "failed",
    }
    assert (reports["test_setup"].when, reports["test_teardown"].when) == ("setup", "teardown")


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="subtests came with pytest 9")
def test_a_failing_subtest_fails_the_test(run):
    source = """
        @ranks(2)
        def test_it(subtests):
            for number in range(3):
                with subtests.test(number=number):
                    assert (rank(), number) != (1, 1)
    """
    assert "assert (1, 1) != (1, 1)" in run(source)["test_it"].longreprtext


def test_deaths_fail_the_test_unless_they_are_allowed(run):
    source = """
        @ranks(2)
        def test_crash():
            import resource
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            print("last words")
            os.abort() if rank() else barrier()
        @ranks(2)
        def test_quiet_exit(): rank() and os._exit(0)
        @ranks(3, may_die=[2])
        @pytest.mark.parametrize("die", [lambda: os.kill(os.getpid(), 9), sys.exit], ids="ab")
        def test_allowed(die):
            if rank() == 2:
                die()
            with pytest.raises(orthostrat.PeerLostError) as lost:
                barrier()
            assert lost.value.culprits == [2]
            orthostrat.new_group([0, 1]).barrier()
        @ranks(2, may_die=[1])
        def test_may_die_but_not_fail(): assert rank() == 0
    """
    reports = run(source)
    assert list(outcomes(reports).values()) == ["failed", "failed", "passed", "passed", "failed"]
    crash = reports["test_crash"]
    assert crash.longreprtext.startswith("rank 1 was killed by SIGABRT")
    assert "in test_crash" in crash.longreprtext
    assert ("Captured stdout on rank 1", "last words\n") in crash.sections
    assert "rank 1 exited with code 0" in reports["test_quiet_exit"].longreprtext


def test_the_deadline_shows_where_every_rank_is(run):
    source = """
        def dawdle(): time.sleep(100)
        @ranks(2)
        def test_hangs(): dawdle() if rank() else barrier()
    """
    # Long enough for the ranks to start and get there on a busy machine.
    (hangs,) = run(source, "-o", "ranks_timeout=4").values()
    pytest.LineMatcher(hangs.longreprtext.splitlines()).fnmatch_lines(
        ["*not end within 4 s", "rank 0 was at:", "* in barrier", "rank 1 was at:", "* in dawdle"]
    )


def test_a_marks_timeout_overrides_the_default(run):
    source = "@ranks(2, timeout=60)\ndef test_it(): time.sleep(0.2)"
    assert run(source, "-o", "ranks_timeout=0.1")["test_it"].passed


def test_bad_marks_are_errors_of_their_own_test(run):
    cases = {
        "ranks()": "missing 1 required",
        "ranks(0)": "n must be a whole number from 1 to 1024, not 0",
        "ranks('2')": "not '2'",
        "ranks(2, may_die=[2])": "may_die must list ranks from 0 to 1, not [2]",
        "ranks(2, may_die=1)": "not 1",
        "ranks(2, timeout=0)": "positive number of seconds, not 0",
        "pytest.mark.gpus(2, colour=1)": "unexpected keyword argument 'colour'",
    }
    reports = run("".join(f"@{mark}\ndef test_{i}(): pass\n" for i, mark in enumerate(cases)))
    for report, message in zip(reports.values(), cases.values(), strict=True):
        assert report.failed
        assert message in report.longreprtext


def test_ranks_inherit_nothing_from_earlier_tests(run):
    source = """
        state = []
        def test_dirties():
            state.append("parent")
        @ranks(2)
        @pytest.mark.parametrize("repeat", range(2))
        def test_clean(repeat):
            assert not state and not orthostrat.is_initialized()
            state.append("rank")
            orthostrat.init(timeout=20 + repeat)
            barrier()
        note("imports", "once")
    """
    assert set(outcomes(run(source)).values()) == {"passed"}
    assert len(notes("imports")) == 2  # Here and in the fork server, but in no rank.


@pytest.mark.parametrize("at_import", ["pool.submit(int).result()", "orthostrat.get_rank()"])
def test_ranks_are_spawned_if_importing_makes_forking_unsafe(pytester, write, at_import):
    write(f"""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        {at_import}
        @ranks(2)
        def test_it(tmp_path):
            assert pool.submit(rank).result(timeout=30) == rank()
            assert orthostrat.get_group().all_gather_object(tmp_path) == [tmp_path] * 2
    """)
    pytester.runpytest_subprocess(*PLUGIN, timeout=DEADLINE).assert_outcomes(passed=1)


def test_problems_with_collecting_again_are_explained(run):
    source = """
        @ranks(1)
        @pytest.mark.parametrize("unstable", [os.getpid()])
        def test_id(unstable): pass
        @ranks(1)
        def test_kills_server():
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(100)
        @ranks(1)
        def test_after(): pass
    """
    unstable, kills_server, after = run(source).values()
    assert "its id must be the same in every process" in unstable.capstderr
    assert "starts this module's ranks was killed by SIGKILL" in kills_server.longreprtext
    assert after.passed


def test_output_is_live_and_whole_without_capture_and_an_install_coexists(
    pytester, write, monkeypatch
):
    write("""
        @ranks(2)
        def test_it():
            print("<rank", end=" ")
            barrier()
            print(rank(), end=">\\n")
    """)
    project = (ROOT / "pyproject.toml").read_text()
    entry = project.partition("pytest11]\n")[2].partition("\n")[0].replace('"', "")
    installed = pytester.mkdir("orthostrat-0.dist-info")
    (installed / "METADATA").write_text("Name: orthostrat\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[pytest11]\n{entry}\n")
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    for arguments in ((), PLUGIN):
        result = pytester.runpytest_subprocess("-s", "-Werror", *arguments, timeout=DEADLINE)
        result.assert_outcomes(passed=1)
        result.stdout.fnmatch_lines_random(["*<rank 0>", "*<rank 1>"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_pytest(write, number):
    write("""
        @pytest.fixture
        def resource():
            yield
            note("torn down", rank())
        @ranks(2)
        def test_it(resource):
            child = subprocess.Popen(["sleep", "100"], start_new_session=True)
            note("pids", f"{os.getppid()} {os.getpid()} {child.pid}")
            time.sleep(100)
    """)
    command = [sys.executable, "-m", "pytest", *PLUGIN]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            wait_until(lambda: len(notes("pids")) == 2)
            os.killpg(process.pid, number)
            wait_until(lambda: all_ended(" ".join(notes("pids")).split()))
        finally:
            process.kill()
    assert notes("torn down") == (["0", "1"] if number == signal.SIGINT else [])


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A CUDA driver that can only count, and finds $GPU_COUNT devices."""
    source = """
        #include <stdlib.h>
        int cuInit(unsigned flags) { return atoi(getenv("GPU_COUNT")) ? 0 : 100; }
        int cuDeviceGetCount(int *count) { *count = atoi(getenv("GPU_COUNT")); return 0; }
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True, timeout=DEADLINE)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (0, ["--share-gpu"], "needs 1 GPU, but the CUDA driver finds none (error 100)"),
        (1, [], "needs 2 GPUs, but found 1; --share-gpu would run it"),
        (1, ["--share-gpu"], 2),
        (2, [], 1),
    ],
)
def test_gpus(run, driver, monkeypatch, count, options, expected):
    monkeypatch.setenv("GPU_COUNT", str(count))
    source = """
        @pytest.mark.gpus(2)
        def test_it(): note("hosts", os.environ.get("NCCL_HOSTID"))
    """
    report = run(source, "-Werror", *options)["test_it"]
    if isinstance(expected, str):
        assert report.longrepr[2] == f"Skipped: {expected}"
    else:
        assert (len(notes("hosts")), len(set(notes("hosts")))) == (2, expected)
