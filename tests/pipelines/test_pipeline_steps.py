"""`PPGroup.run`: one process's gradients on every backend, refusals, and failures."""

import itertools
import os
import signal
import weakref

import numpy as np
import pytest
import standin
from support.backends import Host, on_backends
from support.checking import check_numpy
from support.devices import OLDEST_AND_NEWEST, on_standin
from support.jobs import build_strategy, die, fails, sync_ranks, wait_for_ranks
from support.mpis import on_mpis_with
from support.on_mpi import assert_passes

import orthostrat
from orthostrat import (
    BackendError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    PPGroup,
    Schedule,
)

KINDS = ("1f1b", "gpipe")
SAMPLE = [("1f1b", 5, 1), ("1f1b", 7, 2), ("1f1b", 1, 3), ("gpipe", 4, 2)]
LARGE = 1 << 20  # float64: more than NCCL or a ring in shared memory buffers


def pipeline():
    return build_strategy(pp=orthostrat.get_world_size()).strategy_group("pp")


class Model:
    """Pieces of differing widths. The rows, and what goes beside them, vary by micro-batch."""

    def __init__(self, pieces, backend):
        rng, self.backend, self.pieces = np.random.default_rng(pieces), backend, pieces
        self.weights = [rng.normal(size=(2 + i % 3, 2 + (i + 1) % 3)) for i in range(pieces)]
        self.gradients = [np.zeros_like(weight) for weight in self.weights]
        self.saved = {}

    def pack(self, array, micro_batch):
        tensor = self.backend.tensor(array)
        label = self.backend.tensor(np.array(micro_batch, "int16"))
        return [tensor, (tensor,), (label, None, tensor)][micro_batch % 3]

    def unpack(self, value, micro_batch):
        if micro_batch % 3 == 2:
            label, nothing, _ = value
            assert (self.backend.numpy(label).item(), nothing) == (micro_batch, None)
        assert isinstance(value, tuple) == bool(micro_batch % 3)
        return self.backend.numpy(value[-1] if micro_batch % 3 else value)

    def forward(self, x, micro_batch, piece):
        assert (x is None) == (piece == 0)
        data = np.random.default_rng(micro_batch).normal(size=((3 + 2 * micro_batch) % 7, 2))
        x = data if x is None else self.unpack(x, micro_batch)
        y = np.tanh(x @ self.weights[piece])
        self.saved[micro_batch, piece] = x, y
        return None if piece == self.pieces - 1 else self.pack(y, micro_batch)

    def backward(self, dy, micro_batch, piece):
        assert (dy is None) == (piece == self.pieces - 1)
        x, y = self.saved.pop((micro_batch, piece))
        dz = (y if dy is None else self.unpack(dy, micro_batch)) * (1 - y**2)
        self.gradients[piece] += x.T @ dz
        return self.pack(dz @ self.weights[piece].T, micro_batch) if piece else None


def gradients_of_one_process(pieces, micro_batches):
    model = Model(pieces, Host())
    for micro_batch in range(micro_batches):
        value = None
        for piece in range(pieces):
            value = model.forward(value, micro_batch, piece)
        for piece in reversed(range(pieces)):
            value = model.backward(value, micro_batch, piece)
    return model.gradients


def maker(backend):
    return lambda shape, dtype: backend.tensor(np.full(shape, 99, dtype))


def check_step(pp, backend, kind, micro_batches, chunks):
    stages, calls = pp.world_size, []
    model = Model(stages * chunks, backend)

    def on_chunk(method):
        def call(value, micro_batch, chunk):
            calls.append((method.__name__, micro_batch, chunk))
            return method(value, micro_batch, chunk * stages + pp.stage)

        return call

    passes = on_chunk(model.forward), on_chunk(model.backward)
    result = pp.run(*passes, micro_batches, empty=maker(backend), chunks=chunks, schedule=kind)
    assert result is None
    assert calls == Schedule(kind, stages, micro_batches, chunks=chunks).steps(pp.stage)
    expected = gradients_of_one_process(stages * chunks, micro_batches)
    for piece in range(pp.stage, stages * chunks, stages):
        assert expected[piece].any()
        np.testing.assert_array_equal(model.gradients[piece], expected[piece])


