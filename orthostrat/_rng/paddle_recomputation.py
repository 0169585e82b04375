"""Makes Paddle's activation recomputation restore our trackers, as it restores fleet's own.

Every form of recomputation saves and restores fleet's global tracker, even the forms that fleet's
layers call themselves, so we save our streams along with that tracker's states. Paddle's hook for
custom states has a single slot, which the user's libraries may need.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import OrderedDict

from orthostrat._interop import paddle_private
from orthostrat._typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orthostrat._rng import RNGStatesTracker

_trackers: weakref.WeakSet[RNGStatesTracker] = weakref.WeakSet()

# Our states, by the id of fleet's. Stored inside fleet's, they would get into the user's
# checkpoints.
_saved_with: dict[int, list[tuple[RNGStatesTracker, dict[str, Any]]]] = {}


class _FleetImportHook:
    """Attaches to fleet's tracker on import, as a recomputation may use it before any block."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name != paddle_private.FLEET_TRACKER_MODULE:
            return None
        others = (
            finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec")
        )
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec:
            spec.loader = _AttachingLoader(spec.loader)
        return spec


class _AttachingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: Any) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _attach_to(paddle_private.fleet_tracker(module))


def follow_fleet(tracker: RNGStatesTracker) -> None:
    """Ties the tracker to fleet's, at once or when Paddle is imported. It never imports Paddle."""
    from importlib.util import find_spec

    _trackers.add(tracker)
    if fleet := sys.modules.get(paddle_private.FLEET_TRACKER_MODULE):
        _attach_to(paddle_private.fleet_tracker(fleet))
    elif _FleetImportHook not in sys.meta_path and ("paddle" in sys.modules or find_spec("paddle")):
        sys.meta_path.insert(0, _FleetImportHook)


def _save_ours(states: dict[str, Any]) -> dict[str, Any]:
    if ours := [(each, saved) for each in _trackers if (saved := each.get_states_tracker())]:
        # OrderedDict is the only dict that both takes weak references and passes `paddle.save`.
        states = OrderedDict(states)
        _saved_with[id(states)] = ours
        weakref.finalize(states, _saved_with.pop, id(states))
    return states


def _restore_ours(states: dict[str, Any]) -> None:
    for tracker, saved in _saved_with.get(id(states), []):
        tracker.set_states_tracker(saved)


@functools.cache
def _attach_to(fleet_tracker: Any) -> None:
    paddle_private.hook_fleet_tracker(fleet_tracker, _save_ours, _restore_ours)
