"""The memory that a model's weights will take, without reading any. The model is built on meta tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from culet.checkpoint.drafter import DrafterConfig
from culet.config.engine import EngineConfig
from culet.config.model import BlockDrafterConfig, ModelConfig
from culet.config.shard import Shard
from culet.kernels.attention.cache import CacheScales
from culet.kernels.moe.experts import Experts
from culet.kernels.quant.layouts import Matrix, Stack, Unfused
from culet.kernels.quant.packed import Format
from culet.kernels.sampling.screen import screen_bytes
from culet.model.adapters import Targets
from culet.model.block_drafter import BlockDrafter
from culet.model.gemma4 import PER_LAYER_TABLE, Gemma4, load_layer
from culet.model.llama import Llama
from culet.model.towers.load import ShapesOnly, load_towers
from culet.plan.offload import ExpertSizes
from culet.weights.cutting import cut_format
from culet.weights.expected import expected_formats
from culet.weights.formats import DENSE
from culet.weights.loader import with_stored_head
from culet.weights.selection import Selection
from culet.weights.stack import empty_matrix
from culet.weights.tally import TalliedWeights, bytes_of

_META = torch.device("meta")
# The allocator rounds each tensor up, and the CUDA context grows. On an H100, 26B-A4B and 31B lost 0.28 to 0.39 GB so.
_MOST_LOADING_BYTES, _MOST_LOADING_SHARE = 400 * 10**6, 0.05


@dataclass(frozen=True, slots=True)
class WeightSizes:
    num_bytes: int
    main_format: str = "bf16"
    table_bytes: int = 0  # The per-layer embeddings' part of `num_bytes`, which could stay in host memory.
    screen_bytes: int = 0  # What an int8 copy of the head, for screening logits, would add.
    layer_read_bytes: int = 0  # What a step of one token reads before the head.
    head_bytes: int = 0
    experts: ExpertSizes | None = None  # Unless none can leave the GPU.
    tower_layer_bytes: int = 0  # The part of `num_bytes` that could stay in host memory until an image or clip comes.
    loading_bytes: int = 0  # What loading them on a GPU may take beside `num_bytes`. Zero once that is measured.


def size_weights(
    config: EngineConfig, path: Path, model: ModelConfig, dtype: torch.dtype, formats: Selection | None = None
) -> WeightSizes:
    """On one rank, in the checkpoint's formats unless others are given."""
    shard = Shard.largest(with_stored_head(config, path, model), config)
    shapes = _Shapes(formats or expected_formats(config, path, model), shard, dtype)
    weights = TalliedWeights(shapes)
    layers: list[Experts] = []
    is_gemma = model.family == "gemma4"
    head = (Gemma4(shard.model, weights, on_experts=layers.append) if is_gemma else Llama(shard.model, weights)).head
    chosen_share = model.experts.num_chosen / model.experts.count if model.experts else 1
    read_bytes = sum(
        num_bytes * (chosen_share if ".experts." in module else 1)
        for module, num_bytes in shapes.num_bytes.items()
        if module not in ("embed_tokens", PER_LAYER_TABLE, "lm_head")
    )
    table_bytes = shapes.num_bytes.get(PER_LAYER_TABLE, 0)
    num_bytes = weights.num_bytes + tower_weight_bytes(model, dtype) + adapter_bytes(config, model, dtype)
    expert_bytes = tuple((each.gate_up.values.nbytes + each.down.values.nbytes) // each.num_held for each in layers)
    experts = ExpertSizes(layers[0].num_held, expert_bytes, chosen_share) if layers and layers[0].num_held > 1 else None
    sizes = WeightSizes(
        num_bytes, weights.main_format, table_bytes, screen_bytes(head), int(read_bytes), bytes_of(head.matrix), experts
    )
    loading_bytes = min(_MOST_LOADING_BYTES, int(_MOST_LOADING_SHARE * num_bytes))
    tower_layer_bytes = tower_weight_bytes(model, dtype, only_layers=True)
    return replace(sizes, tower_layer_bytes=tower_layer_bytes, loading_bytes=loading_bytes)


def adapter_bytes(config: EngineConfig, model: ModelConfig, dtype: torch.dtype) -> int:
    """Of the slots for LoRA adapters, on one rank."""
    num_slots = config.adapter_slots
    return num_slots and Targets(Shard.largest(model, config), config, dtype).num_bytes(num_slots)


def size_drafter(
    config: EngineConfig, path: Path, drafter: DrafterConfig | BlockDrafterConfig, dtype: torch.dtype
) -> int:
    """Its layers, head and projections, which is all but a few megabytes."""
    shard = Shard.largest(with_stored_head(config, path, drafter.text), config)
    text, weights = shard.model, TalliedWeights(_Shapes(expected_formats(config, path, drafter.text), shard, dtype))
    if isinstance(drafter, BlockDrafterConfig):
        BlockDrafter(replace(drafter, text=text), weights)
        return weights.num_bytes
    for index in range(len(text.layers)):
        load_layer(text, weights, index)
    weights.table("embed_tokens" if text.tied_head else "lm_head", text.vocab_size, text.hidden_size)
    return weights.num_bytes + 3 * drafter.target_width * text.hidden_size * dtype.itemsize


class _Shapes:
    """A `WeightSource` of the right shapes and layouts."""

    def __init__(self, formats: Selection, shard: Shard, dtype: torch.dtype) -> None:
        self._formats, self._shard, self._dtype = formats, shard, dtype
        self.num_bytes: dict[str, int] = {}  # Of each matrix, by the first module in it.

    def vector(self, module: str, width: int) -> Tensor:
        return torch.empty(width, dtype=self._dtype, device=_META)

    def scalar(self, name: str) -> float:
        return 1.0

    def cache_scales(self, layer: int) -> CacheScales:
        return CacheScales()

    def token_ids(self, name: str, vocab_size: int) -> Tensor:
        return torch.empty(vocab_size, dtype=torch.int32, device=_META)

    def table(self, module: str, rows: int, width: int) -> Matrix:
        return self.matrix(module, rows, width)

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        form = self._format(module, inputs)
        width = self._shard.cut(module, 0, inputs).inputs if form.is_reordered else inputs  # Ranks keep those whole.
        matrix = empty_matrix(form, outputs, width, _META, self._dtype)
        self.num_bytes[module] = bytes_of(matrix)
        return matrix

    def stack(self, parts: Mapping[str, int], inputs: int) -> Stack:
        runs = (list(run) for _, run in groupby(parts, lambda module: self._format(module, inputs)))
        matrices = tuple(self.matrix(run[0], sum(parts[module] for module in run), inputs) for run in runs)
        return matrices[0] if len(matrices) == 1 else Unfused(matrices)

    def _format(self, module: str, inputs: int) -> Format:
        cut = self._shard.cut(module, 0, inputs)
        return cut_format(self._formats(module, cut.inputs) or DENSE, cut.columns)


def tower_weight_bytes(model: ModelConfig, dtype: torch.dtype, only_layers: bool = False) -> int:
    weights = ShapesOnly()
    load_towers(model, weights)
    return (weights.in_layers if only_layers else weights.count) * dtype.itemsize
