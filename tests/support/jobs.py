"""Fixtures and checks for tests that run inside a job."""

import os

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
def pose(monkeypatch, tmp_path):
    """Takes a letter for each rank's host, and returns this rank."""

    def pose(hosts):
        rank = int(os.environ["RANK"])
        monkeypatch.setenv("ORTHOSTRAT_HOST_ID", hosts[rank])
        monkeypatch.setenv("ORTHOSTRAT_STORE", str(tmp_path / "store"))
        monkeypatch.setenv("ORTHOSTRAT_TIMEOUT", "30")
        return rank

    return pose


def fails(error, text, culprits, call, *args, **kwargs):
    with pytest.raises(error, match=text) as caught:
        call(*args, **kwargs)
    assert caught.value.culprits == culprits
    return caught.value


def stay_away_until(folder, ranks):
    wait_until(lambda: all((folder / f"done{rank}").exists() for rank in ranks))
