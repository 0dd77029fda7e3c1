"""The per-layer embedding block in one cluster, against the GEMMs and norms that it fuses."""

from dataclasses import replace

import pytest

from culet.kernels.fused.per_layer import PerLayerBlock, block_and_norm, block_and_project
from tests.kernels.checks import (
    assert_matches,
    assert_rounded_to_fp8,
    noise,
    norm_weight,
    random_matrix,
    random_residual,
    real_gpu,
)


@pytest.fixture(autouse=True)
def _on_hopper(gpu):
    if not gpu.target.num_wide_clusters:
        pytest.skip("this GPU has no clusters of 16 blocks")


def random_inputs(tokens, width, parts, activation="gelu", fp8=False):
    matrices = random_matrix(256, width, fp8), random_matrix(width, 256, fp8)
    branch, embedding = PerLayerBlock(*matrices, norm_weight(width), activation, 0.8), noise(tokens, 3, 256)[:, 1]
    return random_residual(tokens, width, parts, scale=1.0), branch, embedding, norm_weight(width)


def check(gpu, inputs, quantize):
    x, residual = block_and_norm(gpu, *inputs, quantize)
    expected_x, expected = block_and_norm(None, *inputs, False)
    assert_matches(residual.hidden, expected.hidden, 1e-2)
    (assert_rounded_to_fp8 if quantize else assert_matches)(x, expected_x, 1e-2)


@pytest.mark.parametrize(
    ("tokens", "width", "parts", "activation", "quantize"),
    [(1, 1024, 1, "gelu", False), (3, 512, 4, "silu", False), (37, 512, 2, "gelu", True), (15, 2560, 4, "gelu", True)],
)
def test_block_and_norm(gpu, tokens, width, parts, activation, quantize):
    check(gpu, random_inputs(tokens, width, parts, activation), quantize)


@real_gpu
@pytest.mark.parametrize("width", [1536, 2560])
@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 31, 48, 64, 96, 128, 190])
def test_block_at_real_sizes(gpu, tokens, width):
    check(gpu, random_inputs(tokens, width, 4), quantize=tokens > 8)


@pytest.mark.parametrize(
    ("clusters", "width", "fp8", "is_joined"),
    [(1, 512, False, True), (0, 512, False, False), (1, 768, False, False), (1, 512, True, False)],
)
def test_only_what_suits_a_cluster_takes_one(gpu, monkeypatch, clusters, width, fp8, is_joined):
    names, launch = [], gpu.launch
    monkeypatch.setattr(gpu, "target", replace(gpu.target, num_wide_clusters=clusters))
    monkeypatch.setattr(
        gpu, "launch", lambda kernel, *rest, **more: names.append(kernel.name) or launch(kernel, *rest, **more)
    )
    inputs = *random_inputs(3, width, 2, fp8=fp8), random_matrix(48, width, True)
    assert_matches(block_and_project(gpu, *inputs)[0], block_and_project(None, *inputs)[0], 1e-2)
    assert ("per_layer_block" in names) == is_joined
