"""Whole steps through the kernels, with their padding and work lists, against the same steps through the references."""

import functools
import json
import random
import shutil
from dataclasses import replace

import pytest
import torch

from culet.config.engine import EngineConfig
from culet.executor import executor as executor_module
from culet.executor import sharing
from culet.executor.device import open_device
from culet.executor.executor import Executor
from culet.executor.scoring import ScoredRun
from culet.executor.shapes import PaddedShapes
from culet.kernels.fused import per_layer
from culet.kernels.gemm import dispatch
from culet.kernels.sampling import screen
from culet.kernels.sampling.adjustments import UNMASKED, WITHHELD
from culet.pages.geometry import PAGE_TOKENS
from culet.request import Sampling, pack_ids
from culet.scheduler.step import Admission, Chunk, PageGrant, Sampled, StepPlan
from tests.checkpoints import CLUSTERED, FULL, LIKE_26B, tiny_gemma
from tests.kernels.emulator import EmulatedGpu, LaggingGpu
from tests.plans import launch, plan_of, positioned

NUM_SLOTS, PAGES_EACH = 3, 6


def tuned_executor(config, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_SKINNY_ROWS", 64)  # So that short prompts reach the products for many rows.
    if torch.cuda.is_available():
        return Executor(replace(config, device="cuda"))
    if not shutil.which("g++"):
        pytest.skip("running the kernels without a GPU needs g++")
    emulated = EmulatedGpu(num_sms=4)
    monkeypatch.setattr(executor_module, "open_device", lambda *args: replace(open_device(*args), gpu=emulated))
    return Executor(config)


def grants(arena):
    """Each kind takes its pages from its own end of the arena."""
    for kind in range(len(arena.kinds)):
        last = arena.num_slabs * arena.pages_per_slab(kind) - 1
        for page in range(NUM_SLOTS * PAGES_EACH):
            yield PageGrant(kind, *divmod(page, PAGES_EACH), last - page if kind else page)


@pytest.mark.parametrize(
    ("model", "kv_cache_dtype"), [("gemma_folder", "auto"), ("llama_folder", "auto"), ("llama_folder", "fp8")]
)
def test_steps_match_the_references(model, kv_cache_dtype, request, monkeypatch):
    folder = str(request.getfixturevalue(model))
    config = EngineConfig(
        folder, device="cpu", dtype="bfloat16", max_model_len=PAGES_EACH * PAGE_TOKENS, max_num_seqs=4
    )
    config = replace(config, kv_cache_dtype=kv_cache_dtype)
    tolerance = 0.03 if kv_cache_dtype == "auto" else 0.06  # FP8's coarse steps magnify small differences.
    references = Executor(config)
    tuned = tuned_executor(config, monkeypatch)
    tokens = random.Random(0).choices(range(512), k=90)
    admissions = [Admission(slot, Sampling(logprobs=0)) for slot in range(NUM_SLOTS)]
    plans = [
        plan_of(admissions, list(grants(references.memory.arena)), [], [Chunk(2, 0, tokens[:9], False)]),
        plan_of([], [], [], [Chunk(2, 9, tokens[9:76], True), Chunk(0, 0, tokens[70:73], True)]),
        plan_of([], [], [0, 2], [Chunk(1, 0, tokens[80:], True)]),
        plan_of([], [], [1, 2, 0], []),
        plan_of([], [], [2], []),
    ]
    for plan in plans:
        picked = [sampled.token_ids for sampled in launch(tuned, plan).collect()]
        launch(references, plan).collect()
        logits = tuned.logits.cpu()
        assert ((logits - references.logits).norm(dim=1) < tolerance * references.logits.norm(dim=1)).all()
        assert picked == logits.argmax(dim=1)[:, None].tolist()
        # Rounding may tip a close call, so the references go on from the kernels' picks.
        references._runner.tables.progress.last_tokens.copy_(tuned._runner.tables.progress.last_tokens)


def test_clusters_fuse_the_per_layer_blocks(tmp_path, monkeypatch):
    """One of them follows the last layer that owns keys, and so has only the rows that need logits."""
    tiny_gemma(tmp_path, **CLUSTERED, num_hidden_layers=3, num_kv_shared_layers=1, layer_types=[FULL] * 3)
    config = EngineConfig(str(tmp_path), device="cpu", dtype="bfloat16", max_model_len=PAGES_EACH * PAGE_TOKENS)
    config, rows, joined = replace(config, max_num_seqs=4, enforce_eager=True), [], per_layer.block_and_norm
    references, tuned = Executor(config), tuned_executor(config, monkeypatch)
    if not tuned._device.gpu.target.num_wide_clusters:
        pytest.skip("this GPU has no clusters of 16 blocks")
    counted = functools.wraps(joined)(lambda *arguments: rows.append(len(arguments[3])) or joined(*arguments))
    monkeypatch.setattr(per_layer, "block_and_norm", counted)
    admissions = [Admission(slot, Sampling(logprobs=0)) for slot in range(NUM_SLOTS)]
    chunks = [Chunk(slot, 0, [5 + slot, 9, 77], True) for slot in range(NUM_SLOTS)]
    for executor in references, tuned:
        launch(executor, plan_of(admissions, list(grants(references.memory.arena)), [], chunks)).collect()
    assert rows == [16, 4]
    assert ((tuned.logits.cpu() - references.logits).norm(dim=1) < 0.03 * references.logits.norm(dim=1)).all()


def test_the_head_is_screened_unless_a_sampled_slot_needs_its_whole_row(llama_folder, monkeypatch):
    config = EngineConfig(
        str(llama_folder), device="cpu", dtype="bfloat16", max_model_len=PAGES_EACH * PAGE_TOKENS, max_num_seqs=4
    )
    full = tuned_executor(config, monkeypatch)
    monkeypatch.setattr(screen, "_MIN_HEAD_WEIGHTS", 0)
    screened = tuned_executor(config, monkeypatch)
    samplings = Sampling(), Sampling(temperature=1.5, top_k=8, top_p=0.9, seed=3), Sampling(temperature=1.0, seed=4)
    admissions = [Admission(slot, sampling) for slot, sampling in enumerate(samplings)]
    chunks = [Chunk(slot, 0, [5 + slot, 9, 77], True) for slot in range(NUM_SLOTS)]
    steps = [
        (plan_of(admissions, list(grants(full.memory.arena)), [], chunks[:2]), True),
        (plan_of([], [], [0, 1], chunks[2:]), False),
        (plan_of([], [], [1, 0], []), True),
        (plan_of([Admission(2, Sampling())], [], [1], chunks[2:]), True),
        (plan_of([Admission(0, Sampling(logprobs=2))], [], [1], chunks[:1]), False),
    ]
    for plan, is_screened in steps:
        assert launch(screened, plan).collect() == launch(full, plan).collect()
        assert screened.logits.isinf().any() == is_screened


def test_the_full_head_takes_over_from_a_screen_that_rules_out_too_little(llama_folder, monkeypatch):
    monkeypatch.setattr(screen, "_MIN_HEAD_WEIGHTS", 0)
    monkeypatch.setattr(screen, "_GUARD_PERIOD", 2)
    limits = {"max_model_len": PAGES_EACH * PAGE_TOKENS, "max_num_seqs": 4}
    executor = tuned_executor(EngineConfig(str(llama_folder), device="cpu", dtype="bfloat16", **limits), monkeypatch)
    executor._runner._screen.errors[:400] = torch.inf
    plans = [plan_of([Admission(0, Sampling())], list(grants(executor.memory.arena)), [], [Chunk(0, 0, [5], True)])]
    screened = []
    for plan in plans + [plan_of([], [], [0], [])] * 4:
        launch(executor, plan).collect()
        screened.append(bool(executor.logits.isinf().any()))
    assert screened == [True] * 3 + [False] * 2 and 400 <= executor.survivors_per_row < 420


def test_suppressed_tokens_are_never_picked_by_any_head(llama_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    config = EngineConfig(str(folder), device="cpu", dtype="bfloat16", max_model_len=PAGES_EACH * PAGE_TOKENS)
    config = replace(config, max_num_seqs=4)
    monkeypatch.setattr(screen, "_MIN_HEAD_WEIGHTS", 0)

    def first_token(executor, **settings):
        admissions, chunks = [Admission(0, Sampling(**settings))], [Chunk(0, 0, [5, 9, 77], True)]
        return launch(executor, plan_of(admissions, list(grants(executor.memory.arena)), [], chunks)).collect()[0]

    ranked = first_token(tuned_executor(config, monkeypatch), logprobs=11).logprobs[0].top
    *suppressed, allowed = (token_id for token_id, _ in ranked)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*suppressed, 258_883]}))
    executor = tuned_executor(config, monkeypatch)
    assert first_token(executor).token_ids == [allowed] and executor.logits.isinf().float().mean() > 0.9
    assert first_token(executor, logit_bias=((suppressed[0], 100.0),)).token_ids == [allowed]
    token_ids, (logprobs,), _ = first_token(executor, logprobs=11)
    assert token_ids == [allowed] and logprobs.top == ranked


