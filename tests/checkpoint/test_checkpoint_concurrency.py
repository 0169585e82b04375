"""Saves and loads beside training, and beside each other."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.backends import on_backends
from support.checkpoints import (
    ALONE,
    assert_holds,
    before_first_call,
    leftovers,
    remove_locks,
    save_alone,
    uncut,
)
from support.mpis import OPENMPI, on_mpis, passes, script
from support.processes import DEADLINE
from support.timing import interrupted

import orthostrat
from orthostrat import (
    CheckpointError,
    CollectiveError,
    Layout,
    ParallelContext,
    ShardedParameters,
    _core,
    load_sharded,
    save_sharded,
)
from orthostrat._checkpoint import channels, load, reader, save, writer
from orthostrat._checkpoint.merge import merge

pytestmark = pytest.mark.usefixtures("no_job")

PAIR = Layout({"mp": 2})


def model_at(step):
    return {name: np.full(3000, step + n) for n, name in enumerate("abc")}


@contextlib.contextmanager
def repeating(action):
    """On another thread, until the block ends."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        running.result()


def test_a_save_beside_training_is_refused_or_holds_one_moment(tmp_path):
    weights = {name: np.zeros(1 << 20) for name in "ab"}
    save_alone(tmp_path, weights)
    refusals, deadline = [], time.monotonic() + DEADLINE
    with repeating(lambda: [np.add(each, 1, out=each) for each in weights.values()]):
        # On a busy machine, the other thread may get no core during a whole save.
        for attempt in itertools.count():
            if attempt >= 10 and (refusals or time.monotonic() > deadline):
                break
            try:
                save_alone(tmp_path, weights)
            except CheckpointError as error:
                refusals.append(str(error))
            loaded = {name: np.empty(1 << 20) for name in "ab"}
            load_sharded(tmp_path, uncut(loaded), ALONE)
            steps = np.concatenate(list(loaded.values()))
            assert steps.max() - steps.min() <= 1
            assert leftovers(tmp_path) == set()
    assert refusals
    assert all("changed during the save" in each for each in refusals)


