"""Parameters of no framework, on any backend."""

import numpy as np
import standin

import orthostrat


class Parameter:
    def __init__(self, data):
        self.data, self.grad = data, None


def make_parameters(backend, arrays, monkeypatch):
    """A missing gradient is made by the `zeros_like` of its package, which the stand-in lacks."""
    if backend.name == "standin":
        zeros = {each.shape: backend.tensor(np.zeros_like(each)) for each in arrays}
        standin.synchronize(backend.device)

        def zeros_like(tensor):
            return standin.empty(tensor.shape, tensor.dtype, tensor.device).copy_from(
                zeros[tensor.shape]
            )

        monkeypatch.setattr(standin, "zeros_like", zeros_like, raising=False)
    return [Parameter(backend.tensor(each)) for each in arrays]


def copy(to, source):
    alone = orthostrat.new_group([orthostrat.get_rank()], channel="copy")
    alone.all_gather(to, source)


def read(backend, shard):
    copy(out := backend.tensor(np.zeros(len(shard), shard.dtype)), shard)
    return backend.numpy(out)