def check_a_sample(pp, backend):
    for case in SAMPLE:
        check_step(pp, backend, *case)


def pass_on(value, *_):
    return value


def run_simply(pp, backend, forward=None, backward=pass_on, micro_batches=4, **options):
    """Every piece sends one tensor forward, and no gradient."""
    tensor = backend.tensor(np.ones(3))
    options = {"empty": maker(backend)} | options
    pp.run(forward or (lambda *_: tensor), backward, micro_batches, **options)


@on_backends(1, 2, 3, 4, only=["shm"], slow=["shm-2", "shm-4"])
def test_every_small_schedule_gives_the_gradients_of_one_process(backend):
    pp = pipeline()
    for case in itertools.product(KINDS, range(1, 10), range(1, 4)):
        check_step(pp, backend, *case)


@on_backends(
    1,
    2,
    3,
    only=["standin", "nccl"],
    versions=OLDEST_AND_NEWEST,
    slow=["standin2.14.3-1", "standin2.14.3-2", "standin2.14.3-3", "standin-1", "standin-2"],
)
def test_a_sample_of_schedules_on_nccl(backend):
    pp = pipeline()
    for case, flavour in zip(SAMPLE, itertools.cycle(backend.flavours)):
        backend.flavour = flavour
        check_step(pp, backend, *case)


@pytest.mark.slow
@on_standin(4)
def test_a_sample_with_every_call_compared_before_its_launch(backend):
    orthostrat.init(check=True)
    check_a_sample(pipeline(), backend)


@on_backends(2, 3, slow=["shm-3", "standin-2", "standin-3"])
def test_a_pass_may_reuse_its_output_though_a_transfer_is_too_large_to_buffer(backend):
    pp = pipeline()
    for kind, chunks in [("1f1b", 1), ("1f1b", 2), ("gpipe", 2)]:

        def count_pieces(first, step):
            output = backend.tensor(np.zeros(LARGE))

            def call(value, micro_batch, chunk):
                number = 100 * micro_batch + step * (chunk * pp.world_size + pp.stage - first)
                assert value is None or (backend.numpy(value) == number - 1).all()
                (output.fill if hasattr(output, "fill") else output.fill_)(number)
                return output

            return call

        passes = count_pieces(0, 1), count_pieces(pp.world_size * chunks, -1)
        pp.run(*passes, 4, empty=maker(backend), chunks=chunks, schedule=kind)


@on_standin(2)
def test_a_step_does_not_wait_for_the_device(backend):
    pp, received = pipeline(), []

    def forward(x, micro_batch, chunk):
        received.append(x)
        return x or outputs[micro_batch]

    def empty(shape, dtype):
        return standin.empty(shape, dtype, backend.device)

    outputs = [backend.tensor(np.full(4 + i, i, "int32")) for i in range(3)]
    pp.run(forward, lambda *_: outputs[0], 3, empty=empty, chunks=2)
    standin.synchronize(backend.device)
    received.clear()
    with standin.current_stream(backend.device).held():
        pp.run(forward, lambda *_: outputs[0], 3, empty=empty, chunks=2)
    values = {tuple(x.numpy()) for x in received if x}
    assert values == {(i,) * (4 + i) for i in range(3)}


@on_standin(3)
def test_without_a_cpu_backend_between_hosts_shapes_travel_on_the_device(
    backend, simulate_hosts, monkeypatch
):
    monkeypatch.setattr("orthostrat._job.gloo.use_store", lambda _: "install torch")
    rank = simulate_hosts("aab")
    pp, sizes = pipeline(), []
    check_step(pp, backend, "1f1b", 4, 2)
    run_simply(pp, backend, empty=lambda *args: sizes.append(args[0]) or maker(backend)(*args))
    assert sizes.count((4096,)) == [0, 8, 8][rank]
    orthostrat.verify()
    with pytest.raises((BackendError, PeerLostError), match="install torch"):
        run_simply(pp, Host())


