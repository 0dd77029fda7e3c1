"""Which images and audio a model takes, and in what form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from culet.config.engine import EngineConfig
from culet.config.fields import Fields
from culet.config.gguf_config import read_config
from culet.config.mmproj import find_mmproj, respell_mmproj
from culet.config.towers import (
    AudioTowerConfig,
    PatchEmbedderConfig,
    SampleEmbedderConfig,
    VisionTowerConfig,
    parse_audio,
    parse_vision,
)

Modality = Literal["image", "audio"]

IMAGE_BUDGETS = (70, 140, 280, 560, 1120)  # The counts of tokens that an image may be resized to fit.
SAMPLE_RATE = 16_000
MAX_AUDIO_TOKENS = 750


@dataclass(frozen=True, slots=True)
class Markers:
    """An item is written as `open_id`, then `placeholder_id` once for each of its tokens, then `close_id`."""

    open_id: int
    placeholder_id: int
    close_id: int


@dataclass(frozen=True, slots=True)
class ImageConfig:
    markers: Markers
    limit: int  # Of images in one prompt.
    default_budget: int
    tower: VisionTowerConfig | PatchEmbedderConfig
    is_bidirectional: bool = False  # On the text model's sliding layers, an image's tokens all see each other.

    @property
    def token_side(self) -> int:
        """Each token stands for a square of this many pixels a side."""
        return self.tower.patch_size * self.tower.pool_size


@dataclass(frozen=True, slots=True)
class AudioConfig:
    markers: Markers
    limit: int  # Of clips in one prompt.
    tower: AudioTowerConfig | SampleEmbedderConfig

    @property
    def takes_spectrum(self) -> bool:
        """Whether a frame is the log-mel bins of 10 ms, or else raw samples."""
        return isinstance(self.tower, AudioTowerConfig)

    @property
    def frame_width(self) -> int:
        return self.tower.frame_width

    def count_tokens(self, num_frames: int) -> int:
        return -(-num_frames // 4) if self.takes_spectrum else num_frames


@dataclass(frozen=True, slots=True)
class MediaConfig:
    """A modality is None if the model lacks it or the settings turn it off."""

    image: ImageConfig | None = None
    audio: AudioConfig | None = None
    pad_id: int = 0  # Whose per-layer embeddings a soft token takes.

    @property
    def is_on(self) -> bool:
        return self.image is not None or self.audio is not None

    @property
    def has_bidirectional_images(self) -> bool:
        return self.image is not None and self.image.is_bidirectional


def read_media_config(path: Path, settings: EngineConfig) -> MediaConfig:
    """`path` is from `fetch_metadata`."""
    root, image_limit, audio_limit = read_config(path), settings.media_limit("image"), settings.media_limit("audio")
    if path.is_file() and root.values["model_type"] == "gemma4_text" and (image_limit or audio_limit):
        root = _with_mmproj(root)
    if root.values.get("model_type") not in ("gemma4", "gemma4_unified"):
        return MediaConfig()
    pad_id = root.section("text_config").integer("pad_token_id", 0, least=0)
    return MediaConfig(_image(root, path, image_limit), _audio(root, audio_limit), pad_id)


def _with_mmproj(text: Fields) -> Fields:
    file = find_mmproj(text.file, text.integer("hidden_size"))
    if file is None:
        return text
    # Neither file says so, but the models with causal images are those with per-layer embeddings.
    attention = {"use_bidirectional_attention": None if text.values["hidden_size_per_layer_input"] else "vision"}
    return Fields(respell_mmproj(file) | {"text_config": attention}, file.fields.file)


def _image(root: Fields, path: Path, limit: int) -> ImageConfig | None:
    if not limit or "vision_config" not in root:
        return None
    markers = _markers(root, boi_token_id=255_999, image_token_id=258_880, eoi_token_id=258_882)
    vision = root.section("vision_config")
    budget = root.integer("vision_soft_tokens_per_image", vision.integer("num_soft_tokens", 280))
    budget = _image_processor(path).integer("max_soft_tokens", budget, most=max(IMAGE_BUDGETS))
    default_attention = "vision" if _is_unified(root) else None
    attention = root.section("text_config").values.get("use_bidirectional_attention", default_attention)
    return ImageConfig(markers, limit, budget, parse_vision(vision, _is_unified(root)), attention == "vision")


def _image_processor(path: Path) -> Fields:
    """Its settings, from where transformers looks for them. A model tuned at another budget says so only there."""
    if (file := path / "processor_config.json").is_file() and "image_processor" in (whole := Fields.read(file)):
        return whole.section("image_processor")
    file = path / "preprocessor_config.json"
    return Fields.read(file) if file.is_file() else Fields({}, file)


def _audio(root: Fields, limit: int) -> AudioConfig | None:
    if not limit or "audio_config" not in root:
        return None
    markers = _markers(root, boa_token_id=256_000, audio_token_id=258_881, eoa_token_index=258_883)
    return AudioConfig(markers, limit, parse_audio(root.section("audio_config"), _is_unified(root)))


def _markers(root: Fields, **defaults: int) -> Markers:
    return Markers(*(root.integer(key, default, least=0) for key, default in defaults.items()))


def _is_unified(root: Fields) -> bool:
    return bool(root.values["model_type"] == "gemma4_unified")
