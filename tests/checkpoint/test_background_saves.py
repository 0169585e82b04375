"""`save_sharded(..., sync_op=False)`."""

import contextlib
import errno
import os
import resource
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.checkpoints import ALONE, assert_holds, before_first_call, leftovers, noise, uncut
from support.devices import full, on_standin, only_value, sum_of_ones
from support.jobs import sync_ranks
from support.mpis import on_mpis, passes
from support.processes import DEADLINE, clean_environ, limited, run_together, wait_until
from support.timing import interrupted

import orthostrat
from orthostrat import (
    CheckpointError,
    CollectiveError,
    Layout,
    MismatchError,
    ParallelContext,
    Part,
    ShardedParameters,
    load_sharded,
    save_sharded,
)
from orthostrat._checkpoint import save, snapshot

pytestmark = pytest.mark.usefixtures("no_job")

PAIR = Layout({"mp": 2})


def start(folder, tensors, layout=ALONE, **options):
    return save_sharded(folder, tensors, layout, sync_op=False, **options)


def hold_next_save(monkeypatch):
    """Stops it before its first exchange, until the returned event is set."""
    gate, has_stopped = threading.Event(), threading.Event()
    stop = lambda: (has_stopped.set(), gate.wait(DEADLINE))  # noqa: E731
    before_first_call(monkeypatch, save._Save, "prepare", stop)
    return gate, has_stopped


@on_backends(2, slow=["standin-2"])
def test_every_kind_of_entry_is_saved_as_it_was_at_the_call(backend, tmp_path, monkeypatch):
    world, whole = orthostrat.get_group(), noise((6, 3000), "int32").astype("float32")
    rank, tall = world.rank, noise((2100, 1000), "int32")
    rows, replica = backend.tensor(whole[3 * rank :][:3]), backend.tensor(whole)
    state, strided = backend.tensor(whole.reshape(2, -1)[rank]), backend.tensor(tall)
    entries = {
        "cut": (rows, ("mp", None)),
        "part": Part(rows, (3 * rank, 0), whole.shape),
        "replica": replica,
        "tied": replica,
        "strided": strided[::2],
        "scalar": backend.tensor(np.int8(3)),
        "empty": backend.tensor(np.zeros((0, 2))),
    }
    for name, is_joined in [("flat", False), ("joined", True)]:
        context = ParallelContext(optimizer_weight_shard_integrated_save=is_joined)
        params, grads = ([backend.tensor(whole)] for _ in range(2))
        entries[name] = ShardedParameters(params, grads, world, context, op="sum").part(state, 0)
    gate, _ = hold_next_save(monkeypatch)
    task = start(tmp_path, entries, PAIR, extra=(extra := {"step": [1]}))
    extra["step"].append(2)
    entries.clear()
    for tensor in (rows, replica, state, strided):
        world.all_reduce(tensor)
    assert not task.is_completed()
    gate.set()
    task.wait()
    assert task.is_completed()
    expected = dict.fromkeys(["cut", "part", "replica", "tied", "flat", "joined"], whole)
    expected |= {"strided": tall[::2].copy(), "scalar": np.array(3, "int8")}
    assert_holds(tmp_path, expected | {"empty": np.zeros((0, 2))}, {"step": [1]})


@pytest.mark.ranks(2)
def test_a_rank_waits_for_no_other_and_may_meet_one_that_saves_at_once(tmp_path):
    world = orthostrat.get_group()
    entries = {"w": (np.full(2, world.rank), ("mp",))}
    task = None if world.rank else start(tmp_path, entries, PAIR)
    world.barrier()
    assert save_sharded(tmp_path, entries, PAIR) is None if world.rank else task.wait() is None
    assert_holds(tmp_path, {"w": np.array([0, 0, 1, 1])})


@pytest.mark.ranks(2)
def test_wait_raises_on_every_rank_what_a_save_would_have(tmp_path, monkeypatch):
    rank, w = orthostrat.get_rank(), np.zeros(9000)
    good = {"tensors": {"w": (w, ("mp",))}, "path": tmp_path, "extra": 1}
    save_sharded(strategy=PAIR, **good)

    def fails(error, text, **odd):
        task = save_sharded(strategy=PAIR, sync_op=False, **good | odd)
        for ask in (task.wait, task.is_completed, task.wait):
            with pytest.raises(error, match=text) as caught:
                ask()
        sync_ranks()
        assert_holds(tmp_path, {"w": np.zeros(18000)}, 1)
        assert leftovers(tmp_path) == set()
        sync_ranks()
        return caught.value

    monkeypatch.setattr("orthostrat._checkpoint.channels._MAIN_THREAD_SECONDS", 0.05)
    fails(TypeError, "must map names", **{"tensors": None} if rank else {})
    fails(TypeError, "expected str", **{"path": None} if rank else {})
    fails(CheckpointError, "different values as extra", extra=rank)
    fails(CheckpointError, "'w' differs between ranks 0 and 1", tensors={"w": w + rank})
    fails(CheckpointError, "would drop 1 tensor", tensors={"other": w})
    with limited(resource.RLIMIT_FSIZE, 50000 if rank else resource.RLIM_INFINITY):
        assert fails(OSError, "-1-0.safetensors").errno == errno.EFBIG
    if rank:  # As another thread might, in the middle of the call.
        before_first_call(monkeypatch, snapshot, "_copy", lambda: w[:5].fill(1))
    fails(CheckpointError, "'w' changed during the save")
    fails(
        CheckpointError, "is not the folder", path=tmp_path.parent / "other" if rank else tmp_path
    )
    save_sharded(strategy=PAIR, sync_op=False, **good).wait()


