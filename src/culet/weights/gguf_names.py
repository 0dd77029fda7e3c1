"""What llama.cpp calls each module."""

from collections.abc import Container

from culet.weights.experts import ExpertMatrix

_OUTSIDE_LAYERS = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "post_feedforward_layernorm": "post_ffw_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def gguf_name(module: str, family: str) -> str:
    """Without the ".weight" that ends all but a router's scales."""
    if not module.startswith("layers."):
        return _OUTSIDE_LAYERS[module]
    _, index, inner = module.split(".", 2)
    if family == "llama" and inner == "post_attention_layernorm":
        inner = "pre_feedforward_layernorm"  # Which is what that norm is, in Llama.
    return f"blk.{index}.{_IN_LAYERS[inner]}"


def expert_holder(expert: ExpertMatrix, tensors: Container[str]) -> str:
    """The module that holds an expert's matrix, in a file with these tensors."""
    joined = expert.holder(with_gate_beside_up=True)
    return joined if f"{gguf_name(joined, 'gemma4')}.weight" in tensors else expert.holder(with_gate_beside_up=False)
