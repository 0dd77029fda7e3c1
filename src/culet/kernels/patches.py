"""The vision tower's heads on their way into attention: normalised, and turned by RoPE on two axes."""

import torch
from torch import Tensor

from culet.kernels.residual import rms_norm
from culet.kernels.runtime.gpu import Gpu, Kernel

_THREADS, _LANES = 256, 16


def prepare_patch_heads_twin(x: Tensor, norm: Tensor | None, turns: Tensor, eps: float) -> Tensor:
    heads = rms_norm(x, norm, eps)
    if norm is None:
        return heads.to(x.dtype)
    cosine, sine = turns[:, None].unbind(dim=-1)
    low, high = heads.view(*x.shape[:2], 2, 2, -1).unbind(dim=3)
    return torch.stack([low * cosine - high * sine, high * cosine + low * sine], dim=3).flatten(2).to(x.dtype)


def prepare_patch_heads(gpu: Gpu | None, x: Tensor, norm: Tensor | None, turns: Tensor, eps: float) -> Tensor:
    """For [patches, heads, head_dim]. Values, which have no `norm`, are not turned either.

    `turns` is [patches, 2, head_dim / 4, 2] float32: the cosines and sines for each axis, which has half of a head.
    """
    if gpu is None:
        return prepare_patch_heads_twin(x, norm, turns, eps)
    (num_patches, num_heads, head_dim), out = x.shape, torch.empty_like(x)
    kernel = Kernel.of("prepare_patch_heads", _THREADS, HEADS=num_heads, HEAD_DIM=head_dim, LANES=_LANES)
    blocks = -(-num_patches * num_heads * _LANES // _THREADS)
    gpu.launch(kernel, (blocks,), x=x, norm=norm, turns=turns, out=out, eps=eps, num_patches=num_patches)
    return out
