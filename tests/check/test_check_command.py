"""How the command runs a script, what it reports of a clean run, and what it refuses."""

import json
import os
import pty
import re
import resource
import signal
import subprocess

import pytest
from support.checking import DEADLINE, NUMPY, check, check_file, check_numpy, command, marks
from support.processes import all_ended, clean_environ, wait_until

from orthostrat import _cli
from orthostrat._cli.check import capacity, frameworks, journal
from orthostrat._cli.check.rank_sets import RankNames
from orthostrat._launch import limits

slow = pytest.mark.slow

AS_PYTHON_RUNS_IT = """
    import atexit, os, pickle, sys
    import numpy.random, orthostrat
    import helper

    class Own: ...

    orthostrat.init("nccl")
    layout = orthostrat.Layout({"dp": 2, "tp": 2})
    tp = orthostrat.OrthogonalStrategy.from_layout(layout).group("tp")
    for _ in range(3):
        tp.all_reduce(numpy.ones(256, "float32"))
    assert len(set(orthostrat.get_group().all_gather_object(numpy.random.rand()))) == 4
    assert __name__ == "__main__" and sys.argv[1:] == ["--calls", "a b"], sys.argv
    helper.log = open(f"log{orthostrat.get_rank()}", "wb")
    atexit.register(lambda: helper.log.write(pickle.dumps(Own())))
    print("out", orthostrat.get_rank())
    print("err", orthostrat.get_rank(), file=sys.stderr)
    """


@pytest.mark.parametrize(
    "how",
    [
        ["code/train.py"],
        pytest.param(["--no-fork", "code/train.py"], marks=slow),
        pytest.param(["-m", "train"], marks=slow),
    ],
    ids=" ".join,
)
def test_a_script_runs_as_python_runs_it_and_its_traffic_is_reported(tmp_path, how):
    folder = tmp_path if "-m" in how else tmp_path / "code"
    folder.mkdir(exist_ok=True)
    (folder / "helper.py").write_text("")
    (folder / "train.py").write_text(re.sub("\n    ", "\n", AS_PYTHON_RUNS_IT))
    checked = check_file(tmp_path, 4, *how, "--calls", "a b")
    checked.assert_clean()
    assert sorted(re.findall(r"^out \d", checked.text, re.M)) == [f"out {n}" for n in range(4)]
    reminder, *printed = checked.stderr.splitlines()
    assert "--calls follows the script" in reminder
    assert printed == ["err 0"]
    assert all((tmp_path / f"log{rank}").stat().st_size for rank in range(4))
    assert checked.report["groups"][0] == {
        "name": "'tp'",
        "groups": 2,
        "members": 2,
        "calls": 3,
        "bytes": 3072,
        "operations": ["all_reduce"],
    }
    assert re.search(r"^'tp' +all_reduce +2 +2 +3 +3.0 KiB$", checked.text, re.M)
    assert re.search(r"No faults. 4 ranks made 5 calls each .* ran to its end.\n$", checked.text)


PIPELINE_FOR_EVER = """
    while True:
        if rank > 0:
            world.recv(x, rank - 1)
        if rank < size - 1:
            world.send(x, rank + 1)
    """


def test_calls_stops_a_loop_though_the_ranks_make_different_numbers(tmp_path):
    checked = check_numpy(tmp_path, PIPELINE_FOR_EVER, 4, "--calls=20")
    checked.assert_clean()
    assert max(checked.report["calls"]) == 20
    assert "until --calls 20 stopped the script, at train.py:" in checked.text


@slow
def test_calls_may_run_out_in_another_thread(tmp_path):
    body = """
        def chatter(group):
            while True:
                group.barrier()
        other = orthostrat.new_group(range(size), channel="other")
        threading.Thread(target=chatter, args=[other], daemon=True).start()
        while True:
            time.sleep(0.02 * (1 + rank))
            world.all_reduce(x)
        """
    check_numpy(tmp_path, body, 3, "--calls=50").assert_clean()


@slow
@pytest.mark.parametrize(("calls", "status"), [(2, 0), (3, 1)])
def test_the_last_of_the_calls_is_still_compared(tmp_path, calls, status):
    body = """
        for step in range(9):
            world.all_reduce(np.ones(1 + rank * (step == 2)), sync_op=False)
        """
    assert check_numpy(tmp_path, body, 2, f"--calls={calls}").status == status