@pytest.fixture
def large_folder(tmp_path):
    """26B-A4B's experts with 12B's heads, of which one token's fill an attention tile."""
    settings = LIKE_26B | {
        "num_hidden_layers": 1,
        "layer_types": [FULL],
        "num_attention_heads": 16,
        "global_head_dim": 64,
    }
    tiny_gemma(tmp_path, **settings, embedding_length=4)
    return tmp_path


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the emulator can hold results back")
@pytest.mark.parametrize("model", ["gemma_folder", "large_folder"])
def test_no_kernel_reads_a_result_before_its_own_wait(model, request, monkeypatch):
    limits = {"max_model_len": PAGES_EACH * PAGE_TOKENS, "max_num_seqs": 4}
    config = EngineConfig(str(request.getfixturevalue(model)), device="cpu", dtype="bfloat16", **limits)
    prompt, lagging, select = tuned_executor(config, monkeypatch), LaggingGpu(num_sms=4), torch.Tensor.index_select
    monkeypatch.setattr(executor_module, "open_device", lambda *args: replace(open_device(*args), gpu=lagging))
    # Torch launches its kernels without PDL.
    monkeypatch.setattr(torch.Tensor, "index_select", lambda *args: lagging.synchronize() or select(*args))
    late, admissions = Executor(config), [Admission(slot, Sampling(logprobs=0)) for slot in range(NUM_SLOTS)]
    for plan in (
        plan_of(admissions, list(grants(late.memory.arena)), [], [Chunk(0, 0, [5, 9, 77], True)]),
        plan_of([], [], [0], [Chunk(1, 0, [8, 3], True)]),
        plan_of([], [], [1], []),
    ):
        lagging.synchronize()
        assert launch(late, plan).collect() == launch(prompt, plan).collect()
        assert late.logits.equal(prompt.logits)


