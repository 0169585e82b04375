"""`compare_replicas`."""

import numpy as np
import pytest
from support.backends import on_backends
from support.checkpoints import ALONE, cut, noise
from support.jobs import fails

import orthostrat
from orthostrat import CheckpointError, Layout, MismatchError, Part, compare_replicas

GRID = Layout({"dp": 3, "mp": 2})


@pytest.mark.ranks(6)
def test_one_bit_is_named_with_its_tensor_and_ranks():
    rank, whole = orthostrat.get_rank(), noise((5, 3000))
    rows = cut(whole, ("mp", None), GRID, rank)
    arrays = {"rows": rows, "whole": whole, "part": rows.copy(), "base": whole.copy()}
    entries = {
        "rows": (rows, ("mp", None)),
        "whole": whole,
        "part": Part(arrays["part"], (3 * GRID.coord(rank).mp, 0), whole.shape),
        "base": arrays["base"].T,
        "cut": (np.full(1, rank), (("dp", "mp"),)),
        f"own {rank}": np.full(1, rank),
        "nan": np.array(np.nan),
    }
    compare_replicas(entries, GRID)
    for name, array in arrays.items():
        others = "1, 5" if name in ("rows", "part") else "0, 1, 2, 4, 5"
        array.view("uint32")[-1, -1] ^= rank == 3
        text = f"'{name}' differs between ranks {others} and rank 3"
        fails(MismatchError, text, [3], compare_replicas, entries, GRID)
        array.view("uint32")[-1, -1] ^= rank == 3
    zero = {"zero": np.array(-0.0 if rank == 0 else 0.0)}
    fails(MismatchError, "'zero' differs between rank 0 and", [0], compare_replicas, zero, GRID)
    for odd, text in [(np.zeros(2, int), "but int64 on rank 1"), (np.zeros(3), "shape")]:
        with pytest.raises(MismatchError, match=f"'w' .*{text}") as caught:
            compare_replicas({"w": odd if rank == 1 else np.zeros(2)}, GRID)
        assert isinstance(caught.value, CheckpointError)
    with pytest.raises(TypeError, match="must map names"):
        compare_replicas([] if rank == 2 else {}, GRID)
    compare_replicas(entries, orthostrat.OrthogonalStrategy.from_layout(GRID))
    compare_replicas({"w": np.full(1, rank)}, ALONE)


@on_backends(2, only=["standin", "nccl"])
def test_tensors_on_a_device(backend):
    pair = Layout({"dp": 2})
    compare_replicas({"w": backend.tensor(noise(3000))}, pair)
    own = {"w": backend.tensor(noise(3000, seed=orthostrat.get_rank()))}
    fails(MismatchError, "rank 0 and rank 1", [0, 1], compare_replicas, own, pair)
