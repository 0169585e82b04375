"""Puts on the CPU whatever a script asks torch to put on a GPU.

This replaces functions, as a torch function mode would miss other threads and the backward pass.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthostrat._interop import torch_simulation_private
from orthostrat._simulate.patching import convert_arguments, when_imported, wrap

_CPU = torch.device("cpu")
_OTHER_FACTORIES = """empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    normal""".split()  # noqa: SIM905
_FACTORY_METHODS = "new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor"
_AUTOCAST_SETTINGS = "is_autocast_enabled", "get_autocast_dtype"
_has_used_gpu = False


def on_cpu(device: Any) -> Any:
    """The CPU in place of a GPU or its index. Anything else is returned as it is."""
    global _has_used_gpu
    if isinstance(device, str):
        is_gpu = device.partition(":")[0] == "cuda"
    else:
        is_gpu = type(device) is int or (type(device) is torch.device and device.type == "cuda")
    if not is_gpu:
        return device
    _has_used_gpu = True
    return "cpu" if isinstance(device, str) else _CPU


def _create(original: Any, /, *arguments: Any, **named: Any) -> Any:
    if named:
        named.pop("pin_memory", None)
        if "device" in named:
            named["device"] = on_cpu(named["device"])
    return original(*arguments, **named)


def _move(original: Any, owner: Any, /, *arguments: Any, **named: Any) -> Any:
    return _create(original, owner, *map(on_cpu, arguments[:1]), *arguments[1:], **named)


def _cuda(
    tensor: Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    return tensor.to("cuda", memory_format=memory_format)


def _type(original: Any, tensor: Tensor, dtype: Any = None, *rest: Any, **named: Any) -> Any:
    dtype = dtype.replace("torch.cuda.", "torch.") if isinstance(dtype, str) else dtype
    return original(tensor, dtype, *rest, **named)


def _is_cuda(tensor: Tensor) -> bool:
    """Scripts assert this, but torch and orthostrat choose their code by it."""
    return _has_used_gpu and torch_simulation_private.is_called_by_script() and tensor.is_cpu


class _DeviceIndices(TorchFunctionMode):
    """Reads `torch.device(0)` as a GPU, which a torch that was built for CPUs refuses."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.device and len(args) == 1 and type(args[0]) is int:
            return function("cuda", *args)
        return function(*args, **(kwargs or {}))


class _GeneratorType(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type(torch.default_generator))

    def __call__(cls, device: Any = "cpu") -> Any:
        return type(torch.default_generator)(on_cpu(device))


def _patch_tensors() -> None:
    for name in (*torch_simulation_private.factory_names(), *_OTHER_FACTORIES):
        module, _, function = name.rpartition(".")
        wrap(getattr(torch, module) if module else torch, function, _create)
    for name in (*_FACTORY_METHODS, "new_zeros"):
        wrap(Tensor, name, _create)
    wrap(Tensor, "to", _move)
    wrap(torch.nn.Module, "to", _move)
    wrap(Tensor, "type", _type)
    for name, value in {
        "cuda": _cuda,
        "is_cuda": property(_is_cuda),
        "pin_memory": lambda tensor, device=None: tensor,
        "record_stream": lambda tensor, stream: None,
    }.items():
        setattr(Tensor, name, value)
    for kind in ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long"):
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    torch.Generator = _GeneratorType("Generator", (torch.Generator,), {})  # type: ignore[misc]
    convert_arguments(torch_simulation_private.DeviceContext, "__init__", device=on_cpu)
    # The lowest number is asked first.
    torch.serialization.register_package(0, lambda storage: None, _load_on_cpu)
    when_imported(
        "safetensors.torch", lambda module: convert_arguments(module, "load_file", device=on_cpu)
    )
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        _DeviceIndices().__enter__()  # type: ignore[no-untyped-call]


def _load_on_cpu(storage: Any, location: str) -> Any:
    return storage if on_cpu(location) == "cpu" else None


def _autocast(
    original: Any, self: Any, device_type: str, dtype: Any = None, *rest: Any, **named: Any
) -> None:
    if device_type == "cuda":
        dtype = dtype or (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16
        )
    original(self, on_cpu(device_type), dtype, *rest, **named)


def _patch_mixed_precision() -> None:
    """The CPU's autocast stands in for the GPU's, so that tensors travel in the same types."""
    wrap(torch.autocast, "__init__", _autocast)
    for name in _AUTOCAST_SETTINGS:
        wrap(torch, name, lambda original, device_type="cpu": original(on_cpu(device_type)))
    wrap(torch.amp.GradScaler, "__init__", _scale_on_cpu)


def _scale_on_cpu(original: Any, self: Any, device: str = "cuda", *rest: Any, **named: Any) -> None:
    original(self, on_cpu(device), *rest, **named)


def _compile(original: Any, /, *arguments: Any, **named: Any) -> Any:
    torch.compiler.set_stance("force_eager")
    return original(*arguments, **named)


def _for_cpu(defaults: dict[str, Any]) -> dict[str, Any]:
    return {**defaults, **{name: False for name in ("capturable", "foreach") if defaults.get(name)}}


def _clip_one_by_one(original: Any, /, *arguments: Any, **named: Any) -> Any:
    given = inspect.signature(original).bind(*arguments, **named).arguments
    return original(**{**given, "foreach": False})


def _patch_optimizers() -> None:
    """`foreach` changes no collective, but DTensor takes seconds to plan each such operator."""
    convert_arguments(torch.optim.Optimizer, "__init__", defaults=_for_cpu)
    for name in ("clip_grad_norm_", "clip_grads_with_norm_", "get_total_norm"):
        wrap(torch.nn.utils, name, _clip_one_by_one)


def install() -> None:
    _patch_tensors()
    _patch_mixed_precision()
    _patch_optimizers()
    # Compiled code would not see these changes, and would take each rank minutes to build.
    wrap(torch, "compile", _compile)
    torch_simulation_private.disable_torchscript()
