"""Checkpoints and the directory store on NFS, whose client is simulated: see support/nfs.py."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.checkpoints import ALONE
from support.nfs import remembering_misses

import orthostrat
from orthostrat import Layout, load_sharded, save_sharded
from orthostrat._checkpoint.merge import merge
from orthostrat._job.store_transport import DirectoryTransport
from orthostrat._nfs import refresh

PAIR = Layout({"mp": 2})


def save(folder):
    save_sharded(folder, {"w": (np.full(2, orthostrat.get_rank()), ("mp",))}, PAIR)


def load(folder, layout=PAIR):
    load_sharded(folder, {"w": (whole := np.empty(4, int), (None,))}, layout)
    return whole.tolist()


def miss(*paths):
    assert not any(map(os.path.exists, paths))
    orthostrat.get_group().barrier()


def test_the_simulated_client_remembers_a_miss_until_the_folder_is_opened(tmp_path):
    make = os.mkdir
    with remembering_misses(tmp_path):
        assert not os.path.exists(tmp_path / "a")
        make(tmp_path / "a")
        assert not os.path.exists(tmp_path / "a")
        os.listdir(tmp_path)
        assert os.path.exists(tmp_path / "a")


@pytest.mark.ranks(2)
def test_a_save_finds_a_folder_that_was_missing_when_the_script_looked(tmp_path):
    with remembering_misses(tmp_path), ThreadPoolExecutor(1) as pool:
        miss(tmp_path / "runs/1")
        save(tmp_path / "runs/1")
        assert load(tmp_path / "runs/1") == [0, 0, 1, 1]

        # On threads, ranks that spell the path differently poll for a file of the first rank's.
        rank = orthostrat.get_rank()
        (link := tmp_path / f"link{rank}").symlink_to("elsewhere/2")
        miss(link)
        pool.submit(save, link).result()
        assert load(tmp_path / "elsewhere/2") == [0, 0, 1, 1]


@pytest.mark.ranks(2)
def test_loads_and_merges_find_a_checkpoint_that_another_host_has_since_saved(tmp_path):
    def merged(folder):
        merge(str(folder), output := f"{folder}.{rank}.safetensors", [], lambda *_: None)
        return load_file(output)["w"].tolist()

    world, rank = orthostrat.get_group(), orthostrat.get_rank()
    with remembering_misses(tmp_path):
        for number, read in enumerate([load, lambda folder: load(folder, ALONE), merged]):
            for is_made in (False, True):
                folder = tmp_path / f"{number}-{is_made}/run"
                if is_made:
                    folder.mkdir(parents=True, exist_ok=True)
                with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
                    read(folder)
                world.barrier()
                if rank == 0:
                    save_sharded(folder, {"w": (np.arange(4), (None,))}, ALONE)
                world.barrier()
                assert read(folder) == [0, 1, 2, 3]


def test_the_store_delivers_to_a_rank_that_was_missing_when_it_was_looked_up(tmp_path):
    early, late = (DirectoryTransport(str(tmp_path), "job", rank, 0) for rank in range(2))
    make = os.mkdir
    with remembering_misses(tmp_path):
        early.claim()
        assert early.find(1) == 0
        # Another host claims the rank, and the address comes with that rank's first message.
        make(tmp_path / "orthostrat-job/1")
        make(tmp_path / f"orthostrat-job/1/{late.address}")
        early.post(1, late.address, b"reply")
    assert late.collect() == [b"reply"]


def test_a_loop_of_links_or_a_pipe_does_not_stop_a_load(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    for name in ("loop", "pipe"):
        refresh(tmp_path / name / "run")
    with pytest.raises(NotADirectoryError, match="a checkpoint is a folder"):
        load(tmp_path / "pipe", ALONE)
