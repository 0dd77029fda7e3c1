"""Picks the device and dtype, measures its memory, and explains why it may be slow."""

import logging
import mmap
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from culet.config.engine import EngineConfig
from culet.config.model import ModelConfig
from culet.errors import ConfigError
from culet.executor import nvml
from culet.kernels.runtime.check import CheckedGpu
from culet.kernels.runtime.gpu import Gpu, Target
from culet.plan.hardware import HOST_RESERVE_BYTES, KNOWN_GPUS, Hardware, known_gpu, listed_gpu
from culet.plan.host_memory import room_for_experts
from culet.plan.sizes import tower_weight_bytes

logger = logging.getLogger(__name__)

_CUDA_12_DRIVER, _CUDA_13_DRIVER = 570, 580  # The least versions, for CUDA 12.8 and 13.0.
_IMITABLE_ARCHS = (80, 86, 89, 120, 121)  # Under CULET_ARCH, the last two use nothing that sm_90 lacks.
_MEMINFO = Path("/proc/meminfo")
_FULL_BYTES = 300 * 10**6


@dataclass(frozen=True, slots=True)
class Device:
    torch_device: torch.device
    dtype: torch.dtype
    name: str
    gpu: Gpu | None  # None runs the references.
    uuid: str = ""
    bytes_per_s: float = 0.0
    is_unified: bool = False

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    def hardware(self) -> Hardware:
        """The device's current memory, after emptying torch's cache."""
        host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if not self.is_cuda:
            # The host's arena is committed only as its pages are touched.
            return Hardware(self.name, host_bytes, host_bytes, is_gpu=False)
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        hidden_bytes = max(total_bytes - _memory_cap(), 0)
        free_bytes, total_bytes = max(free_bytes - hidden_bytes, 0), total_bytes - hidden_bytes
        if self.is_unified:  # CUDA counts the page cache as used, though Linux would reclaim it.
            free_bytes = max(_available_host_bytes() - HOST_RESERVE_BYTES, 0)
        copies_weights = self.gpu is None or not self.gpu.target.has_only_mma_sync
        return Hardware(
            self.name,
            total_bytes,
            free_bytes,
            self.bytes_per_s,
            is_unified=self.is_unified,
            copies_weights=copies_weights,
        )

    def hardware_for(self, model: ModelConfig, config: EngineConfig) -> Hardware:
        """With the host memory that each rank can pin, if the model has experts to put there."""
        hardware = self.hardware()
        if not model.experts or not hardware.is_gpu:
            return hardware
        tower_bytes = tower_weight_bytes(model, self.dtype, only_layers=True)
        return replace(hardware, pinnable_bytes=room_for_experts(config, tower_bytes))

    def held_bytes(self) -> int:
        """What torch has taken from the GPU."""
        return torch.cuda.memory_reserved() if self.is_cuda else 0

    def peak_bytes(self) -> int | None:
        """This process's peak GPU memory, including the CUDA context. None if that cannot be measured."""
        if not self.is_cuda or self.is_unified:
            return None
        users = nvml.users(self.uuid) or nvml.Users(1, None)
        if users.own_bytes is None and users.num_processes > 1:
            return None
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return (users.own_bytes or total_bytes - free_bytes) - self.held_bytes() + torch.cuda.max_memory_reserved()

    def pinned_view(self, host: Tensor) -> Tensor | None:
        """The host's tensor as one that kernels can read, or None if it cannot be pinned."""
        if not self.is_cuda:
            return host
        from culet.kernels.runtime.pinning import pinned_view

        return pinned_view(host)


def whole_pages(num_bytes: int) -> Tensor:
    """Host memory to be pinned. Its pages are huge if they can be, which kernels read faster over the bus."""
    pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def open_device(config: EngineConfig) -> Device:
    if config.device == "cpu" or not _finds_gpu(config):
        return Device(torch.device("cpu"), torch.bfloat16 if config.dtype == "bfloat16" else torch.float32, "CPU", None)
    index = torch.cuda.current_device()
    properties = torch.cuda.get_device_properties(index)
    name = properties.name
    if properties.major < 8:
        raise ConfigError(f"The {name} has no bfloat16 tensor cores; Culet needs sm_80 or newer, or --device cpu.")
    if config.dtype == "float32":
        raise ConfigError("The GPU kernels compute in bfloat16; --dtype float32 needs --device cpu.")

    from culet.kernels.runtime.driver import CudaGpu  # The CUDA bindings are not installed on every platform.

    gpu = CudaGpu(chosen_target)
    if gpu.target.real_arch or gpu.target.num_sms != properties.multi_processor_count:
        name += f" as {os.environ['CULET_ARCH']}"
    is_unified = bool(properties.is_integrated)
    # Vendors report the clock of soldered memory inconsistently, so the table is more reliable there.
    listed = [known.bytes_per_s for known in KNOWN_GPUS if is_unified and known.name.split()[-1] in name]
    bytes_per_s = listed[0] if listed else gpu.memory_bytes_per_s()
    checked = CheckedGpu(gpu, gpu.identity)
    return Device(
        torch.device("cuda", index), torch.bfloat16, name, checked, str(properties.uuid), bytes_per_s, is_unified
    )


