"""Fixtures and checks for tests that run inside a job."""

import os
import signal

import pytest

import orthostrat
from support.processes import wait_until


@pytest.fixture
def no_job():
    """For a test that starts its own job in pytest's process."""
    orthostrat.shutdown()
    yield
    orthostrat.shutdown()
    orthostrat.reset_auto_parallel_context()


@pytest.fixture
def simulate_hosts(monkeypatch, tmp_path):
    """Takes a letter for the simulated host of each rank, and returns this rank."""

    def simulate_hosts(hosts):
        rank = int(os.environ["RANK"])
        monkeypatch.setenv("ORTHOSTRAT_HOST_ID", hosts[rank])
        monkeypatch.setenv("ORTHOSTRAT_STORE", str(tmp_path / "store"))
        monkeypatch.setenv("ORTHOSTRAT_TIMEOUT", "30")
        return rank

    return simulate_hosts


def fails(error, text, culprits, call, *args, **kwargs):
    """Asserts that the call raises `error`, with that text and those culprits, and returns it."""
    with pytest.raises(error, match=text) as caught:
        call(*args, **kwargs)
    assert caught.value.culprits == culprits
    return caught.value


def wait_for_ranks(folder, ranks):
    """Waits outside any call until each of `ranks` has made its file `done<rank>`."""
    wait_until(lambda: all((folder / f"done{rank}").exists() for rank in ranks))


@pytest.fixture
def world():
    orthostrat.init(timeout=60)
    return orthostrat.get_group()


def build_strategy(ranks=None, **degrees):
    return orthostrat.OrthogonalStrategy.from_layout(orthostrat.Layout(degrees, ranks))


def sync_ranks():
    """A barrier that no failure of the group under test can affect."""
    orthostrat.new_group(range(orthostrat.get_world_size()), channel="sync").barrier()


def die():
    os.kill(os.getpid(), signal.SIGKILL)
