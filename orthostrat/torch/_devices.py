"""Questions about devices that several of the torch adapters ask."""

from collections.abc import Iterable

import torch

from orthostrat import BackendError, Group


def is_capturing(devices: Iterable[torch.device]) -> bool:
    """Whether one of the devices is a GPU, and the current stream is capturing a CUDA graph."""
    return any(each.type == "cuda" for each in devices) and torch.cuda.is_current_stream_capturing()


def takes_cpu_tensors(group: Group) -> bool:
    """False for an inter-node group without MPI, which sends objects through the store."""
    try:
        group.backend_for(b"")
    except BackendError:
        return False
    return True
