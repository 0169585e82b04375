"""Every private or undocumented interface of torch that orthostrat relies on.

Importing this module does not import torch, and it is safe while torch is being imported. Unless a
function says otherwise, its caller must have imported torch.
tests/project/test_private_interfaces.py checks each name here against the installed torch.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from types import FrameType

from orthostrat._typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from datetime import timedelta
    from typing import TypeVar

    _Class = TypeVar("_Class", bound=type)

# Tensors


def is_wrapper_subclass(tensor: Any) -> bool:
    """Whether the tensor's class intercepts operators, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def has_storage(tensor: Any) -> bool:
    return bool(sys.modules["torch"]._C._has_storage(tensor))


def write_count(tensor: Any) -> int:
    """How many in-place writes autograd has counted. An inference tensor has no count."""
    return int(tensor._version)


def is_held_only_by_python(tensor: Any) -> bool:
    """Whether nothing in torch's C++, such as a graph or a `.grad`, refers to the tensor."""
    return bool(tensor._use_count() == 1)


def _count_references(tensor: Any) -> int:
    """Counts the references to the tensor's storage and, if it is a view, to its base."""
    storage, base = tensor.untyped_storage(), tensor._base
    to_base: int = 0 if base is None else base._use_count()
    return to_base + int(sys.modules["torch"]._C._storage_Use_Count(storage._cdata))


_references_when_alone: dict[bool, int] = {}


def shares_storage(tensor: Any) -> bool:
    """Whether another tensor uses this tensor's memory."""
    is_view = tensor._base is not None
    if is_view not in _references_when_alone:
        alone = sys.modules["torch"].empty(1, device="cpu")
        alone = alone.view(1) if is_view else alone
        _references_when_alone[is_view] = _count_references(alone)
    return _count_references(tensor) > _references_when_alone[is_view]


def wait_if_pending(tensor: Any) -> Any:
    """Waits for the result of a functional collective. Any other tensor is returned as it is."""
    trigger_wait = getattr(tensor, "trigger_wait", None)
    return trigger_wait() if trigger_wait else tensor


def with_memory(tensor: Any) -> Any:
    """Autograd gives a gradient that is known to be zero no memory. This makes real zeros of it."""
    return tensor.new_zeros(tensor.shape) if tensor._is_zerotensor() else tensor


def norms(tensors: Sequence[Any], dtype: Any) -> list[Any]:
    """The 2-norm of each tensor, computed in few kernels."""
    return list(sys.modules["torch"]._foreach_norm(tensors, 2, dtype=dtype))


def multiply_all(tensors: Sequence[Any], factor: Any) -> None:
    """Multiplies each tensor in place by a scalar tensor, in few kernels."""
    sys.modules["torch"]._foreach_mul_(tensors, factor)


def view_base(tensor: Any) -> Any:
    """The tensor that this one is a view of, or None."""
    return tensor._base


def weak_identity(tensor: Any) -> object:
    """A weak reference that compares tensors by identity, not element by element."""
    return import_module("torch.utils.weak").WeakIdRef(tensor)


def weak_identity_dict() -> Any:
    """A dict that holds its keys weakly and compares them by identity."""
    return import_module("torch.utils.weak").WeakIdKeyDictionary()


# Modules


def own_parameters(module: Any) -> dict[str, Any]:
    """The module's table of parameters, without its children's. A value may be None."""
    table: dict[str, Any] = module._parameters
    return table


def own_buffers(module: Any, with_non_persistent: bool) -> Iterator[Any]:
    """The module's buffers, without its children's."""
    for name, buffer in module._buffers.items():
        if buffer is not None and (
            with_non_persistent or name not in module._non_persistent_buffers_set
        ):
            yield buffer


def module_inside_compiled(module: Any) -> Any:
    """The module that `torch.compile` wrapped in this one, or None."""
    return getattr(module, "_orig_mod", None)


def ignore_global_hook_warning() -> None:
    """Hides torch's warning that a compiled module calls global hooks one extra time."""
    import warnings

    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")


# Autograd and activation checkpointing

# The second function holds the generator from torch 2.14 on.
_CHECKPOINT_FUNCTIONS = ("checkpoint", "_checkpoint_impl")


