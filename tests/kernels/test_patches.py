import pytest
import torch

from culet.kernels.patches import prepare_patch_heads
from tests.kernels.checks import assert_matches, noise, norm_weight


@pytest.mark.parametrize(("num_heads", "head_dim"), [(12, 64), (16, 72)])
@pytest.mark.parametrize("is_turned", [True, False])
def test_patch_heads(gpu, num_heads, head_dim, is_turned):
    angles = 7 * torch.rand(9, 2, head_dim // 4)
    turns = torch.stack([angles.cos(), angles.sin()], dim=-1)
    arguments = noise(9, num_heads, head_dim, scale=3.0), norm_weight(head_dim) if is_turned else None, turns, 1e-6
    assert_matches(prepare_patch_heads(gpu, *arguments), prepare_patch_heads(None, *arguments))
