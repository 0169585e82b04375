"""`orthostrat bench`: what it reports, that its check can fail, and what it refuses."""

import contextlib
import errno
import functools
import json
import os
import statistics
import sys

import ml_dtypes
import numpy as np
import pytest
import standin
from support.backends import on_backends
from support.devices import needs_standin
from support.frameworks import needs_torch
from support.hosts import two_hosts
from support.mpis import OPENMPI, on_mpis
from support.paths import STORED
from support.processes import clean_environ, little_address_space, loopback_only, run_together

import orthostrat
from orthostrat import _cli, _core, _documents
from orthostrat._cli.bench import arguments, patterns, trial
from orthostrat._cli.bench.collectives import COLLECTIVES

# Never regenerate it: it stands for what users have stored. Two hosts of two ranks, under MPICH.
VERSION_1 = STORED / "bench-1.json"
BENCH = ["-m", "orthostrat", "bench", "--seconds", "0"]
BUS_FACTORS_OF_3 = {
    "all_reduce": 4 / 3,
    **dict.fromkeys(["broadcast", "reduce", "send_recv"], 1),
    **dict.fromkeys(["all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"], 2 / 3),
    "barrier": 0,
}


def read(path):
    with open(path, "rb") as file:
        return _documents.read_document(file, "bench", 1, 1 << 20)


def bench(line, *more):
    """In this process, which may be a rank."""
    try:
        return _cli.main(["bench", "--seconds", "0", *line.split(), *map(str, more)])
    except SystemExit as leaving:
        return leaving.code


def results_of(line, tmp_path, code=0):
    assert bench(line, "--json", tmp_path / "out.json") == code
    results = read(tmp_path / "out.json")["results"]
    orthostrat.get_group().barrier()
    return results


def python(*words, cwd, **variables):
    return run_together([[sys.executable, *words]], clean_environ() | variables, cwd)[0]


def all_right(finished, path):
    assert finished.returncode == 0, finished.stderr
    document = read(path)
    assert {result["wrong"] for result in document["results"]} - {None} == {0}
    return document


def replace_call(monkeypatch, name, bind):
    monkeypatch.setitem(COLLECTIVES, name, COLLECTIVES[name]._replace(bind=bind))


@pytest.fixture
def one_round(monkeypatch):
    monkeypatch.setattr(trial, "ROUNDS", 1)


@on_backends(3)
def test_every_collective_is_right_and_has_the_bandwidths_of_nccl_tests(backend, tmp_path):
    results = results_of(f"all --sizes 1,40000 --backend {backend.reported_name}", tmp_path)
    for name, factor in BUS_FACTORS_OF_3.items():
        own = [result for result in results if result["collective"] == name]
        sizes = [0] if name == "barrier" else [12, 39996] if factor == 2 / 3 else [4, 40000]
        assert [result["bytes"] for result in own] == sizes
        for result in own:
            assert result["seconds"] == statistics.median(result["rounds"])
            assert result["algorithm_bandwidth"] == result["bytes"] / result["seconds"]
            assert result["bus_bandwidth"] == pytest.approx(factor * result["algorithm_bandwidth"])
            assert result["wrong"] == (None if name == "barrier" else 0)
            assert result["backends"] == [backend.reported_name] * (name != "barrier")
            assert result["op"] == ("sum" if "reduce" in name else None)


@on_backends(3)
@pytest.mark.usefixtures("one_round")
def test_every_type_and_reduction(backend, tmp_path):
    every_op = ["int8", "bfloat16"]
    cases = [(dtype, op) for dtype in every_op for op in patterns.OPS]
    cases += [("bool", "max"), ("bool", "min"), ("complex64", "avg"), ("float16", "avg")]
    common = f"--sizes 4K --backend {backend.reported_name}"
    for dtype, op in cases:
        (result,) = results_of(f"reduce_scatter --dtype {dtype} --op {op} {common}", tmp_path)
        assert (result["dtype"], result["op"], result["wrong"]) == (dtype, op, 0)
    for dtype in patterns.DTYPES:
        (result,) = results_of(f"all_to_all --dtype {dtype} {common}", tmp_path)
        assert (result["dtype"], result["wrong"]) == (dtype, 0)