@pytest.mark.parametrize(
    ("failing", "told", "culprits"),
    [
        ("1 / 0", "ZeroDivisionError", None),
        pytest.param("1 / (rank - 2)", "ZeroDivisionError", [2], marks=slow),
        pytest.param("rank == 2 and sys.exit('no data')", "no data", [2], marks=slow),
        pytest.param("rank == 2 and (os.write(2, b'bad'), os.abort())", "bad", [2], marks=slow),
        pytest.param("def f(:", "SyntaxError", None, marks=slow),
        pytest.param("import torch_that_is_not", "ModuleNotFoundError", None, marks=slow),
    ],
)
def test_a_script_that_fails_by_itself_is_shown_once(tmp_path, failing, told, culprits):
    checked = check_numpy(tmp_path, f"world.barrier()\n{failing}\nworld.all_reduce(x)", 4)
    problem = checked.only(2, "script-failed")
    assert problem["culprits"] == (culprits or problem["culprits"])
    assert told in problem["details"]
    assert (checked.text + checked.stderr).count("Traceback") <= 1
    assert not told.endswith("Error") or "orthostrat/_" not in problem["details"]


@slow
def test_a_script_that_never_communicates_does_not_pass(tmp_path):
    check(tmp_path, "print('alone')", 2).only(2, "no-calls")


@slow
def test_a_job_in_which_nothing_runs_is_ended(tmp_path):
    checked = check(tmp_path, "import time\ntime.sleep(600)  # here", 2, "--patience=1")
    assert marks(checked.only(2, "idle")) == {(0, 1): "here"}


def test_names_and_source_stay_text(tmp_path):
    name = "\x1b[2J\n$(x) é.py"
    body = "orthostrat.new_group([0, 1], channel='\\x1b[1m').all_reduce(x[rank:])  # \x1b[0m\u202e"
    checked = check_numpy(tmp_path, body, 2, name=name)
    assert checked.only(1, "mismatch")["sides"][0]["group"] == "'\x1b[1m'"
    assert all(line.isprintable() for line in checked.text.split("\n"))
    assert r"\x1b[2J\n$(x) é.py:6" in checked.text


LINGERS = """
import subprocess
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
world.barrier()
with open(f"pids{rank}.tmp", "w") as file:
    file.write(f"{os.getpid()} {child.pid}")
os.rename(file.name, f"pids{rank}")
time.sleep(600)  # here
"""


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=slow)])
def test_a_signal_leaves_nothing_behind_and_a_terminal_shows_progress(tmp_path, number):
    (tmp_path / "train.py").write_text(NUMPY + LINGERS)
    (scratch := tmp_path / "tmp").mkdir()
    terminal, its_end = pty.openpty()
    with subprocess.Popen(
        command(2, "train.py"),
        cwd=tmp_path,
        env=clean_environ() | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=its_end,
        text=True,
    ) as process:
        os.close(its_end)
        try:
            shown = b""
            while b"Checking 2 ranks: 1 call each" not in shown:
                shown += os.read(terminal, 4096)
            wait_until(lambda: all((tmp_path / f"pids{rank}").exists() for rank in range(2)))
        finally:
            process.send_signal(number)
        text = process.communicate(timeout=DEADLINE)[0]
    os.close(terminal)
    pids = [pid for rank in range(2) for pid in (tmp_path / f"pids{rank}").read_text().split()]
    wait_until(lambda: all_ended(pids))
    assert not list(scratch.iterdir())
    if number == signal.SIGINT:
        assert process.returncode == 2
        assert "ended by SIGINT" in text
        assert "both ranks: in no call" in text


def test_too_many_ranks_are_refused_with_the_number_that_fits(tmp_path):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    result = subprocess.run(
        command(100, "train.py"),
        cwd=tmp_path,
        env=clean_environ(),
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (124, 124)),
    )
    assert result.returncode == 2
    assert "`ulimit -Hn` allows 124 open files. At most 20 would fit." in result.stdout
    assert not (tmp_path / "ran").exists()


def test_the_number_that_fits_in_memory_is_accepted(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 500 << 20)
    refusal = capacity.refusal(10**9, forks=True, uses_torch=True)
    fitting = int(re.search(r"500.0 MiB of memory is available. At most (\d+) would", refusal)[1])
    assert capacity.refusal(fitting, forks=True, uses_torch=True) is None
    assert capacity.refusal(fitting + 1, forks=True, uses_torch=True)


