"""Questions about devices that several of the torch adapters ask."""

from collections.abc import Iterable

import torch

from orthostrat import BackendError, Group


def is_capturing(devices: Iterable[torch.device]) -> bool:
    """Whether one of the devices is a GPU, and the current stream is capturing a CUDA graph."""
    return any(each.type == "cuda" for each in devices) and torch.cuda.is_current_stream_capturing()


def has_fast_cpu_backend(group: Group) -> bool:
    """False between hosts without MPI, where objects need the store or a socket to every member."""
    try:
        return group.backend_for(b"") != "gloo"
    except BackendError:
        return False
