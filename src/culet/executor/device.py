"""Picks the device and dtype, and refuses what the kernels cannot run."""

import os
from dataclasses import dataclass

import torch

from culet.config.drafter import DrafterConfig
from culet.config.engine import EngineConfig
from culet.config.model import ModelConfig
from culet.errors import ConfigError
from culet.kernels.attention_work import DECODE_QUERIES
from culet.kernels.drafts import MAX_CLUSTERS, MAX_SEARCHED_CLUSTERS
from culet.kernels.experts import MAX_CHOSEN, MAX_EXPERTS
from culet.kernels.runtime.check import CheckedGpu
from culet.kernels.runtime.gpu import Gpu

_HEAD_DIMS = (64, 128, 256, 512)
_MAX_PER_LAYER_WIDTH = 256


@dataclass(frozen=True, slots=True)
class Device:
    torch_device: torch.device
    dtype: torch.dtype
    name: str
    gpu: Gpu | None  # None runs the twins.

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    def free_and_total_bytes(self) -> tuple[int, int]:
        if self.is_cuda:
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()
        # The host's arena is committed only as its pages are touched.
        total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return total_bytes, total_bytes


def open_device(config: EngineConfig, model: ModelConfig) -> Device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return Device(torch.device("cpu"), torch.bfloat16 if config.dtype == "bfloat16" else torch.float32, "CPU", None)
    if not torch.cuda.is_available():
        raise ConfigError("--device is cuda, but torch finds no GPU; check the driver, or use --device cpu.")
    name = torch.cuda.get_device_name()
    if torch.cuda.get_device_capability() < (8, 0):
        raise ConfigError(f"The {name} has no bfloat16 tensor cores; Culet needs sm_80 or newer, or --device cpu.")
    if config.dtype == "float32":
        raise ConfigError("The GPU kernels compute in bfloat16; --dtype float32 needs --device cpu.")
    check_kernel_sizes(model)

    from culet.kernels.runtime.driver import CudaGpu  # The CUDA bindings are not installed on every platform.

    gpu = CudaGpu()
    if gpu.target.real_arch:
        name += f" as sm_{gpu.target.arch}"
    index = torch.cuda.current_device()
    return Device(torch.device("cuda", index), torch.bfloat16, name, CheckedGpu(gpu, gpu.identity))


def check_drafter_sizes(drafter: DrafterConfig) -> None:
    check_kernel_sizes(drafter.text)
    clusters = drafter.clusters
    if clusters and (clusters.count > MAX_CLUSTERS or clusters.num_searched > MAX_SEARCHED_CLUSTERS):
        raise ConfigError(
            f"The drafter searches {clusters.num_searched} of {clusters.count} centroids, but the GPU kernels search "
            f"at most {MAX_SEARCHED_CLUSTERS} of {MAX_CLUSTERS}."
        )


def check_kernel_sizes(model: ModelConfig) -> None:
    widths = {"hidden size": model.hidden_size, "per-layer embedding width": model.per_layer_width}
    widths |= {f"MLP width in layer {index}": layer.mlp_width for index, layer in enumerate(model.layers)}
    widths |= {"expert width": model.experts.width} if model.experts else {}
    faults = [f"its {name} is {width}, not a multiple of 16" for name, width in widths.items() if width % 16]
    if model.per_layer_width > _MAX_PER_LAYER_WIDTH:
        faults.append(f"its per-layer embedding width is {model.per_layer_width}, over {_MAX_PER_LAYER_WIDTH}")
    if (experts := model.experts) and (experts.count > MAX_EXPERTS or experts.num_chosen > MAX_CHOSEN):
        faults.append(f"it picks {experts.num_chosen} of {experts.count} experts, over {MAX_CHOSEN} of {MAX_EXPERTS}")
    for kind in model.kinds:
        if kind.head_dim not in _HEAD_DIMS:
            faults.append(f"its head width is {kind.head_dim}, not one of {_HEAD_DIMS}")
        if (group := model.num_heads // kind.num_kv_heads) > DECODE_QUERIES:
            faults.append(f"it has {group} query heads for each KV head, over {DECODE_QUERIES}")
    if faults:
        raise ConfigError(f"The GPU kernels cannot run this model: {faults[0]}. Use --device cpu.")
