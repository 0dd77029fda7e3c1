"""Every rank has the towers whole, and runs them on the images and clips that come with a step."""

from tests.towers.conftest import family  # noqa: F401
from tests.towers.oracle import assert_matches, open_engine
from tests.towers.test_prompts import mixed_prompts


def test_images_whose_tokens_see_each_other_give_the_logprobs_of_transformers(in_threads, family):  # noqa: F811
    folder, model = family("26B-A4B")
    with open_engine(folder, tensor_parallel_size=2, enable_expert_parallel=True) as engine:
        assert_matches(engine, model, mixed_prompts("26B-A4B")[1:3])
