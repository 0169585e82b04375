"""The ways in which shared memory copies, which depend on sizes and on the calls before."""

import numpy as np
import pytest

import orthostrat


def noise(seed, size):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), "uint8")


@pytest.mark.ranks(2)
def test_outputs_written_with_non_temporal_stores_are_right_at_any_alignment():
    world, part = orthostrat.get_group(), (16 << 20) + 61
    rank, whole = world.rank, noise(0, 2 * part)
    parts, memory = np.split(whole, 2), np.empty(2 * part + 128, "uint8")

    def transfer(out):
        out[:] = whole * (rank == 0)
        world.recv(out) if rank else world.send(out)

    def broadcast(out):
        out[:] = whole * (rank == 1)
        world.broadcast(out, 1)

    calls = {
        3: transfer,
        17: broadcast,
        63: lambda out: world.all_gather(out, parts[rank]),
        1: lambda out: world.all_to_all(out, np.tile(parts[rank], 2)),
    }
    for start, call in calls.items():
        memory[:] = 0xA5
        call(memory[start : start + whole.size])
        assert np.array_equal(memory[start : start + whole.size], whole), start
        assert {*memory[:start], *memory[start + whole.size :]} == {0xA5}


@pytest.mark.ranks(3)
def test_uneven_parts_are_right_on_both_sides_of_the_inline_limit():
    world, rng = orthostrat.get_group(), np.random.default_rng(0)
    part, inline = orthostrat._core._shm_part_bytes(3)
    sizes = [0, 1, inline - 1, inline, inline + 1, 2 * inline + 1]
    sizes += [part, part + inline, part + inline + 1]
    for seed in range(200):
        counts = rng.choice(sizes, (3, 3))
        sent = [[noise([seed, a, b], counts[a, b] + 1)[1:] for b in range(3)] for a in range(3)]
        received = [np.zeros(count, "uint8") for count in counts[:, world.rank]]
        world.all_to_all(received, sent[world.rank])
        assert all(np.array_equal(received[a], sent[a][world.rank]) for a in range(3)), counts
        if seed % 3 == 0:  # Uses the slots, but not the pair buffers.
            world.broadcast(np.zeros(100_000, "uint8"), seed % 2)


@pytest.mark.ranks(2)
def test_a_pair_never_writes_to_a_buffer_that_is_still_being_read():
    world, rng = orthostrat.get_group(), np.random.default_rng(0)
    rank, (part, inline) = world.rank, orthostrat._core._shm_part_bytes(2)
    sizes = [0, inline, inline + 1, 16384, 16385, 16384 + inline, 70_000, part, part + 1, 600_001]
    data = [noise(member, max(sizes) + 600) for member in range(2)]
    for step in range(600):
        kind, size, root = rng.integers(4), rng.choice(sizes), rng.integers(2)
        sent = [each[step : step + size] for each in data]
        out, expected = sent[rank].copy(), sent[root]
        if kind == 0:
            world.send(out) if rank == root else world.recv(out)
        elif kind == 1:
            world.broadcast(out, root)
        elif kind == 2:
            world.all_reduce(out, "max")
            expected = np.maximum(*sent)
        else:
            with orthostrat.batch():
                world.send(sent[rank])
                world.recv(out)
            expected = sent[1 - rank]
        assert np.array_equal(out, expected), step
