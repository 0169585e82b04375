"""Stops or kills a rank in the middle of a call's copying, with no race."""

import contextlib
import ctypes
import mmap
import os
import signal

LIBC = ctypes.CDLL(None)
LIBC.mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
LIBC.signal.argtypes, LIBC.signal.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p


@contextlib.contextmanager
def signalled_at_touch(tensors, number=signal.SIGSTOP):
    """This process gets the signal when it first touches a tensor, two pages or more from its ends.

    Peers have mappings of their own, and notice nothing. The call that touches must be blocking, so
    that this thread copies. The list that it gives has an item once the signal was sent.
    """
    touches, page = [], mmap.PAGESIZE

    def protect(protection):
        for tensor in tensors:
            start = (tensor.ctypes.data // page + 3) * page
            end = ((tensor.ctypes.data + tensor.nbytes) // page - 2) * page
            assert LIBC.mprotect(start, end - start, protection) == 0

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def on_fault(_):
        touches.append(True)
        protect(mmap.PROT_READ | mmap.PROT_WRITE)
        os.kill(os.getpid(), number)

    before = LIBC.signal(signal.SIGSEGV, on_fault)
    protect(0)
    try:
        yield touches
    finally:
        protect(mmap.PROT_READ | mmap.PROT_WRITE)
        LIBC.signal(signal.SIGSEGV, before)
