"""A Gemma 4 so small that serving it costs little beside HTTP, with a token for each byte and a plain template.

python -m tests.server.toy FOLDER
"""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from culet.text.markers import ENDS_OF_TURN, MARKERS, THINK
from tests.checkpoints import tiny_gemma

SPECIAL = ["<pad>", "<bos>", "<|turn>", THINK, *ENDS_OF_TURN, *MARKERS]
SIZES = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 32,
    "hidden_size_per_layer_input": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "max_position_embeddings": 131_072,
}
TEMPLATE = """{{ bos_token }}{{ '<|think|>' if enable_thinking }}
{%- for message in messages %}<|turn>{{ message.role[0] + message.content }}<turn|>{% endfor %}
{{- '<|turn>m' if add_generation_prompt }}"""


def write_toy(folder):
    tiny_gemma(folder, **SIZES)
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "chat_template": TEMPLATE}))
    stop_ids = list(map(SPECIAL.index, ENDS_OF_TURN))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return folder


if __name__ == "__main__":
    write_toy(Path(sys.argv[1]))
