"""Signals, forks, kills and scarce memory."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.processes import (
    DEADLINE,
    clean_environ,
    limited,
    little_address_space,
    private_disk,
    wait_until,
)
from support.timing import let_run

import orthostrat
from orthostrat import BackendError, get_group, new_group


@pytest.fixture
def start(tmp_path):
    """Starts one rank of a two-rank job by hand."""
    with contextlib.ExitStack() as stack:

        def start(code, rank, job="job"):
            place = {"RANK": str(rank), "WORLD_SIZE": "2", "ORTHOSTRAT_JOB_ID": str(tmp_path / job)}
            environ = clean_environ() | place | {"ORTHOSTRAT_TIMEOUT": str(DEADLINE)}
            command = [sys.executable, "-uc", f"import orthostrat\n{code}"]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = stack.enter_context(
                subprocess.Popen(command, env=environ, cwd=tmp_path, text=True, **pipes)
            )
            stack.callback(process.kill)
            return process

        yield start


def receive_in_batch(group):
    with orthostrat.batch():
        group.recv(bytearray(1))


WAITS = {
    "connect": lambda group: new_group([0, 1], channel="new").connect(),
    "barrier": lambda group: group.barrier(),
    "recv": lambda group: group.recv(bytearray(1)),
    "batch": receive_in_batch,
    "task": lambda group: group.barrier(sync_op=False).wait(),
    "close": lambda group: (group.barrier(sync_op=False), group.close()),
}


@pytest.mark.ranks(2, timeout=60)
def test_ctrl_c_ends_any_wait_but_a_harmless_signal_does_not():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    handled, sent_at = threading.Event(), []
    signal.signal(signal.SIGCHLD, lambda *_: handled.set())

    def disturb():
        let_run(os.getpid(), 0.05)
        os.kill(os.getpid(), signal.SIGCHLD)
        handled.wait()
        let_run(os.getpid(), 0.02)
        sent_at.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    for name, wait in WAITS.items():
        group = new_group([0, 1], channel=name)
        group.barrier()
        if group.rank == 0:
            handled.clear()
            threading.Thread(target=disturb).start()
            with pytest.raises(KeyboardInterrupt):
                wait(group)
            assert time.monotonic() - sent_at.pop() < 1
        get_group().barrier()
        # An interrupted task goes on, but an interrupted call cannot, so it fails its group.
        if name in ("task", "close") and group.rank == 1:
            group.barrier()
        elif name == "barrier":
            with pytest.raises(orthostrat.CollectiveError, match="rank 0 was interrupted"):
                group.barrier()


def test_ctrl_c_ends_a_rank_whose_peer_never_starts(start):
    code = """import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
world = orthostrat.get_group()
print()
world.barrier()"""
    for rank in (0, 1):
        process = start(code, rank)
        process.stdout.readline()
        let_run(process.pid, 0.05)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=DEADLINE)[1].endswith("KeyboardInterrupt\n")


@pytest.mark.ranks(2)
def test_a_long_wait_sleeps():
    world = get_group()
    world.barrier()
    before = time.process_time()
    for sync in (True, False):
        if world.rank == 1:
            time.sleep(0.4)
        task = world.barrier(sync_op=sync)
        wait_until(lambda task=task: task is None or task.is_completed())
    assert time.process_time() - before < 0.2


def test_exit_finishes_posted_work_and_leaves_a_waiting_thread(start):
    code = """import threading
world = orthostrat.get_group()
if world.rank == 0:
    idle = orthostrat.new_group([0, 1], channel="idle")
    threading.Thread(target=idle.barrier, daemon=True).start()
    world.send(b"x" * 10**7, sync_op=False)
else:
    world.recv(received := bytearray(10**7))
    print(received.count(b"x"))
    input()"""
    receiver = start(code, 1)
    assert start(code, 0).wait(DEADLINE) == 0
    assert receiver.communicate("\n", DEADLINE) == ("10000000\n", "")


@pytest.mark.unsanitized("ASan's allocator stays locked in a child forked while a thread starts")
def test_a_forked_child_may_read_and_exit_but_not_communicate(start):
    code = """import os, sys, warnings
warnings.simplefilter("ignore")
world = orthostrat.get_group()
world.barrier()
if world.rank == 0:
    task = world.barrier(sync_op=False)
    if os.fork() == 0:
        print(orthostrat.get_rank(), world.ranks, task.is_completed())
        for call in (world.barrier, task.wait, orthostrat.new_group([0]).barrier):
            try:
                call()
            except orthostrat.BackendError as error:
                print("forked from rank 0" in str(error))
        world.close()
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    world.send(b"")
else:
    world.recv(bytearray())
    world.barrier()
