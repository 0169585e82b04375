"""Bad calls are refused with the values involved, send nothing and leave the group usable."""

import re

import numpy as np
import pytest
from support.backends import on_backends

import orthostrat


def refusals(group, backend):
    """Calls on a group of 3, at position 1, each with its exception and what that must say."""

    def t(*shape, dtype="float32"):
        return backend.tensor(np.ones(shape, dtype))

    g, six, two = group, t(6), t(2)
    out_of_range = "is {}, but it is a position in the group, from 0 to 2"
    values = {
        "tensor, of shape (3,), is not C-contiguous": lambda: g.all_reduce(six[::2]),
        "out[2], of shape (2,), is not C-": lambda: g.all_gather([t(2), t(2), six[::3]], two),
        "out is float64, but tensor is float32": lambda: g.all_reduce(two, out=t(2, dtype="d")),
        "out has 6 elements, but tensor has 2": lambda: g.all_reduce(two, out=six),
        "out has 5 elements, but needs 6 (3 members x 2)": lambda: g.all_gather(t(5), two),
        "tensor has 7 elements, but needs 6": lambda: g.reduce_scatter(two, t(7)),
        "out has 2 elements, but needs 18": lambda: g.gather(two, six, 1),
        "tensor has 2 elements, but needs 18": lambda: g.scatter(six, two, 1),
        "(2, 6) and tensor has shape (2, 2), but": lambda: g.all_gather(t(2, 6), t(2, 2)),
        "(3, 4) and tensor has shape (6, 2), but": lambda: g.all_to_all(t(3, 4), t(6, 2)),
        "(2, 3), whose rows do not make 3 equal": lambda: g.all_to_all(six, t(2, 3)),
        "out has 1 elements, but this rank's part of tensor has 2": lambda: g.all_to_all(t(3), six),
        "out has 2 entries, but the group has 3": lambda: g.all_gather([t(2), t(2)], two),
        "tensor has 0 entries": lambda: g.reduce_scatter(two, []),
        "part of out has 3 elements, but tensor has 2": lambda: g.gather([six, t(3), t(1)], two, 1),
        "counts has 2 entries": lambda: g.all_gather(six, two, counts=[4, 2]),
        "counts[2] is -1": lambda: g.all_gather(six, two, counts=[5, 2, -1]),
        "counts[1] is 3 rows, but this rank's": lambda: g.all_gather(six, two, counts=[1, 3, 2]),
        "6 elements, but counts need 7": lambda: g.reduce_scatter(two, six, counts=[2, 2, 3]),
        "add up to more than": lambda: g.all_gather(t(2, 4), t(1, 4), counts=[2**62, 1, 1]),
        "counts[0] is 1 rows, but out[0] has shape (2,)": lambda: g.all_gather(
            [t(2), t(2), t(2)], two, counts=[1, 2, 2]
        ),
        "both counts and out_counts": lambda: g.all_to_all(t(6), six, counts=[2, 2, 2]),
        "overlaps another tensor by 8 bytes": lambda: g.all_reduce(six[:3], out=six[1:4]),
        "overlaps another tensor by 4 bytes": lambda: g.all_gather([six[:2], t(2), six[1:3]], two),
        "in place, the input must be exactly": lambda: g.all_gather(six, six[:2]),
        "this rank's part of the larger buffer": lambda: g.reduce_scatter(six[4:], six),
        "overlaps another tensor by 24 bytes": lambda: g.all_to_all(six, six),
        "root " + out_of_range.format(3): lambda: g.broadcast(two, 3),
        "root " + out_of_range.format(-1): lambda: g.reduce(two, -1),
        "root " + out_of_range.format(2**32): lambda: g.gather(six, two, 2**32),
        "root " + out_of_range.format(4): lambda: g.broadcast_object(None, 4),
        "peer " + out_of_range.format(3): lambda: g.send(two, 3),
        "peer " + out_of_range.format(-2): lambda: g.recv(two, -2),
        "only in a group of 2, not of 3": lambda: g.send(two),
        "6 elements, which do not make 4 equal slices": lambda: g.send_partial(six, 0, 4, 0),
        "num is 0 and id is 0": lambda: g.recv_partial(six, 0, 0, 0),
        "num is 3 and id is 3": lambda: g.all_gather_partial(t(6), six, 3, 3),
        "not 'median'": lambda: g.all_reduce(two, "median"),
        "not 4; frameworks number": lambda: g.all_reduce(two, 4),
        "not None": lambda: g.all_reduce(two, None),
        "int16 cannot be reduced with max": lambda: g.all_reduce(t(2, dtype="h"), "max"),
        "bool cannot be reduced with sum; it has only max, min, band, bor and bxor": lambda: (
            g.reduce(t(2, dtype="?"), 0)
        ),
        "complex64 cannot be reduced with prod": lambda: g.all_reduce(t(2, dtype="F"), "prod"),
        "is read-only": lambda: g.recv(b"ab", 0),
    }
    if backend.on_device:
        values["out is on the host, but"] = lambda: g.all_reduce(two, out=np.ones(2, "f"))
    else:
        values["stream is for CUDA tensors"] = lambda: g.all_reduce(two, stream=0)
        values["peer 1 is this rank, so the call would wait"] = lambda: g.recv(two, 1)
    types = {
        "tensor cannot be used: it is a list, not a tensor": lambda: g.all_reduce([1.0]),
        "out cannot be used: it is a NoneType": lambda: g.gather(None, two, 1),
        "out[1] cannot be used: it is a str": lambda: g.all_gather([t(2), "ab", t(2)], two),
        "root must be an integer, not float": lambda: g.broadcast(two, 1.0),
        "peer must be an integer, not bool": lambda: g.send(two, True),
        "counts must be a sequence of integers, not int": lambda: g.all_gather(six, two, counts=2),
        "a count must be an integer, not float": lambda: g.all_gather(six, two, counts=[2.0] * 3),
        "both num and id": lambda: g.send_partial(six, 0, 3),
    }
    return [
        *((ValueError, *case) for case in values.items()),
        *((TypeError, *case) for case in types.items()),
    ]


