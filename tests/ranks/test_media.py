"""Every rank has the towers whole, and runs them on the images and clips that come with a step."""

import pytest

from tests.towers.conftest import family  # noqa: F401
from tests.towers.oracle import assert_matches, open_engine
from tests.towers.test_prompts import mixed_prompts


@pytest.mark.parametrize("name", ["E4B", "26B-A4B"])
def test_two_ranks_give_the_logprobs_of_transformers(in_threads, family, name):  # noqa: F811
    folder, model = family(name)
    with open_engine(folder, tensor_parallel_size=2) as engine:
        assert_matches(engine, model, mixed_prompts(name)[1::3])
