"""Structured output as a user asks for it."""

import json
import re

from culet import LLM, SamplingParams, StructuredOutputsParams
from tests.checkpoints import tiny_llama
from tests.gguf_files import write_gguf


def test_real_weights_answer_in_json(smollm2):
    fields = {"capital": {"type": "string", "maxLength": 12}, "in_europe": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    params = SamplingParams(temperature=0, max_tokens=40, structured_outputs=StructuredOutputsParams(json=schema))
    llm = LLM(smollm2, device="cpu", max_model_len=128)
    (result,) = llm.chat([{"role": "user", "content": "What is the capital of France? Answer in JSON."}], params)
    assert json.loads(result.outputs[0].text)["capital"] == "Paris" and result.outputs[0].finish_reason == "stop"


def test_a_gguf_file_follows_a_regex(smollm2, tmp_path):
    model = tiny_llama(tmp_path, vocab_size=49152, hidden_size=32, num_hidden_layers=1)
    llm = LLM(write_gguf(tmp_path / "m.gguf", model, text_folder=smollm2), device="cpu", max_model_len=64)
    params = SamplingParams(max_tokens=40, structured_outputs=StructuredOutputsParams(regex="(é| a)[0-9]{3}🦀"))
    (output,) = llm.generate("Hi", params)[0].outputs
    assert re.fullmatch("(é| a)[0-9]{3}🦀", output.text) and output.finish_reason == "stop"
