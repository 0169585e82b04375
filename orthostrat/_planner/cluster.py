"""The hardware to plan for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orthostrat import _core
from orthostrat._paths import user_path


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
    """The share of `tflops` that its power limit allows for long."""
    name: str = field(default="your device", compare=False)

    def __post_init__(self) -> None:
        vars(self).update(_core._resolve_device(vars(self)))


@dataclass(frozen=True, kw_only=True)
class Constants:
    """How close training comes to a device's figures. benchmarks/planner.py fits the defaults."""

    __module__ = "orthostrat"

    matmul_efficiency: float = 0.79
    unaligned_efficiency: float = 0.58
    attention_efficiency: float = 0.29
    memory_efficiency: float = 0.77
    link_efficiency: float = 1.0
    network_efficiency: float = 0.95
    overlap_efficiency: float = 0.51
    matmul_seconds: float = 27e-6
    launch_seconds: float = 40e-6
    collective_seconds: float = 106e-6
    link_hop_seconds: float = 3.9e-6
    network_hop_seconds: float = 3.9e-6
    usable_memory: float = 0.93

    def __post_init__(self) -> None:
        vars(self).update(_core._resolve_constants(vars(self)))


_A100 = Device(tflops=312, memory_gib=80, memory_gb_per_s=2039, link_gb_per_s=300)
_H100 = Device(tflops=989, memory_gib=80, memory_gb_per_s=3350, link_gb_per_s=450, sustained=0.71)

# Each with the gigabits of network per device that its maker's own hosts have.
DEVICES = {
    device.name: (device, network_gbps)
    for device, network_gbps in (
        (replace(_A100, name="a100-40gb", memory_gib=40, memory_gb_per_s=1555), 200),
        (replace(_A100, name="a100-80gb"), 200),
        (replace(_H100, name="h100-80gb"), 400),
        (replace(_H100, name="h200-141gb", memory_gib=140, memory_gb_per_s=4800), 400),
    )
}


def find_device(device: str | Device | Mapping[str, Any]) -> Device:
    if isinstance(device, Device):
        return device
    if isinstance(device, Mapping):
        return Device(**device)
    if not isinstance(device, str):
        raise TypeError(f"device must be a name or a Device, not {type(device).__name__}")
    if device.lower() not in DEVICES:
        raise ValueError(
            f"there is no device {device!r}; choose from {', '.join(DEVICES)}, or give its figures"
        )
    return DEVICES[device.lower()][0]


@dataclass(frozen=True, init=False)
class Cluster:
    """`devices` equal devices, `per_host` consecutive ranks to a host.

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
        per_host: int = 8,
        network_gbps: float | None = None,
        constants: Constants | None = None,
        measurements: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(constants, Constants | None):
            raise TypeError(f"constants must be Constants, not {type(constants).__name__}")
        given = {"devices": devices, "per_host": per_host, "network_gbps": network_gbps}
        vars(self).update(
            device=find_device(device),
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
