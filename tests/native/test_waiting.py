"""How a rank waits, given who else wants its core. The clock and the scheduler are simulated."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parent
CSRC = NATIVE.parents[1] / "csrc"
US, MS, SECOND = 10**3, 10**6, 10**9
FREE, TIME_SLICE = 300, 3 * MS


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("waiting") / "waiting.so"
    sources = [CSRC / f"base/{name}.c" for name in ("bell", "crowding", "waiter")]
    flags = ["-std=c11", "-D_GNU_SOURCE", f"-I{CSRC}", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    subprocess.run(["cc", *flags, NATIVE / "waiting.c", *sources, "-o", path], check=True)
    return path


class Rank:
    def __init__(self, path):
        self._library = ctypes.CDLL(path)
        self._library.wait_for.restype = ctypes.c_int64

    def wait(self, delay, yield_cost, peers_core=1, is_peer_asleep=False):
        times = map(ctypes.c_int64, (delay, yield_cost))
        return self._library.wait_for(*times, peers_core, is_peer_asleep)

    def __getattr__(self, counter):
        return ctypes.c_int64.in_dll(self._library, counter).value


@pytest.fixture
def rank(library, tmp_path):
    return Rank(shutil.copy(library, tmp_path))


@pytest.mark.parametrize("peer", [{}, {"peers_core": 0, "is_peer_asleep": True}])
def test_with_a_core_to_itself_a_short_wait_only_spins(rank, peer):
    rank.wait(100 * US, FREE, **peer)
    before = rank.yields
    assert before > 0
    assert max(rank.wait(3 * US, FREE, **peer) for _ in range(10)) < US
    assert (rank.yields, rank.sleeps) == (before, 0)


def test_it_hands_a_shared_core_over_at_once_until_the_peer_moves(rank):
    rank.wait(10 * US, 2 * US, peers_core=0)
    before = rank.yields
    rank.wait(US, 2 * US, peers_core=0)
    assert rank.yields == before + 1
    rank.wait(US, FREE)
    before = rank.yields
    rank.wait(US, FREE)
    assert rank.yields == before


def test_beside_a_busy_process_it_stops_yielding_and_later_starts_again(rank):
    lost = sum(rank.wait(200 * US, TIME_SLICE) for _ in range(10_000))
    assert lost < 0.02 * 10_000 * 200 * US
    assert rank.sleeps == 0
    rank.wait(2 * SECOND, FREE)
    before = rank.yields
    rank.wait(20 * US, FREE)
    assert rank.yields > before


def test_on_a_core_with_a_peer_and_a_busy_process_it_sleeps(rank):
    lost = sum(rank.wait(20 * US, TIME_SLICE, peers_core=0) for _ in range(10_000))
    assert rank.sleeps > 9900
    assert lost < 10_000 * 45 * US


def test_after_a_peer_has_computed_on_its_core_it_soon_yields_again(rank):
    for _ in range(50):
        rank.wait(50 * MS, 50 * MS, peers_core=0)
    before = rank.sleeps
    for _ in range(10_000):
        rank.wait(2 * US, 2 * US, peers_core=0)
    assert rank.sleeps - before < 1000


def test_one_costly_yield_is_soon_forgotten(rank):
    rank.wait(MS, FREE)
    rank.wait(10 * US, TIME_SLICE)
    before = rank.yields
    rank.wait(MS, FREE)
    assert rank.yields > before


@pytest.mark.parametrize("yield_cost", [FREE, TIME_SLICE])
def test_a_long_wait_sleeps(rank, yield_cost):
    for _ in range(5):
        rank.wait(200 * MS, yield_cost)
    assert rank.asleep > 0.98 * SECOND
