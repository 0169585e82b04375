"""Closed groups give MPI's communicators back, but only when no message can be left on them."""

import pytest
from support.mpis import MPICH, OPENMPI, needs, on_mpis, passes, script

# MPICH has 2,048 context ids. Holding most of them makes a leak show after a few groups.
FEW_LEFT = """
    from mpi4py import MPI
    init("mpi", check=CHECK)
    rank, held = get_rank(), []
    with pytest.raises(MPI.Exception, match="Too many communicators"):
        while True:
            held.append(MPI.COMM_SELF.Dup())
    for comm in held[-6:]:
        comm.Free()
"""


@needs(MPICH)
@pytest.mark.parametrize("check", [None, pytest.param(False, marks=pytest.mark.slow)])
def test_closed_groups_and_pairs_give_their_communicators_back(check):
    code = """
    for turn in range(8):
        group = new_group([[0, 1, 2], [2, 0, 1]][turn % 2], keep_order=True, channel=str(turn))
        assert total(group) == 3
        if rank < 2:
            room = np.array([turn - rank])
            (group.recv if rank else group.send)(room, group.ranks.index(1 - rank))
            assert room[0] == turn
        group.close()

    groups = [new_group(range(3), channel=f"held {number}") for number in range(7)]
    # A member may hear of a peer's failure before it sees its own.
    with pytest.raises((BackendError, PeerLostError), match="Too many communicators"):
        for group in groups:
            total(group)
    for group in groups:
        group.close()
    assert total(get_group()) == 3
    """
    passes(MPICH, 3, FEW_LEFT.replace("CHECK", str(check)) + code)


@on_mpis(slow=[OPENMPI])
def test_a_message_left_on_a_closed_group_reaches_no_later_group(mpi):
    code = """
    init("mpi", check=False)
    rank, world = get_rank(), get_group()
    world.barrier()

    def receive_what_is_sent(turn):
        group = new_group([0, 1], channel=f"later {turn}")
        group.broadcast(room := np.array([turn * (1 - rank)]), 0)
        assert room[0] == turn
        group.close()

    # Without the comparison, a small broadcast finishes on its root alone.
    for turn, roots in enumerate([[0], [0, 1]]):
        (group := new_group([0, 1], channel=f"uneven {turn}")).connect()
        world.barrier()
        if rank in roots:
            group.broadcast(np.array([-1]), rank)
        world.barrier()
        group.close()
        receive_what_is_sent(10 + turn)

    # A send that times out leaves its call at the receiver.
    def transfer(group, tensor):
        (group.recv if rank else group.send)(tensor, 1 - rank)

    transfer(group := new_group([0, 1], channel="pair"), np.ones(1))
    if rank == 0:
        with pytest.raises(CollectiveTimeoutError):
            group.send(np.ones(5, "int8"), 1, sync_op=False).wait(0.2)
    world.barrier()
    group.close()
    transfer(new_group([0, 1], channel="later pair"), room := np.array([7 - rank]))
    assert room[0] == 7
    """
    passes(mpi, 2, code)


@on_mpis(slow=[MPICH, OPENMPI])
def test_a_close_waits_for_no_stopped_peer(mpi):
    code = """
    import signal
    from support.processes import state, wait_until
    init("mpi")
    rank, world, group = get_rank(), get_group(), new_group([0, 1], channel="closed")
    peer = world.all_gather_object(os.getpid())[1]
    assert total(group) == 1
    if rank == 0:
        os.kill(peer, signal.SIGSTOP)
        wait_until(lambda: state(peer) == "T")
        group.close()
        assert state(peer) == "T"
        os.kill(peer, signal.SIGCONT)
    # Rank 1 still has the group open while another connects.
    assert total(new_group([0, 1], channel="meanwhile")) == 1
    group.close()
    assert total(new_group([0, 1], channel="closed")) == 1
    """
    passes(mpi, 2, code)


@pytest.mark.slow
@needs(MPICH)
def test_a_job_closes_more_groups_than_mpich_has_communicators():
    code = """
    init("mpi")
    for turn in range(2200):
        group = new_group([0, 1], channel=str(turn % 3))
        assert total(group) == 1
        group.close()
    say(turn)
    """
    result = MPICH.run(2, "-c", script(code), timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, "2199\n" * 2, "")


@pytest.mark.slow
@needs(OPENMPI)
def test_a_group_of_all_ranks_frees_the_communicators_of_closed_subgroups():
    code = """
    import itertools
    from mpi4py import MPI

    def count_communicators():
        # Open MPI's Fortran handles are the lowest free places of a table.
        copies = [MPI.COMM_SELF.Dup() for _ in range(30)]
        highest = max(copy.py2f() for copy in copies)
        for copy in copies:
            copy.Free()
        return highest

    init("mpi")
    before = count_communicators()
    rows = [row for row in itertools.permutations(range(5), 2) if get_rank() in row]
    groups = [new_group(row, keep_order=True) for row in rows]
    assert [*map(total, groups)] == [*map(sum, rows)]
    assert count_communicators() == before + len(rows)
    for group in groups:
        group.close()
    assert total(get_group()) == 10
    assert count_communicators() == before + 1
    """
    passes(OPENMPI, 5, code)
