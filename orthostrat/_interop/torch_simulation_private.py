"""The private interfaces of torch with which `orthostrat check` fakes tensors and GPUs.

tests/project/test_private_interfaces.py checks each name here against the installed torch.
"""

from __future__ import annotations

import functools
import re
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

_device: Any = import_module("torch.utils._device")
_python_dispatch: Any = import_module("torch.utils._python_dispatch")
c10d: Any = distributed_c10d
DeviceContext: Any = _device.DeviceContext
"""What `with torch.device(...)` and `torch.set_default_device` make."""
_core: Any = torch._C
without_function_modes: Any = _core.DisableTorchFunction

# Their schemas do not say that they return views.
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_CPU_KERNEL = _core.DispatchKeySet(_core.DispatchKey.CPU)
_FAKE_TENSOR_MODE = _core._TorchDispatchModeKey.FAKE


def is_called_by_script(depth: int = 1) -> bool:
    """Whether the caller's caller, or one `depth` calls up, is outside torch and orthostrat."""
    module = sys._getframe(depth + 1).f_globals.get("__name__", "")
    return module.partition(".")[0] not in ("torch", "orthostrat")


def allow_sync_batch_norm() -> None:
    """DDP refuses these layers on the CPU."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    ddp._passing_sync_batchnorm_handle = lambda self, module: None


def factory_names() -> list[str]:
    """The functions that take the default device, by their names within `torch`.

    torch recognises them by identity, and this makes it list them before any is replaced.
    """
    factories = _device._device_constructors()
    modules = {"": torch, "fft.": torch.fft, "nested.": torch.nested}
    return [
        prefix + name
        for prefix, module in modules.items()
        for name, value in vars(module).items()
        if callable(value) and value in factories
    ]


def disable_torchscript() -> None:
    import_module("torch.jit._state").disable()


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is dense, on the CPU, and has a storage of its own."""
    return (
        tensor.is_cpu
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and _core._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized)
    )


class Operator:
    """What an operator's schema, tags and kernels say of it."""

    def __init__(self, function: Any) -> None:
        schema, tags = function._schema, function.tags
        has_kernel = functools.partial(_core._dispatch_has_kernel_for_dispatch_key, function.name())
        self.function, self.name = function, schema.name.partition("::")[2]
        self._arguments = schema.arguments
        self._written = [
            (position, each.name)
            for position, each in enumerate(schema.arguments)
            if each.alias_info and each.alias_info.is_write
        ]
        self._returned = len(schema.returns)
        self.allocates = any(not each.alias_info for each in schema.returns)
        self.has_out = any(each.is_out for each in schema.arguments)
        self.takes_device = any(
            each.name == "device" and each.kwarg_only for each in schema.arguments
        )
        self.is_factory = re.fullmatch(r"new_.*|.*_like", self.name) is not None
        """Whether it reads only the shapes and types of its tensors."""
        self.is_pointwise = torch.Tag.pointwise in tags
        self.returns_number = torch.Tag.data_dependent_output in tags
        self.shape_depends_on_values = torch.Tag.dynamic_output_shape in tags
        self.runs_on_cpu = _core._dispatch_has_computed_kernel_for_dispatch_key(
            function.name(), "CPU"
        )
        # An operator of another library may communicate, as the functional collectives do.
        self.calls_others = self.runs_on_cpu and (
            function.namespace not in ("aten", "prims")
            or (has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))
        )
        self.is_view = (
            not self.calls_others
            and self.name != "resize_"
            and (function.is_view or torch.Tag.inplace_view in tags or self.name in _UNMARKED_VIEWS)
        )

    def bind(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """Every argument by name, with the defaults."""
        values = {each.name: each.default_value for each in self._arguments}
        return values | dict(zip(values, args, strict=False)) | dict(kwargs)

    def written(self, args: Any, kwargs: Any) -> list[Any]:
        return [args[at] if at < len(args) else kwargs.get(name) for at, name in self._written]

    def result_in_place(self, args: Any, kwargs: Any) -> Any:
        """For an operator that allocates nothing."""
        if not self._returned:
            return None
        written = self.written(args, kwargs)
        return written[0] if self._returned == 1 else tuple(written[-self._returned :])


_describe = functools.cache(Operator)
_Base: Any = _python_dispatch.TorchDispatchMode


class _Interceptor(_Base):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Operator, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # DTensor finds its own shapes in torch's fake mode.
        if _core._get_dispatch_mode(_FAKE_TENSOR_MODE) or not hasattr(function, "_schema"):
            return function(*args, **kwargs)
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # The subclass comes back with its local tensors.
        operator = _describe(function)
        if operator.is_view:
            return function(*args, **kwargs)
        if not operator.calls_others:
            return self._run(operator, args, kwargs)
        _python_dispatch._push_mode(self)
        try:
            return function.redispatch(_CPU_KERNEL, *args, **kwargs)
        finally:
            _python_dispatch._pop_mode()


def intercept_operators(run: Callable[[Operator, Any, Any], Any]) -> None:
    """From now on, this thread and new ones call `run(operator, args, kwargs)` for each operator.

    Views and operators that only call other operators run as usual.
    """
    mode, thread_class = _Interceptor(run), threading.Thread
    bootstrap = thread_class._bootstrap_inner  # type: ignore[attr-defined]

    def run_thread(thread: threading.Thread) -> None:
        _python_dispatch._push_mode(mode)
        try:
            bootstrap(thread)
        finally:
            _python_dispatch._pop_mode()

    thread_class._bootstrap_inner = run_thread  # type: ignore[attr-defined]
    _python_dispatch._push_mode(mode)