@pytest.mark.slow
@on_backends(3, only=["shm", "standin"])
def test_shapes_travel_on_gloo(backend, simulate_hosts, monkeypatch):
    pytest.importorskip("torch", reason="torch is not installed")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    simulate_hosts("aab")
    pp, sizes = pipeline(), []
    check_a_sample(pp, backend)
    run_simply(pp, backend, empty=lambda *args: sizes.append(args[0]) or maker(backend)(*args))
    assert set(sizes) <= {(3,)}
    check_an_exception(pp, backend, 0, "backward", 3, "1f1b", 2)


def steps_and_an_exception(backend):
    check_a_sample(pp := pipeline(), backend)
    check_an_exception(pp, backend, 1, "forward", 2, "1f1b", 2)


@pytest.mark.slow
@on_mpis_with("ranks", [3], quick={})
def test_shapes_travel_on_mpi(mpi, ranks, tmp_path):
    assert_passes(mpi, ranks, [steps_and_an_exception], tmp_path)


@pytest.mark.ranks(4)
def test_stages_follow_their_row_and_pipelines_run_side_by_side(world):
    check_a_sample(PPGroup([[2, 0, 3, 1]]), Host())
    pp = PPGroup([[3, 0], [1, 2]])
    check_step(pp, Host(), "1f1b", 3 if world.rank in (0, 3) else 6, 2)


@pytest.mark.ranks(3)
def test_without_backward_passes_nothing_is_kept(world):
    pp, alive, calls = pipeline(), weakref.WeakValueDictionary(), []

    def forward(x, micro_batch, chunk):
        assert len(alive) <= 2
        calls.append(("forward", micro_batch, chunk))
        y = np.full(2, micro_batch) if x is None else x + 1
        assert y[0] == micro_batch + 3 * chunk + pp.stage
        return y

    def empty(shape, dtype):
        alive[len(calls)] = made = np.empty(shape, dtype)
        return made

    pp.run(forward, None, 20, empty=empty, chunks=2)
    steps = Schedule("1f1b", 3, 20, chunks=2).steps(pp.stage)
    assert calls == [step for step in steps if step[0] == "forward"]
    assert not alive


@pytest.mark.ranks(2)
def test_any_type_and_shape_arrives_as_it_was_sent(world):
    names = ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "float8_e5m2", "complex128"]
    shapes = [(), (0,), (2, 0, 3), (1,) * 32, (5, 3)]
    arrays = [np.ones(shape, name) for name in names for shape in shapes]
    values = [tuple(arrays), (), None, (None,) * 510, b"text"]

    def describe(value):
        if isinstance(value, tuple):
            return list(map(describe, value))
        array = np.frombuffer(value, "uint8") if isinstance(value, bytes) else value
        return None if value is None else (array.dtype, array.shape, array.tobytes())

    def forward(x, micro_batch, _):
        assert world.rank == 0 or describe(x) == describe(values[micro_batch])
        return values[micro_batch]

    pipeline().run(forward, None, len(values), empty=np.zeros)


