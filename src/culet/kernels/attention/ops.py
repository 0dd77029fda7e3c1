"""Paged attention from the raw QKV projection: QK norm, RoPE, the KV cache write and attention itself."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from culet.config.model import AttentionKind
from culet.kernels.attention.cache import LayerCache
from culet.kernels.attention.work import AttentionTiles
from culet.kernels.batch import POSITION, SLOT, SOFT
from culet.kernels.fused.activations import Activations, output_arguments, quantize_rows, row_threads
from culet.kernels.fused.residual import rms_norm
from culet.kernels.lora.spec import Update, row_shrink_arguments, shrink_reference
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel
from culet.pages.geometry import PAGE_TOKENS

_ROTATE_WARPS = 4
_REFERENCE_QUERIES = 256  # Per iteration, to bound the score matrix.
_CHUNK_ROLE = {"DECODE": False, "SHARES": False, "OVERLAPS": False}
# Not passed to the prefill kernels, which take only queries that `rotate` has prepared.
_RAW_CONSTANTS = {"RAW", "OWNS_KV", "HEAD_NORM", "VALUE_NORM", "VALUES_FROM_KEYS"}
_RAW_ARGUMENTS = {"q_norm", "k_norm", "eps", "rope", "rope_stride", "inverse_key_scale", "inverse_value_scale"}


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer's attention."""

    kind: AttentionKind
    num_heads: int
    score_scale: float
    eps: float
    q_norm: Tensor | None  # Without it, neither keys nor values are normalised.
    k_norm: Tensor | None  # None in a KV-sharing layer.
    norms_values: bool = True


@dataclass(frozen=True, slots=True)
class WorkList:
    items: Tensor  # [capacity, 4] int32: see work.py.
    tiles: AttentionTiles
    earlier_rows: int = 0  # The most rows of one sequence that can precede a decode item, in other items.
    split_capacity: int = 0  # Of chunks: only so many leading items may be splits.


@dataclass(frozen=True, slots=True)
class PrefixList:
    work: WorkList
    shares: Tensor  # [tokens, 4] int32: `Share` of work.cuh.


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """A step's rows, for the layers of one kind."""

    rows: Tensor  # [tokens, 4] int32: see `batch`.
    rope: Tensor  # [tokens, head_dim / 2, 2] float32: RoPE's cosines and sines.
    page_table: Tensor  # [slots, pages] int32
    # Only the kernels use the rest. A decode's earlier keys must be cached before its kernel can start.
    decodes: WorkList | None = None
    chunks: WorkList | None = None
    prefixes: PrefixList | None = None  # Shared prefixes, which the decode items then skip.
    # A row sees `SOFT` rows from its own on: the rest of an image in a chunk or, without chunks, of a drafter's block.
    sees_ahead: bool = False


