"""Jobs under an ordinary user's limit of open files.

The kernel also counts, against that limit, all of the user's descriptors that are in flight on Unix
sockets. It exempts root from this.
"""

import array
import contextlib
import functools
import os
import re
import socket
import sys

import pytest
from support.paths import TESTS
from support.processes import DEADLINE, clean_environ, run_together, started, wait_until
from support.users import with_open_files

SUM = """
import array, orthostrat
def add_ranks():
    total = array.array("q", [orthostrat.get_rank()])
    orthostrat.get_group().all_reduce(total)
    return total[0]
"""
# Forks cost less than interpreters, and the pipe lets all of them join at the same moment.
FORKED = """
import os, sys
import orthostrat._job.rendezvous, orthostrat._job.resolve
size, (gate, opener) = int(sys.argv[1]), os.pipe()
os.environ["ORTHOSTRAT_JOB_ID"] = os.urandom(8).hex()
for rank in range(size):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        orthostrat.init(rank=rank, world_size=size)
        os.write(1, b"%d\\n" % add_ranks())
        orthostrat.shutdown()
        os._exit(0)
os.close(opener)
sys.exit(any([os.wait()[1] for _ in range(size)]))
"""


def assert_sums(result, size):
    assert result.stdout.split() == [str(size * (size - 1) // 2)] * size, result.stderr[:2000]
    assert result.returncode == 0


def run(directory, limits, options, source, timeout=DEADLINE):
    (directory / "script.py").write_text(source)
    launcher = [sys.executable, "-m", "orthostrat", "run", *options.split()]
    command = [*with_open_files(*limits), *launcher, "script.py"]
    return run_together([command], clean_environ(), directory, timeout)[0]


@pytest.mark.parametrize(
    ("size", "soft", "hard"),
    [
        (32, 128, 128),
        pytest.param(32, 24, 128, id="the soft limit is raised"),
        pytest.param(256, 1024, 1024, marks=pytest.mark.slow),
    ],
)
def test_ranks_that_join_at_once(size, soft, hard):
    command = [*with_open_files(soft, hard), sys.executable, "-S", "-c", SUM + FORKED, size]
    assert_sums(run_together([command], clean_environ(), timeout=5 * DEADLINE)[0], size)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "hard"), [(256, 1024), (1024, 4096)])
def test_a_large_job_runs_where_the_hard_limit_allows(tmp_path, size, hard):
    result = run(tmp_path, (1024, hard), f"-n {size}", f"{SUM}print(add_ranks())", 20 * DEADLINE)
    assert_sums(result, size)


def test_the_launcher_raises_its_own_limit_and_not_that_of_the_ranks(tmp_path):
    source = "import resource; print(*resource.getrlimit(resource.RLIMIT_NOFILE))"
    result = run(tmp_path, (16, 64), "-n 8", source)
    assert (result.stdout, result.stderr) == ("16 64\n" * 8, "")


def test_the_launcher_names_the_hard_limit_that_it_needs_before_it_starts_a_rank(tmp_path):
    result = run(tmp_path, (32, 32), "-n 16", "print('started')")
    assert (result.returncode, result.stdout) == (1, "")
    needed = int(re.search(r"needs (\d+) open files.* is 32.*ulimit -Hn", result.stderr)[1])
    result = run(tmp_path, (32, needed), "-n 16", "print('started')")
    assert (result.returncode, result.stdout) == (0, "started\n" * 16)


@functools.cache
def is_sending_refused():
    source = """
import errno, socket
sender, receiver = socket.socketpair()
try:
    socket.send_fds(sender, [b"x"], [0])
except OSError as error:
    print(errno.errorcode[error.errno])
"""
    command = [*with_open_files(128, 128), sys.executable, "-S", "-c", source]
    (result,) = run_together([command], clean_environ())
    assert result.returncode == 0, result.stderr
    return result.stdout == "ETOOMANYREFS\n"


