"""Reports calls to torch's profiler, as events that are named like Gloo's."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.futures import Future

from orthostrat._interop import torch_backend_private
from orthostrat._interop.frameworks import TORCH_BACKEND
from orthostrat.torch._work import FINISHED, FutureCompleter, Work


class _Thread(threading.local):
    is_recording = False
    """Whether a call's event is open. The calls that serve that call get no events."""


this_thread = _Thread()


def start(name: str, inputs: Any) -> object:
    """Starts an event. `inputs` is a tensor, a list of them, or None."""
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    tensors = [each for each in listed if isinstance(each, Tensor)]
    return torch_backend_private.start_event(f"{TORCH_BACKEND}:{name}", tensors)


def end_with(event: object, work: Work) -> None:
    """Ends the event when the posted work ends or, on a GPU, at once.

    On CPUs another thread ends it, which is how the profiler knows an asynchronous event.
    """
    if work.device():
        torch_backend_private.end_event(event)
        return
    trigger: Future[None] = Future()
    torch_backend_private.end_event_with(event, trigger)
    ended = FutureCompleter().submit(work, trigger)
    if work is FINISHED:
        ended.wait()
    else:
        work.event_ended = ended


def record(name: str, inputs: Any, call: Callable[[], Work]) -> Work:
    """Makes the call inside one event."""
    event, this_thread.is_recording = start(name, inputs), True
    try:
        work = call()
    except BaseException:
        torch_backend_private.end_event(event)
        raise
    finally:
        this_thread.is_recording = False
    end_with(event, work)
    return work
