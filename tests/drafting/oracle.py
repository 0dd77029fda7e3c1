"""A drafter's step as transformers computes it, given the target's keys and values explicitly."""

import torch

from tests.checkpoints import SLIDING


def read_target(target, token_ids):
    """The target's states after its final norm, and its donors' keys and values by layer type."""
    output = target.model(token_ids, use_cache=False, return_shared_kv_states=True)
    return output.last_hidden_state, output.shared_kv_states


def draft_step(target, drafter, donors, position, token_ids, states):
    """The logits and the next states, for tokens in a round that starts at `position`. It sees the keys before that."""
    firsts = {SLIDING: max(0, position - target.config.sliding_window + 1)}
    visible = {
        kind: tuple(half[:, :, firsts.get(kind, 0) : position] for half in pair) for kind, pair in donors.items()
    }
    output = drafter(
        inputs_embeds=torch.cat([target.model.embed_tokens(token_ids), states], dim=1)[:, None],
        position_ids=torch.full_like(token_ids[:, None], position),
        shared_kv_states=visible,
    )
    return output.logits[:, 0], output.last_hidden_state[:, 0]
