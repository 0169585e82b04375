"""MPI beside the user's own use of it, in mixed jobs, and when things go wrong."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.mpis import MPICH, OPENMPI, each_mpi, needs, on_mpis, passes, script
from support.paths import CSRC
from support.processes import loopback_only, started


@each_mpi
def test_our_declarations_are_those_of_the_real_header(mpi, tmp_path):
    source = tmp_path / "check.c"
    source.write_text("""#include <mpi.h>
#include <stdint.h>
#include "backends/mpi/mpi_api.h"
#include "base/error.h"
#define SAME(result, name, parameters) result (*same_##name) parameters = name;
OST_MPI_FUNCTIONS(SAME)
_Static_assert(sizeof(MPI_Status) <= 64 && MPI_MAX_ERROR_STRING < OST_MESSAGE_BYTES, "room");
_Static_assert(sizeof(MPI_Request) == sizeof(MPI_Comm) && MPI_SUCCESS == 0, "handles");
""")
    includes = [f"-I{mpi.include_dir}", f"-I{CSRC}"]
    subprocess.run(["cc", "-Werror", "-fsyntax-only", *includes, source], check=True, timeout=60)


@on_mpis(slow=[OPENMPI])
def test_any_communicator_is_a_world_and_the_users_calls_are_undisturbed(mpi):
    code = """
    from mpi4py import MPI
    outer = MPI.COMM_WORLD.rank
    half = MPI.COMM_WORLD.Split(outer % 2, -outer)
    half.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    rooms = np.zeros((2, 1))
    waiting = [comm.Irecv(room) for comm, room in zip((half, MPI.COMM_WORLD), rooms)]
    for backend, reported in ((None, "shm"), ("mpi", "mpi")):
        init(backend, comm=half)
        init(backend, comm=half)
        world = get_group()
        assert (get_rank(), get_world_size(), get_local_rank()) == (half.rank, 2, half.rank)
        assert world.backend_for(b"") == reported
        task = world.all_reduce(tensor := np.full(1 << 16, outer), sync_op=False)
        assert half.allreduce(1) == 2
        task.wait()
        assert set(tensor) == {2 + 2 * (outer % 2)}
        with batch():
            world.send(np.array([outer]))
            world.recv(tensor[:1])
        assert tensor[0] == outer ^ 2
        shutdown()
    MPI.COMM_WORLD.Barrier()
    assert not any(request.Test() for request in waiting)
    MPI.COMM_WORLD.Barrier()
    half.Send(np.ones(1), half.rank)
    MPI.COMM_WORLD.Send(np.ones(1), outer)
    MPI.Request.Waitall(waiting)
    assert rooms.sum() == 2 and half.Get_errhandler() == MPI.ERRORS_ARE_FATAL

    MPI.COMM_WORLD.Barrier()  # Or a waiting receive could take a message of the next call.
    between = half.Create_intercomm(0, MPI.COMM_WORLD, 3 - outer % 2)
    for comm, text in ((between, "an intercommunicator"), (MPI.COMM_NULL, "COMM_NULL")):
        with pytest.raises(ValueError, match=text):
            init(comm=comm)
    with pytest.raises(ValueError, match="in comm they are"):
        init(comm=half, rank=0, world_size=3)
    """
    passes(mpi, 4, code)


@on_mpis(slow=[OPENMPI])
def test_a_group_hands_out_a_communicator_and_the_user_may_finalise(mpi):
    code = """
    for backend in (None, "mpi"):
        init(backend)
        assert ("mpi4py" in sys.modules) == bool(backend)
        from mpi4py import MPI
        group = new_group([2, 0], keep_order=True)
        if group.is_member():
            comm = group.mpi_comm()
            assert (comm.rank, comm.allgather(get_rank())) == (group.rank, [2, 0])
            comm.Free()
        assert total(get_group()) == 3
        if not backend:
            shutdown()
    MPI.Finalize()
    assert not is_initialized()
    with pytest.raises(BackendError, match="finalised"):
        init("mpi")
    """
    passes(mpi, 3, code)


@on_mpis(slow=[OPENMPI])
def test_each_group_of_a_job_chooses_its_own_backend(mpi):
    code = """
    import contextlib, standin
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    os.environ["ORTHOSTRAT_HOST_ID"] = "ab"[rank % 2]
    axes = [("dp", 2, DPGroup), ("mp", 2, MPGroup)]
    with pytest.warns(RuntimeWarning) if rank % 2 == 0 else contextlib.nullcontext():
        OrthogonalStrategy(axes).connect()

    assert get_hosts() == ["a", "b", "a", "b"]
    strategy = OrthogonalStrategy.from_layout(Layout({"dp": 2, "mp": 2}).place(get_hosts()))
    dp, mp = strategy.group("dp"), strategy.group("mp")
    assert [group.backend_for(b"") for group in (mp, dp)] == ["shm", "mpi"]
    assert [total(group) for group in (mp, dp)] == [sum(mp.ranks), sum(dp.ranks)]
    with batch():
        for peer in (rank ^ 1, rank ^ 2):
            get_group().send(np.array([rank]), peer)
        for peer, room in zip((rank ^ 1, rank ^ 2), rooms := np.zeros((2, 1), int)):
            get_group().recv(room, peer)
    assert rooms.ravel().tolist() == [rank ^ 1, rank ^ 2]
    if not standin.skip_reason():
        standin.load()
        dp.all_reduce(tensor := standin.tensor(np.array([rank]), rank))
        assert (dp.backend_for(tensor), tensor.numpy()[0]) == ("nccl", sum(dp.ranks))

    shutdown()
    init("shm")
    with pytest.raises(BackendError, match="leave out backend='shm'"):
        total(get_group())
    assert get_group().all_gather_object(rank) == [0, 1, 2, 3]
    """
    passes(mpi, 4, code)


@on_mpis(slow=[OPENMPI])
def test_groups_may_connect_in_any_order_and_again_after_a_close(mpi):
    code = """
    import itertools, random
    rows = [row for n in (2, 3) for row in itertools.combinations(range(4), n) if get_rank() in row]
    for turn in range(3):
        random.Random(4 * turn + get_rank()).shuffle(rows)
        groups, sums = [*map(new_group, rows)], np.full((len(rows), 1), get_rank())
        for task in [g.all_reduce(s, sync_op=False) for g, s in zip(groups, sums)]:
            task.wait()
        assert sums.ravel().tolist() == [*map(sum, rows)]
        for group in groups:
            group.close()
    """
    passes(mpi, 4, code, ORTHOSTRAT_BACKEND="mpi")


@on_mpis(slow=[OPENMPI])
def test_failures_that_leave_nothing_in_flight_let_the_job_end_well(mpi):
    code = """
    rank, world = get_rank(), get_group()
    unconnected, pair = (new_group(range(3), channel=name, timeout=0.3) for name in "ab")
    if rank < 2:
        with pytest.raises(CollectiveTimeoutError, match="s for rank 2") as caught:
            total(unconnected)
        assert caught.value.culprits == [2]
        (world.recv if rank else world.send)(np.ones(1), 1 - rank)
    world.barrier()
    if rank == 0:
        with pytest.raises(CollectiveTimeoutError, match="for rank 1 to send"):
            new_group(range(3), timeout=0.3).recv(np.ones(1), 1)
    else:
        with pytest.raises(CollectiveTimeoutError):
            world.recv(np.ones(1), 0)
    assert total(new_group(range(3))) == 3
    if rank == 0:
        with pytest.raises(PeerLostError, match="rank 2 exited or shut down"):
            new_group([0, 2]).barrier()
    """
    passes(mpi, 3, code, ORTHOSTRAT_BACKEND="mpi")


@each_mpi
def test_an_unfinished_collective_names_its_culprit_keeps_its_tensor_and_aborts_the_exit(mpi):
    code = """
    import weakref
    init("mpi")
    assert total(get_group()) == 3
    if get_rank() != 1:
        held = weakref.ref(tensor := np.ones(1 << 16))
        with pytest.raises(CollectiveTimeoutError) as caught:
            new_group(range(3), timeout=0.3).all_reduce(tensor)
        culprits = caught.value.culprits
        del tensor, caught
        say(culprits, total(new_group([0, 2])), held() is not None)
    new_group(range(3), channel="end").barrier()
    """
    result = mpi.run(3, "-c", script(code))
    assert result.stdout == "[1] 2.0 True\n" * 2
    assert "aborting the job, as MPI cannot cancel an unfinished operation" in result.stderr
    assert result.returncode


@on_mpis(slow=[OPENMPI])
@pytest.mark.parametrize(
    ("leaving", "message"),
    [
        ("sys.exit()", "rank 1 closed the group, or shut down, while rank 0 was waiting"),
        ("1 / 0", "aborting the job, as this rank has crashed"),
    ],
    ids=["exit", "crash"],
)
def test_a_rank_that_leaves_early_hangs_nobody(mpi, leaving, message):
    code = f"""
    init("mpi")
    total(get_group())
    if get_rank() == 1:
        {leaving}
    total(get_group())
    """
    result = mpi.run(3, "-c", script(code))
    assert message in result.stderr
    assert result.returncode


@on_mpis(slow=[OPENMPI])
def test_sizes_that_differ_are_noticed_without_checking(mpi):
    code = """
    init("mpi", check=False)
    with pytest.raises(MismatchError, match="remove check=False"):
        get_group().all_to_all(np.ones(2 + 2 * get_rank()), np.ones(2 + 2 * get_rank()))
    with pytest.raises(MismatchError, match="rank 0 passed float32; rank 1 passed int32"):
        pair = new_group([0, 1])
        pair.recv(np.ones(1, "i")) if get_rank() else pair.send(np.ones(1, "f"))
    """
    passes(mpi, 2, code)


@on_mpis(slow=[OPENMPI])
@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "import mpi4py; mpi4py.rc.thread_level = 'single'; import mpi4py.MPI",
            "without MPI_THREAD_MULTIPLE",
        ),
        ("os.environ.update(RANK='0', WORLD_SIZE='3')", "rank 0 of 3, but to MPI it is rank"),
    ],
    ids=["threads", "size"],
)
def test_an_mpi_that_does_not_fit_is_named(mpi, code, message):
    passes(mpi, 2, f"{code}\nwith pytest.raises(BackendError, match={message!r}): init('mpi')")


@on_mpis(slow=[OPENMPI])
def test_a_job_with_a_store_does_without_an_mpi_that_lacks_threads(mpi, tmp_path):
    code = f"""
    import mpi4py
    import sys
    sys.modules["torch"] = None
    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI
    assert MPI.Query_thread() == MPI.THREAD_FUNNELED
    rank = MPI.COMM_WORLD.rank
    os.environ["ORTHOSTRAT_HOST_ID"] = "aab"[rank]
    init(store={str(tmp_path)!r})
    assert get_group().all_gather_object(rank) == [0, 1, 2]
    assert rank == 2 or total(new_group([0, 1])) == 1
    with pytest.raises(BackendError, match="need MPI.*without MPI_THREAD_MULTIPLE"):
        total(get_group())
    get_group().barrier()
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, ranks := np.array([rank]))
    assert ranks[0] == 3
    """
    passes(mpi, 3, code)


@on_mpis(slow=[OPENMPI])
def test_a_forked_child_exits_without_ending_mpi(mpi):
    code = """
    init("mpi")
    if not (child := os.fork()):
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0 and total(get_group()) == 1
    """
    passes(mpi, 2, code, PYTHONWARNINGS="ignore::DeprecationWarning")


@on_mpis(slow=[OPENMPI])
@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "get_group().barrier()\nif get_rank() < 2: new_group([0, 1]).mpi_comm()",
            "starting it takes all ranks",
        ),
        (
            "rank = int(os.environ.get('PMI_RANK') or os.environ['OMPI_COMM_WORLD_RANK'])\n"
            "init('mpi', rank=-rank % 3, world_size=3)",
            "but to MPI it is rank",
        ),
    ],
    ids=["members only", "reordered"],
)
def test_a_start_that_only_some_ranks_make_hangs_nobody(mpi, code, message):
    result = mpi.run(3, "-c", script(code))
    assert message in result.stderr
    assert result.returncode


@needs(MPICH)
def test_a_launcher_under_mpiexec_keeps_mpi_out(tmp_path):
    child = script("get_group().barrier(); assert 'mpi4py' not in sys.modules")
    code = f"""
    import subprocess
    rank = os.environ["PMI_RANK"]
    place = dict(RANK=rank, WORLD_SIZE="2", ORTHOSTRAT_HOST_ID=rank, TORCHELASTIC_RUN_ID="none")
    subprocess.run([sys.executable, "-c", {child!r}], env=os.environ | place, check=True)
    """
    passes(MPICH, 2, code, ORTHOSTRAT_STORE=str(tmp_path))


@needs(MPICH)
def test_jobs_of_mpich_on_one_host_share_a_store(tmp_path):
    code = """
    from pathlib import Path
    from support.processes import wait_until
    init()
    store = Path(os.environ["ORTHOSTRAT_STORE"])
    Path(store, f"rank {os.getpid()}").touch()
    wait_until(lambda: len(list(store.glob("rank *"))) == 4)
    assert len(list(store.glob("orthostrat-*/*/*"))) == 4
    Path(store, f"seen {os.getpid()}").touch()
    wait_until(lambda: len(list(store.glob("seen *"))) == 4)
    """
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: passes(MPICH, 2, code, ORTHOSTRAT_STORE=str(tmp_path)), "ab"))


@needs(MPICH)
@needs(OPENMPI)
@pytest.mark.parametrize(("launcher", "library"), [(MPICH, OPENMPI), (OPENMPI, MPICH)])
def test_the_mpiexec_of_another_mpi_never_makes_one_rank_jobs(launcher, library):
    code = script("init('mpi')\nsay('size', get_world_size(), total(get_group()))")
    command = [*loopback_only(), launcher.mpiexec, "-n", 2, library.python, "-c", code]
    with started(command, launcher.environ() | library.environ()) as finish:
        result = finish()
    assert "the launcher belongs to another MPI" in result.stderr, result
    assert (bool(result.returncode), result.stdout) == (True, "")
