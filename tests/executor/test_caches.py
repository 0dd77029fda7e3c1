"""Each kind's view of the one arena."""

import pytest
import torch

from culet.executor.slots import allocate_caches
from culet.pages.geometry import ArenaGeometry
from culet.plan.memory import page_kinds
from tests.kernels.test_targets import MODELS, ShapesOnly


@pytest.mark.parametrize("dtype", ["auto", "fp8"])
def test_pages_have_gaps_and_stay_inside_their_slabs(dtype):
    model = MODELS["26B-A4B"].with_cache_dtype(dtype)
    geometry = ArenaGeometry(page_kinds(model, 2), 3)
    caches = allocate_caches(model, ShapesOnly("bf16"), geometry, torch.bfloat16, torch.device("cpu"))
    for kind, cache in enumerate(caches):
        count, start = geometry.pages_per_slab(kind), caches[0].pages.data_ptr()
        assert len(cache.pages) == 3 * count
        for index, page in enumerate(cache.pages):
            end = page.data_ptr() + page.nbytes - start
            assert page.is_contiguous() and page.data_ptr() - start == index * geometry.kinds[kind].page_bytes
            assert end < (index + 1) * geometry.kinds[kind].page_bytes <= (index // count + 1) * geometry.slab_bytes
