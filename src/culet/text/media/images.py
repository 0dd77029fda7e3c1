"""From an image file to the upright RGB pixels that a tower reads, resized as transformers resizes them."""

import hashlib
import io
import itertools
import math
import re
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import cast

import numpy as np
import pillow_heif
from PIL import AvifImagePlugin, ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from culet.request import MAX_STORED_PIXELS, MediaItem
from culet.text.media.attachments import MediaError
from culet.text.media.child import NATIVE_STACKS_BYTES, run_in_child
from culet.text.media.pool import Allowance, MoreMemoryError

pillow_heif.register_heif_opener()
AvifImagePlugin.DEFAULT_MAX_THREADS = 4  # Its default is one for each core, and each takes memory.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # --max-image-pixels is the judge.

# Pillow reads some other formats by running outside programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "HEIF", "TIFF")
_MAX_SIDE = 65_535  # The filter's tables grow with a side, however few the pixels.
_MAX_SCANS = 500  # Encoders write about ten. Each takes a pass over the whole image, and may be a few bytes long.
_THUMBNAIL_OR_MASK = 0b101  # In a TIFF frame's NewSubfileType.
_START_OF_JPEG, _START_OF_SCAN = b"\xff\xd8", b"\xff\xda"
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# The peak of decoding, converting and rotating an image. Pillow keeps 4 bytes a pixel, and libwebp three more copies.
_BYTES_PER_PIXEL, _WEBP_BYTES_PER_PIXEL = 14, 20
_PNG_SIZE = re.compile(rb"(?s)IHDR(?<=[\0\1]...IHDR)(....)(....)")
_GIF_OPENING_BYTES = 180 << 20  # A byte for each pixel of the largest frame that Pillow accepts.
# TIFF, AVIF and HEIC may hold tiles or tables far larger than the image, so they are opened only in a child.
_NESTED_FORMATS, _NESTED_OPENING_BYTES = re.compile(rb"(?s)II|MM|....ftyp"), 64 << 20
_CPU_SECONDS = 60

_VISIBLE_ALPHA = 16
_DARK_LEVELS, _LIGHT_LEVELS = slice(0, 64), slice(192, 256)

_BICUBIC = Image.Resampling.BICUBIC
_BANDS = 8  # A power of two, so that the edges between bands are exact in the float32 that Pillow takes them in.
_lazy_load_lock = threading.Lock()  # Several prompts may share a Pillow image that has not loaded its pixels yet.
_band_threads = ThreadPoolExecutor(_BANDS, "resize")


def decode_image(source: object, max_pixels: int, budget: int, token_side: int, allowance: Allowance) -> MediaItem:
    """A large file is decoded in a child process."""
    decode = partial(_decode, source, max_pixels, budget, token_side, allowance)
    if allowance.is_large and isinstance(source, bytes):
        max_bytes = int(allowance.num_bytes) + len(source) + NATIVE_STACKS_BYTES
        (item,) = run_in_child(decode, max_bytes, _CPU_SECONDS, allowance)
    else:
        (item,) = decode()
    return item


def _decode(source: object, max_pixels: int, budget: int, token_side: int, allowance: Allowance) -> Iterator[MediaItem]:
    yield image_item(open_image(source, max_pixels, allowance), budget, token_side, source)


def open_image(source: object, max_pixels: int, allowance: Allowance | None = None) -> Image.Image:
    """Takes a file's bytes, a Pillow image or an array. An animation gives its first frame."""
    allowance = allowance or Allowance()
    try:
        allowance.require(_opening_bytes(source))
        image = _open(source)
        if image.width * image.height > max_pixels:
            raise MediaError(f"has {image.width}x{image.height} pixels; --max-image-pixels is {max_pixels:,}")
        if not 0 < min(image.size) <= max(image.size) <= _MAX_SIDE:
            raise MediaError(f"has {image.width}x{image.height} pixels; a side must have 1 to {_MAX_SIDE:,}")
        if isinstance(source, bytes):
            per_pixel = _WEBP_BYTES_PER_PIXEL if image.format == "WEBP" else _BYTES_PER_PIXEL
            allowance.require(image.width * image.height * per_pixel)
        with _lazy_load_lock if image is source else nullcontext():
            image.load()
            transpose = _exif_transpose(image)
        image = _in_rgb(image)
        return image if transpose is None else image.transpose(transpose)
    except (MediaError, MoreMemoryError):
        raise
    except UnidentifiedImageError:
        raise MediaError("is damaged, or is not a JPEG, PNG, WebP, HEIC, AVIF, TIFF, GIF or BMP image") from None
    except Image.DecompressionBombError:
        raise MediaError("has more pixels than Pillow opens, whatever --max-image-pixels says") from None
    except Exception as error:  # Pillow's readers raise whatever a damaged file happens to cause.
        raise MediaError(f"is a damaged image: {str(error)[:100]}") from None


