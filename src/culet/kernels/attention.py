"""Attention over the paged cache, from raw projections: head norms, RoPE, the cache write, and the softmax."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from culet.config.model import AttentionKind
from culet.kernels.attention_work import DECODE_QUERIES, AttentionTiles
from culet.kernels.batch import POSITION, SLOT, SOFT
from culet.kernels.cache import LayerCache
from culet.kernels.residual import rms_norm
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel
from culet.pages.geometry import PAGE_TOKENS

_ROTATE_WARPS = 4
# For a kernel that takes only queries which `rotate` has prepared.
_PREPARED_ARGUMENTS = (
    "qkv", "qkv_stride", "rows", "page_table", "table_stride", "cache", "page_stride", "score_scale", "value_scale"
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer's attention."""

    kind: AttentionKind
    num_heads: int
    score_scale: float
    eps: float
    q_norm: Tensor | None  # Without it, neither keys nor values are normalised.
    k_norm: Tensor | None  # A layer that borrows its keys has none.


@dataclass(frozen=True, slots=True)
class WorkList:
    items: Tensor  # [capacity, 4] int32: see `attention_work`.
    tiles: AttentionTiles
    earlier_rows: int = 0  # The most rows of a decode's sequence that can lie in items before its own.


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """A step's rows, for the layers of one kind."""

    rows: Tensor  # [tokens, 4] int32: see `batch`.
    turns: Tensor  # [tokens, head_dim / 2, 2] float32: RoPE's cosines and sines.
    page_table: Tensor  # [slots, pages] int32
    # The rest is for the kernels. The keys before a decode's own must be in the cache before its kernel can start.
    decodes: WorkList | None = None
    chunks: WorkList | None = None
    sees_ahead: bool = False  # A soft token sees as many rows as `SOFT` says. All of them are in its chunk.


