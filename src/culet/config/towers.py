"""The architectures that turn images and audio into tokens. An absent key takes the value that transformers gives."""

from dataclasses import dataclass

from culet.config.fields import Fields


@dataclass(frozen=True, slots=True)
class VisionTowerConfig:
    patch_size: int  # Pixels a side.
    pool_size: int  # Patches a side of one token.
    num_positions: int  # On each axis.
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope_theta: float
    norm_eps: float
    clips: bool  # Each linear module clamps its input and its output.
    standardizes: bool

    @property
    def max_side_tokens(self) -> int:
        return self.num_positions // self.pool_size


@dataclass(frozen=True, slots=True)
class PatchEmbedderConfig:
    """What 12B has in place of a vision tower."""

    patch_size: int
    pool_size: int
    num_positions: int
    width: int
    norm_eps: float

    @property
    def max_side_tokens(self) -> int:
        return self.num_positions


@dataclass(frozen=True, slots=True)
class AudioTowerConfig:
    channels: tuple[int, int]  # Of the two convolutions that each halve the frames.
    width: int
    output_width: int
    num_layers: int
    num_heads: int
    window: int  # How many keys a query sees, counting its own.
    distance_offset: int  # Added to a key's distance. Zero as published, where the reference's blocks are one window.
    conv_size: int
    score_cap: float
    residual_weight: float
    norm_eps: float
    clips: bool

    @property
    def frame_width(self) -> int:
        return self.channels[0]  # The reference sizes its projection as if the mel bins were as many as these.


@dataclass(frozen=True, slots=True)
class SampleEmbedderConfig:
    """What 12B has in place of an audio tower."""

    frame_width: int
    norm_eps: float


def parse_vision(vision: Fields, is_unified: bool) -> VisionTowerConfig | PatchEmbedderConfig:
    patch_size, pool_size = vision.integer("patch_size", 16), vision.integer("pooling_kernel_size", 3)
    norm_eps = vision.number("rms_norm_eps", 1e-6)
    if is_unified:
        num_positions, width = vision.integer("mm_posemb_size", 1120), vision.integer("mm_embed_dim", 3840)
        return PatchEmbedderConfig(patch_size, pool_size, num_positions, width, norm_eps)
    vision.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    num_heads, head_dim = vision.integer("num_attention_heads", 12), vision.integer("head_dim", 64)
    if num_heads % (num_kv_heads := vision.integer("num_key_value_heads", 12)):
        vision.refuse("num_key_value_heads", f"it must divide the {num_heads} query heads")
    if head_dim % 4:
        vision.refuse("head_dim", "RoPE on two axes needs a multiple of 4")
    return VisionTowerConfig(
        patch_size=patch_size,
        pool_size=pool_size,
        num_positions=vision.integer("position_embedding_size", 10_240),
        width=vision.integer("hidden_size", 768),
        mlp_width=vision.integer("intermediate_size", 3072),
        num_layers=vision.integer("num_hidden_layers", 16),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rope_theta=vision.section("rope_parameters").number("rope_theta", 100.0),
        norm_eps=norm_eps,
        clips=vision.flag("use_clipped_linears"),
        standardizes=vision.flag("standardize"),
    )


def parse_audio(audio: Fields, is_unified: bool) -> AudioTowerConfig | SampleEmbedderConfig:
    norm_eps = audio.number("rms_norm_eps", 1e-6)
    if is_unified:
        return SampleEmbedderConfig(audio.integer("audio_embed_dim", 640), norm_eps)
    audio.choice("hidden_act", ("silu",), "silu")
    channels = audio.values.get("subsampling_conv_channels") or [128, 32]
    if not isinstance(channels, list) or [type(count) for count in channels] != [int, int]:
        audio.refuse("subsampling_conv_channels", "it must be two integers")
    window = audio.integer("attention_context_left", 13, least=2) - 1
    if audio.integer("attention_context_right", 0, least=0):
        audio.refuse("attention_context_right", "Culet supports only 0")
    return AudioTowerConfig(
        channels=(channels[0], channels[1]),
        width=audio.integer("hidden_size", 1024),
        output_width=audio.integer("output_proj_dims", 1536),
        num_layers=audio.integer("num_hidden_layers", 12),
        num_heads=audio.integer("num_attention_heads", 8),
        window=window,
        distance_offset=(audio.integer("attention_chunk_size", 12) - window) // 2,
        conv_size=audio.integer("conv_kernel_size", 5),
        score_cap=audio.number("attention_logit_cap", 50.0),
        residual_weight=audio.number("residual_weight", 0.5),
        norm_eps=norm_eps,
        clips=audio.flag("use_clipped_linears", True),
    )
