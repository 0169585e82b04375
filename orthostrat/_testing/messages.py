"""What passes between pytest, a fork server and the ranks of a test."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pytest


class Startup(NamedTuple):
    """How to start a pytest that collects one module just as the user's did."""

    command: list[str]
    """Runs `server.main` on the file that is named after it."""
    arguments: list[str]
    options: dict[str, Any]
    """These replace what the arguments say."""
    module: Path
    scratch: Path


class Request(NamedTuple):
    """One test to run."""

    test: str
    size: int
    may_die: frozenset[int]
    timeout: float
    share_gpu: bool
    tmp_path: Path | None
    folder: Path
    """Where ranks leave their records, output and stacks, which so survive a crash."""
    capture: bool

    def file(self, rank: int, kind: str) -> Path:
        """One of a rank's files."""
        return self.folder / f"{rank}.{kind}"


class Reply(NamedTuple):
    """How a test's processes ended."""

    codes: list[int]
    failures: list[int]
    """The ranks that did not pass, root cause first."""
    timed_out: list[int]
    """The ranks that were running at the deadline."""


class Phase(NamedTuple):
    """A rank's record of its setup, call or teardown."""

    report: dict[str, Any]
    lost_peer: bool


class Warned(NamedTuple):
    """A rank's record of a warning."""

    text: str
    category_module: str
    category: str
    filename: str
    line: int


class Finished(NamedTuple):
    """A rank's last record."""


class Exited(NamedTuple):
    """A rank called `pytest.exit`."""

    reason: str
    code: int | None


def read_records(path: Path) -> Iterator[object]:
    """A rank's records, as far as it got with them."""
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def name_in_module(item: pytest.Item) -> str:
    """Names a test. Unlike its node id, this does not depend on the command line."""
    chain = item.listchain()
    return "::".join(node.name for node in chain if not isinstance(node, _FILES_AND_FOLDERS))


_FILES_AND_FOLDERS = (pytest.Session, pytest.Directory, pytest.File)
