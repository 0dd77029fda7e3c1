import json
import shutil

import pytest
from tokenizers import AddedToken, decoders, models
from tokenizers import Tokenizer as Backend

from culet.text.tokenizer import Tokenizer
from tests.guided.harness import MARKERS, STOP_IDS, load

WORDS = ['{"', '":', '",', '"}', "true", "null", "call", ":", "name", "ab", "12", '":"', "},", "  ", "\n\n"]


@pytest.fixture(scope="session")
def folder(narrow_folder, tmp_path_factory):
    """The tiny Gemma, with a vocabulary of its markers, every byte and a few words. The last rows are padding."""
    folder = shutil.copytree(narrow_folder, tmp_path_factory.mktemp("guided") / "model")
    pieces = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    backend.add_special_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    return folder


@pytest.fixture(scope="session")
def tokenizer(folder):
    return Tokenizer(folder)


@pytest.fixture(scope="session")
def engine(folder):
    return load(folder)