@contextlib.contextmanager
def descriptors_in_flight():
    """While it lasts, this user's processes with a limit of 128 files can send no descriptor."""
    sender, receiver = socket.socketpair()
    with sender, receiver, open(os.devnull) as file:
        rights = array.array("i", [file.fileno()] * 200)
        sender.sendmsg([b"x"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
        if not is_sending_refused():
            pytest.skip("this kernel does not limit the descriptors that a user has in flight")
        yield


STEPS = """
import os, time
def reach(name):
    open(f"{name}-{os.environ['RANK']}", "w").close()
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.005)
"""


@pytest.fixture
def start_pair(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(source):
            python = [*with_open_files(128, 128), sys.executable, "-S"]
            command = [*python, "-c", SUM + STEPS + source]
            job = clean_environ() | {"WORLD_SIZE": "2", "ORTHOSTRAT_JOB_ID": str(tmp_path)}
            return [
                stack.enter_context(started(command, job | {"RANK": rank}, tmp_path))
                for rank in "01"
            ]

        yield start


def both_reach(directory, name):
    wait_until(lambda: len(list(directory.glob(f"{name}-?"))) == 2)


def test_a_rank_with_too_few_files_for_its_peers_names_the_limit(start_pair):
    source = """
import resource
if orthostrat.get_rank() == 1:
    orthostrat.get_group()
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3)); os.mkdir("starved")
else:
    wait_for("starved")
add_ranks()
"""
    assert re.search("Too many open files.*ulimit -n", start_pair(source)[1]().stderr)


def test_joining_waits_for_room_to_send_descriptors(start_pair, tmp_path):
    with descriptors_in_flight():
        ranks = start_pair("orthostrat.init(); reach('joined'); print(add_ranks())")
        both_reach(tmp_path, "joined")
    assert [finish().stdout for finish in ranks] == ["1\n"] * 2


def test_a_new_group_waits_for_room_to_send_descriptors(start_pair, tmp_path):
    source = """
add_ranks(); reach("joined"); wait_for("full")
total = array.array("q", [3])
task = orthostrat.new_group([0, 1], channel="new").all_reduce(total, sync_op=False)
time.sleep(0.1); reach("asked")
task.wait(); print(total[0])
"""
    ranks = start_pair(source)
    both_reach(tmp_path, "joined")
    with descriptors_in_flight():
        (tmp_path / "full").touch()
        both_reach(tmp_path, "asked")
    assert [finish().stdout for finish in ranks] == ["6\n"] * 2


@pytest.mark.parametrize("dying", [0, 1], ids=["the first to join", "the last to join"])
def test_a_rank_that_dies_while_it_waits_for_room_is_reported_lost(start_pair, dying):
    # Rank 1 connects and rank 0 accepts. Only the side that connects knows whom it reached.
    source = f"""
rank = orthostrat.get_rank()
if rank == 1:
    wait_for("joined-0")
orthostrat.init(); reach("joined"); wait_for("joined-1")
if rank == {dying}:
    os._exit(0)
add_ranks()
"""
    with descriptors_in_flight():
        survivor = start_pair(source)[1 - dying]()
    assert re.search(f"PeerLostError.*rank {dying}", survivor.stderr)


def test_a_timeout_names_a_lasting_lack_of_room(start_pair):
    # A rank learns of the refusal as it adds a connection, so it waits for a second socket.
    source = """
def count_sockets():
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return sum("socket:" in os.path.realpath(path) for path in paths)
orthostrat.init(timeout=0.2); reach("joined"); wait_for("joined-0"); wait_for("joined-1")
while count_sockets() < 2:
    time.sleep(0.005)
try:
    add_ranks()
except TimeoutError as error:
    print(error, flush=True)
finally:
    reach("failed")
wait_for("failed-0"); wait_for("failed-1"); os._exit(0)
"""
    with descriptors_in_flight():
        for finish in start_pair(source):
            assert re.search("timed out.*descriptors in flight.*ulimit -n", finish().stdout)


@pytest.mark.slow
def test_shutdown_waits_for_room_only_for_a_bounded_time(start_pair):
    source = """
orthostrat.init(); reach("joined"); wait_for("joined-0"); wait_for("joined-1")
orthostrat.shutdown(); print("ended")
"""
    with descriptors_in_flight():
        assert [finish(DEADLINE / 2).stdout for finish in start_pair(source)] == ["ended\n"] * 2


@pytest.mark.slow
def test_part_of_the_suite_passes_without_privileges(tmp_path):
    files = [
        "jobs/test_job.py",
        "jobs/test_run.py",
        "collectives/test_shared_tensors.py",
        "failures/test_reconnecting.py",
        "checkpoint/test_checkpoint_faults.py",
    ]
    options = ["-q", "-p", "no:cacheprovider", "-m", "not slow", f"--basetemp={tmp_path / 'runs'}"]
    command = [*with_open_files(1024, 1024), sys.executable, "-m", "pytest", *options, *files]
    (result,) = run_together([command], clean_environ(), TESTS, 10 * DEADLINE)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