def rotate_twin(qkv: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    """The queries, normalised and turned. Keys and values, if `qkv` has them, go to the cache likewise."""
    cosine, sine = batch.turns[:, None].unbind(dim=-1)

    def prepared(heads: Tensor, weight: Tensor | None, turned: bool = True) -> Tensor:
        x = heads.float() if layer.q_norm is None else rms_norm(heads, weight, layer.eps)
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cosine - high * sine, high * cosine + low * sine], -1) if turned else x

    heads = torch.unflatten(qkv, 1, (-1, layer.kind.head_dim))
    if heads.shape[1] > layer.num_heads:
        k, v = heads[:, layer.num_heads :][:, : layer.kind.num_kv_heads], heads[:, -layer.kind.num_kv_heads :]
        kv = torch.stack([prepared(k, layer.k_norm), prepared(v, None, turned=False)], dim=1)
        real = batch.rows[:, SLOT] >= 0
        slots, positions = batch.rows[real, SLOT], batch.rows[real, POSITION]
        cache.write(batch.page_table[slots, positions // PAGE_TOKENS], positions, kv[real])
    return prepared(heads[:, : layer.num_heads], layer.q_norm).flatten(1).to(qkv.dtype)


def attend_twin(q: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    kind, out = layer.kind, torch.zeros_like(q)
    slots, counts = torch.unique_consecutive(batch.rows[:, SLOT], return_counts=True)
    for slot, count, end in zip(slots.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True):
        if slot < 0:
            continue
        rows = slice(end - count, end)
        positions = batch.rows[rows, POSITION]
        window = kind.window or int(positions[-1]) + 1
        keys = torch.arange(max(0, int(positions[0]) - window + 1), int(positions[-1]) + 1, device=q.device)
        k, v = cache.read(batch.page_table[slot, keys // PAGE_TOKENS], keys).unbind(dim=1)
        queries = q[rows].float().view(count, kind.num_kv_heads, -1, kind.head_dim)
        scores = torch.einsum("thgd,khd->hgtk", queries, k) * layer.score_scale
        distance = positions[:, None] - keys
        ahead = (batch.rows[rows, SOFT, None] - 1).clamp(min=0) if batch.sees_ahead else 0
        weights = scores.masked_fill((distance < -ahead) | (distance >= window), -torch.inf).softmax(dim=-1)
        out[rows] = torch.einsum("hgtk,khd->thgd", weights, v).flatten(1).to(q.dtype)
    return out


@checked
def rotate(gpu: Gpu | None, qkv: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    """See the twin."""
    if gpu is None:
        return rotate_twin(qkv, layer, batch, cache)
    q = _empty_heads(qkv, layer)
    constants, arguments = _head_arguments(qkv, layer, batch, cache)
    constants["ALL_HEADS"] = layer.num_heads + 2 * layer.kind.num_kv_heads * _has_kv(qkv, layer)
    grid = len(qkv), -(-constants["ALL_HEADS"] // _ROTATE_WARPS)
    gpu.launch(Kernel.of("rotate", 32 * _ROTATE_WARPS, **constants), grid, q=q, **arguments)
    return q


@checked
def attend(gpu: Gpu | None, q: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache) -> Tensor:
    """Attention for the queries that `rotate` gave. Padding rows of the result hold anything."""
    if gpu is None:
        return attend_twin(q, layer, batch, cache)
    return _launch(gpu, q, layer, batch, cache, raw=False)


@checked
def rotate_and_attend(
    gpu: Gpu | None, qkv: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache
) -> Tensor:
    """`rotate` and then `attend`. That is one kernel unless its blocks would need each other's new keys."""
    shares_new_keys = batch.decodes is not None and batch.decodes.earlier_rows > 0 and _has_kv(qkv, layer)
    if gpu is not None and batch.chunks is None and not shares_new_keys:
        return _launch(gpu, qkv, layer, batch, cache, raw=True)
    return attend(gpu, rotate(gpu, qkv, layer, batch, cache), layer, batch, cache)


def _launch(gpu: Gpu, qkv: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache, raw: bool) -> Tensor:
    kind, out = layer.kind, _empty_heads(qkv, layer)
    constants, arguments = _head_arguments(qkv, layer, batch, cache)
    arguments |= {"score_scale": layer.score_scale * cache.scales.keys, "value_scale": cache.scales.values}
    for work in (batch.decodes, batch.chunks):
        if work is None:
            continue
        tiles, decodes = work.tiles, work is batch.decodes
        threads, shared_bytes = 32 * tiles.warps, tiles.shared_bytes(kind.head_dim, cache.is_fp8)
        shape = constants | {"WINDOW": kind.window or 0}
        shape |= {"QUERIES": tiles.queries, "KEYS": tiles.keys, "STAGES": tiles.stages}
        shape["SEES_AHEAD"] = batch.sees_ahead and not decodes
        # Idle blocks keep the SMs alike: see `whole_waves`.
        padded_items = gpu.target.whole_waves(kind.num_kv_heads * len(work.items)) // kind.num_kv_heads
        grid = kind.num_kv_heads, max(len(work.items), padded_items)
        shared: dict[str, Argument] = {"work": work.items, "num_items": len(work.items), "out": out}
        if tiles.warpgroups:
            kernel = replace(Kernel.of("warpgroup_attention", threads, shared_bytes, **shape), extra_threads=128)
            gpu.launch(kernel, grid, **{name: arguments[name] for name in _PREPARED_ARGUMENTS}, **shared)
            continue
        if decodes:
            split_shape = len(work.items), kind.num_kv_heads, DECODE_QUERIES
            shared["split_out"] = torch.empty(*split_shape, kind.head_dim, dtype=out.dtype, device=out.device)
            shared["split_log_mass"] = torch.empty(split_shape, dtype=torch.float32, device=out.device)
        role = {"DECODE": decodes, "RAW": raw, "EARLIER_ROWS": work.earlier_rows, "OWNS_KV": _has_kv(qkv, layer)}
        kernel = Kernel.of("attention", threads, shared_bytes, LATE=tiles.late, **role, **shape)
        gpu.launch(kernel, grid, **arguments, **shared)
        if decodes:
            many = tiles.many_sequences
            sizes = {name: shape[name] for name in ("HEAD_DIM", "HEADS", "KV_HEADS", "QUERIES")}
            merge = Kernel.of("merge_splits", 256, BATCH=4 if many else 18, LATE=many, **sizes)
            gpu.launch(merge, grid, **shared)
    return out


def _has_kv(qkv: Tensor, layer: Attention) -> bool:
    return qkv.shape[1] > layer.num_heads * layer.kind.head_dim


def _empty_heads(like: Tensor, layer: Attention) -> Tensor:
    return torch.empty(len(like), layer.num_heads * layer.kind.head_dim, dtype=like.dtype, device=like.device)


def _head_arguments(
    qkv: Tensor, layer: Attention, batch: AttentionBatch, cache: LayerCache
) -> tuple[dict[str, int], dict[str, Argument]]:
    """The constants and arguments that head.cuh reads."""
    constants = {
        "HEAD_DIM": layer.kind.head_dim,
        "HEADS": layer.num_heads,
        "KV_HEADS": layer.kind.num_kv_heads,
        "VALUES_FROM_KEYS": layer.kind.shares_kv_projection,
        "HEAD_NORM": layer.q_norm is not None,
        "PAGE_TOKENS": PAGE_TOKENS,
        "FP8_CACHE": cache.is_fp8,
    }
    arguments: dict[str, Argument] = {
        "qkv": qkv,
        "qkv_stride": qkv.stride(0),
        "q_norm": layer.q_norm,
        "k_norm": layer.k_norm,
        "eps": layer.eps,
        "turns": batch.turns,
        "turns_stride": batch.turns.stride(0),
        "rows": batch.rows,
        "page_table": batch.page_table,
        "table_stride": batch.page_table.stride(0),
        "cache": cache.pages,
        "page_stride": cache.pages.stride(0),
        "inverse_key_scale": 1 / cache.scales.keys,
        "inverse_value_scale": 1 / cache.scales.values,
    }
    return constants, arguments
