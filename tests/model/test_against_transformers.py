"""On the CPU in float32, `LLM` gives transformers' logprobs, however the work is batched, chunked or preempted."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from culet import LLM, SamplingParams
from tests.checkpoints import (
    FULL,
    GEMMA,
    LIKE_12B,
    LIKE_26B,
    SLIDING,
    compress_to_fp8,
    edit_config,
    make_multimodal,
    tiny_drafter,
    tiny_gemma,
    tiny_llama,
)

PROMPT_LENGTHS = (1, 15, 23, 49, 110)  # The window is 24 and a page is 16.
E2B_LIKE = {
    "num_key_value_heads": 1,
    "use_double_wide_mlp": True,
    "num_hidden_layers": 9,
    "num_kv_shared_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 3,
}
# At this size, some pairs keep their speed, some slow down and some blend.
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def assert_matches(folder, model, *, lengths=PROMPT_LENGTHS, max_tokens=12, **flags):
    rng = random.Random(0)
    prompts = [[rng.randrange(model.config.vocab_size) for _ in range(length)] for length in lengths]
    llm = LLM(str(folder), dtype="float32", device="cpu", max_model_len=128, skip_tokenizer_init=True, **flags)
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=5, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)

    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        logits = model(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
        assert len(output.token_ids) == max_tokens
        assert list(output.token_ids) == logits.argmax(-1).tolist()
        for reported, expected in zip(output.logprobs, logits.log_softmax(-1), strict=True):
            assert len(reported) == 5
            assert [entry.logprob for entry in reported.values()] == pytest.approx(
                expected[list(reported)].tolist(), abs=1e-3
            )
    return llm


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({}, id="like E4B"),
        pytest.param(E2B_LIKE, id="like E2B"),
        pytest.param(LIKE_12B, id="like 12B"),
        pytest.param(LIKE_26B, id="like 26B-A4B"),
        pytest.param({"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}, id="plain"),
        pytest.param({"tie_word_embeddings": False, "final_logit_softcapping": None}, id="own head, no cap"),
        pytest.param({"final_logit_softcapping": 2.0}, id="tight cap"),
        pytest.param(
            {"hidden_size": 40, "intermediate_size": 52, "hidden_size_per_layer_input": 6, "vocab_size": 101},
            id="odd sizes",
        ),
    ],
)
def test_gemma(tmp_path, overrides):
    assert_matches(tmp_path, tiny_gemma(tmp_path, **overrides))


def test_gemma_as_google_publishes_it(tmp_path):
    model = tiny_gemma(tmp_path)
    edit_config(tmp_path, remove=["per_layer_config"], global_head_dim=512, num_global_key_value_heads=None)
    make_multimodal(tmp_path)
    assert_matches(tmp_path, model)


def test_gemma_with_fewer_kv_heads_on_full_layers(tmp_path):
    full_layers = {index: {"head_dim": 512, "num_key_value_heads": 1} for index in (1, 3, 5)}
    assert_matches(tmp_path, tiny_gemma(tmp_path, per_layer_config=full_layers))


def test_sharded_float32(tmp_path):
    model = tiny_gemma(tmp_path / "single")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="2MB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    assert_matches(tmp_path / "sharded", model)


@pytest.mark.parametrize("build", [tiny_gemma, tiny_llama])
def test_fp8_from_compressed_tensors(tmp_path, build):
    model = build(tmp_path)
    compress_to_fp8(tmp_path, model)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
def test_llama3(tmp_path, head_dim, spelling):
    rope = LLAMA3_SCALING | {"rope_theta": 5e5}
    model = tiny_llama(tmp_path, head_dim=head_dim, rope_parameters=rope, tie_word_embeddings=head_dim == 128)
    if spelling == "rope_scaling":
        edit_config(tmp_path, remove=["rope_parameters"], rope_scaling=LLAMA3_SCALING, rope_theta=5e5)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("build", [tiny_gemma, tiny_llama])
@pytest.mark.parametrize("step_tokens", [7, 40])
def test_chunked(tmp_path, build, step_tokens):
    assert_matches(tmp_path, build(tmp_path), max_num_seqs=3, max_num_batched_tokens=step_tokens)


def test_experts_in_chunks_and_with_drafts(tmp_path):
    model = tiny_gemma(tmp_path / "target", **LIKE_26B)
    tiny_drafter(tmp_path / "drafter", GEMMA | LIKE_26B, centroids=None)
    speculation = {"model": str(tmp_path / "drafter"), "num_speculative_tokens": 2}
    llm = assert_matches(tmp_path / "target", model, max_num_batched_tokens=20, speculative_config=speculation)
    assert llm.stats()["drafted_tokens"] > 0


def test_12b_as_google_publishes_it(tmp_path):
    model = tiny_gemma(tmp_path, **LIKE_12B)
    edit_config(tmp_path, remove=["per_layer_config"], global_head_dim=512, num_global_key_value_heads=1)
    make_multimodal(tmp_path)
    edit_config(tmp_path, model_type="gemma4_unified")
    assert_matches(tmp_path, model, lengths=(30,))


@pytest.mark.parametrize(("build", "kv_bytes"), [(tiny_gemma, 4_000_000), (tiny_llama, 500_000)])
def test_preempted(tmp_path, build, kv_bytes):
    flags = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": kv_bytes}
    llm = assert_matches(tmp_path, build(tmp_path), lengths=(9, 14, 20, 30), max_tokens=70, **flags)
    assert llm.stats()["preemptions"] > 0


def test_smollm2_says_what_transformers_says(smollm2):
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Count to ten.")]
    llm = LLM(str(smollm2), dtype="float32", device="cpu", max_model_len=128)
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=16))

    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    for chat, result in zip(chats, results, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
        assert result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert "Paris" in results[0].outputs[0].text
