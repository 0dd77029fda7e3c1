"""The kernels that real models launch, built for GPUs that are not here."""

import itertools
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from culet.checkpoint.block_drafter import read_block_drafter_config
from culet.checkpoint.drafter import Clusters, DrafterConfig
from culet.config.engine import EngineConfig
from culet.config.media import ImageConfig, Markers, MediaConfig, PatchEmbedderConfig
from culet.config.model import AttentionKind, ExpertsConfig, LayerConfig, ModelConfig
from culet.config.shard import Shard
from culet.config.speculation import Speculation
from culet.executor.adapters import AdapterBank
from culet.executor.graphs import is_rare, launches_of, precompile_steps
from culet.executor.loading import Models
from culet.executor.runner import Runner
from culet.executor.scoring import Scorer
from culet.executor.shapes import PaddedShapes, Shape, covering, exact_shape
from culet.executor.slots import allocate_caches
from culet.kernels.attention.cache import CacheScales
from culet.kernels.attention.work import DECODE_QUERIES, LONG_CONTEXT_TOKENS
from culet.kernels.fused.residual import Residual
from culet.kernels.gemm import fp4
from culet.kernels.gemm.linear import takes_fp8
from culet.kernels.moe.experts import run_experts
from culet.kernels.moe.offload import Offloaded
from culet.kernels.quant.layouts import Dense, Fp8
from culet.kernels.quant.packed import Packed
from culet.kernels.runtime.disk import DiskEntry
from culet.kernels.runtime.gpu import Target
from culet.kernels.runtime.source import SOURCE_FOLDER, pack_arguments
from culet.kernels.sampling.screen import Screen
from culet.kernels.vision.ops import UNBOUNDED, gate_patches, prepare_patch_heads, resize
from culet.model.adapters import Reach, Targets
from culet.model.block_drafter import BlockDrafter
from culet.model.drafter import Drafter
from culet.model.gemma4 import Gemma4
from culet.model.llama import Llama
from culet.model.mixture import Mixture
from culet.pages.geometry import ArenaGeometry
from culet.plan.memory import page_kinds
from culet.scheduler.step import Chunk, Limits
from culet.weights import formats
from tests.kernels.checks import PACKED_FORMATS
from tests.plans import plan_of

compiler = pytest.importorskip("culet.kernels.runtime.compiler")

# Between them these take every branch of the source and of the tile choices.
TARGETS = [Target(80, 108), Target(89, 66), Target(90, 132, num_wide_clusters=7), Target(120, 170)]
# An RTX 3060, a B200, a Thor and a GB10, whose counts of SMs choose other tiles.
OTHER_TARGETS = [Target(86, 28), Target(100, 148), Target(110, 20), Target(121, 48)]
HOPPER_KERNELS = {
    "warpgroup_attention",
    "wide_attention",
    "cluster_attention",
    "tma_gemm",
    "per_layer_block",
    "probe",
}
LIMITS = Limits(max_model_len=4096, max_num_seqs=128, max_step_tokens=320)
DRAFTING_LIMITS = replace(LIMITS, max_step_tokens=512, decode_tokens=16, mean_decode_tokens=4)
DRAFTING_SHAPES = PaddedShapes(DRAFTING_LIMITS, Speculation("mtp").lengths)
HOPPER_SHAPES = PaddedShapes(replace(LIMITS, max_model_len=8192), tells_contexts_apart=True)


def gemma(hidden, mlp_widths, kv_heads):
    """One layer of each sort: sliding and full, owning and borrowing."""
    kinds = AttentionKind(256, kv_heads, 512, (0.0,) * 128), AttentionKind(512, kv_heads, None, (0.0,) * 256)
    layers = tuple(LayerConfig(index % 2, mlp_widths[index >= 2], index < 2, 0) for index in range(4))
    return ModelConfig("gemma4", 262144, hidden, 8, kinds, layers, "gelu", 1e-6, 4096, True, 30.0, 256, 262144)


def large_gemma(hidden, mlp_width, heads, sliding_kv_heads, full_kv_heads, experts=None):
    sliding = AttentionKind(256, sliding_kv_heads, 1024, (0.0,) * 128)
    full = AttentionKind(512, full_kv_heads, None, (0.0,) * 256, shares_kv_projection=True)
    layers = tuple(LayerConfig(kind, mlp_width, True, 0) for kind in (0, 1))
    sizes = 262144, hidden, heads, (sliding, full), layers
    return ModelConfig("gemma4", *sizes, "gelu", 1e-6, 4096, True, 30.0, experts=experts)


