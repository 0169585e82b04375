"""What `ParallelContext.load_strategy` returns. `_context/files.py` reads and writes the file.

Stored pickles name this module, so these classes must stay in it.
"""

from typing import NamedTuple

from orthostrat._core import Layout
from orthostrat._placement import Placement, find_box, find_cell


class SavedParameter(NamedTuple):
    """A parameter as the strategy file records it."""

    shape: tuple[int, ...]
    """Of the whole tensor, of which a rank may hold only a slice."""
    dtype: str
    placement: Placement
    layout: Layout

    def slices(self, rank: int) -> tuple[slice, ...]:
        """Where that rank's part lies in the whole tensor."""
        if self.layout.size == 1:  # Every rank of a stand_alone job is saved as rank 0.
            rank = self.layout.ranks[0]
        starts, shape = find_box(self.shape, *find_cell(self.placement, self.layout, rank))
        return tuple(slice(at, at + length) for at, length in zip(starts, shape, strict=True))


class SavedStrategy(NamedTuple):
    """What a strategy file holds."""

    layout: Layout
    parameters: dict[str, SavedParameter]