def test_a_mixtures_batch_matches_the_references(large_folder, monkeypatch):
    """Scoring takes every token through the MLPs, which then share a launch for their norms."""
    limits = {"max_model_len": PAGES_EACH * PAGE_TOKENS, "max_num_seqs": 4}
    config = EngineConfig(str(large_folder), device="cpu", dtype="bfloat16", **limits)
    references, tuned = Executor(config), tuned_executor(config, monkeypatch)
    admissions, chunks = [Admission(0, Sampling(logprobs=0))], [Chunk(0, 0, list(range(5, 17)), True)]
    for each in references, tuned:
        each.launch(
            plan_of(admissions, list(grants(each.memory.arena)), [], chunks), [ScoredRun(0, 0, [6], 0)]
        ).collect()
    assert (tuned.logits.cpu() - references.logits).norm() < 0.03 * references.logits.norm()


def test_counting_experts_skips_padding_and_leaves_the_next_step_alone(large_folder):
    limits = {"max_model_len": PAGES_EACH * PAGE_TOKENS, "max_num_seqs": 4}
    config, logits = EngineConfig(str(large_folder), device="cpu", dtype="bfloat16", **limits), []
    for counts in False, True:
        executor = Executor(config)
        executor._shapes = PaddedShapes(limits := executor.memory.limits, (0, limits.decode_tokens - 1))
        admissions = [Admission(slot, Sampling()) for slot in range(NUM_SLOTS)]
        chunks = [Chunk(slot, 0, [5, 9], True) for slot in range(NUM_SLOTS)]
        launch(executor, plan_of(admissions, list(grants(executor.memory.arena)), [], chunks)).collect()
        step = launch(executor, decodes := plan_of([], [], [0, 1, 2], []))
        if counts:  # The three streams are alike, and a fourth row is padding.
            assert executor.count_experts(decodes) == LIKE_26B["top_k_experts"]
        step.collect()
        launch(executor, decodes).collect()
        logits.append(executor.logits.cpu())
    assert logits[0].equal(logits[1])