print(world.all_gather_object(world.rank))"""
    parent, peer = start(code, 0), start(code, 1)
    lines = ["0 [0, 1] False", "True", "True", "True", "7", "[0, 1]", ""]
    assert parent.communicate(timeout=DEADLINE) == ("\n".join(lines), "")
    assert peer.communicate(timeout=DEADLINE) == ("[0, 1]\n", "")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.ranks(2, may_die=[1], timeout=30)
def test_a_child_does_not_hide_its_parents_death(tmp_path):
    world = get_group()
    world.barrier()
    if world.rank == 1:
        if os.fork() == 0:
            wait_until((tmp_path / "noticed").exists)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(orthostrat.PeerLostError, match="rank 1 died"):
        world.barrier()
    (tmp_path / "noticed").touch()


def traces(process):
    """The names of the process's shared files and of its listening sockets."""
    proc = Path(f"/proc/{process.pid}")
    maps = [line.split(maxsplit=5) for line in (proc / "maps").read_text().splitlines()]
    files = {fields[5] for fields in maps if fields[1] == "rw-s"}
    links = set()
    for descriptor in (proc / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(descriptor))
    sockets = [line.split() for line in (proc / "net/unix").read_text().splitlines()]
    return files, {row[7] for row in sockets if f"socket:[{row[6]}]" in links and len(row) > 7}


@pytest.mark.parametrize("victims", [1, 2], ids=["at start-up", "in a collective"])
def test_a_killed_job_leaves_nothing_and_harms_no_other(start, tmp_path, victims):
    code = """import os
world, tensor = orthostrat.get_group(), bytearray([VALUE]) * 10**6
first = world.all_reduce(tensor, "max", sync_op=False)
if WAIT:
    first.wait()
print()
while not world.broadcast_object(os.path.exists("stop"), 0):
    world.all_reduce(tensor, out=(total := bytearray(10**6)))
    assert total.count(2 * VALUE) == 10**6
print("right")"""
    doomed = [start(f"VALUE, WAIT = 1, {victims - 1}\n{code}", r, "a") for r in range(victims)]
    spared = [start(f"VALUE, WAIT = 5, True\n{code}", rank, "b") for rank in (0, 1)]
    for process in doomed + spared:
        assert process.stdout.readline() == "\n"
    found = [traces(process) for process in doomed]
    for process in doomed:
        process.kill()
    for process, (files, sockets) in zip(doomed, found, strict=True):
        process.wait(DEADLINE)
        # Memory that has no name is freed with the last process that holds it.
        assert files == {"/memfd:orthostrat (deleted)"}
        assert {name[0] for name in sockets} == {"@"}
        wait_until(lambda s=sockets: not s & set(Path("/proc/net/unix").read_text().split()))
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "stop").touch()
    for process in spared:
        assert process.communicate(timeout=DEADLINE) == ("right\n", "")


@pytest.mark.unsanitized("its sizes repeat the same paths")
@pytest.mark.slow
def test_large_tensors_need_no_room_in_dev_shm(tmp_path):
    if not (confined := private_disk("/dev/shm", "64m")):
        pytest.skip("this user may not make a private mount namespace")
    (tmp_path / "script.py").write_text("""import shutil, orthostrat
layout = orthostrat.Layout({"pp": 2, "dp": 2, "tp": 2})
tensor = bytearray([1]) * (128 << 20)
for axis, expected in zip(layout.names, (2, 4, 8)):
    orthostrat.new_group(layout.group_of(orthostrat.get_rank(), axis)).all_reduce(tensor)
    assert tensor.count(expected) == len(tensor)
print(*shutil.disk_usage("/dev/shm")[:2])""")
    command = [*confined, sys.executable, "-m", "orthostrat", "run", "-n", "8", "script.py"]
    output = subprocess.check_output(command, env=clean_environ(), cwd=tmp_path, timeout=120)
    assert output.count(b"67108864 0\n") == 8


@pytest.mark.ranks(3, timeout=30)
def test_running_out_of_shared_memory_gives_every_member_the_bytes_needed():
    world = get_group()
    world.barrier()
    # The first member makes the memory, and the others map it.
    for starved, limit in [
        (0, lambda: limited(resource.RLIMIT_FSIZE, 0)),
        (0, little_address_space),
        (2, little_address_space),
    ]:
        group = new_group(range(3), channel="starved")
        world.barrier()  # A handle made after the failure would connect afresh.
        with (
            pytest.raises(
                BackendError if world.rank == starved else orthostrat.PeerLostError,
                match=r"cannot get \d{6,} bytes of shared memory",
            ),
            limit() if world.rank == starved else contextlib.nullcontext(),
        ):
            group.barrier()
        with new_group(range(3), channel="starved") as fresh:
            assert fresh.all_gather_object(world.rank) == [0, 1, 2]