@pytest.mark.ranks(4)
def test_stages_that_disagree_are_refused_by_name_before_any_pass(world):
    pp = pipeline()
    for odd, text in [
        ({"micro_batches": 5}, "number of micro-batches: stages 0 to 1 have 4; stage 2 has 5; "),
        ({"schedule": "gpipe"}, "schedule: stages 0 to 1 have '1f1b'; stage 2 has 'gpipe'; stage"),
        ({"chunks": 2}, "number of chunks: stages 0 to 1 have 1; stage 2 has 2; stage 3 has 1$"),
        ({"backward": None}, "backward passes: stages 0 to 1 have them; stage 2 has none"),
    ]:
        options = odd if pp.stage == 2 else {}
        fails(MismatchError, text, [2], run_simply, pp, Host(), pytest.fail, **options)
    for odd, error, text in [
        ({"micro_batches": 0}, ValueError, "micro_batches must be from 1"),
        ({"schedule": "1F1B"}, ValueError, "the schedule must be '1f1b'"),
        ({"empty": None}, TypeError, "empty must be a function, not NoneType"),
        ({"backward": 3}, TypeError, "backward must be a function, not int"),
        ({"chunk": 3}, TypeError, "run.*chunk"),
    ]:
        if pp.stage == 1:
            with pytest.raises(error, match=text):
                run_simply(pp, Host(), pytest.fail, **odd)
        else:
            text = rf"stage 1 \(rank 1\) refused the step: {error.__name__}: {text}"
            fails(MismatchError, text, [1], run_simply, pp, Host(), pytest.fail)
    check_step(pp, Host(), "1f1b", 4, 1)


def expect_end(pp, stage, error, text, step, place=""):
    """`step` raises `error` on that stage, and the other stages name it."""
    if pp.stage == stage:
        with pytest.raises(error, match=text):
            step()
    else:
        start = rf"rank {pp.stage}: stage {stage} \(rank {stage}\) ended the step{place}"
        caught = fails(PeerLostError, f"{start}: {error.__name__}: {text}", [stage], step)
        assert str(caught).count("group ") == 1
        assert "\n" not in str(caught)


def check_an_exception(pp, backend, stage, direction, micro_batch, kind, chunks):
    tensor = backend.tensor(np.ones(3))

    def raising(name):
        def call(_, *place):
            if (pp.stage, name, *place) == (stage, direction, micro_batch, 0):
                raise ZeroDivisionError("100% planted\nsecond line")
            return tensor

        return call

    def step():
        passes = raising("forward"), raising("backward")
        run_simply(pp, backend, *passes, chunks=chunks, schedule=kind)

    place = f" in the {direction} pass of micro-batch {micro_batch}" + ", chunk 0" * (chunks > 1)
    expect_end(pp, stage, ZeroDivisionError, "100% planted", step, place)
    with pytest.raises(PeerLostError, match=f"stage {stage} .* ended the step"):
        step()
    sync_ranks()


@pytest.mark.ranks(4)
def test_an_exception_in_any_pass_ends_the_step_on_every_stage(world, capfd):
    for stage, direction, micro_batch, (kind, chunks) in itertools.product(
        range(4), ("forward", "backward"), (0, 3), [("1f1b", 1), ("1f1b", 2), ("gpipe", 1)]
    ):
        check_an_exception(pipeline(), Host(), stage, direction, micro_batch, kind, chunks)
    orthostrat.verify()
    check_step(pipeline(), Host(), "1f1b", 4, 2)
    assert capfd.readouterr().err == ""


@on_backends(3, only=["standin", "nccl"])
def test_an_exception_ends_the_step_on_nccl(backend):
    for case in [(1, "forward", 2, "1f1b", 2), (0, "backward", 3, "1f1b", 1)]:
        check_an_exception(pipeline(), backend, *case)
    check_step(pipeline(), backend, "1f1b", 4, 2)


@pytest.mark.slow
@on_standin(4)
@pytest.mark.parametrize("hosts", [None, "aabc"])
def test_an_exception_in_any_pass_is_named_on_nccl(backend, hosts, simulate_hosts, monkeypatch):
    if hosts:
        monkeypatch.setattr("orthostrat._job.gloo.use_store", lambda _: "install torch")
        simulate_hosts(hosts)
    for stage, place in itertools.product(
        range(4), [("forward", 0), ("forward", 3), ("backward", 1)]
    ):
        check_an_exception(pipeline(), backend, stage, *place, "1f1b", 2)
    check_step(pipeline(), backend, "1f1b", 4, 2)