# Nine drafts and the token before them overflow an attention tile.
@pytest.mark.parametrize(("model", "num_drafts"), [("gemma_folder", 3), ("llama_folder", 9), ("large_folder", 3)])
def test_drafted_steps_match_the_references(model, num_drafts, drafter_folder, request, monkeypatch):
    folder, speculation = str(request.getfixturevalue(model)), {"num_speculative_tokens": num_drafts}
    speculation |= {"model": str(drafter_folder)} if model == "gemma_folder" else {"method": "ngram"}
    limits = {"max_model_len": PAGES_EACH * PAGE_TOKENS, "max_num_seqs": 4}
    config = EngineConfig(folder, device="cpu", dtype="bfloat16", speculative_config=speculation, **limits)
    references, tuned = Executor(config), tuned_executor(config, monkeypatch)
    for executor in references, tuned:  # A random model accepts no drafts.
        executor._runner.drafting._synthetic_rates = torch.linspace(0.9, 0.1, num_drafts, device=executor.device)
    ours, theirs, agreements = references._runner.tables, tuned._runner.tables, []

    def draft_and_follow(*arguments, draft=references._runner.draft):
        draft(*arguments)
        first_drafts = [(slot, ours.progress.lengths[slot] + 1) for slot in plan.decodes]
        agreements.extend(ours.history[at].item() == theirs.history[at].item() for at in first_drafts)
        ours.history.copy_(theirs.history)

    references._runner.draft = draft_and_follow
    tokens = random.Random(0).choices(range(512), k=80)
    admissions = [Admission(slot, Sampling(logprobs=0)) for slot in range(NUM_SLOTS)]
    prompts = [Chunk(2, 0, tokens[:46], True), Chunk(0, 0, tokens[50:51], True), Chunk(1, 0, tokens[55:75], False)]
    plans = [
        plan_of(admissions, list(grants(references.memory.arena)), [], prompts),
        plan_of([], [], [2], [Chunk(1, 20, tokens[75:], True)], num_drafts),
        plan_of([], [], [1, 2, 0], [], num_drafts),
        plan_of([], [], [2], []),
        plan_of([], [], [2], [], num_drafts),
        StepPlan.of([], [], [1, 2, 0], [], [1, 0, num_drafts], [], {}),
    ]
    yields = set()
    for plan in plans:
        picked, expected = (
            [sampled.token_ids for sampled in launch(each, plan).collect()] for each in (tuned, references)
        )
        assert ((tuned.logits.cpu() - references.logits).norm(dim=1) < 0.03 * references.logits.norm(dim=1)).all()
        assert [token_ids[:-1] for token_ids in picked] == [token_ids[:-1] for token_ids in expected]
        for slot in plan.sampled_slots:
            assert theirs.progress.lengths[slot].item() == ours.progress.lengths[slot].item()
        if model == "large_folder" and not plan.chunks:  # Later steps would show any harm from the repeat.
            assert tuned.count_experts(plan) >= LIKE_26B["top_k_experts"]
        ours.progress.last_tokens.copy_(theirs.progress.last_tokens)
        yields.update(map(len, picked))
    assert len(yields) > 1
    assert sum(agreements) >= len(agreements) - 2  # Rounding may tip a close call.


