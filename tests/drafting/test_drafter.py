"""The drafter's steps inside the engine, against transformers' on the same tokens."""

import random
from contextlib import closing

import pytest
import torch

from culet.config.engine import EngineConfig
from culet.engine.engine import Engine
from culet.kernels.batch import POSITION, TOKEN
from culet.model.drafter import Drafter
from culet.request import Request, Sampling
from tests.accuracy import ALLOWED_RATIO, CHAOS_THRESHOLD
from tests.checkpoints import FULL, GEMMA, LIKE_12B, SLIDING, tiny_drafter, tiny_gemma
from tests.drafting.oracle import draft_step, read_target

NUM_DRAFTS = 3
E4B = GEMMA | {"vocab_size": 262144, "hidden_size": 2560, "num_attention_heads": 8, "sliding_window": 512}
E4B |= {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
E4B_DRAFTER = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4}
E4B_DRAFTER |= {"layer_types": [SLIDING, SLIDING, SLIDING, FULL], "centroids": 2048, "searched": 32}


def record(monkeypatch, folder, drafter_path, prompt_length, **flags):
    """One request's tokens, and for each step of the drafter its round's position, its draft and its carry."""
    speculation = {"model": str(drafter_path), "num_speculative_tokens": NUM_DRAFTS}
    limits = {"max_model_len": prompt_length + 32, "max_num_seqs": 1, "max_num_batched_tokens": 128}
    config = EngineConfig(str(folder), speculative_config=speculation, enforce_eager=True, **limits, **flags)
    token_ids, steps, draft = random.Random(0).choices(range(512), k=prompt_length), [], Drafter.draft

    def recorded(self, gpu, step, carry, out):
        carry = draft(self, gpu, step, carry, out)
        steps.append((int(step.rows[0, POSITION]) + 1, int(step.rows[0, TOKEN]), carry[0].float()))
        return carry

    with closing(Engine(config)) as engine:
        monkeypatch.setattr(Drafter, "draft", recorded)
        engine.add(Request(0, list(token_ids), Sampling(), max_tokens=6))
        while engine.busy:
            token_ids += [token_id for update in engine.step() for token_id in update.token_ids]
    return token_ids, [step for step in steps if step[0] < len(token_ids)]


def replay(target, drafter, token_ids, steps):
    """transformers' logits and carries for those steps, following the same drafts."""
    token_ids = torch.tensor([token_ids], device=target.device)
    (target_states, donors), logits, carries = read_target(target, token_ids), [], []
    for index, (position, draft, _) in enumerate(steps):
        if index % NUM_DRAFTS == 0:
            fed, states = token_ids[:, position], target_states[:, position - 1]
        step_logits, states = draft_step(target, drafter, donors, position, fed, states)
        fed = fed.new_tensor([draft])
        logits.append(step_logits[0].float())
        carries.append(drafter.pre_projection.weight.chunk(2, dim=1)[1].float() @ states[0].float())
    return torch.stack(logits), torch.stack(carries)


@pytest.mark.parametrize(
    ("settings", "own"),
    [
        ({}, {"centroids": 32, "num_attention_heads": 2}),
        ({}, {"centroids": 32, "num_attention_heads": 2, "hidden_size": 256, "intermediate_size": 64}),
        ({}, {"centroids": None, "num_attention_heads": 2}),
        (LIKE_12B, {"centroids": None, "num_attention_heads": 4}),
    ],
    ids=["centroid", "narrow", "dense", "like 12B"],
)
def test_steps_match_transformers_in_float32(tmp_path, monkeypatch, settings, own):
    target, path = tiny_gemma(tmp_path / "target", **settings), tmp_path / "drafter"
    drafter = tiny_drafter(path, GEMMA | settings, **own)
    token_ids, steps = record(monkeypatch, tmp_path / "target", path, GEMMA["sliding_window"] - 3, device="cpu")
    logits, carries = replay(target, drafter, token_ids, steps)
    assert len(steps) >= 4 * NUM_DRAFTS
    assert [draft for _, draft, _ in steps] == logits.argmax(dim=1).tolist()
    torch.testing.assert_close(torch.stack([carry for *_, carry in steps]), carries, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("device", "settings", "overrides"), [("cpu", GEMMA, {}), ("cuda", E4B, E4B_DRAFTER)], ids=["tiny", "e4b"]
)
def test_steps_meet_the_accuracy_rule_in_bfloat16(tmp_path, monkeypatch, device, settings, overrides):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    target = tiny_gemma(tmp_path / "target", device=device, **settings)
    drafter = tiny_drafter(tmp_path / "drafter", settings, device=device, **overrides)
    length, flags = settings["sliding_window"] - 3, {"device": device, "dtype": "bfloat16"}
    token_ids, steps = record(monkeypatch, tmp_path / "target", tmp_path / "drafter", length, **flags)
    logits, exact = replay(target, drafter, token_ids, steps)
    for weight in (*target.parameters(), *drafter.parameters()):
        weight.data = weight.data.bfloat16()
    carries = torch.stack([carry for *_, carry in steps]), replay(target, drafter, token_ids, steps)[1]
    ours, theirs = (float((each - exact).norm() / exact.norm()) for each in carries)
    print(f"Culet {ours:.2%}, transformers {theirs:.2%}")
    assert ours <= ALLOWED_RATIO * theirs and theirs < CHAOS_THRESHOLD
    # Rounding may swap two close logits, or two centroids at the edge of those searched.
    assert sum(draft in row.topk(2).indices for (_, draft, _), row in zip(steps, logits, strict=True)) >= len(steps) - 2