@pytest.mark.ranks(2)
def test_the_time_is_the_slowest_ranks_per_call(tmp_path, monkeypatch):
    rank, now = int(os.environ["RANK"]), [0.0]

    def call():
        now[0] += (1 + rank) / 1024

    replace_call(monkeypatch, "barrier", lambda *_: call)
    monkeypatch.setattr(trial, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    (result,) = results_of("barrier --seconds 5", tmp_path)
    assert (result["calls"], result["rounds"]) == (512, [2 / 1024] * 5)


@on_backends(2)
@pytest.mark.usefixtures("one_round")
def test_calls_that_stop_working_are_found_out(backend, tmp_path, monkeypatch, capsys):
    def only_once(bind, *operands):
        return functools.cache(bind(*operands))

    for name, collective in list(COLLECTIVES.items()):
        replace_call(monkeypatch, name, functools.partial(only_once, collective.bind))
    *results, barrier = results_of(
        f"all --sizes 4K --backend {backend.reported_name}", tmp_path, code=1
    )
    assert barrier["wrong"] is None
    assert {result["collective"]: result["wrong"] for result in results} == {
        **dict.fromkeys(["all_reduce", "all_gather", "all_to_all", "send_recv"], 2048),
        **dict.fromkeys(["broadcast", "reduce", "reduce_scatter", "gather", "scatter"], 1024),
    }
    complaint = "orthostrat bench: 9 of the results had wrong elements\n"
    assert capsys.readouterr().err == complaint * (orthostrat.get_rank() == 0)


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("one_round")
def test_data_of_the_call_before_is_found(tmp_path, monkeypatch):
    def one_call_late(group, out, tensor, op):
        slot = np.array(memoryview(tensor))

        def call():
            group.all_gather(out, slot)
            slot[:] = memoryview(tensor)

        return call

    replace_call(monkeypatch, "all_gather", one_call_late)
    (result,) = results_of("all_gather --sizes 4K", tmp_path, code=1)
    assert result["wrong"] == 2048


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("one_round")
@pytest.mark.parametrize(("op", "error"), [("sum", 0.5), ("avg", 0.5), ("avg", np.nan)])
def test_one_wrong_element_on_one_rank_is_found(op, error, tmp_path, monkeypatch):
    def call(group, out, tensor, op):
        group.all_reduce(tensor, op)
        if group.rank == 2:
            memoryview(tensor)[-1] += error

    replace_call(monkeypatch, "all_reduce", lambda *operands: lambda: call(*operands))
    results = results_of(f"--sizes 4,1M --op {op}", tmp_path, code=1)
    assert [result["wrong"] for result in results] == [1, 1]


@pytest.mark.ranks(4)
@pytest.mark.usefixtures("one_round")
def test_data_from_the_wrong_group_or_place_is_found(tmp_path, monkeypatch):
    def across(group, out, tensor, op):
        other = orthostrat.new_group([orthostrat.get_rank() % 2, orthostrat.get_rank() % 2 + 2])
        return lambda: other.all_reduce(tensor)

    def first_part_twice(group, out, tensor, op):
        part = memoryview(tensor)[: len(out)]
        return lambda: group.scatter(out, [part, part], 0)

    replace_call(monkeypatch, "all_reduce", across)
    replace_call(monkeypatch, "scatter", first_part_twice)
    line = "all_reduce scatter --layout dp=2,mp=2 --axis mp --sizes 4K"
    summed, scattered = results_of(line, tmp_path, code=1)
    assert summed["wrong"] > 0.9 * 4 * 1024
    assert scattered["wrong"] == 2 * 512


@pytest.mark.parametrize("name", ["int8", "bfloat16"])
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
def test_the_narrowest_types_stay_exact_among_many_members_and_miss_none(name, op):
    contents = patterns.Patterns(patterns.DTYPES[name], op, range(200))
    dtype = getattr(ml_dtypes, name, name)
    inputs = np.stack([np.frombuffer(contents.of_member(at).period, dtype) for at in range(200)])
    reduce = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[op].reduce
    right = np.frombuffer(contents.reduced().period, dtype).astype("float32")
    assert (reduce(inputs, dtype=dtype) == right).all()
    wide = inputs.astype("float32")
    assert (reduce(wide) == right).all()
    assert not any((reduce(np.delete(wide, lost, 0)) == right).all() for lost in range(200))


@pytest.mark.parametrize("members", [3, 7, 100])
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_an_average_may_be_rounded_at_every_step(name, members):
    dtype, kind = patterns.DTYPES[name], np.dtype(getattr(ml_dtypes, name, name))
    contents = patterns.Patterns(dtype, "avg", range(members))
    scale = np.array(1 / members, kind)
    scaled = [np.frombuffer(contents.of_member(at).period, kind) * scale for at in range(members)]
    tensor = _core._new_buffer(name, 2, patterns.PERIOD, False, 0)

    def wrong(terms):
        patterns.fill(tensor, patterns.Pattern(dtype, functools.reduce(np.add, terms).tobytes()))
        return patterns.count_wrong(tensor, 0, len(tensor), contents.reduced())

    assert wrong(scaled) == 0
    assert wrong(scaled[1:]) > 0


def test_the_command_starts_its_own_ranks_and_writes_the_fields_of_version_1(tmp_path):
    line = "-n 4 all_reduce barrier --layout nan=2,pp=1,true=-1 --sizes 8:20 --json out.json"
    finished = python(*BENCH, *line.split(), cwd=tmp_path)
    document, stored = all_right(finished, tmp_path / "out.json"), read(VERSION_1)
    assert document["layout"] == {"axes": [["nan", 2], ["pp", 1], ["true", 2]], "ranks": None}
    assert document["hosts"] == [os.uname().nodename] * 4
    assert {label: axis["groups"] for label, axis in document["axes"].items()} == {
        "nan": [[0, 2], [1, 3]],
        "true": [[0, 1], [2, 3]],
    }

    def kinds(fields):
        return {(key, type(value)) for key, value in fields.items()}

    assert kinds(stored) <= kinds(document)
    assert kinds(stored["axes"]["dp"]) <= kinds(document["axes"]["nan"])
    assert kinds(stored["results"][0]) <= kinds(document["results"][0])

    assert (
        "all_reduce float32 sum along nan: 2 groups of 2 ranks on 1 host, by shm" in finished.stdout
    )
    rows = [line.split() for line in finished.stdout.splitlines() if "%" in line]
    assert [row[0] for row in rows] == ["8", "16", "20", "0"] * 2
    for row, result in zip(rows, document["results"], strict=True):
        assert float(row[1]) == pytest.approx(result["seconds"] * 1e6, abs=0.006)


def test_the_ranks_need_no_numpy_and_ignore_the_working_directory(tmp_path):
    for folder, module in [("installed", "numpy"), ("work", "orthostrat")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{module}.py").write_text("raise ImportError")
    (script := tmp_path / "installed/command").write_text(
        "from orthostrat._cli import main; raise SystemExit(main())"
    )
    line = "bench -n 2 --dtype bfloat16 --sizes 8 --seconds 0 --json out.json"
    all_right(python(script, *line.split(), cwd=tmp_path / "work"), tmp_path / "work/out.json")


@needs_standin
def test_the_command_on_stand_in_gpus(tmp_path):
    line = "-n 2 --backend nccl --sizes 8 --json out.json"
    finished = python(*BENCH, *line.split(), cwd=tmp_path, **standin.environment())
    assert all_right(finished, tmp_path / "out.json")["results"][0]["backends"] == ["nccl"]


@on_mpis(slow=[OPENMPI])
def test_under_mpiexec(mpi, tmp_path):
    line = "all --backend mpi --dtype bfloat16 --op avg --sizes 8,64K --json"
    document = all_right(mpi.run(3, *BENCH, *line.split(), tmp_path / "j"), tmp_path / "j")
    assert {tuple(result["backends"]) for result in document["results"]} == {("mpi",), ()}


@pytest.mark.slow
@needs_torch
def test_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command = [*loopback_only(), *torchrun, *BENCH, "--sizes", "8", "--json", "out.json"]
    (finished,) = run_together([command], clean_environ(), tmp_path)
    assert len(all_right(finished, tmp_path / "out.json")["hosts"]) == 2


@on_mpis(slow=[OPENMPI])
def test_between_two_hosts(mpi, tmp_path):
    line = "--layout dp=2,mp=2 --axis dp --axis mp --axis mp+dp --sizes 8 --json"
    with two_hosts() as hosts:
        finished = hosts.mpiexec(mpi, 2, *BENCH, *line.split(), tmp_path / "j")
    document, stored = all_right(finished, tmp_path / "j"), read(VERSION_1)
    assert document["hosts"] == stored["hosts"] == ["alpha", "alpha", "beta", "beta"]
    assert document["axes"] == stored["axes"]
    assert [axis["hosts_per_group"] for axis in document["axes"].values()] == [2, 1, 2]
    assert document["axes"]["mp+dp"]["groups"] == [[0, 2, 1, 3]]
    assert [result["backends"] for result in document["results"][:2]] == [["mpi"], ["shm"]]


@pytest.mark.ranks(2)
def test_between_hosts_without_mpi_or_torch_only_a_barrier_works(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("ORTHOSTRAT_HOST_ID", f"host{os.environ['RANK']}")
    monkeypatch.setenv("ORTHOSTRAT_STORE", str(tmp_path / "store"))
    assert [result["collective"] for result in results_of("barrier", tmp_path)] == ["barrier"]
    assert bench("--sizes 8") == 1
    assert "CPU tensors need MPI" in capsys.readouterr().err
    orthostrat.get_group().barrier()


@pytest.mark.ranks(2)
def test_results_that_cannot_be_written_go_to_stdout(tmp_path, monkeypatch, capsys):
    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if os.environ["RANK"] == "0":
        (tmp_path / "out.json").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    assert bench("--sizes 8 --json", tmp_path / "out.json") == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    if orthostrat.get_rank() == 0:
        out, err = capsys.readouterr()
        assert "No space left on device" in err
        assert json.loads(out[out.index("{") :])["results"][0]["bytes"] == 8


@pytest.mark.ranks(2)
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / os.environ["RANK"])
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert bench("--sizes 8 --json", pipe) == 0
        assert (b'"orthostrat-bench"' in reader.read()) == (orthostrat.get_rank() == 0)
    assert pipe.is_fifo()


@pytest.mark.unsanitized("ASan's allocator dies under a limit on address space")
@pytest.mark.ranks(2)
def test_ranks_refuse_together_and_before_measuring(tmp_path, capsys):
    def refusal(line):
        assert bench(line) == 2
        out, err = capsys.readouterr()
        assert not out
        return orthostrat.get_group().all_gather_object(err)

    for line, text in {
        "--sizes 8:1000T": "--sizes: the tensors of 2 ranks take 2,048,000.0 GiB, but their host",
        "-n 3": "-n is 3, but a launcher has started 2 ranks",
        "--layout dp=3": "multiply to 3, but the number of ranks is 2",
        f"--json {tmp_path}": "is not a file's name",
        f"--json {tmp_path}/missing/out.json": "missing' is not a folder that can be written to",
    }.items():
        first, second = refusal(line)
        assert text in first
        assert not second
    with little_address_space() if orthostrat.get_rank() else contextlib.nullcontext():
        complaints = refusal("--sizes 128M")
    assert "rank 1 cannot allocate 0.1 GiB" in complaints[0]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("-n 1", "at least 2 ranks"),
        ("-n 0", "must be from 1 to 1024"),
        ("-n 2 allreduce", "'allreduce' is none of all_reduce, "),
        ("-n 2 --sizes 0", "'0' is not a number of bytes"),
        ("-n 2 --sizes 8:", "'' is not a number of bytes"),
        ("-n 2 --sizes 1.5M", "'1.5M' is not a number of bytes"),
        ("-n 2 --sizes 1M:1K", "ends before it begins"),
        ("-n 2 --sizes 99999999T", "more than any memory holds"),
        ("-n 2 --seconds nan", "must be from 0 to 3600"),
        ("-n 2 --layout dp", "'dp' is not a name and a degree"),
        ("-n 2 --layout 1=2", "'1' cannot name an axis"),
        ("-n 4 --layout dp=2,dp=2", "--layout: "),
        ("-n 4 --layout dp=3", "multiply to 3, but the number of ranks is 4"),
        ("-n 2 --axis 0", "there is no axis '0'; the axes are ('world',)"),
        ("-n 2 --axis world+world", "axis 'world' is repeated"),
        ("-n 2 --layout dp=2,pp=1 --axis pp", "'pp' has degree 1"),
        ("-n 2 --dtype float", "invalid choice: 'float'"),
        ("-n 2 reduce --dtype bool", "reduce: bool cannot be reduced with sum; it has only max"),
        ("-n 2 --json .", "--json: '.' is not a file's name"),
        ("-n 2 --backend mpi", "mpiexec -n 2 orthostrat bench"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(line, text, monkeypatch, capsys):
    monkeypatch.setattr("orthostrat._cli.run.launch", lambda *_: pytest.fail("ranks were started"))
    assert bench(line) == 2
    assert text in capsys.readouterr().err


def without_a_reader(*words, cwd):
    script = 'set -o pipefail; "$@" | true'
    command = ["bash", "-c", script, "bash", sys.executable, *BENCH, "-n", "2", *words]
    return run_together([command], clean_environ(), cwd)[0]


def test_the_ranks_stop_quietly_when_the_reader_leaves(tmp_path):
    # Measuring them all would outlast the deadline many times.
    sizes = ",".join(str(4 * count) for count in range(1, 4000))
    finished = without_a_reader("--seconds", "0.2", "--sizes", sizes, cwd=tmp_path)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_the_json_is_whole_though_the_reader_leaves(tmp_path):
    finished = without_a_reader("--sizes", "8:4K", "--json", "out.json", cwd=tmp_path)
    results = all_right(finished, tmp_path / "out.json")["results"]
    assert [result["bytes"] for result in results] == [8 << step for step in range(10)]
    assert finished.stderr == ""


def test_without_a_launcher_or_n_the_command_says_how_to_start_ranks(tmp_path):
    finished = python(*BENCH, cwd=tmp_path)
    assert finished.returncode == 2
    assert "give -n, or start it with a launcher" in finished.stderr


def test_sizes_and_ranges_are_parsed_and_sorted():
    assert arguments.sizes("1MiB,8B,3k:13K,8") == [8, 3072, 6144, 12288, 13312, 1 << 20]