@pytest.mark.parametrize("later", ["save", "background save", "load", "shutdown"])
def test_later_calls_wait_for_a_save(later, tmp_path, monkeypatch):
    gate, has_stopped = hold_next_save(monkeypatch)
    first = start(tmp_path / "a", {"w": (w := np.zeros(3))}, extra=1)
    assert has_stopped.wait(DEADLINE)
    threading.Timer(0.05, gate.set).start()
    if later == "load":
        assert load_sharded(tmp_path / "a", {"w": w}, ALONE) == 1
    elif later == "shutdown":
        orthostrat.shutdown()
    else:
        save_sharded(tmp_path / "b", {"w": w}, ALONE, sync_op=later == "save")
    assert first.is_completed()


def test_another_thread_waits_only_for_a_save_to_its_own_folder(tmp_path, monkeypatch):
    gate, has_stopped = hold_next_save(monkeypatch)
    first = start(tmp_path / "a", {"w": np.zeros(3)}, extra=1)
    assert has_stopped.wait(DEADLINE)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: start(tmp_path / "b", {"w": np.ones(3)}).wait()).result(DEADLINE)
        assert not first.is_completed()
        threading.Timer(0.05, gate.set).start()
        pool.submit(save_sharded, tmp_path / "a", {"w": np.ones(3)}, ALONE, extra=2).result()
    assert_holds(tmp_path / "a", {"w": np.ones(3)}, 2)


def test_a_save_keeps_no_tensor_alive_and_reuses_its_memory(tmp_path, monkeypatch):
    monkeypatch.delattr("mmap.MADV_FREE", raising=False)  # As in conda's Python.
    memories = []
    for size in (5000, 4000, 6000):
        gate, _ = hold_next_save(monkeypatch)
        alive = weakref.ref(w := noise(size, seed=size))
        task = start(tmp_path, {"w": w, "tied": w})
        del w
        assert alive() is None
        gate.set()
        task.wait()
        assert_holds(tmp_path, dict.fromkeys(["w", "tied"], noise(size, seed=size)))
        memories += snapshot.spare_memory
    assert memories[0] is memories[1]
    assert list(map(len, memories)) == [20000, 20000, 24000]
    orthostrat.shutdown()
    assert not snapshot.spare_memory


@pytest.mark.parametrize("sync_op", [True, False])
def test_the_next_save_raises_an_error_that_nothing_can_wait_for(sync_op, tmp_path, capfd):
    def forget():
        _task = start(tmp_path, {"w": [1]})

    arrays = {"w": np.ones(2)}
    kept = start(tmp_path, {"w": np.ones(2, complex)})
    forget()
    with pytest.raises(CheckpointError, match=r"went ahead, but .*TypeError: tensors\['w'\]"):
        save_sharded(tmp_path, uncut(arrays), ALONE, extra=2, sync_op=sync_op)
    assert_holds(tmp_path, arrays, 2)
    assert capfd.readouterr().err.count(f"{str(tmp_path)!r} failed in the background") == 2
    save_sharded(tmp_path, arrays, ALONE)
    with pytest.raises(ValueError, match="complex128"):
        kept.wait()


