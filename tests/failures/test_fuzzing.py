"""Our parsers on mutated input: each gives a result or its own error, and nothing else.

OOB messages are fuzzed in tests/native.
"""

import contextlib
import copy
import io
import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support.paths import STORED

import orthostrat
from orthostrat import BackendError, CheckpointError, StrategyError, _cli, nccl
from orthostrat._checkpoint import index
from orthostrat._context.files import read_groups, read_strategy
from orthostrat._job import discovery, launchers

# For a longer run: EFFORT=100 make test TESTS=tests/failures/test_fuzzing.py
TRIALS = 400 * int(os.environ.get("EFFORT", 1))
NUMBERS = [0, 1, 2, 3, -1, 7, 2**31 - 1, 2**31, 2**63 - 1, 2**64, -(2**63), 10**400]
ODD = [*NUMBERS, None, True, 1.5, float("nan"), "", "dp", "\0\ud800", "../x", [], {}, [[]], [None]]


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutate_values(rng, document):
    document = copy.deepcopy(document)
    for _ in range(rng.randint(1, 2)):
        (owner, key), (other, its_key) = rng.choices(list(places(document)), k=2)
        choices = NUMBERS if type(owner[key]) is int and rng.random() < 0.7 else ODD
        owner[key] = copy.deepcopy(rng.choice([other[its_key], *rng.choices(choices, k=3)]))
        if rng.random() < 0.15:
            del owner[key]
    return document


def mutate_bytes(rng, content):
    at = rng.randrange(len(content))
    inserted = rng.choice([b"", rng.randbytes(1), b"9", b"-", b"[" * 2000, content[: at % 50]])
    return content[:at] + inserted + content[at + rng.choice([0, 1, 1, 8, len(content)]) :]


def mutate(rng, content):
    if rng.random() < 0.3:
        return mutate_bytes(rng, content)
    return json.dumps(mutate_values(rng, json.loads(content))).encode()


def fuzz(attempt, errors):
    """Both outcomes must occur, or the input never got past the first check."""
    refused = 0
    for seed in range(TRIALS):
        try:
            attempt(random.Random(seed))
        except errors:
            refused += 1
    assert 0 < refused < TRIALS


@pytest.mark.parametrize(("name", "read"), [("strategy", read_strategy), ("groups", read_groups)])
def test_strategy_and_group_files(tmp_path, name, read):
    def attempt(rng):
        (path := tmp_path / name).write_bytes(mutate(rng, (STORED / f"{name}-1.json").read_bytes()))
        read(str(path))

    fuzz(attempt, StrategyError)


@pytest.mark.ranks(1, timeout=TRIALS)
def test_checkpoints(tmp_path):
    source = STORED / "checkpoint-1"
    folder = Path(shutil.copytree(source, tmp_path / "copy"))
    document = json.loads((source / "orthostrat.index.json").read_text())
    wanted = {
        name: np.zeros(each["shape"], each["dtype"])
        for name, each in document["tensors"].items()
        if each["dtype"] in np.sctypeDict
    }

    def load():
        tensors = copy.deepcopy(wanted)
        entries = {name: (each, [None] * each.ndim) for name, each in tensors.items()}
        orthostrat.load_sharded(folder, entries, orthostrat.Layout({"dp": 1}))
        return {name: tensor.tobytes() for name, tensor in tensors.items()}

    def with_a_mutated_index(rng):
        mutated = mutate_values(rng, document)
        # Otherwise nothing would get past the checksum.
        with contextlib.suppress(ValueError):
            mutated["sha256"] = index._digest(mutated)
        (folder / "orthostrat.index.json").write_text(json.dumps(mutated))
        load()

    def with_a_mutated_file(rng):
        shutil.copytree(source, folder, dirs_exist_ok=True)
        path = rng.choice(sorted(folder.iterdir()))
        path.write_bytes(mutate_bytes(rng, path.read_bytes()))
        assert load() == due

    due = load()
    fuzz(with_a_mutated_index, CheckpointError)
    fuzz(with_a_mutated_file, CheckpointError)


@pytest.mark.parametrize("stored", ["records-1", "records-1-lines"])
def test_flight_records(tmp_path, stored):
    files = {path.name: path.read_bytes() for path in sorted((STORED / stored).iterdir())}

    def attempt(rng):
        is_hang = rng.random() < 0.5
        for name, content in files.items():
            if is_hang:
                content = content.replace(b'"failure"', b'"later"')
                content = content.replace(b'"ended"', b'"ends"', 1)
            lines = content.splitlines()
            for at in rng.sample(range(len(lines) - 1), rng.randint(0, 2)):
                lines[at] = mutate(rng, lines[at])
            (tmp_path / name).write_bytes(b"\n".join(lines))
        with contextlib.redirect_stdout(io.StringIO()) as text:
            assert _cli.main(["explain", str(tmp_path), "--trace", str(tmp_path / "trace")]) == 0
        assert text.getvalue().replace("\n", "").isprintable()
        assert json.loads((tmp_path / "trace").read_text())["traceEvents"]
        if "Truncated" in text.getvalue():
            raise EOFError

    fuzz(attempt, EOFError)


def test_launchers_variables(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # Some launchers leave the size to MPI.
    names = [
        [*each[:2], *each.local_rank, each.local_size, *each.identity]
        for each in launchers.LAUNCHERS
    ]
    texts = [*map(str, NUMBERS), "", " 1", "1.0", "٢", "\udcff", "9" * 5000]

    def attempt(rng):
        chosen = [name for group in rng.sample(names, 2) for name in group if rng.random() < 0.9]
        place = discovery.discover(
            {name: rng.choice(texts[: rng.choice([4, 99])]) for name in chosen}
        )
        assert 0 <= place.rank < place.world_size

    fuzz(attempt, BackendError)


def test_unique_ids():
    def attempt(rng):
        text = mutate_bytes(rng, rng.randbytes(128).hex().encode())
        assert nccl.parse_unique_id(text).hex() == text.decode().strip().lower()

    fuzz(attempt, ValueError)


@pytest.mark.ranks(1)
def test_array_interfaces():
    """Whatever is accepted has been copied whole, and is no larger than the memory given."""
    world = orthostrat.get_group()

    class Described:
        def __init__(self, array, changes):
            self.__array_interface__ = array.__array_interface__ | changes

    def attempt(rng):
        typestr = (
            rng.choice("<>|=x") + rng.choice("biufcmMSUVO?") + rng.choice([*"012348", "16", ""])
        )
        changes = {"typestr": typestr + rng.choice(["", "", "[s]", "\0"]), "shape": (4,)}
        if rng.random() < 0.5:
            odd = [value for value in ODD if type(value) is not int or not 4 < value < 2**63 - 1]
            changes[rng.choice(["shape", "strides"])] = rng.choice(
                [rng.choice(odd), (rng.choice(odd),)]
            )
        source, out = np.ones(512, "uint8"), np.zeros(512, "uint8")
        world.all_gather(Described(out, changes), Described(source, changes))
        copied = np.count_nonzero(out)
        assert copied <= 256
        assert out[:copied].all()

    fuzz(attempt, (TypeError, ValueError))