def backward_pass_id() -> int:
    """The number of this thread's backward pass, or -1. Later passes have higher numbers."""
    return int(sys.modules["torch"]._C._current_graph_task_id())


def backward_step() -> tuple[int, int] | None:
    """Identifies this thread's backward pass and its current node. torch need not be imported."""
    torch = sys.modules.get("torch")
    if torch is None or (node := torch._C._current_autograd_node()) is None:
        return None
    return backward_pass_id(), node._sequence_nr()


def is_in_custom_backward() -> bool:
    """Whether the `backward` of a `torch.autograd.Function` is among the callers."""
    node_class = sys.modules["torch"].autograd.function.BackwardCFunction
    frame: FrameType | None = sys._getframe(1)
    while frame and not isinstance(frame.f_locals.get("self"), node_class):
        frame = frame.f_back
    return frame is not None


def enclosing_checkpoints() -> tuple[list[object], tuple[object, object] | None]:
    """Finds the calls of `torch.utils.checkpoint` on the stack, within this backward pass if any.

    Returns torch's object for each checkpoint whose forward pass is running, innermost first. If a
    checkpoint is being recomputed, it also returns that one's object and an id of the
    recomputation.
    """
    running: list[object] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__")) != "torch.autograd.graph":
        if module == "torch.utils.checkpoint":
            function, names = frame.f_code.co_name, frame.f_locals
            # The reentrant form is an autograd function.
            if function == "forward" and "ctx" in names:
                running.append(names["ctx"])
            elif function == "backward" and "ctx" in names:
                return running, (names["ctx"], backward_step())
            # The other form is a generator, and recomputes when a saved tensor is unpacked.
            elif function in _CHECKPOINT_FUNCTIONS:
                paused = getattr(names.get("gen"), "gi_frame", None)
                if checkpoint := paused and paused.f_locals.get("new_frame"):
                    running.append(checkpoint)
            elif function == "unpack_hook" and "frame" in names and "gid" in names:
                return running, (names["frame"], names["gid"])
        frame = frame.f_back
    return running, None


# Tracers


def hide_from_compiler(*owners: Any) -> None:
    """Keeps `torch.compile` out of these functions, these classes' methods, and all that they call.

    Unlike `torch.compiler.disable`, it adds nothing to a call and does not import the compiler.
    """
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for owner in owners:
        for member in vars(owner).values() if isinstance(owner, type) else [owner]:
            if code := getattr(getattr(member, "fget", member), "__code__", None):
                frames.set_code_exec_strategy(code, skip)


def is_intercepting_operators() -> bool:
    """Whether a `torch.func` transform, `torch.jit.trace` or a dispatch mode is active."""
    core = sys.modules["torch"]._C
    return bool(
        core._are_functorch_transforms_active()
        or core._get_tracing_state()
        or core._len_torch_dispatch_stack()
    )


def graph_being_traced() -> Any:
    """The FX graph that `make_fx` or `torch.export` is recording, or None."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    mode = proxies and proxies.get_proxy_mode()
    return mode.tracer.graph if mode else None


def operator_defaults(operator: Any) -> dict[str, Any]:
    """The default value of each argument of an ATen operator, in the order of its signature."""
    return {each.name: each.default_value for each in operator._schema.arguments}


# GradScaler

STEP_AFTER_OVERFLOW = "_step_supports_amp_scaling"
"""The attribute that makes a GradScaler call an optimizer's `step()` even after an overflow."""


def steps_after_overflow(optimizer_class: _Class) -> _Class:
    """A class decorator that leaves unscaling and skipping to the optimizer's own `step()`."""
    setattr(optimizer_class, STEP_AFTER_OVERFLOW, True)
    return optimizer_class


def find_scaler_step() -> tuple[Any, Any] | None:
    """The scaler and the optimizer of the `GradScaler.step` call on the stack, if there is one."""
    import inspect

    scaler_class = sys.modules["torch"].amp.GradScaler
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), scaler_class):
            scaler, optimizer = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
            return scaler, optimizer
        frame = frame.f_back
    return None


def has_scaler_inputs(optimizer: Any) -> bool:
    return hasattr(optimizer, "found_inf")