@pytest.mark.ranks(2)
def test_ctrl_c_in_a_wait_leaves_the_save_running_but_in_a_snapshot_ends_it(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    rank, entries = orthostrat.get_rank(), {"w": (np.ones(2), ("mp",))}
    gate, _ = hold_next_save(monkeypatch)
    task = start(tmp_path, entries, PAIR, extra=1)
    with interrupted():
        task.wait()
    gate.set()
    task.wait()
    sync_ranks()
    if rank:
        before_first_call(monkeypatch, snapshot, "_copy", interrupt)
    with pytest.raises(KeyboardInterrupt if rank else CollectiveError):
        start(tmp_path, entries, PAIR, extra=2).wait()
    sync_ranks()
    assert_holds(tmp_path, {"w": np.ones(4)}, 1)
    start(tmp_path, entries, PAIR, extra=3).wait()


@pytest.mark.ranks(1)
def test_a_forked_child_does_not_wait_for_its_parents_save(tmp_path, monkeypatch):
    gate, has_stopped = hold_next_save(monkeypatch)
    task = start(tmp_path / "parent", arrays := {"w": noise(9000)})
    assert has_stopped.wait(DEADLINE)
    if not (child := os.fork()):
        with contextlib.suppress(BaseException):
            with pytest.raises(CheckpointError, match="forked"):
                task.wait()
            start(tmp_path / "child", arrays).wait()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    gate.set()
    task.wait()
    for name in ("parent", "child"):
        assert_holds(tmp_path / name, arrays)


EXITS = """
import atexit, multiprocessing, os, sys, time, orthostrat
from array import array

def start(name, tensor=array("b", [7])):
    layout = orthostrat.Layout({"dp": int(os.environ.get("WORLD_SIZE", 1))})
    return orthostrat.save_sharded(f"{sys.argv[1]}/{name}", {"w": tensor}, layout, sync_op=False)

def in_a_child(*arguments):
    child = multiprocessing.get_context("fork").Process(target=start, args=arguments)
    child.start()
    child.join()
    return child.exitcode

fsync = os.fsync
os.fsync = lambda file: (time.sleep(0.02), fsync(file))
"""


def test_exit_waits_for_saves_and_fails_if_one_has_failed_unheard(tmp_path):
    cases = {
        "two": ("start('a'); start('b')", 0, "ab"),
        "handler": ("atexit.register(start, 'a')", 0, "a"),
        "child": ("assert in_a_child('a') == 0; sys.exit(in_a_child('b', [1]))", 1, "a"),
        "unheard": ("task = start('a', [1]); start('b')", 1, "b"),
        "heard": ("try: start('a', [1]).wait()\nexcept TypeError: pass", 0, ""),
    }
    commands = [
        [sys.executable, "-c", EXITS + script, tmp_path / name]
        for name, (script, *_) in cases.items()
    ]
    (script := tmp_path / "job.py").write_text(EXITS + "start('a'); start('b')")
    commands.append([sys.executable, "-m", "orthostrat", "run", "-n", 2, script, tmp_path / "job"])
    cases["job"] = cases["two"]
    results = run_together(commands, clean_environ())
    for (name, (_, status, saved)), result in zip(cases.items(), results, strict=True):
        assert result.returncode == status, (name, result.stderr)
        if status:
            assert "failed in the background: TypeError" in result.stderr
            assert "exiting with status 1, as a background save" in result.stderr
        for folder in saved:
            assert_holds(tmp_path / name / folder, {"w": np.array([7], "int8")})


@on_standin(2)
def test_between_hosts_it_calls_no_nccl_and_checks_the_calls_before_it(
    backend, simulate_hosts, tmp_path, monkeypatch
):
    rank = simulate_hosts("ab")
    world, weight = orthostrat.get_group(), full(backend, 1)
    folder, entries = tmp_path / "run", {"w": (weight, ("mp",))}
    sum_of_ones(backend, world)
    save_sharded(folder, entries, PAIR)  # From now on, such a save talks through NCCL.
    before = standin.counters()
    start(folder, entries, PAIR).wait()
    called = {name for name in standin.counters() - before if name.startswith("nccl")}
    assert called <= {"ncclCommGetAsyncError"}  # That is the watchdog's.

    # Calls after the snapshot are no fault, however far ahead one rank is.
    gate, _ = hold_next_save(monkeypatch)
    task = start(folder, entries, PAIR)
    if rank == 0:
        world.all_reduce(weight)
    gate.set()
    task.wait()
    if rank == 1:
        world.all_reduce(weight)
    assert only_value(weight) == 2

    standin.ignore_mismatches()
    with contextlib.suppress(MismatchError):
        world.all_reduce(weight, ["sum", "max"][rank])
    with pytest.raises(MismatchError, match="op=max") as caught:
        start(folder, entries, PAIR).wait()
    assert isinstance(caught.value, CheckpointError)
    assert_holds(folder, {"w": np.ones(8, "int32")})


BESIDE_TRAINING = """
layout, w = Layout({"mp": 2}), np.ones(1000)
for step in range(3):
    save_sharded(os.environ["RUN"], {"w": (w, ("mp",))}, layout, extra=step, sync_op=False)
    get_group().all_reduce(w)
"""


@pytest.mark.slow
@on_mpis()
def test_mpi_is_finalised_only_after_the_last_save(mpi, tmp_path):
    passes(mpi, 2, BESIDE_TRAINING, RUN=str(tmp_path / "run"), ORTHOSTRAT_BACKEND="mpi")
    assert_holds(tmp_path / "run", {"w": np.full(2000, 4.0)}, 2)


@pytest.mark.ranks(2)
def test_a_rank_that_leaves_without_saving_fails_the_save(tmp_path, capfd):
    sync_ranks()
    if orthostrat.get_rank() == 0:
        task = start(tmp_path, {"w": np.ones(2)}, PAIR)
        wait_until(lambda: "every rank of the layout must" in capfd.readouterr().err)
        with pytest.raises(orthostrat.PeerLostError):
            task.wait()
    orthostrat.shutdown()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_slow_disk_is_not_suspected_of_a_deadlock(tmp_path, monkeypatch, capfd):
    """Rank 1's save waits for rank 0's, while rank 0's training waits for rank 1."""
    rank = orthostrat.get_rank()
    sync_ranks()
    if rank == 0:
        before_first_call(monkeypatch, os, "fsync", lambda: time.sleep(6))
    task = start(tmp_path, {"w": (np.ones(2), ("mp",))}, PAIR)
    if rank == 1:
        task.wait()
    sync_ranks()
    task.wait()
    assert capfd.readouterr().err == ""
