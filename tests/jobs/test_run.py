"""`orthostrat run`, as a user's shell sees it."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import textwrap

import pytest
from support.frameworks import needs_torch
from support.processes import DEADLINE, all_ended, clean_environ, state, wait_until

PRELUDE = """\
import os, signal, subprocess, sys, time
RANK = int(os.environ["RANK"])
def reach(name):
    open(name, "w").close()
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.005)
"""

# Prints the supervisor's id, the rank's, a child's and a daemonised grandchild's.
FAMILY = """
    child = subprocess.Popen(["sleep", "100"])
    daemon = subprocess.check_output("sleep 100 >&- & echo $!", shell=True, start_new_session=True)
    print(os.getppid(), os.getpid(), child.pid, int(daemon))
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(options, source="", *, env=None, **streams):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(source))
        arguments = [*options.split(), "script.py"] if isinstance(options, str) else options
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [sys.executable, "-m", "orthostrat", "run", *arguments],
            cwd=tmp_path,
            env=clean_environ() | (env or {}),
            bufsize=0,
            start_new_session=True,
            **(pipes | streams),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run(start):
    def run(*args, input=None, **kwargs):
        process = start(*args, stdin=subprocess.PIPE, **kwargs)
        stdout, stderr = process.communicate(input, timeout=DEADLINE)
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    return run


def read_until(file, ending, count=1):
    data = b""
    while data.count(ending) < count:
        assert select.select([file], [], [], DEADLINE)[0], f"only {data!r} came"
        byte = file.read(1)
        assert byte, f"the output ended after {data!r}"
        data += byte
    return data


def read_numbers(process, lines):
    return [int(word) for word in read_until(process.stdout, b"\n", lines).split()]


def environments(run, options, **env):
    output = run(options, "import json; print(json.dumps(dict(os.environ)))", env=env).stdout
    return sorted(map(json.loads, output.splitlines()), key=lambda each: each["RANK"])


def test_each_rank_learns_its_place(run):
    ranks = environments(run, "-n 3")
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [[each[name] for name in names] for each in ranks] == [
        [rank, rank, "3", "3", "127.0.0.1"] for rank in "012"
    ]
    assert len({(each["ORTHOSTRAT_JOB_ID"], int(each["MASTER_PORT"])) for each in ranks}) == 1
    assert 1 <= int(ranks[0]["OMP_NUM_THREADS"]) <= max(1, len(os.sched_getaffinity(0)) // 3)
    assert "NCCL_HOSTID" not in ranks[0]


def test_settings_are_kept_but_an_outer_job_is_not(run):
    kept = {"OMP_NUM_THREADS": "7", "MASTER_PORT": "1234", "MASTER_ADDR": "localhost"}
    [rank] = environments(run, "-n 1", RANK="5", ORTHOSTRAT_JOB_ID="outer", **kept)
    assert kept.items() <= rank.items()
    assert rank["RANK"] == "0"
    assert rank["ORTHOSTRAT_JOB_ID"] != "outer"


def test_ranks_that_share_a_gpu_pose_as_hosts(run):
    ranks = environments(run, "-n 2 --share-gpu", NCCL_DEBUG="INFO", NCCL_HOSTID="same")
    assert ranks[0]["NCCL_HOSTID"] != ranks[1]["NCCL_HOSTID"]
    assert (ranks[1]["NCCL_SOCKET_IFNAME"], ranks[1]["NCCL_DEBUG"]) == ("lo", "INFO")


@pytest.mark.parametrize("target", [["script.py"], ["--", "script.py"], ["-m", "script"]])
@pytest.mark.parametrize(
    "arguments", [["-n", "9", "--help", "-m", "a b; $c", "--", ""], ["--", "--version"]]
)
def test_arguments_after_the_script_are_its_own(run, target, arguments):
    result = run(["-n", "1", *target, *arguments], "print(__name__, sys.argv[1:])")
    assert result.stdout.decode() == f"__main__ {arguments}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("script.py -n 2", "give -n and the number of ranks before the script"),
        ("-n 0 script.py", "from 1 to 1024, not '0'"),
        ("-n 100000 script.py", "from 1 to 1024, not '100000'"),
        ("-np 2 script.py", "write -n N, not -np N"),
        ("--nproc-per-node 2 script.py", "--nproc-per-node: write -n 2 to give"),
        ("--nproc_per_node=2 script.py", "--nproc_per_node: write -n 2 to give"),
        ("-n 2 --grace nan script.py", "seconds, not 'nan'"),
        ("-n 2", "give a script"),
        ("-n 2 -m", "give a script"),
        ("-n 2 absent.py", "no file 'absent.py'"),
    ],
)
def test_bad_command_lines_are_refused(run, arguments, message):
    result = run(arguments.split())
    assert result.returncode == 2
    assert message in result.stderr.decode()


def test_version(run):
    result = run(["--version"])
    assert (result.returncode, result.stdout.split()[0]) == (0, b"orthostrat")