@slow
def test_ranks_that_use_up_the_memory_are_ended(tmp_path):
    # The machine seems to have 400 MiB, less what the ranks say that they have taken.
    (tmp_path / "sitecustomize.py").write_text(
        "import glob\nfrom orthostrat._launch import limits\n"
        "limits.available_memory = lambda: (400 - 95 * len(glob.glob('took*'))) << 20"
    )
    body = "big = np.ones(150 << 20, 'uint8')\nopen(f'took{rank}', 'w')\ntime.sleep(600)"
    environ = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{clean_environ()['PYTHONPATH']}"}
    problem = check_numpy(tmp_path, body, 4, environ=environ).only(2, "memory")
    assert "at most 2 would fit" in problem["summary"]


def test_a_cgroups_memory_and_threads_count(tmp_path):
    files = {
        "cgroup": "0::/job",
        "mountinfo": f"1 0 0:1 / {tmp_path} rw - cgroup2 cgroup2 rw",
        "job/memory.max": "1000",
        "job/memory.current": "900",
        "job/memory.stat": "anon 600\ninactive_file 300",
        "job/pids.max": "50",
        "job/pids.current": "8",
    }
    (tmp_path / "job").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert limits.available_memory(str(tmp_path)) == 400
    assert limits.available_threads(str(tmp_path)) == 42


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("-n 0 train.py", "must be a whole number from 1 up"),
        ("-n 2 --calls 1e3 train.py", "must be a whole number from 1 up"),
        ("-n 2 --patience nan train.py", "must be a number of seconds"),
        ("-n 2 missing.py", "there is no file 'missing.py'"),
        ("-n 2 python3 train.py", "give the script alone, without python3"),
        ("-n 2 .", "'.' is a folder"),
        ("-n 2 --json train.py train.py", "--json would overwrite 'train.py'"),
        ("-n 2 --json missing/report.json train.py", "is not a folder that can be written to"),
    ],
)
def test_bad_options_are_refused(tmp_path, monkeypatch, capsys, line, told):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("")
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["check", *line.split()])
    assert told in capsys.readouterr().err


def test_frameworks_are_found_through_the_scripts_own_modules(tmp_path):
    files = {
        "train.py": "import os\nfrom model import build",
        "model/__init__.py": "from .layers import build",
        "model/layers.py": "import train\ndef build():\n    from torch import nn",
    }
    (tmp_path / "model").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for script in (["--", str(tmp_path / "train.py")], ["-m", "train"]):
        assert frameworks.find_imports(script, str(tmp_path))[0] == ["os", "torch", "torch.nn"]


def test_an_event_that_was_cut_short_costs_no_other(tmp_path):
    with (tmp_path / "journal").open("a+b", buffering=0) as file:
        reader = journal.Reader(file.fileno())
        file.write(b"\n" + json.dumps([0, "cut"]).encode()[:-2])
        assert list(reader.read()) == []
        journal.write(file.fileno(), 1, "whole")
        assert list(reader.read()) == [[1, "whole"]]


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        (range(64), "all 64 ranks"),
        ([9], "rank 9 (dp=1 tp=1)"),
        (range(8, 24), "ranks 8-23 (dp=1,2)"),
        (range(3, 64, 8), "ranks 3, 11, ..., 59 (tp=3)"),
        ([0, *range(2, 64)], "ranks 0, 2-63"),
        ([1, 3, 6, 10, 15, 21, 22, 23], "ranks 1, 3, 6, 10 and 4 more"),
    ],
)
def test_sets_of_ranks_are_named_briefly(ranks, name):
    names = RankNames([f"dp={rank // 8}, tp={rank % 8}" for rank in range(64)])
    assert names.name(set(ranks)) == name


@pytest.mark.slow
def test_an_option_after_the_script_is_pointed_out(tmp_path):
    checked = check_numpy(tmp_path, "world.barrier()", 2, arguments=["--calls=5", "--json", "x"])
    checked.assert_clean()
    assert "--calls follows the script" in checked.stderr
    assert "--json" not in checked.stderr  # The check has been given its own.


@pytest.mark.slow
def test_a_path_with_unprintable_characters_keeps_its_source_lines(tmp_path):
    name = 'it\'s "é"\u3000通\x1b[31m\\n.py'
    checked = check_numpy(tmp_path, "world.all_reduce(x[rank:])  # here", 2, name=name)
    side = checked.only(1, "mismatch")["sides"][0]
    assert (side["file"], side["source"][-6:]) == (str(tmp_path / name), "# here")
    assert "\x1b" not in checked.text
