"""The hardware to plan for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from orthostrat import _core
from orthostrat._paths import user_path

if TYPE_CHECKING:
    from orthostrat._planner.plans import Plan


@dataclass(frozen=True, kw_only=True)
class Device:
    """An accelerator's peak figures, as its data sheet gives them."""

    __module__ = "orthostrat"

    tflops: float
    """Dense, in 16 bits."""
    memory_gib: float
    memory_gb_per_s: float
    link_gb_per_s: float
    """To the other devices of its host, each way."""
    sustained: float = 1.0
    """The share of either peak that its power limit allows for long."""
    fp8_tflops: float = 0.0
    """Dense, or 0 for none. A device that has it is planned with fused kernels by default."""
    name: str = field(default="your device", compare=False)

    def __post_init__(self) -> None:
        vars(self).update(_core._resolve_device(vars(self)))


@dataclass(frozen=True, kw_only=True)
class Constants:
    """How close training comes to a device's figures. benchmarks/planner.py fits the defaults.

    None stands for a default that depends on whether the kernels are fused.
    """

    __module__ = "orthostrat"

    matmul_efficiency: float = 0.79
    unaligned_efficiency: float = 0.58
    attention_efficiency: float | None = None
    memory_efficiency: float = 0.77
    fp8_efficiency: float = 0.92
    link_efficiency: float | None = None
    network_efficiency: float = 0.95
    overlap_efficiency: float | None = None
    matmul_seconds: float = 27e-6
    launch_seconds: float = 40e-6
    routing_seconds: float = 0.9e-3
    collective_seconds: float = 106e-6
    link_hop_seconds: float = 3.9e-6
    network_hop_seconds: float = 3.9e-6
    usable_memory: float = 0.93
    kernel_speed: float = 1.0

    def __post_init__(self) -> None:
        checked = _core._resolve_constants(resolve_constants(self, fused=True))
        vars(self).update({key: x for key, x in checked.items() if vars(self)[key] is not None})


# By whether the kernels are fused.
_BY_SOFTWARE = {
    False: {"attention_efficiency": 0.29, "link_efficiency": 1.0, "overlap_efficiency": 0.29},
    True: {"attention_efficiency": 0.73, "link_efficiency": 0.98, "overlap_efficiency": 0.67},
}


def resolve_constants(constants: Constants, *, fused: bool) -> dict[str, float]:
    usual = _BY_SOFTWARE[fused]
    values = {name: getattr(constants, name) for name in Constants.__dataclass_fields__}
    return {name: usual.get(name) if x is None else x for name, x in values.items()}  # type: ignore[misc]


_A100 = Device(tflops=312, memory_gib=80, memory_gb_per_s=2039, link_gb_per_s=300)
_H100 = Device(
    tflops=989,
    fp8_tflops=1979,
    memory_gib=80,
    memory_gb_per_s=3350,
    link_gb_per_s=450,
    sustained=0.79,
)
_B200 = Device(
    tflops=2250,
    fp8_tflops=4500,
    memory_gib=179,
    memory_gb_per_s=8000,
    link_gb_per_s=900,
    sustained=0.57,
)
_GB200 = replace(
    _B200, name="gb200-186gb", tflops=2500, fp8_tflops=5000, memory_gib=185, sustained=0.7
)
_RACK = 72

# The SXM parts, each with the gigabits of network per device that its maker's own hosts have.
DEVICES = {
    device.name: (device, network_gbps)
    for device, network_gbps in (
        (replace(_A100, name="a100-40gb", memory_gib=40, memory_gb_per_s=1555), 200),
        (replace(_A100, name="a100-80gb"), 200),
        (replace(_H100, name="h100-80gb"), 400),
        (replace(_H100, name="h200-141gb", memory_gib=140, memory_gb_per_s=4800), 400),
        (replace(_B200, name="b200-180gb"), 400),
        (_GB200, 400),
    )
}


def _find_preset(text: str) -> Device:
    """Takes names as people type them and as drivers report them: "NVIDIA H100 80GB HBM3"."""
    words = re.findall(
        r"[a-z0-9]+", re.sub(r"(\d)\s*gi?b?\b", r"\1gb", text.lower().replace("_", "-"))
    )
    needed = {
        word for word in words if not re.fullmatch(r"nvidia|[dh]gx|sxm\d?|hbm\de?|nvl72", word)
    }
    for name, (device, _) in reversed(DEVICES.items()):
        chip, memory = name.split("-")
        if needed - {memory} == {chip}:
            return device
    raise ValueError(
        f"there is no device {text!r}; choose from {', '.join(DEVICES)}, which are the SXM parts, "
        "or give its figures"
    )


def find_device(device: str | Device | Mapping[str, Any]) -> Device:
    if isinstance(device, Device):
        return device
    if isinstance(device, Mapping):
        return Device(**device)
    if not isinstance(device, str):
        raise TypeError(f"device must be a name or a Device, not {type(device).__name__}")
    return _find_preset(device)


def _usual_per_host(device: Device, devices: int) -> int:
    """A job that does not fill racks of GB200s is given 64 of each, so that its groups fit."""
    if device.name != _GB200.name or not isinstance(devices, Integral):
        return 8
    return _RACK if devices <= _RACK or devices % _RACK == 0 else 64


@dataclass(frozen=True, init=False)
class Cluster:
    """`devices` equal devices, `per_host` consecutive ranks to a host.

    A host is a domain of fast links: 8 devices by default, and a rack for the GB200.
    `network_gbps` is what one host can send to others, in gigabits a second. A named device has
    a default. `measurements` is a file from `orthostrat bench --json`, whose links replace the
    device's and the default.
    """

    __module__ = "orthostrat"

    device: Device
    devices: int
    per_host: int
    network_gbps: float | None
    constants: Constants

    def __init__(
        self,
        *,
        device: str | Device | Mapping[str, Any],
        devices: int,
        per_host: int | None = None,
        network_gbps: float | None = None,
        constants: Constants | None = None,
        measurements: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(constants, Constants | None):
            raise TypeError(f"constants must be Constants, not {type(constants).__name__}")
        device = find_device(device)
        if per_host is None:
            per_host = _usual_per_host(device, devices)
        given = {"devices": devices, "per_host": per_host, "network_gbps": network_gbps}
        vars(self).update(
            device=device,
            **_core._resolve_cluster(given),
            constants=constants or Constants(),
        )
        if measurements is not None:
            from orthostrat._planner.measurements import measure

            vars(self).update(measure(user_path(measurements), self))
            network_gbps = self.network_gbps or None
        if network_gbps is None:
            each = DEVICES[self.device.name][1] if self.device.name in DEVICES else None
            if each is None and self.devices > self.per_host:
                raise ValueError(
                    f"{self.devices} devices at {self.per_host} per host need network_gbps"
                )
            vars(self)["network_gbps"] = each and float(each * self.per_host)

    def calibrated(self, plan: Plan, step_seconds: float) -> Cluster:
        """This cluster, with the `kernel_speed` at which `plan` takes the time that you measured.

        The plan may be for fewer devices. The links keep their figures.
        """
        from orthostrat._planner.calibration import calibrate

        return calibrate(self, plan, step_seconds)