def llama(hidden, mlp_width, heads, kv_heads, head_dim):
    kinds, layers = (
        (AttentionKind(head_dim, kv_heads, None, (0.0,) * (head_dim // 2)),),
        (LayerConfig(0, mlp_width, True, 0),),
    )
    return ModelConfig("llama", 128256, hidden, heads, kinds, 2 * layers, "silu", 1e-5, 4096, True)


MODELS = {
    "E4B": gemma(2560, (10240, 10240), 2),
    "E2B": gemma(1536, (6144, 12288), 1),
    "12B": large_gemma(3840, 15360, 16, 8, 1),
    "26B-A4B": large_gemma(2816, 2112, 16, 8, 2, ExpertsConfig(128, 8, 704)),
    "31B": large_gemma(5376, 21504, 32, 16, 4),
    "Llama 3.2 3B": llama(3072, 8192, 24, 8, 128),
    "Llama 3.3 70B": llama(8192, 28672, 64, 8, 128),
    "SmolLM2": llama(576, 1536, 9, 3, 64),
}
# Only the output rows attend in the last layer that owns a cache, so prompts reach no full layer of the others.
FULL_FIRST = replace(MODELS["26B-A4B"], layers=MODELS["26B-A4B"].layers[::-1])


class ShapesOnly:
    """Weights without values."""

    def __init__(self, layout):
        self.layout = layout

    def vector(self, module, width):
        return torch.zeros(width, dtype=torch.bfloat16, device="meta")

    def scalar(self, name):
        return 1.0

    def cache_scales(self, layer):
        return CacheScales()

    def token_ids(self, name, vocab_size):
        return self.vector(name, vocab_size).int()

    def table(self, module, rows, width):
        return Dense(self.vector(module, rows * width).view(rows, width))

    def matrix(self, module, outputs, inputs):
        return self.stack({module: outputs}, inputs)

    def stack(self, parts, inputs):
        values = self.table("", sum(parts.values()), inputs).values
        if self.layout == "bf16" or any("per_layer" in name for name in parts):
            return Dense(values)
        if self.layout == "fp8":
            return Fp8.quantize(values)
        form = formats.Q4_K if self.layout == "gguf" else PACKED_FORMATS[self.layout]
        return Packed.empty(form, len(values), inputs, values.device)


class Recorder:
    def __init__(self, target):
        self.target, self.kernels = target, {}

    def launch(self, kernel, grid, pdl=True, /, **arguments):
        pack_arguments(kernel.name, arguments)
        self.kernels[kernel] = None


def screen_of(config):
    scales = torch.zeros(config.vocab_size, device="meta")
    return Screen(
        Packed.empty(PACKED_FORMATS["int8"], config.vocab_size, config.hidden_size, scales.device),
        scales.bfloat16(),
        scales.int()[0],
    )


def drafter_of(config, model, drafts):
    width, mlp_width, clusters = {"centroid": (256, 2048, Clusters(2048, 32)), "dense": (1024, 8192, None)}[drafts]
    heads = 4 if config.per_layer_width else config.num_heads
    layers = tuple(LayerConfig(kind, mlp_width, False, 0) for kind in (0, 1))
    text = replace(config, hidden_size=width, num_heads=heads, layers=layers, experts=None, per_layer_width=0)
    return Drafter(DrafterConfig(text, config.hidden_size, clusters), ShapesOnly("bf16"), model)


def recording_runner(config, layout, target, drafts=None):
    gpu, model = Recorder(target), {"gemma4": Gemma4, "llama": Llama}[config.family](config, ShapesOnly(layout))
    arena = ArenaGeometry(page_kinds(config, 2), 1)
    caches = allocate_caches(config, ShapesOnly(layout), arena, torch.bfloat16, torch.device("meta"))
    models = Models(config, model, screen_of(config), Speculation("ngram") if drafts else None)
    if drafts in ("centroid", "dense"):
        models = replace(models, speculation=Speculation("mtp"), drafter=drafter_of(config, model, drafts))
    if blocks := config.block_drafter:
        models = replace(models, speculation=Speculation("dspark"), drafter=BlockDrafter(blocks, ShapesOnly("fp8")))
    bank = AdapterBank(Targets(Shard(config), EngineConfig("any"), torch.bfloat16), 8, torch.device("meta"))
    bank.serve(LIMITS.max_num_seqs)
    models = replace(models, adapters=bank)
    return gpu, Runner(gpu, models, DRAFTING_LIMITS if drafts else LIMITS, caches)


def launched_kernels(config, layout, target, shapes, drafts=None):
    gpu, runner = recording_runner(config, layout, target, drafts)
    for part, arguments in launches_of(runner, shapes):
        part(*arguments)
    return list(gpu.kernels)


def offload_kernels(target):
    gpu, config, weights = Recorder(target), MODELS["26B-A4B"], ShapesOnly("q4_k")
    experts = Mixture(config, config.experts, weights, "layers.0").experts
    slots, staging = experts.counts, experts.down.values.view(128, -1)[:48]
    experts.offloaded = Offloaded(staging, staging, slots, slots, 0)
    for tokens in 1, 8:
        hidden, scores = (weights.table("", tokens, width).values for width in (config.hidden_size, 128))
        run_experts(gpu, slots, Residual(hidden, 1e-6), scores, experts)
    return list(gpu.kernels)


def fp4_kernels(target):
    gpu, matrix = Recorder(target), ShapesOnly("nvfp4").matrix("down", 2560, 10240)
    fp4.fp4_gemm(gpu, torch.zeros(300, 10240, dtype=torch.bfloat16, device="meta"), matrix)
    return list(gpu.kernels)


def media_kernels(target):
    """The towers' own, and the attention of a model with bidirectional images."""
    gpu, heads = Recorder(target), torch.zeros(9, 16, 72, dtype=torch.bfloat16, device="meta")
    prepare_patch_heads(gpu, heads, UNBOUNDED, None, heads.float(), 1e-6)
    gate_patches(gpu, heads, heads, (UNBOUNDED,) * 3)
    resize(gpu, torch.zeros(9, 9, 3, dtype=torch.uint8, device="meta"), 48, 48)
    image = ImageConfig(Markers(1, 2, 3), 1, 280, PatchEmbedderConfig(16, 3, 1120, 3840, 1e-6), is_bidirectional=True)
    model = replace(MODELS["12B"], media=MediaConfig(image))
    kernels = launched_kernels(model, "fp8", target, [Shape(320, 1, True), Shape(2048, 1, True)])
    return [*gpu.kernels, *(kernel for kernel in kernels if ("SEES_AHEAD", 1) in kernel.constants)]


def block_kernels(target):
    """Those that only a block drafter launches, at the published sizes of 31B's."""
    model = replace(MODELS["31B"], layers=MODELS["31B"].layers[:1] * 60)
    blocks = read_block_drafter_config(Path(__file__).parents[2] / "tools" / "dflash-31b", model)
    model = replace(MODELS["31B"], block_drafter=replace(blocks, taps=(0, 1), markov_rank=256))
    kernels = launched_kernels(model, "fp8", target, [Shape(4, 4, False, 3)], "blocks")
    own = ("begin_blocks", "target_logits")
    return [kernel for kernel in kernels if kernel.name in own or ("VALUE_NORM", 0) in kernel.constants]


def static_shared_bytes(cubin):
    """The size of the ELF's `.nv.shared` sections, which hold the kernel's own arrays."""
    table, (size, count, names_index) = *struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<3H", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    names = sections[names_index][1]
    return max((length for name, _, length in sections if cubin.startswith(b".nv.shared.", names + name)), default=0)


@pytest.mark.parametrize("target", TARGETS + OTHER_TARGETS, ids=lambda target: f"sm_{target.arch}")
def test_every_kernel_compiles(target):
    kernels = launched_kernels(MODELS["E4B"], "fp8", target, [Shape(1, 1, False), Shape(256, 32, True)])
    prompts = [Shape(640, 1, True), Shape(2048, 1, True)]
    kernels += launched_kernels(MODELS["E4B"].with_cache_dtype("fp8"), "nvfp4", target, prompts)
    for drafts in ("centroid", "dense", "ngram"):
        kernels += launched_kernels(MODELS["E4B"], "fp8", target, [Shape(4, 4, False, 3)], drafts)
    kernels += block_kernels(target) + fp4_kernels(target) + media_kernels(target)
    kernels += offload_kernels(target) + launched_kernels(MODELS["26B-A4B"], "q4_k", target, [Shape(16, 16, False)])
    kernels += [each for each in launched_kernels(MODELS["E4B"], "q6_k", target, prompts) if each.name == "dequantize"]
    kernels += launched_kernels(MODELS["26B-A4B"], "fp8", target, [Shape(1, 1, False), Shape(8, 8, False)])
    kernels += launched_kernels(MODELS["E4B"], "fp8", target, [Shape(2048, 1, True)])
    for layout in ("iq4_xs", "iq3_s"):  # The lookups, and a table in the source.
        launched = launched_kernels(MODELS["E4B"], layout, target, [Shape(1, 1, False)])
        kernels.append(next(kernel for kernel in launched if kernel.name == "packed_gemv"))
    kernels += launched_kernels(MODELS["26B-A4B"], "fp8", target, [Shape(256, 32, True, reach=Reach.ALL)])
    on_long_contexts = [Shape(8, 8, False, shares_prefixes=True), Shape(64, 1, True, has_long_context=True)]
    kernels += launched_kernels(FULL_FIRST.with_cache_dtype("fp8"), "fp8", target, on_long_contexts)
    assert any(("SPLITS", 1) in kernel.constants for kernel in kernels)
    if target.has_wgmma:
        kernels.append(target.cluster_probe)
    elsewhere = {"prefill_attention"} if target.has_wgmma else HOPPER_KERNELS
    if target.has_only_mma_sync:
        kernels += launched_kernels(MODELS["26B-A4B"], "fp8", target, [Shape(512, 1, True)])
        kernels += launched_kernels(MODELS["SmolLM2"], "gguf", target, [Shape(64, 1, True)])
        elsewhere = elsewhere | {"dequantize"} | ({"quantize_operand"} if target.arch == 80 else set())
    else:
        elsewhere = elsewhere | {"multistage_gemm", "multistage_experts", "quantize_operand"}
    if not takes_fp8(Recorder(target), ShapesOnly("fp8").matrix("out", 2560, 2048), 256):
        elsewhere = elsewhere | {"merge_rows"}
    assert {kernel.name for kernel in kernels} == {source.stem for source in SOURCE_FOLDER.rglob("*.cu")} - elsewhere
    # Builds that differ only in their sizes share their code, so one of each will do.
    branching = {
        "CODE",
        "EPILOGUE",
        "NORMED",
        "QUANTIZE",
        "DECODE",
        "RAW",
        "OWNS_KV",
        "FP8_CACHE",
        "SEES_AHEAD",
        "LISTED",
        "OFFLOADED",
        "PREFIX",
        "SPLITS",
    }
    branching = branching if target.arch in (80, 90) else {"DECODE"}
    builds = {(kernel.name, *(item for item in kernel.constants if item[0] in branching)): kernel for kernel in kernels}
    with ThreadPoolExecutor() as threads:
        cubins = list(threads.map(lambda kernel: compiler.compile_kernel(kernel, target.arch), builds.values()))
    for kernel, cubin in zip(builds.values(), cubins, strict=True):
        # From sm_90 on, the section also counts the kilobyte that the driver keeps for each block, beyond the limit.
        own_bytes = max(static_shared_bytes(cubin) - 1024 * (target.arch >= 90), 0)
        assert own_bytes + kernel.shared_bytes <= target.block_shared_bytes, kernel
    assert any(static_shared_bytes(cubin) > 1024 for cubin in cubins)


@pytest.mark.parametrize(
    ("model", "target"),
    # Hopper has tiles of its own, and sm_89 the least memory. E4B stands for the other models on the other targets.
    [
        *itertools.product(MODELS, TARGETS[1:3]),
        *itertools.product(["E4B"], [TARGETS[0], TARGETS[3], *OTHER_TARGETS]),
        ("31B", TARGETS[3]),
    ],
    ids=lambda value: getattr(value, "arch", value),
)
def test_every_build_fits_in_shared_memory(model, target):
    shapes = [shape for shape in PaddedShapes(LIMITS).for_graphs() if not shape.has_chunks or shape.outputs == 4]
    for layout in ("bf16", "fp8", "nvfp4", "q4_k", "q6_k"):
        config = MODELS[model].with_cache_dtype("fp8" if layout == "nvfp4" else "auto")
        for kernel in launched_kernels(config, layout, target, shapes):
            assert kernel.shared_bytes <= target.dynamic_shared_bytes, kernel


@pytest.mark.parametrize(
    ("model", "layout", "target"),
    [("E4B", "fp8", TARGETS[2]), ("26B-A4B", "q4_k", TARGETS[1]), ("31B", "nvfp4", TARGETS[3])],
)
def test_every_adapted_build_fits_in_shared_memory(model, layout, target):
    shapes = [shape for shape in PaddedShapes(LIMITS).for_graphs() if not shape.has_chunks or shape.outputs == 4]
    kernels = launched_kernels(MODELS[model], layout, target, [shape._replace(reach=Reach.ALL) for shape in shapes])
    assert max(kernel.shared_bytes for kernel in kernels) <= target.dynamic_shared_bytes


@pytest.mark.parametrize(("tokens", "added"), [(1, 2), (32, 1)])
def test_adapters_add_few_launches_to_a_layer(tokens, added):
    def count(reach):
        gpu, runner = recording_runner(MODELS["E4B"], "fp8", TARGETS[2])
        launched = []
        gpu.launch = lambda kernel, *_, **__: launched.append(kernel.name)
        runner.forward(Shape(tokens, tokens, False, reach=reach))
        return len(launched)

    # With many rows, the first layer's shrink is part of its norm.
    assert count(Reach.LAYERS) - count(Reach.NONE) == added * len(MODELS["E4B"].layers) - (tokens > 1)


@pytest.mark.parametrize("target", TARGETS[1:], ids=lambda target: f"sm_{target.arch}")
@pytest.mark.parametrize(("model", "drafts"), [("E4B", "centroid"), ("E2B", "dense"), ("12B", "dense")])
def test_every_drafting_build_fits_in_shared_memory(model, drafts, target):
    shapes = [shape for shape in DRAFTING_SHAPES.for_graphs() if not shape.has_chunks]
    kernels = launched_kernels(MODELS[model], "fp8", target, shapes, drafts)
    assert max(kernel.shared_bytes for kernel in kernels) <= target.dynamic_shared_bytes


@pytest.mark.parametrize("layout", ["fp8", "nvfp4"])
def test_long_steps_have_graphs_up_to_a_limit_and_need_no_new_build(layout):
    def kernels(shapes):
        return set(launched_kernels(MODELS["E4B"], layout, TARGETS[2], shapes))

    shapes = PaddedShapes(replace(LIMITS, max_step_tokens=8192), graph_tokens=4096)
    exact = (2049, 0), (3000, 3), (4096, 0), (4096, 100), (4097, 0), (8192, 3)
    padded = [shapes.pad(Shape(tokens, outputs, True)) for tokens, outputs in exact]
    assert [shape[:2] for shape in padded] == [(2560, 1), (3072, 16), (4096, 0), (4096, 128), (4097, 0), (8192, 4)]
    assert [shape in shapes.for_graphs() for shape in padded] == [True] * 4 + [False] * 2
    assert kernels(padded) <= kernels(covering(shapes.for_graphs()))


@pytest.mark.parametrize(
    ("model", "layout", "drafts", "target"),
    [
        ("E4B", "fp8", None, TARGETS[2]),
        ("E4B", "nvfp4", "centroid", TARGETS[2]),
        ("26B-A4B", "fp8", None, TARGETS[2]),
        ("31B", "fp8", None, TARGETS[3]),
    ],
)
def test_the_shapes_that_are_precompiled_need_every_build(model, layout, drafts, target):
    undrafted = HOPPER_SHAPES if target.has_wgmma else PaddedShapes(LIMITS)
    shapes = (DRAFTING_SHAPES if drafts else undrafted).for_graphs()
    few_lengths = PaddedShapes(DRAFTING_LIMITS, (3,)).for_graphs() if drafts else shapes
    precompiled, all_builds = (
        set(launched_kernels(MODELS[model], layout, target, some, drafts)) for some in (covering(shapes), shapes)
    )
    assert precompiled == all_builds and len(covering(few_lengths)) < 0.6 * len(few_lengths)


def test_a_ranks_small_matrices_need_no_build_that_was_not_precompiled():
    """On Hopper they take FP8 inputs from more tokens on than large ones do."""
    config, shapes = Shard(MODELS["E2B"], 0, 2).model.with_cache_dtype("fp8"), PaddedShapes(LIMITS).for_graphs()
    longest = [shape for shape in shapes if shape.tokens == LIMITS.max_step_tokens]
    precompiled, needed = (
        set(launched_kernels(config, "fp8", TARGETS[2], each)) for each in (covering(shapes), longest)
    )
    assert needed <= precompiled


@pytest.mark.parametrize(("cache", "unsplit"), [("auto", "attention"), ("fp8", "wide_attention")])
def test_hopper_splits_a_chunks_keys_only_on_a_long_context(cache, unsplit):
    def full_layers(start):
        plan = plan_of([], [], [], [Chunk(0, start, [1] * 250, True)])
        shapes = [HOPPER_SHAPES.pad(exact_shape(plan))]
        assert shapes[0] in HOPPER_SHAPES.for_graphs() and not is_rare(shapes[0])
        kernels = launched_kernels(FULL_FIRST.with_cache_dtype(cache), "fp8", TARGETS[2], shapes)
        builds = [(each.name, dict(each.constants)) for each in kernels if ("HEAD_DIM", 512) in each.constants]
        return [(name, sizes.get("SPLITS", 0)) for name, sizes in builds if sizes.get("QUERIES", 0) > DECODE_QUERIES]

    assert full_layers(0) == full_layers(LONG_CONTEXT_TOKENS - 1) == [(unsplit, 0)]
    split = "wide_attention" if cache == "fp8" else "warpgroup_attention"
    assert full_layers(LONG_CONTEXT_TOKENS) == [(split, 1), ("merge_splits", 0)]


def test_adapters_need_no_build_that_was_not_precompiled():
    shapes = [shape._replace(reach=Reach.LAYERS) for shape in PaddedShapes(LIMITS).for_graphs() if shape.tokens <= 128]
    precompiled, all_builds = (
        set(launched_kernels(MODELS["E4B"], "fp8", TARGETS[2], some)) for some in (covering(shapes), shapes)
    )
    assert precompiled == all_builds


def test_prompt_logprobs_need_no_build_that_was_not_precompiled(monkeypatch):
    monkeypatch.setattr(Scorer, "launch", lambda *_: None)  # It copies to the host, and has one shape.
    shapes = [shape for shape in PaddedShapes(LIMITS).for_graphs() if shape.has_chunks and shape.tokens <= 32]
    gpu, runner = recording_runner(MODELS["E4B"], "fp8", TARGETS[2])
    precompile_steps(runner, shapes)
    precompiled = set(gpu.kernels)
    for shape in shapes:
        runner.forward_and_score(shape, [])
    assert set(gpu.kernels) == precompiled


def test_a_forced_path_is_built_for_the_real_gpu_with_its_own_branches():
    kernels = launched_kernels(MODELS["SmolLM2"], "bf16", Target(80, 132, 90), [Shape(1, 1, False)])
    product = next(kernel for kernel in kernels if kernel.name == "skinny_gemm")
    as_80, as_120, own_80 = (compiler.compile_kernel(product, *archs) for archs in ((80, 90), (120, 90), (80,)))
    assert len({as_80, as_120, own_80}) == 3
    assert b"sm_90" in as_80 and b"sm_90" in as_120 and b"sm_90" not in own_80


def test_no_build_needs_a_driver_that_knows_families():
    """NVRTC 12.9 added targets such as sm_120f, and may be installed beside a driver for CUDA 12.8."""
    assert [compiler.target_name(arch) for arch in (89, 90, 120, 121)] == ["sm_89", "sm_90a", "sm_120a", "sm_121a"]


def test_cache_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("CULET_CACHE_DIR", str(tmp_path))
    kernel = launched_kernels(MODELS["SmolLM2"], "bf16", TARGETS[0], [Shape(1, 1, False)])[1]
    cubin = compiler.cached_cubin(kernel, 80)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiler.cached_cubin(kernel, 80) == cubin
    monkeypatch.setattr(compiler, "compile_kernel", None)
    assert compiler.cached_cubin(kernel, 80) == cubin


def test_cache_survives_concurrent_writers_and_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("CULET_CACHE_DIR", str(tmp_path))
    contents = [bytes([index]) * 100_000 for index in range(8)]

    def write_and_read(content):
        DiskEntry("kernel", 1).write(content)
        return DiskEntry("kernel", 1).read()

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(write_and_read, 4 * contents)) <= set(contents)
    assert DiskEntry("kernel", 2).read() is None
    (entry,) = (tmp_path / "kernels").iterdir()
    monkeypatch.setenv("CULET_CACHE_DIR", str(entry))
    assert write_and_read(b"cubin") is None
