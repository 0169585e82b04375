"""A rank's two tensors, which serve every size."""

from typing import NamedTuple

from orthostrat import _core
from orthostrat._cli.bench.workload import Workload
from orthostrat._cli.options import UsageError
from orthostrat._errors import BackendError
from orthostrat._launch.limits import available_memory


class Tensors(NamedTuple):
    tensor: _core._Buffer
    out: _core._Buffer
    on_gpu: bool


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"


def allocate(workload: Workload, on_gpu: bool, ranks_on_host: int) -> Tensors:
    """Touches no page, so a size that cannot fit is refused at once."""
    dtype, counts = workload.dtype, workload.largest()
    need = sum(counts) * dtype.size
    # Linux would grant it all, and kill a rank once the pages were used.
    if not on_gpu and need * ranks_on_host > (available := available_memory()):
        raise UsageError(
            f"--sizes: the tensors of {ranks_on_host} ranks take {_gibibytes(need * ranks_on_host)}"
            f", but their host has {_gibibytes(available)} available"
        )
    try:
        tensor, out = (
            _core._new_buffer(dtype.name, dtype.size, count, on_gpu, _core.get_local_rank())
            for count in counts
        )
    except (MemoryError, BackendError) as error:
        raise UsageError(
            f"--sizes: rank {_core.get_rank()} cannot allocate {_gibibytes(need)}: {error}"
        ) from None
    return Tensors(tensor, out, on_gpu)