def test_steps_with_shared_prefixes_match_the_references(llama_folder, monkeypatch):
    """Six sequences with drafts, of which five start with the same four pages."""
    monkeypatch.setattr(sharing, "MIN_SAVED_BYTES", 1)
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    limits = {"max_model_len": PAGES_EACH * PAGE_TOKENS, "max_num_seqs": 7}
    config = EngineConfig(str(llama_folder), device="cpu", dtype="bfloat16", speculative_config=speculation, **limits)
    references, tuned = Executor(config), tuned_executor(config, monkeypatch)
    if tuned._prefixes is None:
        pytest.skip("only Hopper reads a prefix once")
    tokens, followers = random.Random(0).choices(range(512), k=80), [1, 2, 4, 5]
    granted = [
        PageGrant(0, slot, index, index if index < 4 and slot != 3 else 6 * slot + index)
        for slot in range(6)
        for index in range(5)
    ]
    admissions = [Admission(slot, Sampling(logit_bias=((7, 100.0),), logprobs=0)) for slot in range(6)]
    chunks = [Chunk(slot, 64, tokens[64 + slot :][:slot], True) for slot in followers]
    plans = [
        plan_of(admissions, granted, [], [Chunk(0, 0, tokens[:64], True), Chunk(3, 0, tokens[70:], True)]),
        plan_of([], [], [], chunks, reused=dict.fromkeys(followers, pack_ids(tokens[:64]).tobytes())),
        plan_of([], [], [5, 3, 0, 1, 4, 2], [], 3),
    ]
    for plan in plans:
        launch(tuned, plan).collect(), launch(references, plan).collect()
    assert tuned._last_shape.shares_prefixes
    assert ((tuned.logits.cpu() - references.logits).norm(dim=1) < 0.03 * references.logits.norm(dim=1)).all()


def test_scored_and_masked_steps_match_the_references(gemma_folder, monkeypatch):
    limits = {"max_model_len": PAGES_EACH * PAGE_TOKENS, "max_num_seqs": 4}
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    config = EngineConfig(str(gemma_folder), device="cpu", dtype="bfloat16", speculative_config=speculation, **limits)
    tokens, scores = random.Random(0).choices(range(512), k=41), []
    for executor in Executor(config), tuned_executor(config, monkeypatch):
        admissions = [Admission(slot, Sampling(logit_bias=((7, 100.0),))) for slot in range(NUM_SLOTS)]
        chunks = [Chunk(0, 0, [7] * 6, True), Chunk(1, 0, [7] * 6, True)]
        launch(executor, plan_of(admissions, list(grants(executor.memory.arena)), [], chunks)).collect()

        plan = positioned(executor, plan_of([], [], [0, 1], [Chunk(2, 0, tokens[:40], True)], 3))
        begun, masks = executor.begin(plan, [ScoredRun(0, 8, tokens[1:], 1)], shows_drafts=True), executor.new_masks(1)
        assert begun.drafts() == [[7] * 3] * 2
        masks.bits.zero_()[0, 1] = 1 << 8
        masks.indices[:9] = torch.tensor([*[WITHHELD] * 4, UNMASKED, UNMASKED, WITHHELD, WITHHELD, 0])
        step = executor.finish(begun, masks)
        assert step.collect() == [Sampled([], None, sat_out=True), Sampled([7, 7], None), Sampled([40], None)]
        scores.append(torch.tensor([entry.logprob for entry in step.scores.read()[0][1]]))

        assert launch(executor, plan_of([], [], [0, 1], [], 3)).collect() == [Sampled([7] * 4, None)] * 2
        assert executor._runner.tables.progress.lengths[:3].tolist() == [10, 12, 40]

        ragged = StepPlan.of([], [], [0, 1], [Chunk(2, 40, [7], True)], [1, 3], [10, 12], {})
        assert executor.launch(ragged).collect() == [Sampled([7] * count, None) for count in (2, 4, 1)]
    assert (scores[0] - scores[1]).norm() < 0.02 * scores[0].norm()
