"""Inputs and comparisons that the kernel tests share."""

import pytest
import torch

from culet.kernels.layouts import Dense, Fp8

# The emulator runs a few million weights a second, so only the GPU takes whole real matrices.
real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too large to emulate; needs a GPU")


def noise(*shape, scale=1.0):
    return (scale * torch.randn(*shape)).bfloat16()


def norm_weight(width):
    return (0.5 + torch.rand(width)).bfloat16()


def random_matrix(outputs, inputs, fp8):
    values = torch.randn(outputs, inputs) * (0.5 + torch.rand(outputs, 1)) * inputs**-0.5
    return Fp8.quantize(values) if fp8 else Dense(values.bfloat16())


def assert_matches(actual, expected, tolerance=6e-3):
    """Each row's error is small against that row, and so is each single value's. bfloat16 rounds to within 4e-3."""
    assert actual.shape == expected.shape
    actual, expected = actual.float(), expected.float()
    error = actual - expected
    assert (error.norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all(), (error.norm() / expected.norm()).item()
    assert (error.abs() <= 2 * tolerance * expected.abs().amax(dim=-1, keepdim=True)).all()
