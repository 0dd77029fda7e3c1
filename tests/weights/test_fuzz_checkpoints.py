"""A damaged checkpoint either loads and answers, or is refused with an error of Culet's own."""

import json
import shutil
import struct

import pytest

from culet import LLM, SamplingParams, StructuredOutputsParams
from culet.errors import CuletError
from tests.checkpoints import tiny_gemma
from tests.gguf_files import write_gguf
from tests.mutations import cases, damage_bytes, damage_document
from tests.server.toy import SIZES

INDEX = "model.safetensors.index.json"
SMALL = {"device": "cpu", "max_model_len": 32, "max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 20}


def outcome(model, **flags):
    """Any other error fails the test."""
    try:
        llm = LLM(model, **SMALL, **flags)
        llm.generate([{"prompt_token_ids": [1, 2]} if flags else "Hi"], SamplingParams(max_tokens=1))
    except CuletError as error:
        return str(error)
    return "answered"


def damage_json(rng, data):
    return (
        damage_bytes(rng, data) if rng.random() < 0.2 else json.dumps(damage_document(rng, json.loads(data))).encode()
    )


@pytest.fixture
def folder(toy_folder, tmp_path):
    return shutil.copytree(toy_folder, tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", INDEX]
)
def test_a_damaged_json_file(folder, name):
    if name == INDEX:
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": "a.safetensors"}}))
    data = (folder / name).read_bytes()
    assert outcome(folder) == "answered"
    for rng in cases(10):
        (folder / name).write_bytes(damage_json(rng, data))
        assert outcome(folder)


def test_files_saved_on_windows_give_the_same_answer(folder):
    def answer():
        llm, form = LLM(folder, **SMALL), StructuredOutputsParams(regex="[a-z]+")
        params = SamplingParams(temperature=0, max_tokens=4, structured_outputs=form)
        return llm.chat([{"role": "user", "content": "Hi"}], params)[0].outputs[0].text

    clean = answer()
    for file in folder.glob("*.json"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert answer() == clean != ""


def test_a_damaged_safetensors_header(folder):
    data = (file := folder / "model.safetensors").read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    for rng in cases(10):
        header = damage_json(rng, data[8:end])
        file.unlink()  # An engine that is not yet collected may have it mapped.
        file.write_bytes(struct.pack("<Q", len(header)) + header + data[end:])
        assert outcome(folder)


def test_a_damaged_gguf_header(tmp_path):
    data = write_gguf(tmp_path / "whole.gguf", tiny_gemma(tmp_path, **SIZES | {"global_head_dim": 512})).read_bytes()
    for index, rng in enumerate(cases(20)):
        file = tmp_path / f"{index}.gguf"
        file.write_bytes(damage_bytes(rng, data, within=data.rindex(b".weight")))
        assert outcome(file, skip_tokenizer_init=True)
        file.unlink()
