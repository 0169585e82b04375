"""Groups of processes that share nothing but a unique id."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.devices import (
    INTERNAL_ERROR,
    OLDEST_AND_NEWEST,
    full,
    live,
    needs_standin,
    on_standin,
    only_value,
    sum_of_ones,
)
from support.jobs import die, sync_ranks
from support.processes import DEADLINE, clean_environ, wait_until
from support.timing import interrupted, once_blocked

import orthostrat
from orthostrat import BackendError, CollectiveError, CollectiveTimeoutError, PeerLostError, nccl

ON_DEVICES = {"only": ["standin", "nccl"], "versions": OLDEST_AND_NEWEST}
ILLEGAL_ADDRESS = 700


def own_threads():
    """Their names, which the threads that a library starts from them have too."""
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(path.read_text().strip())
    return {name for name in names if name.startswith("ost-")}


def check_collectives(backend, group):
    rank, size = group.rank, group.nranks
    rows = np.arange(size * size * 2, dtype="int32").reshape(size, size * 2)
    mine = slice(2 * rank, 2 * rank + 2)
    tensor = backend.tensor(rows[rank])
    outs = [full(backend, -1, n) for n in (2 * size, rows.size, 2, 2 * size, 2)]
    tasks = [
        group.all_reduce(tensor, "max", out=outs[0], sync_op=False),
        group.all_gather(outs[1], tensor, sync_op=False),
    ]
    group.reduce_scatter(outs[2], tensor)
    group.all_to_all(outs[3], tensor)
    group.scatter(outs[4], tensor, size - 1)
    for task in tasks:
        task.wait()
    expected = [rows[-1], rows, rows.sum(0)[mine], rows[:, mine], rows[-1, mine]]
    for out, array in zip(outs, expected, strict=True):
        assert backend.numpy(out).tolist() == array.ravel().tolist()


def check_transfers(backend, group):
    rank, size = group.rank, group.nranks
    outs = [full(backend, -1) for _ in range(size)]
    with orthostrat.batch():
        for peer in range(size):
            group.send(full(backend, 10 * rank + peer), peer)
            group.recv(outs[peer], peer)
    assert [backend.numpy(out)[0] for out in outs] == [10 * peer + rank for peer in range(size)]
    # Between two of the members only, and ahead of a collective.
    if size > 1 and rank == 0:
        group.send(full(backend, 77), size - 1)
    elif size > 1 and rank == size - 1:
        group.recv(outs[0], 0, sync_op=False).wait()
        assert backend.numpy(outs[0]).tolist() == [77] * 4


def check_objects(group):
    rank, size = group.rank, group.nranks
    group.barrier()
    assert group.all_gather_object(rank) == list(range(size))
    assert group.all_gather_object("x" * 999 * rank) == ["x" * 999 * each for each in range(size)]
    big = bytes(range(256)) * 4099
    assert group.broadcast_object(big if rank == size - 1 else None, size - 1) == big
    assert group.barrier(sync_op=False).wait()


def check_everything(backend, group):
    check_collectives(backend, group)
    check_transfers(backend, group)
    check_objects(group)
    # A new thread has no context current.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_objects, group).result()


@on_backends(4, **ON_DEVICES)
def test_a_joined_group_does_everything_with_no_job_and_leaves_nothing(backend, join):
    with join() as group:
        assert isinstance(group, orthostrat.Group)
        assert (group.rank, group.ranks) == (3 - int(os.environ["RANK"]), [0, 1, 2, 3])
        assert group.all_gather_object(group.id) == [group.id] * 4
        assert orthostrat.get_group(group.id) is group
        assert group.backend_for(full(backend, 1)) == "nccl"
        for use in (group.all_reduce, group.backend_for, lambda array: group.send(array, 0)):
            with pytest.raises(ValueError, match=f"CPU tensors .* CUDA device {backend.device}"):
                use(np.ones(2))
        with pytest.raises(BackendError, match="a joined group has no MPI communicator"):
            group.mpi_comm()
        group.connect()
        check_everything(backend, group)
    assert not orthostrat.is_initialized()
    with pytest.raises(BackendError, match="closed or shut down; join again with a new id"):
        group.barrier()
    wait_until(lambda: "ost-progress" not in own_threads())
    if backend.name == "standin":
        # The stand-in's lasting workers may have been started from a launching thread.
        wait_until(lambda: own_threads() <= {"ost-nccl-start"})
        assert standin.counters()["communicators_made"] == 1
        assert live() == {}


@on_standin(1, 2, versions=OLDEST_AND_NEWEST)
def test_small_and_non_blocking_groups_on_another_device_work_too(backend, join):
    backend.device += 3
    group = join(device=f"cuda:{backend.device}", nccl_config={"blocking": 0})
    assert [config["blocking"] for config in standin.configs()] == [0] * (group.nranks - 1)
    check_everything(backend, group)
    with pytest.raises(ValueError, match=f"device 0, but .* on device {backend.device}"):
        group.all_reduce(standin.tensor(np.ones(2), 0))
    with pytest.raises(ValueError, match="there is no CUDA device 8"):
        nccl.join(bytes(128), 0, 2, 8)


@on_standin(2)
def test_joined_groups_live_beside_each_other_and_a_job_until_shutdown(backend, join):
    first = join()
    orthostrat.init(check=True, timeout=50)
    second, world = join(timeout=40), orthostrat.get_group()
    groups = [first, world, second]
    assert [group.timeout for group in groups] == [60, 50, 40]
    assert [orthostrat.get_group(group.id) for group in groups] == groups
    assert first.rank == second.rank == 1 - world.rank

    outs, on_host = [full(backend, -1) for _ in groups], np.zeros(1)
    with orthostrat.batch():
        for index, group in enumerate(groups):
            group.send(full(backend, 10 * index + group.rank))
            group.recv(outs[index])
        world.send(np.ones(1))
        world.recv(on_host)
    expected = [10 * index + 1 - group.rank for index, group in enumerate(groups)]
    assert ([only_value(out) for out in outs], on_host[0]) == (expected, 1)

    first.close()
    with pytest.raises(KeyError):
        orthostrat.get_group(first.id)
    assert sum_of_ones(backend, second) == sum_of_ones(backend, world) == 2
    orthostrat.shutdown()
    assert live() == {}
    with pytest.raises(BackendError, match="join again"):
        second.barrier()
    second.close()


@on_standin(2, versions=OLDEST_AND_NEWEST)
def test_calls_can_be_captured(backend, join):
    group, ones = join(), full(backend, 1)
    total, received = full(backend, 0), full(backend, 0)

    def step():
        group.all_reduce(ones, out=total)
        with orthostrat.batch():
            group.send(total)
            group.recv(received)

    step()
    standin.synchronize(backend.device)
    with standin.capture(standin.Stream(backend.device)) as graph:
        step()
    for value in (3, 4):
        ones.fill(value)
        graph.launch()
        assert only_value(received) == 2 * value
    graph.destroy()


@on_standin(2)
def test_a_barrier_holds_the_host_for_its_peers_but_not_for_the_current_stream(
    backend, join, tmp_path
):
    group = join()
    with standin.current_stream(backend.device).held():
        group.barrier()
    if group.rank == 0:
        task = group.barrier(sync_op=False)
        assert not task.is_completed()
        with interrupted():
            task.wait()
        sync_ranks()
        assert task.wait()
        assert (tmp_path / "came").exists()
        with interrupted():
            group.barrier()
        with pytest.raises(CollectiveError, match=r"barrier\(\), call 3 .* was interrupted"):
            group.barrier()
    else:
        sync_ranks()
        (tmp_path / "came").touch()
        group.barrier()
    sync_ranks()


@on_backends(2, **ON_DEVICES)
def test_a_timeout_blames_nobody_and_a_new_id_starts_afresh(backend, join, tmp_path):
    group = join()
    group.barrier()
    if group.rank == 0:
        with pytest.raises(CollectiveTimeoutError, match=r"waited 0\.3 s .* cannot tell") as caught:
            group.barrier(sync_op=False).wait(0.3)
        assert caught.value.culprits == []
        with pytest.raises(CollectiveTimeoutError, match="barrier"):
            group.all_gather_object(0)
        (tmp_path / "failed").touch()
    wait_until((tmp_path / "failed").exists)
    group.close()
    with join() as again:
        assert again.all_gather_object(again.rank) == [0, 1]


@on_standin(2, may_die=[0], versions=OLDEST_AND_NEWEST, slow=["standin2.14.3-2"])
@pytest.mark.parametrize("nccl_notices", [False, True])
def test_a_death_is_an_error_that_names_nobody_and_closing_is_bounded(
    backend, join, nccl_notices, tmp_path
):
    standin.report_lost_peers(nccl_notices)
    # A joined group has one timeout, which the join and the first calls must not reach.
    timeout = DEADLINE if nccl_notices else 4
    idle, busy, group = join(), join(timeout=timeout), join(timeout=timeout)
    assert sum_of_ones(backend, busy) == sum_of_ones(backend, group) == 2
    if group.rank == 1:
        wait_until((tmp_path / "posted").exists)
        die()
    task = busy.all_reduce(full(backend, 1), sync_op=False)
    (tmp_path / "posted").touch()
    error = PeerLostError if nccl_notices else CollectiveTimeoutError
    with pytest.raises(error, match="has gone" if nccl_notices else "cannot tell") as caught:
        group.broadcast_object(None, 1)
    assert caught.value.culprits == []
    assert "rank 1" not in str(caught.value).partition("NCCL")[0]
    del caught
    for each in (idle, busy, group):
        each.close()
    with pytest.raises(error):
        task.synchronize()
    assert live() == {}


@on_standin(2)
def test_an_asynchronous_error_aborts_the_group(backend, join):
    group = join()
    group.barrier()
    if group.rank == 0:
        task = group.barrier(sync_op=False)
        standin.plant_error("ncclCommGetAsyncError", INTERNAL_ERROR)
        with pytest.raises(BackendError, match="during the operation with error 3"):
            task.wait()
        wait_until(lambda: "communicators" not in live())
    sync_ranks()


@on_standin(2)
@pytest.mark.parametrize("symbol", ["cuMemAllocFromPoolAsync", "cuMemcpyDtoHAsync_v2"])
def test_a_driver_failure_in_an_object_call_ends_the_group(backend, join, symbol):
    group = join(check=False)
    group.barrier()
    if group.rank == 0:
        standin.plant_error(symbol, ILLEGAL_ADDRESS)
        # Carrying on would pair this rank's next call with the rest of its peer's.
        for call in (lambda: group.broadcast_object(None, 1), group.barrier):
            with pytest.raises(BackendError, match=f"broadcast_object.* rank 0: .*{symbol} failed"):
                call()
        group.close()
        assert live() == {}
    elif symbol != "cuMemAllocFromPoolAsync":
        group.broadcast(full(backend, 1, 2), 1, sync_op=False).synchronize()
    sync_ranks()


@on_standin(2)
def test_what_cannot_be_an_objects_length_is_an_error(backend, join):
    group = join(check=False)
    if group.rank == 0:
        group.broadcast(full(backend, -1, 2), 0, sync_op=False).synchronize()
    else:
        with pytest.raises(BackendError, match=r"length arrived as -1.* different calls"):
            group.broadcast_object(None, 0)
    sync_ranks()


@on_standin(1, versions=OLDEST_AND_NEWEST, slow=["standin2.14.3-1"])
@pytest.mark.parametrize("blocking", [0, 1])
def test_a_join_that_nobody_comes_to_can_be_given_up(backend, blocking):
    ids, options = [nccl.get_unique_id() for _ in range(3)], {"nccl_config": {"blocking": blocking}}
    with pytest.raises(CollectiveTimeoutError, match=r"0\.2 s .* from 0 to 1 must join") as caught:
        nccl.join(ids[0], 0, 2, timeout=0.2, **options)
    assert caught.value.culprits == []
    with interrupted():
        nccl.join(ids[1], 0, 2, **options)
    once_blocked(orthostrat.shutdown)
    with pytest.raises(BackendError, match="rank 0 shut down"):
        nccl.join(ids[2], 0, 2, **options)
    if blocking:
        wait_until(lambda: own_threads() == {"ost-nccl-init"})
        # What was left behind is cleared away if the peer does come.
        script = "import sys, standin; from orthostrat.nccl import *\n"
        script += "standin.load(version()); standin.report_lost_peers(True)\n"
        script += "for text in sys.argv[1:]:\n"
        script += " try: join(parse_unique_id(text), 1, 2, 1)\n except RuntimeError: pass"
        start(script, *map(nccl.serialize_unique_id, ids), version=nccl.version()).communicate(
            timeout=DEADLINE
        )
    wait_until(lambda: not own_threads() and not live())


@on_standin(1)
def test_an_id_that_nccl_did_not_make_is_an_error(backend):
    with pytest.raises(BackendError, match=r"^nccl\.join: .*ncclGetUniqueId.* needs a new id"):
        nccl.join(bytes(128), 0, 2)
    wait_until(lambda: not own_threads() and not live())


@pytest.mark.parametrize("device", [None, "cpu", -1, 1.0, "tpu"])
def test_only_a_cuda_device_is_taken_or_suggested(device):
    with pytest.raises(ValueError, match=r"^device must be a CUDA device, such as 0 or 'cuda:0'"):
        nccl.join(bytes(128), 0, 1, device)


def start(script, *arguments, version=None, **variables):
    environ = clean_environ() | standin.environment(version) | variables
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True)


UNRELATED_PROCESS = """
import sys
from orthostrat import CollectiveTimeoutError, is_initialized, nccl
rank = len(sys.argv) - 1
unique_id = nccl.parse_unique_id(sys.argv[1]) if rank else nccl.get_unique_id()
print(nccl.serialize_unique_id(unique_id), flush=True)
group = nccl.join(unique_id, rank, 2, timeout=30)
try:
    nccl.join(nccl.get_unique_id(), 0, 2, timeout=0.2)
except CollectiveTimeoutError:
    print(group.all_gather_object(rank), is_initialized())
"""


@needs_standin
def test_unrelated_processes_on_two_hosts_join_and_exit_with_a_group_open_and_an_init_stuck():
    # Variables that no job could start from.
    with start(UNRELATED_PROCESS, NCCL_HOSTID="a", RANK="9", WORLD_SIZE="x") as first:
        text = first.stdout.readline()
        with start(UNRELATED_PROCESS, text, NCCL_HOSTID="b") as second:
            try:
                assert first.communicate(timeout=DEADLINE)[0] == "[0, 1] False\n"
                assert second.communicate(timeout=DEADLINE)[0] == f"{text}[0, 1] False\n"
            finally:
                first.kill()
                second.kill()
    assert first.returncode == second.returncode == 0
