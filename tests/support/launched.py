"""What the ranks run in the tests of launchers: `python launched.py FUNCTION [ARGUMENT ...]`.

Launchers mix and cut their ranks' output, so ranks report in files, in the working directory.
"""

import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

import orthostrat
from support.paths import EXAMPLES
from support.processes import DEADLINE, all_ended, wait_until


def report(**facts):
    rank = orthostrat.get_rank()
    facts["place"] = [rank, orthostrat.get_world_size(), orthostrat.get_local_rank()]
    Path(f"report-{rank}.json").write_text(json.dumps(facts))


def reports(directory, *results):
    """Each fact as a list by rank, from a job that succeeded. Later jobs do not see them."""
    paths = sorted(directory.glob("report-*.json"))
    ranks = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    output = "".join(result.stdout + result.stderr for result in results)
    assert ranks, output
    assert not any(result.returncode for result in results), output
    return {fact: [rank[fact] for rank in ranks] for fact in ranks[0]}


def train(*flags):
    """Runs the example, which itself fails unless its losses are those of one process."""
    sys.path.append(str(EXAMPLES))
    example = importlib.import_module("train_numpy")
    train_parallel, facts = example.train_parallel, {}

    def watched(strategy):
        facts["losses"] = list(train_parallel(strategy))
        for axis in ("dp", "mp"):
            facts[axis] = strategy.group(axis).backend_for(np.zeros(1))
        return facts["losses"]

    example.train_parallel, sys.argv = watched, [example.__file__, *flags]
    example.main()
    report(**facts)


def _train_as_child(rank, size):
    orthostrat.init(rank=rank, world_size=size)
    train()


def torch_spawn(size):
    import torch.multiprocessing

    torch.multiprocessing.spawn(_train_as_child, args=(int(size),), nprocs=int(size))


def _use_torch_as_child(rank, size):
    """Two jobs in turn, the second with its ranks reversed. Only torch knows their store."""
    import torch
    import torch.distributed as dist

    import orthostrat.torch

    facts = {}
    for method, place in [
        (f"file://{Path.cwd()}/store", rank),
        ("tcp://127.0.0.1:{}", size - 1 - rank),
    ]:
        dist.init_process_group(
            "orthostrat", method.format(os.environ["FREE_PORT"]), rank=place, world_size=size
        )
        dist.all_gather_into_tensor(order := torch.zeros(size), torch.tensor([rank * 1.0]))
        facts[method[:3]] = order.tolist()
        if method.startswith("file"):
            dist.destroy_process_group()
            facts["ended"] = not orthostrat.is_initialized()
    rest = dist.new_group(range(1, size))
    dist.barrier()
    if place:  # Rank 0 takes the store with it.
        dist.barrier(rest)
        wait_until(lambda: Path("report-0.json").exists())
        wait_until(lambda: all_ended([int(Path("server").read_text())]))
        dist.all_reduce(order, group=rest)
    else:
        Path("server").write_text(str(os.getpid()))
    report(**facts, last=order.tolist())


def torch_backend_under_spawn(size):
    import torch.multiprocessing

    torch.multiprocessing.start_processes(
        _use_torch_as_child, args=(int(size),), nprocs=int(size), start_method="fork"
    )


def torch_backend_across_hosts():
    """It asks for its rank first, as a script that chooses its GPU does."""
    import torch.distributed as dist

    import orthostrat.torch

    orthostrat.get_local_rank()
    dist.init_process_group("orthostrat")
    pair = dist.new_subgroups(2)[0]
    with mock.patch("torch.cuda.is_available", return_value=True):
        assert dist.distributed_c10d._get_object_coll_device() == "cuda"
        assert dist.distributed_c10d._get_object_coll_device(pair) == "cpu"
    dist.barrier()
    use_gpus()


def count_ranks():
    report(ranks=orthostrat.get_group().all_gather_object(orthostrat.get_rank()))


def count_ranks_beside_torch(backend, *node_size):
    """With `node_size`, it works out its rank and starts torch.distributed as Lightning does."""
    import torch.distributed as dist

    import orthostrat.torch  # noqa: F401

    place = {}
    if node_size:
        first = int(os.environ["NODE_RANK"]) * int(node_size[0])
        place["rank"] = first + int(os.environ["LOCAL_RANK"])
        place["world_size"] = int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, **place)
    count_ranks()
    dist.barrier()


def paddle_spawn(size):
    import paddle.distributed

    paddle.distributed.spawn(train, nprocs=int(size), backend="gloo")


def crash_once(dying, work):
    """In the first attempt, do some work and lose the `dying` ranks. The rest await their end."""
    rank, size = os.environ["RANK"], int(os.environ["WORLD_SIZE"])
    if Path(f"ran-{rank}").exists():
        return
    work()
    Path(f"ran-{rank}").touch()
    wait_until(lambda: len(list(Path().glob("ran-*"))) == size)
    if rank not in dying.split(","):
        time.sleep(DEADLINE)
    os._exit(1)


def train_after_a_crash():
    crash_once("1", lambda: orthostrat.get_group().barrier())
    train()


def use_gpus(word="only"):
    """What a job across hosts can do with neither MPI nor Gloo."""
    import standin

    standin.load()
    world, rank = orthostrat.get_group(), orthostrat.get_rank()
    tensor = standin.tensor(np.array([10**rank]), orthostrat.get_local_rank())
    world.all_reduce(tensor)
    total = tensor.numpy().item()

    Path(f"arrived-{word}-{rank}").touch()
    world.barrier()
    arrived = len(list(Path().glob(f"arrived-{word}-*")))
    objects = world.all_gather_object(f"{word} {os.uname().nodename} {rank}")

    report(
        total=total,
        arrived=arrived,
        objects=objects,
        violations=standin.violations(),
    )


def use_gpus_after_a_crash(dying):
    crash_once(dying, lambda: use_gpus("first"))
    use_gpus("second")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
