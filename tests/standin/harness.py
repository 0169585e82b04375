"""Runs the stand-in's own tests in fresh processes, so that pytest's never loads it."""

import contextlib
import ctypes
import importlib
import multiprocessing.connection
import os
import signal
import threading
import time
from ctypes import byref

import pytest

import standin
from standin.libraries import UniqueId, create, loaded

DEADLINE = 60
SUM, PROD, MAX, MIN, AVG = range(5)
INT32, FLOAT32 = 2, 7
CUDA_ERROR, SYSTEM_ERROR = 1, 2
INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 4, 5, 6, 7

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["numpy", "ml_dtypes", "pytest"])


class Rank:
    """What a test gets: its place, the libraries, and its device's context current."""

    def __init__(self, rank, size, barrier, broadcast):
        self.rank, self.size, self._barrier, self._broadcast = rank, size, barrier, broadcast
        self.cuda, self.nccl = loaded().cuda, loaded().nccl

    def barrier(self):
        self._barrier.wait(DEADLINE)

    def unique_id(self):
        unique = UniqueId()
        if self.rank == 0:
            assert self.nccl.ncclGetUniqueId(byref(unique)) == 0
            self._broadcast.send_bytes_to_all(bytes(unique))
        return UniqueId.from_buffer_copy(self._broadcast.receive(self.rank))

    def init(self, unique=None, config=None):
        """Returns the result and the communicator."""
        comm = ctypes.c_void_p()
        unique = unique or self.unique_id()
        result = self.nccl.ncclCommInitRankConfig(byref(comm), self.size, unique, self.rank, config)
        return result, comm

    def connect(self):
        result, comm = self.init()
        assert result == 0
        return comm

    def tensor(self, values, dtype="int32"):
        return standin.empty(len(values), dtype, self.rank).copy_from(values)

    def all_reduce(self, comm, tensor, stream=None, op=SUM, code=INT32):
        return self.nccl.ncclAllReduce(
            tensor.pointer, tensor.pointer, tensor.size, code, op, comm, stream
        )

    def send(self, comm, tensor, peer, stream=None):
        return self.nccl.ncclSend(tensor.pointer, tensor.size, INT32, peer, comm, stream)

    def recv(self, comm, tensor, peer, stream=None):
        return self.nccl.ncclRecv(tensor.pointer, tensor.size, INT32, peer, comm, stream)

    @contextlib.contextmanager
    def group(self, expect=0):
        assert self.nccl.ncclGroupStart() == 0
        yield
        assert self.nccl.ncclGroupEnd() == expect

    def state(self, comm):
        state = ctypes.c_int()
        assert self.nccl.ncclCommGetAsyncError(comm, byref(state)) == 0
        return state.value

    def await_state(self, comm, wanted):
        while self.state(comm) != wanted:
            time.sleep(0.001)

    def event(self, stream=None):
        event = create("cuEventCreate", 0)
        assert self.cuda.cuEventRecord(event, stream) == 0
        return event


class _Broadcast:
    def __init__(self, size):
        self._pipes = [_processes.Pipe(duplex=False) for _ in range(size)]

    def send_bytes_to_all(self, data):
        for _, writer in self._pipes:
            writer.send_bytes(data)

    def receive(self, rank):
        return self._pipes[rank][0].recv_bytes()


class Call(threading.Thread):
    """Makes a call that may block on another thread, in the context of `device`."""

    def __init__(self, device, function, *arguments):
        super().__init__(daemon=True)
        self._call = device, function, arguments
        self.start()

    def run(self):
        device, function, arguments = self._call
        with standin.context(device):
            self._result = function(*arguments)

    def blocked(self):
        self.join(0.1)
        return self.is_alive()

    def result(self):
        self.join()
        return self._result


def stuck(stream):
    time.sleep(0.1)
    return not stream.done()


def reported(text):
    """Takes the violations; true if there were some, and each says `text`."""
    found = standin.take_violations()
    return bool(found) and all(text in line for line in found)


def _main(module, name, case, rank, size, barrier, broadcast, version, hosts):
    signal.alarm(DEADLINE)
    if hosts:
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
    standin.load(version)
    with standin.context(rank):
        getattr(importlib.import_module(module), name).body(
            Rank(rank, size, barrier, broadcast), *case
        )
    assert standin.violations() == []


def ranks(size, *, version=None, hosts=False, cases=((),), exit_code=0):
    """Runs `test(rank, *case)` on `size` processes; with `hosts`, each has its own NCCL_HOSTID."""

    def decorate(body):
        @pytest.mark.skipif(bool(standin.skip_reason()), reason=standin.skip_reason() or "")
        @pytest.mark.parametrize("case", cases, ids=lambda case: "-".join(map(str, case)))
        def test(case):
            standin.build(version)
            shared = size, _processes.Barrier(size), _Broadcast(size), version, hosts
            target = body.__module__, body.__name__, case
            jobs = [
                _processes.Process(target=_main, args=(*target, rank, *shared))
                for rank in range(size)
            ]
            try:
                for job in jobs:
                    job.start()
                running = {job.sentinel: job for job in jobs}
                while running:
                    for sentinel in multiprocessing.connection.wait(running):
                        job = running.pop(sentinel)
                        job.join()
                        assert job.exitcode == exit_code
            finally:
                for job in jobs:
                    if job.is_alive():
                        job.kill()

        test.body = body
        return test

    return decorate