def test_the_checksums_are_those_of_the_bytes_in_the_file(tmp_path):
    data = np.zeros(1 << 20)
    with repeating(lambda: np.add(data, 1, out=data)), open(tmp_path / "part", "w+b") as file:
        for _ in range(10):
            sums, _ = _core._write_parts(file.fileno(), 5, [data], data.nbytes // 4096)
            assert sums == _core._checksums(os.pread(file.fileno(), data.nbytes, 5))


def add_one(backend, tensor):
    """To a NumPy array, a torch tensor or the stand-in's."""
    if hasattr(tensor, "copy_from"):
        tensor.copy_from(backend.numpy(tensor) + 1)
    else:
        tensor += 1


@on_backends(2)
def test_a_change_in_any_kind_of_entry_is_named_on_every_rank(backend, tmp_path, monkeypatch):
    world, zeros = orthostrat.get_group(), np.zeros((4, 1500), "float32")

    def flat(is_joined, is_whole_on_rank_1=False):
        context = ParallelContext(optimizer_weight_shard_integrated_save=is_joined)
        params, grads = ([backend.tensor(zeros)] for _ in range(2))
        sharded = ShardedParameters(params, grads, world, context, op="sum")
        state = backend.tensor(np.zeros(zeros.size // 2, "float32"))
        if is_whole_on_rank_1 and world.rank:
            return params[0], (params[0], (None, None))
        return state, sharded.part(state, 0, (None, None))

    def boxed(placement, view=slice(None)):
        tensor = backend.tensor(zeros)
        return tensor, (tensor[view], placement)

    kinds = {
        "cut": lambda: boxed(("mp", None)),
        "strided": lambda: boxed(("mp", None), slice(None, None, 2)),
        "replica": lambda: boxed((None, None)),
        "flat": lambda: flat(False),
        "joined": lambda: flat(True),
        "divided": lambda: flat(False, True),
    }
    for name, make in kinds.items():
        memory, entry = make()
        save_sharded(folder := tmp_path / name, {name: entry}, PAIR, extra=1)
        # The first rank writes a replica.
        if world.rank == (name != "replica"):
            change = lambda: add_one(backend, memory)  # noqa: B023, E731
            before_first_call(monkeypatch, writer.Writer, "write", change)
        with pytest.raises(CheckpointError, match=f"'{name}' changed during the save"):
            save_sharded(folder, {name: entry}, PAIR, extra=2)
        rows = 8 if name == "cut" else 4
        assert_holds(folder, {name: np.zeros((rows, 1500), "float32")}, 1)


@pytest.mark.ranks(2)
def test_a_change_is_detected_from_the_start_of_a_save_until_after_the_write(tmp_path, monkeypatch):
    rank = orthostrat.get_rank()
    for owner, step in [(channels.Channels, "take"), (save._Save, "claim"), (os, "fsync")]:
        for placement in ("mp", None):
            save_sharded(tmp_path, {"w": (w := np.zeros(4), (placement,))}, PAIR, extra=1)
            if rank == (owner is not os or bool(placement)):
                before_first_call(monkeypatch, owner, step, lambda: w.fill(1))
            with pytest.raises(CheckpointError, match="'w' changed during the save"):
                save_sharded(tmp_path, {"w": (w, (placement,))}, PAIR, extra=2)
            assert_holds(tmp_path, {"w": np.zeros(8 if placement else 4)}, 1)
    # Replicas that were caught at different steps are not blamed on their placement.
    before_first_call(monkeypatch, channels.Channels, "take", lambda: w.fill(2))
    with pytest.raises(CheckpointError, match="'w' changed during the save"):
        save_sharded(tmp_path, {"w": (w := np.full(4, rank), (None,))}, PAIR)


def test_a_change_that_is_undone_is_not_saved(tmp_path, monkeypatch):
    save_alone(tmp_path, arrays := {"w": np.zeros(4)}, 1)
    before_first_call(monkeypatch, writer.Writer, "write", lambda: arrays["w"].fill(1))
    sync = os.fsync

    def undo(file):
        if os.path.isfile(f"/proc/self/fd/{file}"):
            arrays["w"].fill(0)
        sync(file)

    monkeypatch.setattr(os, "fsync", undo)
    with pytest.raises(CheckpointError, match="'w' changed"):
        save_alone(tmp_path, arrays, 2)


def test_a_relative_path_is_resolved_before_the_directory_changes(tmp_path, monkeypatch):
    for owner, step, call in [
        (writer.Writer, "write", save_alone),
        (reader.Reader, "hold", assert_holds),
    ]:
        monkeypatch.chdir(tmp_path)
        before_first_call(monkeypatch, owner, step, lambda: os.chdir("/"))
        call("run", model_at(1), 1)


def test_a_second_save_into_the_folder_is_refused_while_one_runs(tmp_path, monkeypatch):
    def interfere():
        with pytest.raises(CheckpointError, match="another save is writing"):
            save_alone(tmp_path, model_at(2), 2)

    before_first_call(monkeypatch, os, "replace", interfere)
    save_alone(tmp_path, model_at(1), 1)
    assert_holds(tmp_path, model_at(1), 1)


class Stepper:
    """Runs a save on a thread that stops before each look at the folder or change to it."""

    def __init__(self, pool, action):
        self.go, self.stopped = threading.Semaphore(0), threading.Semaphore(0)

        def run():
            threading.current_thread().stepper = self
            try:
                self.pause()
                action()
            finally:
                self.is_done = True
                self.stopped.release()

        self.is_done, self.future = False, pool.submit(run)
        assert self.stopped.acquire(timeout=DEADLINE)

    def pause(self):
        self.stopped.release()
        assert self.go.acquire(timeout=DEADLINE)

    def advance(self):
        self.go.release()
        assert self.stopped.acquire(timeout=DEADLINE)


@pytest.mark.parametrize("is_first", [False, True])
def test_without_locks_no_order_of_two_saves_loses_a_tensor(is_first, tmp_path, monkeypatch):
    def stopping(original):
        def call(*arguments):
            if stepper := getattr(threading.current_thread(), "stepper", None):
                stepper.pause()
            return original(*arguments)

        return call

    remove_locks(monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in ("open", "listdir", "rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, stopping(getattr(os, name)))
    winners = set()
    for seed in range(100):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        if not is_first:
            save_alone(folder, model_at(0), 0)
        # Each would drop the other's last name, so at most one may succeed.
        states = [model_at(0), *(model_at(n) | {f"only{n}": np.ones(1)} for n in (1, 2))]
        with ThreadPoolExecutor(2) as pool:
            saves = [
                Stepper(pool, lambda n=n: save_alone(folder, states[n], n))  # noqa: B023
                for n in (1, 2)
            ]
            while running := [each for each in saves if not each.is_done]:
                chosen = rng.choice(running)
                for _ in range(rng.randint(1, 9)):
                    if not chosen.is_done:
                        chosen.advance()
        errors = [each.future.exception() for each in saves]
        assert all(isinstance(each, CheckpointError | None) for each in errors), errors
        assert errors != [None, None]
        winners.add(step := errors.index(None) + 1 if None in errors else 0)
        if step or not is_first:
            assert_holds(folder, states[step], step)
        save_alone(folder, states[1] | states[2])
        assert leftovers(folder) == set()
    assert winners >= {1, 2}


LOAD_STEPS = [(reader.Reader, "hold"), (load._Load, "_check_blocks"), (load._Load, "_fill")]


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("most_open", [1, 200])
def test_a_load_or_a_merge_reads_one_whole_checkpoint_whenever_a_save_replaces_it(
    has_locks, most_open, tmp_path, monkeypatch
):
    if not has_locks:
        remove_locks(monkeypatch)
    monkeypatch.setattr(writer, "_FILE_PARTS", 1)
    monkeypatch.setattr(reader, "_MOST_OPEN_FILES", most_open)
    run, output = tmp_path / "run", tmp_path / "out"
    for owner, step in [*LOAD_STEPS, (reader.Reader, "read")]:
        # It starts again only if it could not hold on to the old files.
        due = 2 if step == "hold" or (most_open == 1 and not has_locks) else 1
        save_alone(run, model_at(1), 1)
        before_first_call(monkeypatch, owner, step, lambda: save_alone(run, model_at(2), 2))
        if owner is load._Load:
            assert_holds(run, model_at(due), due)
        else:
            merge(str(run), str(output), [], lambda *_: None, force=True)
            np.testing.assert_equal(load_file(output), model_at(due))
    save_alone(run, model_at(3))
    assert leftovers(run) == set()


def test_a_load_starts_again_when_a_network_file_goes_stale(tmp_path, monkeypatch):
    def replace():
        save_alone(tmp_path, model_at(2), 2)
        raise OSError(errno.ESTALE, "Stale file handle")

    save_alone(tmp_path, model_at(1), 1)
    before_first_call(monkeypatch, load._Load, "_fill", replace)
    assert_holds(tmp_path, model_at(2), 2)


def test_a_merge_whose_disk_is_full_does_not_start_again(tmp_path):
    def fail(*_):
        save_alone(tmp_path, model_at(2))
        raise OSError(errno.ENOSPC, "No space left on device")

    save_alone(tmp_path, model_at(1))
    with pytest.raises(OSError, match="No space"):
        merge(str(tmp_path), str(tmp_path / "out"), [], fail)


def test_a_load_gives_up_if_saves_keep_replacing_the_checkpoint(tmp_path, monkeypatch):
    def overtake(*arguments, hold=reader.Reader.hold):
        save_alone(tmp_path, model_at(1))
        hold(*arguments)

    save_alone(tmp_path, model_at(1))
    monkeypatch.setattr(load, "MOST_ATTEMPTS", 3)
    monkeypatch.setattr(reader.Reader, "hold", overtake)
    with pytest.raises(
        CheckpointError, match=r"saves replaced the checkpoint .* while it was being read"
    ):
        assert_holds(tmp_path, model_at(1))


def test_a_first_save_that_swaps_during_a_load_is_not_taken_for_damage(tmp_path, monkeypatch):
    before_first_call(monkeypatch, os, "listdir", lambda: save_alone(tmp_path, model_at(1), 1))
    assert_holds(tmp_path, model_at(1), 1)


def save_step(folder, step):
    own = np.full(1500, step + orthostrat.get_rank())
    save_sharded(folder, {"w": (own, ("mp",))}, PAIR, extra=step)


def load_step(folder):
    whole = np.empty(3000, int)
    step = load_sharded(folder, {"w": (whole, (None,))}, PAIR)
    assert (whole == np.repeat([step, step + 1], 1500)).all()
    return step


@pytest.mark.ranks(2)
def test_all_ranks_load_one_checkpoint_while_saves_replace_it(tmp_path, monkeypatch):
    world = orthostrat.get_group()
    save_step(tmp_path, 0)

    def save_between_the_ranks():
        world.barrier()
        if world.rank:
            save_alone(tmp_path, {"w": np.repeat([1, 2], 1500)}, 1)

    step = (load._Load, "_open") if world.rank else (reader.Reader, "check_files")
    before_first_call(monkeypatch, *step, save_between_the_ranks)
    assert load_step(tmp_path) == 1
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(lambda: [save_step(tmp_path, n) for n in range(2, 40)])
        steps = [load_step(tmp_path) for _ in range(60)]
        saving.result()
    assert steps == sorted(steps)
    assert world.all_gather_object(steps) == [steps] * 2


@pytest.mark.ranks(2)
def test_no_other_rank_looks_for_a_folder_before_the_first_has_made_it(tmp_path, monkeypatch):
    """A client of NFS remembers for up to a minute that a name was missing."""
    missing = set()

    def remembering(look):
        def call(path, *arguments, **options):
            if any(str(path).startswith(each) for each in missing):
                raise FileNotFoundError(errno.ENOENT, "remembered", path)
            try:
                return look(path, *arguments, **options)
            except FileNotFoundError:
                missing.add(str(path))
                raise

        return call

    with monkeypatch.context() as patch:
        for name in ("stat", "lstat") if orthostrat.get_rank() else ():
            patch.setattr(os, name, remembering(getattr(os, name)))
        save_step(tmp_path / "runs/1", 1)
    assert load_step(tmp_path / "runs/1") == 1


def test_a_symlink_that_changes_during_a_save_leaves_its_new_target_alone(tmp_path, monkeypatch):
    def move_link():
        link.unlink()
        link.symlink_to("other")

    save_alone(tmp_path / "other", model_at(1), 1)
    (link := tmp_path / "link").symlink_to("run")
    before_first_call(monkeypatch, writer.Writer, "write", move_link)
    save_alone(link, model_at(2), 2)
    assert_holds(tmp_path / "other", model_at(1), 1)
    assert_holds(tmp_path / "run", model_at(2), 2)


def in_threads(calls, delays):
    def late(call, delay):
        time.sleep(delay)
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return [each.result() for each in list(map(pool.submit, [late] * 9, calls, delays))]


@pytest.mark.ranks(2)
def test_threads_save_and_load_their_own_folders_in_any_order(tmp_path, monkeypatch):
    world, rng = orthostrat.get_group(), random.Random(orthostrat.get_rank())
    made, new_group = [], _core.new_group
    monkeypatch.setattr(_core, "new_group", lambda *a, **k: made.append(k) or new_group(*a, **k))
    if world.rank:
        (tmp_path / "mount").symlink_to(tmp_path)
        # As with a second mount, nothing in the path shows that it is the same folder.
        monkeypatch.setattr(os.path, "realpath", os.path.abspath)

    def use_folders():
        for turn in range(16):
            root = tmp_path / "mount" if world.rank and turn % 2 else tmp_path
            runs = {10 * turn + n: root / f"{turn}.{n}" for n in range(3)}
            delays = [0.01 * n for n in rng.sample(range(3), 3)]
            in_threads([lambda n=n, run=run: save_step(run, n) for n, run in runs.items()], delays)
            steps = in_threads([lambda run=run: load_step(run) for run in runs.values()], delays)
            assert steps == list(runs)
            assert [leftovers(run) for run in runs.values()] == [set()] * 3

    with ThreadPoolExecutor(1) as pool:
        using, is_busy = pool.submit(use_folders), np.ones(1)
        while is_busy[0]:  # The training thread.
            time.sleep(0.001)
            world.all_reduce(is_busy := np.array([int(not using.done())]))
        using.result()
    assert len(made) <= 7


IN_OPPOSITE_ORDERS = """
from concurrent.futures import ThreadPoolExecutor

def save_and_load(step):
    time.sleep(0.01 * ((step + get_rank()) % 2))
    folder, layout, whole = f"{os.environ['RUNS']}/{step}", Layout({"mp": 2}), np.empty(2, int)
    save_sharded(folder, {"w": (np.array([step + get_rank()]), ("mp",))}, layout, extra=step)
    assert load_sharded(folder, {"w": (whole, (None,))}, layout) == step
    assert whole.tolist() == [step, step + 1]

with ThreadPoolExecutor(2) as pool:
    for step in range(0, 6, 2):
        list(pool.map(save_and_load, [step, step + 1]))
"""


@on_mpis(slow=[OPENMPI])
def test_threads_save_and_load_in_opposite_orders_on_mpi(mpi, tmp_path):
    passes(mpi, 2, IN_OPPOSITE_ORDERS, RUNS=str(tmp_path), ORTHOSTRAT_BACKEND="mpi")


@pytest.mark.ranks(2)
def test_threads_save_and_load_in_opposite_orders_through_a_store(
    simulate_hosts, tmp_path, monkeypatch
):
    simulate_hosts("ab")
    monkeypatch.setenv("RUNS", str(tmp_path))
    exec(script(IN_OPPOSITE_ORDERS), {})


@pytest.mark.ranks(2)
def test_a_stalled_save_blocks_no_other_call(tmp_path, monkeypatch):
    save_step(slow := tmp_path / "slow", 1)
    has_stopped, may_go_on = threading.Event(), threading.Event()
    stop = lambda: (has_stopped.set(), may_go_on.wait(DEADLINE))  # noqa: E731
    before_first_call(monkeypatch, writer.Writer, "write", stop)
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save_step, slow, 2)
        assert has_stopped.wait(DEADLINE)
        save_step(tmp_path / "quick", 3)
        assert (load_step(slow), load_step(tmp_path / "quick")) == (1, 3)
        with pytest.raises(CheckpointError, match="another save is writing"):
            save_step(slow, 4)
        may_go_on.set()
        saving.result()
    assert load_step(slow) == 2


@pytest.mark.ranks(2)
def test_threaded_ranks_may_load_copies_but_not_save_to_different_folders(tmp_path, monkeypatch):
    own = tmp_path / f"copy{orthostrat.get_rank()}"
    save_step(tmp_path / "run", 1)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(FileNotFoundError):
            pool.submit(load_step, own).result()
        shutil.copytree(tmp_path / "run", own)
        assert pool.submit(load_step, own).result() == 1
        monkeypatch.setattr(channels, "_MAIN_THREAD_SECONDS", 0.1)
        with pytest.raises(CheckpointError, match="is not the folder that rank 0 saves to"):
            save_step(own, 2)
    assert load_step(own) == 1
    assert leftovers(own) == set()


@pytest.mark.ranks(2)
def test_an_interrupted_call_is_not_joined_with_the_next_one(tmp_path, monkeypatch):
    def interrupt():
        world.barrier()
        raise KeyboardInterrupt

    world = orthostrat.get_group()
    save_step(tmp_path, 0)
    for owner, step in [(save, "read_entries"), (channels.Channels, "_await_exchange")]:
        with monkeypatch.context() as patch:
            if world.rank:
                patch.setattr(owner, step, lambda *_, **__: interrupt())
            else:
                before_first_call(patch, channels.Channels, "take", world.barrier)
            with pytest.raises(KeyboardInterrupt if world.rank else CollectiveError):
                save_step(tmp_path, 1)
        save_step(tmp_path, 2)
        assert load_step(tmp_path) == 2
    if world.rank:
        with interrupted():
            save_step(tmp_path, 3)
    world.barrier()
    if not world.rank:
        with pytest.raises(CollectiveError):
            save_step(tmp_path, 3)
    assert load_step(tmp_path) == 2


@pytest.mark.ranks(2)
def test_a_signals_handler_cannot_wait_for_the_save_that_it_has_interrupted(tmp_path, monkeypatch):
    def handler():
        with pytest.raises(CheckpointError, match="from a signal's handler"):
            save_step(tmp_path / "last", 2)

    before_first_call(monkeypatch, channels.Channels, "_exchange", handler)
    save_step(tmp_path, 1)
    assert load_step(tmp_path) == 1