def chosen_target(own: Target) -> Target:
    """The GPU's own target, unless CULET_ARCH names another's code path, as in sm_89, or a card, as in RTX 4090."""
    name = os.environ.get("CULET_ARCH")
    if not name or name == f"sm_{own.arch}":
        return own
    others = [replace(own, arch=arch, real_arch=own.arch) for arch in _IMITABLE_ARCHS if min(arch, 90) <= own.arch]
    paths = {f"sm_{other.arch}": other for other in others if other.block_shared_bytes <= own.block_shared_bytes}
    paths[f"sm_{own.arch}"] = own
    card = listed_gpu(name)
    if card and card.chip and (path := paths.get(f"sm_{card.chip.arch}")):
        return replace(path, num_sms=card.chip.num_sms, l2_bytes=card.chip.l2_mib << 20)
    if name not in paths:
        cards = [gpu.name for gpu in KNOWN_GPUS if gpu.chip and f"sm_{gpu.chip.arch}" in paths]
        raise ConfigError(f"CULET_ARCH is {name!r}, but this GPU can imitate only {', '.join([*paths, *cards])}.")
    return paths[name]


def _finds_gpu(config: EngineConfig) -> bool:
    """Whether torch can use a GPU. If the machine has one that it cannot, raises or logs the reason."""
    if torch.cuda.is_available():
        return True
    driver = None if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else nvml.driver_version()
    release = int(driver.partition(".")[0]) if driver else 0
    is_cuda_13 = torch.version.cuda is not None and not torch.version.cuda.startswith("12.")
    if driver and release < (_CUDA_13_DRIVER if is_cuda_13 else _CUDA_12_DRIVER):
        other_torch = "install torch for CUDA 12.8, " if release >= _CUDA_12_DRIVER else ""
        raise ConfigError(
            f"The NVIDIA driver is version {driver}, but CUDA 13 needs {_CUDA_13_DRIVER} or newer, and CUDA 12.8 "
            f"{_CUDA_12_DRIVER}; upgrade it (under WSL2, on Windows), {other_torch}or use --device cpu."
        )
    fault = "torch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES, and give Docker --gpus all"
    if driver and torch.version.cuda is None:
        fitting = "13" if release >= _CUDA_13_DRIVER else "12.8"
        fault = f"torch {torch.__version__} is built without CUDA; install a build for CUDA {fitting}"
    if config.device == "cuda":
        raise ConfigError(f"--device is cuda, but {fault}, or use --device cpu.")
    if driver:
        logger.warning("Running on the CPU, since %s.", fault)
    return False


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def _memory_cap() -> int:
    """CULET_GPU_MEMORY makes a large GPU plan as a smaller card would."""
    name = os.environ.get("CULET_GPU_MEMORY")
    try:
        return known_gpu(name).total_bytes if name else sys.maxsize
    except ConfigError:
        raise ConfigError(f"CULET_GPU_MEMORY is {name!r}, but it must be a card, or a size such as 16GB.") from None


def _available_host_bytes() -> int:
    fields = dict(line.split(":") for line in _MEMINFO.read_text().splitlines())
    return 1024 * int(fields["MemAvailable"].split()[0])


def likely_causes(device: Device, is_eager: bool) -> list[str]:
    """Reasons why this GPU may decode far more slowly than it should."""
    causes = []
    if isinstance(device.gpu, CheckedGpu) and device.gpu.failed:
        causes.append(f"{', '.join(device.gpu.failed)} failed the check of the kernels and fell back")
    if is_eager:
        causes.append("--enforce-eager leaves every launch to Python")
    # Windows lets an allocation succeed that does not fit, and serves it over PCIe.
    if is_wsl() and device.hardware().free_bytes < _FULL_BYTES:
        causes.append(
            "the GPU's memory is full, so WSL2 may have moved some to the host (lower --gpu-memory-utilization)"
        )
    if (users := nvml.users(device.uuid)) and users.num_processes > 1:
        causes.append(f"{users.num_processes} processes are using the GPU")
    if clock := nvml.slow_clock(device.uuid):
        causes.append(clock)
    return causes