@on_backends(3)
def test_a_refused_call_sends_nothing(backend):
    group = orthostrat.get_group()
    # Before and after connecting. Had anything been sent, the calls that follow would match it.
    for _ in range(2):
        for error, text, call in refusals(group, backend) if group.rank == 1 else []:
            place = r"^\w+ on group 'world' \[0, 1, 2\], rank 1: .*"
            with pytest.raises(error, match=place + re.escape(text)) as caught:
                call()
            assert type(caught.value) is error
        total, received = backend.tensor(np.ones(2, "f")), backend.tensor(np.zeros(2, "f"))
        group.all_reduce(total)
        with orthostrat.batch():
            group.send(total, (group.rank - 1) % 3)
            group.recv(received, (group.rank + 1) % 3)
        assert backend.numpy(received).tolist() == [3, 3]


@pytest.mark.ranks(1)
def test_calls_that_fit_no_signature():
    group, tensor = orthostrat.get_group(), np.ones(1)
    for call, text in [
        (group.all_reduce, "missing required argument 'tensor'"),
        (lambda: group.broadcast(tensor), "missing required argument 'root'"),
        (lambda: group.all_reduce(tensor, "sum", tensor), "at most 2 positional arguments"),
        (lambda: group.all_reduce(tensor, async_op=True), "unexpected keyword argument 'async_op'"),
        (lambda: group.all_reduce(tensor, tensor=tensor), "multiple values for argument 'tensor'"),
        (lambda: group.all_reduce(tensor, stream="main"), "stream must be a CUDA stream"),
        (lambda: group.backend_for(3), "it is a int, not a tensor"),
        (lambda: group.barrier(sync_op=False).wait("soon"), "timeout must be a number"),
        (lambda: orthostrat.batch(group), "takes no arguments"),
        (orthostrat.Group, "cannot create"),
        (orthostrat.Task, "cannot create"),
        (lambda: object.__new__(orthostrat.Group), "not safe|cannot create"),
    ]:
        with pytest.raises(TypeError, match=text):
            call()
    with pytest.raises(ValueError, match=r"device must be .* not 'tpu'"):
        group.connect("tpu")


@pytest.mark.ranks(2)
def test_an_object_that_cannot_be_pickled_sends_nothing():
    group = orthostrat.get_group()
    if group.rank == 0:
        for call in (group.all_gather_object, lambda obj: group.broadcast_object(obj, 0)):
            with pytest.raises(TypeError, match="cannot pickle"):
                call(n for n in ())
    assert group.all_gather_object(group.rank) == [0, 1]


@pytest.mark.ranks(2)
def test_bad_groups():
    for ranks, options, error, text in [
        ([], {}, orthostrat.StrategyError, "at least one rank"),
        ([0, 1, 0], {}, orthostrat.StrategyError, "rank 0 .*(twice|more than once|repeated)"),
        ([0, 2], {}, orthostrat.StrategyError, "rank 2 "),
        ([-1], {}, orthostrat.StrategyError, "rank -1 "),
        (range(10**30), {}, orthostrat.StrategyError, "rank 9{30} "),
        (range(2**31 - 1), {}, orthostrat.StrategyError, "rank 2147483646 "),
        ([0.0], {}, TypeError, "not float"),
        (2, {}, TypeError, "not iterable"),
        ([0], {"channel": 1}, TypeError, "channel must be a str, not int"),
        ([0], {"timeout": 0}, ValueError, "positive number of seconds, not 0"),
        ([0], {"timeout": float("nan")}, ValueError, "not nan"),
        ([0], {"timeout": "1"}, TypeError, "not str"),
        ([0], {"nccl_config": 1}, TypeError, "must be a dict, not int"),
        ([0], {"nccl_config": {"colour": 1}}, ValueError, "colour"),
    ]:
        with pytest.raises(error, match=text):
            orthostrat.new_group(ranks, **options)


@pytest.mark.ranks(1)
def test_a_type_without_reductions_is_named():
    with pytest.raises(ValueError, match="type '>f4' cannot be reduced with sum"):
        orthostrat.get_group().all_reduce(np.ones(2, ">f4"))