def scaler_inputs(optimizer: Any) -> tuple[Any, Any]:
    """What a GradScaler hands to `step()`: the scale (None once unscaled) and an overflow flag."""
    return optimizer.grad_scale, optimizer.found_inf


def drop_scaler_inputs(optimizer: Any) -> None:
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


def report_overflow(scaler: Any, optimizer: Any, found: Any) -> None:
    """Adds the tensor `found` to the overflow flag by which the scaler updates its scale."""
    flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    flags[found.device] = found + flags.get(found.device, 0)


# torch.distributed

_C10D = "torch.distributed.distributed_c10d"
# Each tensor subclass and each torch function mode adds three frames between torch and us.
_MOST_FRAMES = 32


def find_caller(function: str) -> FrameType | None:
    """The frame of that function of `torch.distributed`, if it is among the nearest callers."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == _C10D:
            return frame
        frame = frame.f_back
    return None


def is_called_by_torch() -> bool:
    """Whether a part of torch makes the running call, as opposed to the user through c10d."""
    frame: FrameType | None = sys._getframe(1)
    between = "orthostrat.", _C10D, "torch.distributed.c10d_logger", "torch.overrides"
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith(between):
            return module.startswith("torch.")
        frame = frame.f_back
    return False


# A partial, because every send and receive calls it and a second Python frame would cost time.
find_batch_call = partial(find_caller, "batch_isend_irecv")
"""Returns an object that identifies the running call of `batch_isend_irecv`, or None."""


def batch_length(call: FrameType) -> int:
    """The number of transfers in a call that `find_batch_call` returned."""
    return len(call.f_locals["p2p_op_list"])


class GroupRequest(NamedTuple):
    """The process group that torch asks a backend to create."""

    rank: int
    global_ranks: tuple[int, ...]
    store: Any
    timeout: timedelta


def read_group_request(options: Any) -> GroupRequest:
    """Reads the first argument that torch passes to a backend with the extended API."""
    ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    return GroupRequest(options.group_rank, ranks, options.store, options.timeout)


def hide_plugin(name: str) -> None:
    """Keeps a backend out of the keys of torch's table of plugins, though lookups still find it.

    Before 2.14, any key in that table makes torch leave the type of a "cpu:gloo" group undefined.
    """
    backends = sys.modules["torch.distributed"].Backend
    if hasattr(backends, "_ensure_backend_registered"):
        return

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return {key: None for key in self if key != name.upper()}.keys()

    # An exception here would stop `import torch`, so a table of another form is left alone.
    if type(getattr(backends, "_plugins", None)) is dict:
        backends._plugins = Plugins(backends._plugins)


def default_store() -> Any:
    """The store of the default process group, which must exist."""
    return import_module(_C10D)._get_default_store()


def own_connection(store: Any) -> Any:
    """Clones a TCP store, so that torch's waits on its own connection do not delay OOB messages."""
    distributed, innermost = sys.modules["torch.distributed"], store
    while isinstance(innermost, distributed.PrefixStore):
        innermost = innermost.underlying_store
    can_clone = isinstance(innermost, distributed.TCPStore) and hasattr(store, "clone")
    return store.clone() if can_clone else store


def process_group_names() -> dict[Any, str]:
    """Every process group that torch knows, with its name."""
    names: dict[Any, str] = import_module(_C10D)._world.pg_names
    return names


def add_process_group(
    backend: str,
    ranks: list[int],
    position: int,
    *,
    name: str,
    description: str,
    options: object,
    timeout: timedelta,
) -> Any:
    """Creates and registers a process group on this rank alone, unlike the collective `new_group`.

    `position` is this rank's index in `ranks`. The backend receives `options` as its `pg_options`.
    """
    c10d = import_module(_C10D)
    arguments = len(ranks), position, ranks, backend, default_store(), name, options
    group = c10d._new_process_group_helper(*arguments, timeout=timeout, group_desc=description)[0]
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def spawn_index() -> int | None:
    """This process's index if `torch.multiprocessing.spawn` started it. It needs no import."""
    wrapper = getattr(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", None)
    if wrapper is None:
        return None
    process = sys.modules["multiprocessing"].current_process()
    return int(process._args[1]) if getattr(process, "_target", None) is wrapper else None
