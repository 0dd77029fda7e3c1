import pytest

from culet.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def smol_tokenizer(smollm2):
    return Tokenizer(smollm2)


@pytest.fixture(scope="session", params=["gemma_tokenizer", "smol_tokenizer"])
def tokenizer(request):
    """One tokenizer with byte fallback, and one at the level of bytes."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def gemma_oracle(gemma_text_files):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(gemma_text_files)