def rotate_reference(qkv: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    """The queries after norm and RoPE. Keys and values, if `qkv` has them, are written to the cache."""
    cosine, sine = batch.rope[:, None].unbind(dim=-1)

    def prepared(heads: Tensor, weight: Tensor | None, rotated: bool = True) -> Tensor:
        is_normed = layer.q_norm is not None and (rotated or layer.norms_values)
        x = rms_norm(heads, weight, layer.eps) if is_normed else heads.float()
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cosine - high * sine, high * cosine + low * sine], -1) if rotated else x

    heads = torch.unflatten(qkv, 1, (-1, layer.kind.head_dim))
    if heads.shape[1] > layer.num_heads:
        k, v = heads[:, layer.num_heads :][:, : layer.kind.num_kv_heads], heads[:, -layer.kind.num_kv_heads :]
        kv = torch.stack([prepared(k, layer.k_norm), prepared(v, None, rotated=False)], dim=1)
        real = batch.rows[:, SLOT] >= 0
        slots, positions = batch.rows[real, SLOT], batch.rows[real, POSITION]
        cache.write(batch.page_table[slots, positions // PAGE_TOKENS], positions, kv[real])
    return prepared(heads[:, : layer.num_heads], layer.q_norm).flatten(1).to(qkv.dtype)


def attend_reference(q: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    kind, out = layer.kind, torch.zeros_like(q)
    slots, counts = torch.unique_consecutive(batch.rows[:, SLOT], return_counts=True)
    for slot, count, end in zip(slots.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True):
        if slot < 0:
            continue
        positions = batch.rows[end - count : end, POSITION]
        window = kind.window or int(positions[-1]) + 1
        keys = torch.arange(max(0, int(positions[0]) - window + 1), int(positions[-1]) + 1, device=q.device)
        k, v = cache.read(batch.page_table[slot, keys // PAGE_TOKENS], keys).unbind(dim=1)
        for first in range(end - count, end, _REFERENCE_QUERIES):
            rows = slice(first, min(first + _REFERENCE_QUERIES, end))
            queries = q[rows].float().view(rows.stop - first, kind.num_kv_heads, -1, kind.head_dim)
            scores = torch.einsum("thgd,khd->hgtk", queries, k) * layer.score_scale
            distance = batch.rows[rows, POSITION, None] - keys
            ahead = (batch.rows[rows, SOFT, None] - 1).clamp(min=0) if batch.sees_ahead else 0
            weights = scores.masked_fill((distance < -ahead) | (distance >= window), -torch.inf).softmax(dim=-1)
            out[rows] = torch.einsum("hgtk,khd->thgd", weights, v).flatten(1).to(q.dtype)
    return out


@checked
def rotate(gpu: Gpu | None, qkv: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    """Applies the head norms and RoPE, writes the KV cache, and returns the queries."""
    if gpu is None:
        return rotate_reference(qkv, layer, batch, cache)
    q = _empty_heads(qkv, layer)
    constants, arguments = _head_arguments(qkv, layer, batch, cache)
    constants["ALL_HEADS"] = layer.num_heads + 2 * layer.kind.num_kv_heads * _has_kv(qkv, layer)
    grid = len(qkv), -(-constants["ALL_HEADS"] // _ROTATE_WARPS)
    gpu.launch(Kernel.of("rotate", 32 * _ROTATE_WARPS, **constants), grid, q=q, **arguments)
    return q


@checked
def attend(
    gpu: Gpu | None,
    q: Tensor,
    layer: Attention,
    batch: AttentionBatch,
    cache: LayerCache,
    quantize: bool = False,
    update: Update | None = None,
) -> Activations:
    """Attention for the queries that `rotate` gave. Padding rows of the result hold anything.

    Decodes alone, with `quantize`, may have an `update` of the next GEMM, whose `shrunk` this fills.
    """
    if gpu is not None:
        return _launch(gpu, q, layer, batch, cache, quantize, update, raw=False)
    out = attend_reference(q, layer, batch, cache)
    if update:
        update.shrunk.copy_(shrink_reference(out, update.lora))
    return quantize_rows(None, out) if quantize else out


@checked
def rotate_and_attend(
    gpu: Gpu | None,
    qkv: Tensor,
    layer: Attention,
    batch: AttentionBatch,
    cache: LayerCache,
    quantize: bool = False,
    update: Update | None = None,
) -> Activations:
    """`rotate` then `attend`, fused into one kernel if there are only causal decodes, with no shared prefix."""
    if gpu is not None and batch.chunks is None and batch.prefixes is None and not batch.sees_ahead:
        return _launch(gpu, qkv, layer, batch, cache, quantize, update, raw=True)
    return attend(gpu, rotate(gpu, qkv, layer, batch, cache), layer, batch, cache, quantize, update)


def _launch(
    gpu: Gpu,
    qkv: Tensor,
    layer: Attention,
    batch: AttentionBatch,
    cache: LayerCache,
    quantize: bool,
    update: Update | None,
    raw: bool,
) -> Activations:
    kind, out, prefixes = layer.kind, _empty_heads(qkv, layer), batch.prefixes
    constants, arguments = _head_arguments(qkv, layer, batch, cache)
    constants |= {"WINDOW": kind.window or 0, "RAW": raw, "OWNS_KV": _has_kv(qkv, layer), "SEES_AHEAD": False}
    arguments |= {"score_scale": layer.score_scale * cache.scales.keys, "value_scale": cache.scales.values}
    merged: dict[str, Argument] = {}
    if prefixes:
        merged["shares"] = arguments["shares"] = prefixes.shares
        merged["prefix_out"], merged["prefix_lse"] = parts, lse = _empty_splits(out, kind, prefixes.work)
        role = {"PREFIX": True, "SPLITS": False}
        _run(gpu, prefixes.work, constants | role, arguments | {"out": parts, "lse": lse}, pdl=False)
    partial: dict[str, Argument] = {}
    if chunks := batch.chunks:
        if chunks.split_capacity:
            split_chunks = replace(chunks, items=chunks.items[: chunks.split_capacity])
            partial["split_out"], partial["lse"] = _empty_splits(out, kind, split_chunks)
        role = _CHUNK_ROLE if chunks.tiles.kernel == "attention" else {"PREFIX": False, "SPLITS": bool(partial)}
        role = role | {"SEES_AHEAD": batch.sees_ahead}
        _run(gpu, chunks, constants | role, arguments | partial | {"out": out}, pdl=not batch.decodes)
    if work := batch.decodes:
        splits = dict(zip(("split_out", "split_lse"), _empty_splits(out, kind, work), strict=True))
        role = {"DECODE": True, "SHARES": prefixes is not None, "OVERLAPS": bool(prefixes or batch.chunks)}
        role["SEES_AHEAD"] = batch.sees_ahead and not batch.chunks
        _run(gpu, work, constants | role, arguments | splits | {"out": out})
    if partial:  # After the decodes, which overlap the chunks, and before their merge, which may quantize every row.
        _merge(gpu, out, layer, split_chunks, None, {"split_out": partial["split_out"], "split_lse": partial["lse"]})
    if work:
        return _merge(gpu, out, layer, work, prefixes, merged | splits, quantize, update)
    return quantize_rows(gpu, out) if quantize else out


def _merge(
    gpu: Gpu,
    whole: Tensor,
    layer: Attention,
    work: WorkList,
    prefixes: PrefixList | None,
    arguments: dict[str, Argument],
    quantize: bool = False,
    update: Update | None = None,
) -> Activations:
    """Reduces the splits of `work` and of its rows' prefixes. Rows that were not split are already in `whole`."""
    (tokens, width), kv_heads = whole.shape, layer.kind.num_kv_heads
    arguments = arguments | {"work": work.items, "num_items": len(work.items)}
    sizes = {"HEAD_DIM": layer.kind.head_dim, "HEADS": layer.num_heads, "KV_HEADS": kv_heads}
    sizes |= {"QUERIES": work.tiles.queries, "PREFIX_QUERIES": prefixes.work.tiles.queries if prefixes else 0}
    if not quantize and work.tiles.cluster > 1:
        return whole
    if not quantize:
        kernel = Kernel.of("merge_splits", 256, BATCH=work.tiles.merged_at_once, **sizes)
        gpu.launch(kernel, _grid(gpu, work, kv_heads), out=whole, **arguments)
        return whole
    out, outputs = output_arguments(whole, width, quantize)
    shrink, operands, blocks = row_shrink_arguments(update)
    kernel = Kernel.of(
        "merge_rows", row_threads(width), BATCH=min(work.tiles.merged_at_once, 8), QUANTIZE=True, **sizes | shrink
    )
    gpu.launch(
        kernel, (gpu.target.whole_waves(tokens * blocks),), whole=whole, tokens=tokens, **arguments | outputs | operands
    )
    return out


def _run(gpu: Gpu, work: WorkList, constants: dict[str, int], arguments: dict[str, Argument], pdl: bool = True) -> None:
    """Launches the kernel that the tiles name. One that decodes overlap must not use PDL: see attention.cuh."""
    tiles, kv_heads = work.tiles, constants["KV_HEADS"]
    constants = constants | {"QUERIES": tiles.queries, "KEYS": tiles.keys, "STAGES": tiles.stages}
    shared_bytes = tiles.shared_bytes(constants["HEAD_DIM"], bool(constants["FP8_CACHE"]))
    if tiles.kernel == "attention":
        is_kept = tiles.keeps_shared and constants["RAW"] and not constants["OWNS_KV"]
        constants |= {"LATE_TRIGGER": tiles.late_trigger, "EVICT_FIRST": tiles.evict_first and not is_kept}
        constants["EARLIER_ROWS"] = work.earlier_rows
        name = "cluster_attention" if tiles.cluster > 1 else tiles.kernel
        registers = 96 if constants["FP8_CACHE"] else 80  # The fewest that do not spill, so as to start beside a GEMV.
        constants |= {"CLUSTER": tiles.cluster, "REGISTERS": registers} if tiles.cluster > 1 else {}
        # Registers must not keep out the blocks that the splits were sized for. Zero leaves them to the compiler.
        resident = min(tiles.blocks_per_sm, gpu.target.resident_blocks(shared_bytes))
        constants["RESIDENT_BLOCKS"] = resident if resident > 1 else 0
        kernel = Kernel.of(name, 32 * tiles.warps, shared_bytes, **constants)
    else:
        constants = {name: value for name, value in constants.items() if name not in _RAW_CONSTANTS}
        arguments = {name: value for name, value in arguments.items() if name not in _RAW_ARGUMENTS}
        producers = 0 if tiles.kernel == "prefill_attention" else 128
        kernel = Kernel.of(tiles.kernel, 32 * tiles.warps, shared_bytes, producers, **constants)
    gpu.launch(kernel, _grid(gpu, work, kv_heads), pdl, work=work.items, num_items=len(work.items), **arguments)


def _grid(gpu: Gpu, work: WorkList, kv_heads: int) -> tuple[int, int]:
    """Padded with idle blocks to balance the SMs: see `whole_waves`."""
    width = kv_heads * work.tiles.cluster
    return width, max(len(work.items), gpu.target.whole_waves(width * len(work.items)) // width)


def _empty_splits(like: Tensor, kind: AttentionKind, work: WorkList) -> tuple[Tensor, Tensor]:
    """Buffers for each split's partial output and its base-2 log-sum-exp (LSE)."""
    shape = len(work.items), kind.num_kv_heads, work.tiles.queries
    outputs = torch.empty(*shape, kind.head_dim, dtype=like.dtype, device=like.device)
    return outputs, torch.empty(shape, dtype=torch.float32, device=like.device)


def _has_kv(qkv: Tensor, layer: Attention) -> bool:
    return qkv.shape[1] > layer.num_heads * layer.kind.head_dim


def _empty_heads(like: Tensor, layer: Attention) -> Tensor:
    return torch.empty(len(like), layer.num_heads * layer.kind.head_dim, dtype=like.dtype, device=like.device)


def _head_arguments(
    qkv: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache
) -> tuple[dict[str, int], dict[str, Argument]]:
    """The constants and arguments that qkv_head.cuh reads."""
    constants = {
        "HEAD_DIM": layer.kind.head_dim,
        "HEADS": layer.num_heads,
        "KV_HEADS": layer.kind.num_kv_heads,
        "VALUES_FROM_KEYS": layer.kind.shares_kv_projection,
        "HEAD_NORM": layer.q_norm is not None,
        "VALUE_NORM": layer.norms_values,
        "PAGE_TOKENS": PAGE_TOKENS,
        "FP8_CACHE": cache.is_fp8,
    }
    arguments: dict[str, Argument] = {
        "qkv": qkv,
        "qkv_stride": qkv.stride(0),
        "q_norm": layer.q_norm,
        "k_norm": layer.k_norm,
        "eps": layer.eps,
        "rope": batch.rope,
        "rope_stride": batch.rope.stride(0),
        "rows": batch.rows,
        "page_table": batch.page_table,
        "table_stride": batch.page_table.stride(0),
        "cache": cache.pages,
        "page_stride": cache.pages.stride(0),
        "inverse_key_scale": 1 / cache.scales.keys,
        "inverse_value_scale": 1 / cache.scales.values,
    }
    return constants, arguments