def test_only_rank_0_reads_stdin(run):
    source = "RANK or wait_for('read'); print(RANK, repr(sys.stdin.read())); reach('read')"
    assert sorted(run("-n 2", source, input=b"hi").stdout.splitlines()) == [b"0 'hi'", b"1 ''"]


@pytest.mark.parametrize(
    ("ending", "code", "described"),
    [
        ("sys.exit(7)", 7, "exited with code 7"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
    ],
)
def test_one_failure_stops_the_rest(run, ending, code, described):
    result = run("-n 3", f"time.sleep(100) if RANK != 1 else {ending}")
    assert result.returncode == code
    assert result.stderr.decode().splitlines() == [
        f"orthostrat: rank 1 failed first: it {described}",
        "orthostrat: stopped ranks 0, 2",
    ]


def test_a_rank_that_will_not_stop_is_killed(run):
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if RANK:
            wait_for("deaf")
            sys.exit(3)
        reach("deaf")
        time.sleep(100)
    """
    assert run("-n 2 --grace 0.1", source).returncode == 3


def test_the_root_cause_is_named_though_its_peer_exits_first(run):
    source = """
        import atexit
        def outlive(rank):
            while os.path.exists(f"/proc/{pids[rank]}"):
                time.sleep(0.005)
        if RANK == 1:
            # These run after the shutdown that is registered below, the last one first.
            atexit.register(time.sleep, 0.2)
            atexit.register(outlive, 0)
        import orthostrat
        pids = orthostrat.get_group().all_gather_object(os.getpid())
        if RANK < 2:
            outlive(2)
        if RANK == 1:
            sys.exit(5)
        if RANK == 0:
            orthostrat.new_group([0, 1]).recv(bytearray(1))
    """
    result = run("-n 3", source)
    assert result.returncode == 5
    assert result.stderr.decode().splitlines()[-2:] == [
        "orthostrat: rank 1 failed first: it exited with code 5",
        "orthostrat: rank 0 exited with code 1 after losing a peer",
    ]


def test_a_rank_that_leaves_early_with_code_0_is_named(run):
    source = """
        import orthostrat
        orthostrat.get_group().barrier()
        if RANK == 0:
            orthostrat.get_group().barrier()
    """
    assert run("-n 2", source).stderr.decode().splitlines()[-2:] == [
        "orthostrat: rank 0 failed first: it exited with code 1 after losing a peer",
        "orthostrat: rank 1 exited with code 0, perhaps too early",
    ]


def test_survivors_keep_going_and_learn_of_a_rank_that_never_joined(run):
    source = """
        if RANK == 2:
            sys.exit(4)
        import orthostrat
        try:
            orthostrat.get_group().barrier()
        except orthostrat.PeerLostError as error:
            print(error.culprits, orthostrat.new_group([0, 1]).all_gather_object(RANK))
    """
    result = run("-n 3 --keep-going", source)
    assert (result.returncode, result.stdout) == (4, b"[2] [0, 1]\n" * 2)
    assert b"rank 2 failed first" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_reaches_each_rank_once(start, number):
    source = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])
        print(RANK)
        signal.sigwait([{number:d}])
        print("again" if signal.sigtimedwait([{number:d}], 0.1) else "once")
    """
    process = start("-n 2", source)
    read_numbers(process, 2)
    os.killpg(process.pid, number)  # As a terminal does.
    assert process.communicate(timeout=DEADLINE)[0] == b"once\nonce\n"
    assert process.returncode == 0


@pytest.mark.parametrize("cause", ["SIGTERM", "SIGHUP", "SIGUSR1", "a failure"])
def test_a_signalled_rank_can_still_use_its_workers(start, tmp_path, cause):
    number = getattr(signal, cause, signal.SIGTERM)
    source = f"""
        if RANK == 1 and {cause == "a failure"}:
            wait_for("fail")
            sys.exit(3)
        worker = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])
        print(RANK)
        signal.sigwait([{number:d}])
        print(worker.communicate(b"saved")[0].decode(), worker.returncode)
    """
    process = start("-n 2 --grace 100", source)
    survivors = 1 if cause == "a failure" else 2
    read_numbers(process, survivors)
    if cause == "a failure":
        (tmp_path / "fail").touch()
    else:
        process.send_signal(number)
    assert process.communicate(timeout=DEADLINE)[0] == b"saved 0\n" * survivors


@pytest.mark.slow
@needs_torch
def test_a_preempted_rank_finishes_its_epoch_with_a_data_loader(start):
    source = """
        import orthostrat, torch
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        total = next(batches)
        signal.signal(signal.SIGTERM, lambda *_: reach(f"signalled-{RANK}"))
        print(RANK)
        wait_for(f"signalled-{RANK}")
        total += sum(batches)
        orthostrat.get_group().all_reduce(total)
        print(total.item())
    """
    process = start("-n 2 --grace 100", source)
    read_numbers(process, 2)
    process.terminate()
    assert process.communicate(timeout=DEADLINE)[0].split() == [b"9900"] * 2
    assert process.returncode == 0


def test_the_child_of_a_rank_that_has_ended_is_signalled_and_may_finish(start):
    source = """
        if os.fork() == 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            rank = os.getppid()
            print(RANK)
            signal.sigwait([signal.SIGTERM])
            was_orphaned = os.getppid() != rank
            time.sleep(0.1)
            print("saved", was_orphaned)
        else:
            time.sleep(100)
    """
    process = start("-n 2 --grace 100", source)
    read_numbers(process, 2)
    process.terminate()
    assert process.communicate(timeout=DEADLINE)[0] == b"saved True\n" * 2


@pytest.mark.parametrize("rank_ends", [True, False])
def test_a_child_that_will_not_stop_is_killed_after_the_grace_period(start, rank_ends):
    source = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "100"])
        if {rank_ends}:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        print(os.getpid(), child.pid)
        time.sleep(100)
    """
    process = start("-n 1 --grace 0.1", source)
    pids = read_numbers(process, 1)
    process.terminate()
    assert process.wait(DEADLINE) in (137, 143)
    assert all_ended(pids)


def test_a_second_ctrl_c_kills(start):
    source = "signal.signal(signal.SIGINT, signal.SIG_IGN); print(RANK); time.sleep(100)"
    process = start("-n 2 --grace 100", source)
    read_numbers(process, 2)
    wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    assert process.returncode == 137


def test_ctrl_z_suspends_the_ranks(start):
    process = start("-n 2", "print(os.getpid()); time.sleep(100)")
    pids = [process.pid, *read_numbers(process, 2)]
    process.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(state(pid) == "T" for pid in pids))
    process.send_signal(signal.SIGCONT)
    wait_until(lambda: all(state(pid) == "S" for pid in pids))
    process.terminate()
    assert process.communicate(timeout=DEADLINE)[1] == b"orthostrat: stopped by SIGTERM\n"
    assert process.returncode == 143


@pytest.mark.parametrize("ending", ["pass", "sys.exit(1)"])
def test_no_process_outlives_the_job(run, ending):
    pids = run("-n 2", f"{FAMILY}    {ending}").stdout.split()
    assert len(pids) >= 4
    assert all_ended(map(int, pids))


@pytest.mark.parametrize("victim", ["launcher", "process group", "supervisor"])
def test_no_process_outlives_a_sigkill_even_with_output_stalled(start, tmp_path, victim):
    source = f"{FAMILY}    wait_for('go')\n    while True: print('x' * 9999)"
    process = start("-n 2", source)
    pids = read_numbers(process, 2)
    (tmp_path / "go").touch()
    assert process.stdout.read(1) == b"x"
    targets = {"launcher": process.pid, "process group": -process.pid, "supervisor": pids[0]}
    os.kill(targets[victim], signal.SIGKILL)
    wait_until(lambda: all_ended(pids))


def test_lines_stay_whole_when_both_streams_share_a_pipe(run):
    source = """
        for size in [1, 100, 5000, 300_000] * 3:
            for stream in (1, 2):
                for _ in range(3):
                    os.write(stream, bytes([0xF0 + 2 * RANK + stream]) * size)
                    time.sleep(0.001)
                os.write(stream, b"\\n")
    """
    lines = run("-n 3", source, stderr=subprocess.STDOUT).stdout.splitlines()
    sizes = [1, 100, 5000, 300_000] * 3
    assert sorted(lines) == sorted(bytes([b]) * 3 * n for b in range(0xF1, 0xF7) for n in sizes)


def test_a_slow_line_is_not_cut_and_last_lines_are_not_joined(run):
    source = """
        print("rank", end=" ")
        time.sleep(0.2 + 0.1 * RANK)
        print(RANK, end="")
    """
    assert sorted(run("-n 2", source).stdout.split(b"\n")) == [b"rank 0", b"rank 1"]


def test_a_progress_bar_shows_at_once_and_gives_way_to_lines(start, tmp_path):
    source = """
        if RANK == 0:
            print("\\r10%", end="")
        else:
            wait_for("seen")
            print("a line")
        time.sleep(100)
    """
    process = start("-n 2", source)
    assert read_until(process.stdout, b"%") == b"\r10%"
    (tmp_path / "seen").touch()
    assert read_until(process.stdout, b"line\n") == b"\na line\n"


def test_a_prompt_shows_on_a_terminal(start):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "r+b", buffering=0) as user, open(terminal):
        process = start(
            "-n 2", "RANK or print(input('name? ') * 2)", stdin=terminal, stdout=terminal
        )
        read_until(user, b"name? ")
        user.write(b"ab\n")
        read_until(user, b"abab")
        assert process.wait(DEADLINE) == 0


def test_a_closed_stdout_ends_a_job_that_keeps_printing(start):
    process = start("-n 2", "while True: print(RANK)")
    read_numbers(process, 1)
    process.stdout.close()
    assert process.wait(DEADLINE) != 0
    errors = process.stderr.read()
    assert b"BrokenPipeError" in errors
    assert b"output.py" not in errors
