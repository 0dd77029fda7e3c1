import json

import pytest

from culet.config.generation import GenerationDefaults, read_generation_defaults
from culet.errors import ConfigError


def read(folder, config, generation=None):
    (folder / "config.json").write_text(json.dumps(config))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_generation_defaults(folder)


def test_with_nothing_said_sampling_is_plain(tmp_path):
    assert read(tmp_path, {}) == GenerationDefaults(1.0, 0, 1.0, frozenset())


def test_each_setting_comes_from_the_first_file_that_has_it(tmp_path):
    config = {"eos_token_id": 9, "top_p": 0.5, "text_config": {"eos_token_id": 8, "top_k": 5}}
    generation = {"eos_token_id": [1, 106], "temperature": 0, "top_k": 64, "top_p": None}
    assert read(tmp_path, config) == GenerationDefaults(1.0, 5, 0.5, frozenset({9}))
    assert read(tmp_path, config, generation) == GenerationDefaults(0.0, 64, 0.5, frozenset({1, 106}))


@pytest.mark.parametrize(("key", "value"), [("temperature", -1), ("top_p", 2), ("top_k", 0.5), ("eos_token_id", ["1"])])
def test_a_bad_setting_is_named(tmp_path, key, value):
    with pytest.raises(ConfigError, match=f"generation_config.json: {key} is"):
        read(tmp_path, {}, {key: value})


def test_flags_replace_the_sampling_defaults_but_not_the_stop_tokens(tmp_path):
    read(tmp_path, {"top_k": 3}, {"temperature": 0.5, "top_p": 0.9, "eos_token_id": 7})
    (other := tmp_path / "other").mkdir()
    (other / "generation_config.json").write_text('{"top_k": 9, "eos_token_id": 8}')
    stops = frozenset({7})
    assert read_generation_defaults(tmp_path, "vllm") == GenerationDefaults(1.0, 0, 1.0, stops)
    assert read_generation_defaults(tmp_path, str(other)) == GenerationDefaults(1.0, 9, 1.0, stops)
    overrides = {"temperature": 0, "repetition_penalty": 1.0}
    assert read_generation_defaults(tmp_path, "auto", overrides) == GenerationDefaults(0.0, 3, 0.9, stops)
    with pytest.raises(ConfigError, match="override_generation_config: max_new_tokens is 5"):
        read_generation_defaults(tmp_path, "auto", {"max_new_tokens": 5})