def fit_to_budget(width: int, height: int, budget: int, token_side: int) -> tuple[int, int]:
    """The columns and rows of tokens: as many as the budget allows, in the image's own proportions."""
    scale = math.sqrt(budget * token_side**2 / (width * height))
    columns, rows = int(scale * width / token_side), int(scale * height / token_side)
    if not rows:
        return min(width // height, budget), 1
    if not columns:
        return 1, min(height // width, budget)
    return columns, rows


def image_item(
    image: Image.Image, budget: int, token_side: int, source: object = None, max_bands: int = _BANDS
) -> MediaItem:
    """A large image is resized here, and any other by the GPU. `source` is the file it came from, for the digest."""
    columns, rows = fit_to_budget(*image.size, budget, token_side)
    width, height = columns * token_side, rows * token_side
    # Pillow rounds between its two passes, and may swap them for an image that shrinks mostly in height.
    is_tall = image.height - height > max(0, 2 * (image.width - width))
    if is_tall or image.width * image.height > MAX_STORED_PIXELS * width * height:
        stored_size, data = None, _resize(image, width, height, 1 if is_tall else math.gcd(height, max_bands))
    else:
        stored_size, data = (image.height, image.width), image.tobytes()
    # Hashing a JPEG file is ten times cheaper than hashing its pixels, which another file is unlikely to share.
    jpeg = source if isinstance(source, bytes) and source.startswith(_START_OF_JPEG) else None
    digest = hashlib.sha256(repr(("image", height, width, stored_size, jpeg is None)).encode())
    digest.update(jpeg or data)
    return MediaItem("image", 0, columns * rows, digest.digest(), (height, width, 3), data, stored_size)


def _resize(image: Image.Image, width: int, height: int, num_bands: int) -> bytes:
    """Resizing takes several times as long as decoding, so each thread takes a band of rows."""
    if num_bands == 1:
        return image.resize((width, height), _BICUBIC).tobytes()

    def band(index: int) -> bytes:
        return _resize_band(image, width, height, index, num_bands).tobytes()

    return b"".join(_band_threads.map(band, range(num_bands)))


def _resize_band(image: Image.Image, width: int, height: int, index: int, num_bands: int) -> Image.Image:
    """One band of output rows, bit-identical to the same rows of a whole-image resize."""
    top, bottom = image.height * index / num_bands, image.height * (index + 1) / num_bands
    reach = 2 * max(1, image.height / height) + 1  # The bicubic filter's radius, in source rows.
    first, stop = max(0, int(top - reach)), min(image.height, math.ceil(bottom + reach))
    narrowed = image.resize((width, stop - first), _BICUBIC, (0, first, image.width, stop))
    return narrowed.resize((width, height // num_bands), _BICUBIC, (0, top - first, width, bottom - first))


def _opening_bytes(source: object) -> int:
    """As it opens an animation, Pillow may paint a background before its size can be checked."""
    if not isinstance(source, bytes):
        return 0
    if source.startswith(b"\x89PNG") and b"acTL" in source:
        sizes = (int.from_bytes(width) * int.from_bytes(height) for width, height in _PNG_SIZE.findall(source))
        return _BYTES_PER_PIXEL * max(sizes, default=0)
    if _NESTED_FORMATS.match(source):
        return _NESTED_OPENING_BYTES
    return _GIF_OPENING_BYTES if source.startswith(b"GIF8") else 0


def _open(source: object) -> Image.Image:
    if isinstance(source, bytes):
        image = Image.open(io.BytesIO(source), formats=_FORMATS)
        if image.info.get("progressive") and source.count(_START_OF_SCAN) > _MAX_SCANS:
            raise MediaError(f"is a progressive JPEG of more than {_MAX_SCANS} scans")
        if isinstance(image, TiffImageFile) and _has_second_page(image):
            raise MediaError("is a TIFF of several pages; send it as a PDF, or each page as an image")
        return image
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray) and source.dtype == np.uint8:
        is_channels_first = source.ndim == 3 and source.shape[0] == 3 and source.shape[2] not in (3, 4)
        return Image.fromarray(source.transpose(1, 2, 0) if is_channels_first else source)
    raise MediaError("must be a URL or, from Python, a Pillow image, a uint8 array, a file's bytes or a Path")


def _has_second_page(image: TiffImageFile) -> bool:
    with suppress(EOFError):
        for frame in itertools.count(1):
            image.seek(frame)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
                return True
    image.seek(0)
    return False


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # Viewers show an image whose EXIF is damaged, as it is stored.
        return _TRANSPOSES_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" and cast(float, image.getextrema()[1]) <= 1:  # Pillow would take white to be 255.
        image = image.point(lambda level: 255 * level)
    if image.mode.startswith("I"):  # Grey in 16 bits, which Pillow would clip to 8 instead of scaling.
        levels, clear_level = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((levels.clip(0, 65_535) >> 8).astype(np.uint8))
        if clear_level is not None:
            image.putalpha(Image.fromarray(levels != clear_level))
        del levels
    if image.has_transparency_data:  # Without its alpha, black text on a transparent ground would be all black.
        layer = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
        image = Image.new("RGB", layer.size, (_backdrop_level(layer),) * 3)
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _backdrop_level(layer: Image.Image) -> int:
    """White, unless light ink would vanish on it. Then black, or a little-used grey if there is dark ink too."""
    is_visible = layer.getchannel("A").point(lambda alpha: 255 * (alpha >= _VISIBLE_ALPHA))
    counts = layer.convert("L").histogram(is_visible)
    if not any(counts[_LIGHT_LEVELS]):
        return 255
    if not any(counts[_DARK_LEVELS]):
        return 0
    return min((128, 160, 96), key=lambda level: sum(counts[level - 16 : level + 16]))
