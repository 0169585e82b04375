"""The global random generators of Python and the frameworks, behind one interface."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping

from orthostrat._interop import paddle_private
from orthostrat._typing import Any


class Generator:
    """One framework's global generator for one device."""

    def __init__(
        self, get: Callable[[], Any], put: Callable[[Any], Any], seed: Callable[[int], Any]
    ) -> None:
        self.get, self.put, self.seed = get, put, seed


def _from_framework(generator: Any, seeds: int = 2**64) -> Generator:
    """Adapts a generator of torch or Paddle, which have the same three methods."""

    def seed(value: int) -> None:
        generator.manual_seed(value % seeds)

    return Generator(generator.get_state, generator.set_state, seed)


def _from_paddle(generator: Any) -> Generator:
    def put(state: Any) -> None:
        if isinstance(state, tuple):
            state = paddle_private.generator_state_from_tuple(state)
        generator.set_state(state)

    # Paddle cannot unpickle the state of a larger seed.
    return Generator(generator.get_state, put, _from_framework(generator, 2**63).seed)


def plain(state: Any) -> Any:
    """Converts states to built-in types and CPU tensors, which is all that `torch.load` reads."""
    if isinstance(state, Mapping):
        return {key: plain(value) for key, value in state.items()}
    kind = type(state).__name__
    if kind == "ndarray":
        return state.tolist()
    if kind == "Tensor":
        return state.cpu()  # `map_location` may have moved it.
    if paddle_private.is_generator_state(state):
        return paddle_private.generator_state_as_tuple(state)
    return state


def same(state: Any, other: Any) -> bool:
    """Whether two states of one generator are equal."""
    if type(state).__name__ == type(other).__name__ == "Tensor":
        # Selective checkpointing would see a torch operation that its forward pass lacked.
        return bool(state.tolist() == other.tolist())
    return bool(plain(state) == plain(other))


def _progress(state: Any) -> Any:
    """The state without the device number with which Paddle's begins."""
    state = plain(state)
    return state[1:] if isinstance(state, tuple) else state


def on_every_gpu(
    states: Mapping[str, Any], seed: int, found: Mapping[str, Generator]
) -> dict[str, Any]:
    """Copies the state of the one GPU that has drawn numbers to all GPUs, if only one has.

    A resumed rank may run on another GPU, whose saved state has never advanced. This function
    leaves the generators in an arbitrary state.
    """
    states = dict(states)
    for prefix in ("torch.cuda", "paddle.cuda"):
        seeded = {}
        for key in (key for key in found if key.startswith(f"{prefix}:")):
            found[key].seed(seed)
            seeded[key] = plain(found[key].get())
        if not seeded:
            continue
        unmoved = states.get(f"{prefix}.unmoved", _progress(seeded[f"{prefix}:0"]))
        saved = {key: _progress(states[key]) for key in states if key.startswith(f"{prefix}:")}
        moved = [state for state in saved.values() if not same(state, unmoved)]
        if len(moved) == 1:
            states = {key: state for key, state in states.items() if key not in saved}
            states[f"{prefix}.unmoved"] = moved[0]
            for key, state in seeded.items():
                states[key] = state[:1] + moved[0] if isinstance(state, tuple) else moved[0]
    return states


def find_generators() -> Iterator[tuple[str, Generator]]:
    """The generators of `random` and of each framework that has been imported, by key."""
    import random

    yield "random", Generator(random.getstate, random.setstate, random.seed)
    if numpy := sys.modules.get("numpy"):
        legacy = numpy.random

        def seed_numpy(seed: int) -> None:
            legacy.seed(seed if seed < 2**32 else divmod(seed, 2**32))

        yield "numpy", Generator(lambda: legacy.get_state(False), legacy.set_state, seed_numpy)
    if torch := sys.modules.get("torch"):
        yield "torch.cpu", _from_framework(torch.default_generator)
        if torch.cuda.is_available():
            # The generators do not exist before this, and a block may hold the first CUDA call.
            torch.cuda.init()
            for index, generator in enumerate(torch.cuda.default_generators):
                yield f"torch.cuda:{index}", _from_framework(generator)
    if sys.modules.get("paddle"):
        for device, generator in paddle_private.default_generators():
            yield f"paddle.{device}", _from_paddle(generator)