@pytest.mark.ranks(3)
def test_a_bad_output_or_a_bad_empty_is_named_on_every_stage(world):
    for output, error, text in [
        (np.ones((4, 4)).T, ValueError, r"forward returned .* \(4, 4\) and is not C-contiguous"),
        (np.ones(2, "datetime64[s]"), ValueError, r"forward returned .* type 'datetime64"),
        ((np.ones(1),) * 256, ValueError, "forward returned .* dimensions may number 510"),
        ([np.ones(1)], TypeError, "forward must return a tensor, .* but it is a list"),
        (((np.ones(1),),), TypeError, "forward must return .* flat tuple of those, but it is a t"),
    ]:
        pp = pipeline()

        def step(pp=pp, output=output):
            run_simply(pp, Host(), (lambda *_: output) if pp.stage == 1 else None)

        expect_end(pp, 1, error, text, step, " in the forward pass of micro-batch 0")
        sync_ranks()
    for empty, text in [
        (lambda shape, _: np.empty(shape, "float32"), r"empty made float32 of shape \(3,\) on"),
        (lambda _, dtype: np.empty(4, dtype), r"empty .* sends float64 of shape \(3,\) from"),
    ]:
        pp = pipeline()

        def step(pp=pp, empty=empty):
            run_simply(pp, Host(), empty=empty if pp.stage == 2 else np.empty)

        expect_end(pp, 2, ValueError, text, step)
        sync_ranks()


@on_standin(2)
def test_a_cpu_tensor_does_not_wait_for_a_cuda_tensor(backend):
    pp, text = pipeline(), "empty made .* on the CPU, but the neighbour sends .* from a GPU"
    expect_end(pp, 1, ValueError, text, lambda: run_simply(pp, backend, empty=np.empty))


@pytest.mark.ranks(2)
def test_a_stray_message_is_not_read_as_a_header(world):
    pp = pipeline()

    def forward(*_):
        pp.send_forward(bytes(4096))

    text = "run received a message that is not the neighbouring stage's next output"
    expect_end(pp, 1, BackendError, text, lambda: run_simply(pp, Host(), forward))


@pytest.mark.ranks(3)
def test_ctrl_c_in_a_wait_ends_the_step_on_every_stage(world, tmp_path):
    pp, pids = pipeline(), world.all_gather_object(os.getpid())

    def forward(*_):
        if pp.stage == 0:
            os.kill(pids[2], signal.SIGINT)
            wait_for_ranks(tmp_path, [2])

    with pytest.raises(KeyboardInterrupt if pp.stage == 2 else PeerLostError) as caught:
        run_simply(pp, Host(), forward, micro_batches=1)
    (tmp_path / f"done{pp.stage}").touch()
    assert pp.stage == 2 or caught.value.culprits == [2]


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_a_stage_that_hangs_is_named_on_every_stage(tmp_path):
    orthostrat.init(timeout=5)
    orthostrat.new_group(range(4), timeout=60).barrier()
    pp = pipeline()
    forward = (lambda *_: wait_for_ranks(tmp_path, [0, 2, 3])) if pp.stage == 1 else None
    fails(CollectiveTimeoutError, "rank 1", [1], run_simply, pp, Host(), forward)
    (tmp_path / f"done{pp.stage}").touch()


@pytest.mark.ranks(4, may_die=[3])
def test_a_death_is_named_on_every_stage(world):
    pp = pipeline()
    run_simply(pp, Host())
    world.barrier()
    forward = (lambda *_: die()) if pp.is_last_stage else None
    fails(PeerLostError, "rank 3 died", [3], run_simply, pp, Host(), forward)


@pytest.mark.slow
def test_orthostrat_check_finds_no_fault_by_the_rules_of_gpus(tmp_path):
    body = """
        pp, output = orthostrat.PPGroup([range(size)]), lambda *_: (x, x)
        for kind in "1f1b", "gpipe":
            for count, chunks in (1, 1), (6, 1), (2, 3), (5, 2), (8, 2):
                pp.run(output, output, count, empty=np.empty, chunks=chunks, schedule=kind)
    """
    check_numpy(tmp_path, body, 4).assert_clean()
