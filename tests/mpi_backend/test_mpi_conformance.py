"""The MPI backend passes the tests of shared memory, on MPICH and on Open MPI."""

import ml_dtypes
import numpy as np
from support.mpis import MPICH, OPENMPI, on_mpis_with
from support.on_mpi import assert_passes
from support.processes import wait_until

import orthostrat


@on_mpis_with("ranks", [1, 2, 3, 4, 8], quick={2: OPENMPI, 3: MPICH})
def test_conformance(mpi, ranks, tmp_path):
    assert_passes(mpi, ranks, ["collectives/test_conformance.py"], tmp_path)


def messages_of_several_chunks(world):
    """The conformance suite's messages fit in one chunk."""
    rank, size = world.rank, world.nranks
    for length in (4 << 20, (5 << 20) + 1):
        base = np.arange(length, dtype="uint32") % 61
        for dtype in ("float32", "uint32", ml_dtypes.bfloat16):
            tensor = (base + rank).astype(dtype)
            world.all_reduce(tensor, "avg")
            assert np.array_equal(tensor, (base + 1).astype(dtype))
        world.reduce(tensor := base + rank, 1)
        assert np.array_equal(tensor, 3 * base + 3 if rank == 1 else base + rank)
        world.broadcast(tensor, 1)
        assert np.array_equal(tensor, 3 * base + 3)

        counts = [length, 0, 7]
        world.reduce_scatter(out := base[: counts[rank]] * 0, [base[:n] + rank for n in counts])
        assert np.array_equal(out, 3 * base[: counts[rank]] + 3)
        world.all_gather(outs := [base[:n] * 0 for n in counts], out)
        assert np.array_equal(np.concatenate(outs), 3 * np.append(base, base[:7]) + 3)
        with orthostrat.batch():
            world.send(base + rank, (rank + 1) % size)
            world.recv(tensor, (rank - 1) % size)
        assert np.array_equal(tensor, base + (rank - 1) % size)


def a_dropped_task_goes_on_while_the_caller_does_something_else(world):
    world.all_reduce(np.ones(1 << 20), out=(out := np.zeros(1 << 20)), sync_op=False)
    wait_until(lambda: out.min() == 2)


ALSO = {
    2: [
        "collectives/test_groups.py::test_sizes_and_offsets_above_2_to_the_31",
        "collectives/test_reductions.py::test_16_bit_floats_have_every_reduction",
        "collectives/test_reductions.py::test_unaligned_memory_and_every_tail",
        "strategy/test_strategy_live.py::test_forward_and_backward_never_cross_on_two_stages",
        "collectives/test_tasks.py::test_a_batch_posts_at_its_end_on_any_groups",
        a_dropped_task_goes_on_while_the_caller_does_something_else,
        "collectives/test_tasks.py::test_threads_work_at_once_on_their_own_channels",
        "collectives/test_tasks.py::test_transfers_finish_in_either_order_of_posting",
    ],
    3: [
        "collectives/test_groups.py::test_uneven_all_gather_after_sharing_lengths",
        messages_of_several_chunks,
        "collectives/test_any_source.py::test_messages_arrive_with_their_senders",
        "collectives/test_any_source.py::test_failures_name_their_ranks",
        "collectives/test_reductions.py::test_16_bit_floats_are_rounded_once",
        "collectives/test_reductions.py::test_integers_wrap_but_their_average_is_exact",
        "collectives/test_tasks.py::test_a_random_mix_of_blocking_and_posted_calls_keeps_its_order",
    ],
}


@on_mpis_with("ranks", ALSO, quick={})
def test_groups_tasks_reductions_and_large_counts(mpi, ranks, tmp_path):
    assert_passes(mpi, ranks, ALSO[ranks], tmp_path)


MISMATCHES = {
    2: "failures/test_failures.py::test_counts_and_transfers_that_disagree_name_the_pair",
    3: "failures/test_failures.py::test_the_member_that_disagrees_is_named_on_every_rank",
}


@on_mpis_with("ranks", MISMATCHES, quick={2: MPICH, 3: OPENMPI})
def test_checking_gives_the_messages_of_shared_memory(mpi, ranks, tmp_path):
    assert_passes(mpi, ranks, [MISMATCHES[ranks]], tmp_path)
