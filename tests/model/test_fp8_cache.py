"""With an FP8 KV cache, `LLM` gives the logprobs of transformers with its keys and values rounded the same way."""

import random

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from culet import LLM, SamplingParams
from culet.errors import CheckpointError
from tests.checkpoints import edit_tensors, tiny_gemma, tiny_llama
from tests.gguf_files import write_gguf

DIALECTS = {"compressed-tensors": "{half}_scale", "ModelOpt": "{half}_proj.{half}_scale"}
# Of keys and of values, for each layer that owns them. Some saturate, so that one layer's cannot pass for another's.
SCALES = [(0.011, 0.3), (0.002, 0.004), (0.0003, 1.7), (0.05, 0.02)]


def round_cache(model, scales):
    def attention(module, query, key, value, *args, **kwargs):
        key, value = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((key, value), scales[module.layer_idx], strict=True)
        )
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("rounded", attention)
    AttentionMaskInterface.register("rounded", sdpa_mask)
    model.set_attn_implementation("rounded")


def load(folder, kv_cache_dtype="fp8"):
    flags = {"max_model_len": 128, "max_num_batched_tokens": 32, "kv_cache_dtype": kv_cache_dtype}
    return LLM(str(folder), dtype="float32", device="cpu", skip_tokenizer_init=True, **flags)


def assert_matches(llm, model, scales):
    """Float32's last bit can tip a rounding, so the error is judged beside that of not rounding at all."""
    prompt = random.Random(0).choices(range(512), k=45)
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=5, ignore_eos=True)
    output = llm.generate([{"prompt_token_ids": prompt}], params)[0].outputs[0]
    tokens = torch.tensor([list(entries) for entries in output.logprobs])
    reported = torch.tensor([[entry.logprob for entry in entries.values()] for entries in output.logprobs])

    def error():
        logits = model(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
        return (logits.log_softmax(-1).gather(1, tokens) - reported).abs().mean()

    unrounded = error()
    round_cache(model, scales)
    assert error() < unrounded / 10


@pytest.mark.parametrize("dialect", DIALECTS)
def test_gemma_with_the_checkpoints_scales(tmp_path, dialect):
    model = tiny_gemma(tmp_path)
    scales = {
        f"model.layers.{layer}.self_attn.{DIALECTS[dialect].format(half=half)}": torch.tensor(scale)
        for layer, pair in enumerate([*SCALES, (9.0, 9.0)])  # A borrower's own scales mean nothing.
        for half, scale in zip("kv", pair, strict=True)
    }
    edit_tensors(tmp_path, scales)
    assert_matches(load(tmp_path), model, SCALES + SCALES[2:])


@pytest.mark.parametrize("build", [tiny_gemma, tiny_llama])
def test_scales_are_one_where_there_are_none(tmp_path, build):
    model = build(tmp_path)
    assert_matches(load(tmp_path, "fp8_e4m3"), model, [(1.0, 1.0)] * model.config.num_hidden_layers)


def test_a_gguf_has_no_scales(tmp_path):
    model = tiny_llama(tmp_path / "source")
    assert_matches(load(write_gguf(tmp_path / "model.gguf", model)), model, [(1.0, 1.0)] * 3)


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf, [1.0, 2.0]])
def test_a_bad_scale_is_named_only_where_it_is_needed(tmp_path, scale):
    tiny_llama(tmp_path)
    edit_tensors(tmp_path, {(name := "model.layers.1.self_attn.v_scale"): torch.tensor(scale)})
    with pytest.raises(CheckpointError, match=name):
        load(tmp_path)
    load(tmp_path, "auto")
