"""Looks for the reason why a GPU decodes far more slowly than it should."""

import platform

from culet.executor import nvml
from culet.executor.device import Device
from culet.kernels.runtime.check import CheckedGpu

_FULL_BYTES = 300 * 10**6


def likely_causes(device: Device, is_eager: bool) -> list[str]:
    causes = []
    if isinstance(device.gpu, CheckedGpu) and device.gpu.failed:
        causes.append(f"{', '.join(device.gpu.failed)} failed the check of the kernels and fell back")
    if is_eager:
        causes.append("--enforce-eager leaves every launch to Python")
    # Windows lets an allocation succeed that does not fit, and serves it over PCIe.
    if "microsoft" in platform.release().lower() and device.hardware().free_bytes < _FULL_BYTES:
        causes.append(
            "the GPU's memory is full, so WSL2 may have moved some to the host (lower --gpu-memory-utilization)"
        )
    if (users := nvml.users(device.uuid)) and users.num_processes > 1:
        causes.append(f"{users.num_processes} processes are using the GPU")
    if clock := nvml.slow_clock(device.uuid):
        causes.append(clock)
    return causes
