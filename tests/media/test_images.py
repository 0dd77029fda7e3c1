import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

from culet.config.media import IMAGE_BUDGETS
from culet.kernels.vision.ops import resize_reference
from culet.text.media.attachments import MediaError
from culet.text.media.images import fit_to_budget, image_item, open_image
from tests.media.files import noise, saved

MANY = 1 << 26


@pytest.fixture(scope="module")
def reference():
    from transformers.models.gemma4 import image_processing_pil_gemma4

    return image_processing_pil_gemma4


def pixels(source):
    return np.asarray(open_image(source, MANY)).astype(int)


def test_sizes_are_the_references(reference):
    rng = random.Random(0)
    for _ in range(20_000):
        width, height, budget = int(2 ** rng.uniform(0, 15)), int(2 ** rng.uniform(0, 15)), rng.choice(IMAGE_BUDGETS)
        columns, rows = fit_to_budget(width, height, budget, 48)
        assert (48 * rows, 48 * columns) == reference.get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)


@pytest.mark.parametrize(
    ("size", "budget"),
    [
        ((1024, 768), 280),
        ((768, 1024), 280),
        ((912, 672), 280),
        ((1001, 333), 1120),
        *(
            (size, 70)
            for size in [
                (1, 1),
                (3, 2000),
                (2000, 3),
                (30, 9000),
                (500, 2500),
                (190, 1050),
                (520, 540),
                (333, 77),
                (1999, 1501),
            ]
        ),
    ],
)
def test_pixels_are_the_references(size, budget, reference):
    image = noise(*size)
    wanted = reference.Gemma4ImageProcessorPil()(image, max_soft_tokens=budget, return_tensors="np")
    item = image_item(open_image(saved(image, "BMP"), MANY), budget, 48)
    stored = np.frombuffer(bytearray(item.data), np.uint8).reshape(*item.stored_size or item.shape[:2], 3)
    planes = resize_reference(torch.from_numpy(stored), *item.shape[:2]).numpy().transpose(2, 0, 1)
    assert item.length == wanted["num_soft_tokens_per_image"][0]
    assert np.array_equal(
        reference.convert_image_to_patches(planes, 16), np.rint(255 * wanted["pixel_values"][0, : 9 * item.length])
    )


def test_the_digest_follows_the_pixels_and_their_shape():
    def digest(source, budget=70):
        return image_item(open_image(source, MANY), budget, 48, source).digest

    image, touched = noise(60, 40), noise(60, 40)
    touched.putpixel((59, 39), (0, 0, 0))
    assert digest(saved(image)) == digest(saved(image, "BMP")) == digest(image) == digest(np.asarray(image))
    black = [Image.new("RGB", size) for size in [(60, 40), (40, 60)]]
    assert len({digest(image), digest(image, 140), digest(touched), *map(digest, black)}) == 5


def test_a_jpeg_stands_for_its_pixels_in_the_digest():
    def digest(file, budget=70):
        return image_item(open_image(file, MANY), budget, 48, file).digest

    files = [saved(noise(*size), "JPEG") for size in [(60, 40), (61, 40), (900, 700)]]
    assert digest(files[0]) == digest(bytes(bytearray(files[0])))
    assert len({digest(file, budget) for file in files for budget in (70, 140)}) == 6


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_an_image_as_a_viewer_would(kind, orientation, tmp_path):
    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112] = orientation
    (path := tmp_path / "image").write_bytes(saved(noise(6, 4), kind, exif=exif))
    with Image.open(path) as stored:
        assert np.array_equal(pixels(path.read_bytes()), ImageOps.exif_transpose(stored))


def clear_palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([9, 9, 9, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (200, 0, 0, 128)), "WEBP", {"lossless": True}, (227, 127, 127)),
        (Image.new("LA", (8, 8), (0, 64)), "PNG", {}, (191, 191, 191)),
        (clear_palette(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (clear_palette(), "GIF", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGB", (8, 8), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Image.new("L", (8, 8), 77), "JPEG", {}, (77, 77, 77)),
        (Image.new("1", (1, 1), 1), "PNG", {}, (255, 255, 255)),
        (Image.new("I;16", (8, 8), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("I;16", (8, 8), 5), "PNG", {"transparency": 5}, (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (255, 0, 255, 0)), "JPEG", {}, (0, 255, 0)),
        (Image.new("RGB", (8, 8), "red"), "JPEG", {"progressive": True, "exif": b"Exif\0\0damaged"}, (255, 0, 0)),
        *(
            (Image.new("RGB", (8, 8), "red"), kind, {"save_all": True, "append_images": [noise(8, 8)]}, (255, 0, 0))
            for kind in ("GIF", "PNG", "MPO")
        ),
    ],
)
def test_files_as_people_have_them_show_their_colour(image, kind, options, colour):
    assert np.abs(pixels(saved(image, kind, **options)) - colour).max() <= 1


@pytest.mark.parametrize("inks", [[255], [0], [255, 0], [255, 0, 128], [230, 40]])
@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
@pytest.mark.parametrize("hidden", [0, 255])
def test_ink_of_any_shade_stays_visible_on_a_clear_ground(inks, mode, kind, hidden):
    image = Image.new("RGBA", (64, 64), (hidden, hidden, hidden, 0))
    for column, ink in enumerate(inks):
        image.putpixel((column, 0), (ink, ink, ink, 255))
    seen = pixels(saved(image.convert(mode), kind, lossless=True))[..., 0]
    assert seen[0, : len(inks)].tolist() == inks
    assert min(abs(seen[-1, -1] - ink) for ink in inks) >= (255 if len(inks) == 1 else 32)


def test_a_dark_themes_grey_text_gets_a_black_ground():
    image = Image.new("LA", (2, 1))
    image.putpixel((0, 0), (0xCC, 255))
    assert pixels(saved(image))[0, :, 0].tolist() == [0xCC, 0]


@pytest.mark.parametrize("white", [np.float32(1), np.float32(255), np.uint16(65_535)])
def test_deep_tiffs_keep_their_range(white):
    assert pixels(saved(Image.fromarray(np.array([[white, 0]], white.dtype)), "TIFF"))[0, :, 0].tolist() == [255, 0]


def test_white_ink_in_16_bits_stays_visible():
    levels = np.array([[65_535, 5]], np.uint16)
    assert pixels(saved(Image.fromarray(levels), transparency=5))[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (b"", "is not a JPEG"),
        (b"<svg/>", "is not a JPEG"),
        (saved(noise(8, 8), "EPS"), "is not a JPEG"),
        (saved(noise(64, 64), "JPEG")[:-500], "damaged"),
        (saved(noise(64, 64))[:-500], "damaged"),
        (saved(Image.new("1", (400, 400)))[:60], "400x400 pixels; --max-image-pixels"),  # Refused before decoding.
        (saved(Image.new("1", (1, 70_000))), "a side must"),
        (saved(noise(8, 8), "JPEG", progressive=True) + b"\xff\xda" * 500, "more than 500 scans"),
        (Image.new("RGB", (0, 0)), "a side must"),
        (np.zeros((4, 4, 3)), "a uint8 array"),
    ],
    ids=range(10),
)
def test_bad_images_are_refused(source, complaint):
    with pytest.raises(MediaError, match=complaint):
        open_image(source, 100_000)


def test_a_tiff_may_have_a_thumbnail_but_no_second_page():
    def tiff(subfile_type):
        second, file = noise(4, 4), io.BytesIO()
        second.encoderinfo = {"tiffinfo": {254: subfile_type}}
        noise(8, 8).save(file, "TIFF", append_images=[second])
        return file.getvalue()

    assert open_image(tiff(1), 100).tobytes() == noise(8, 8).tobytes()
    with pytest.raises(MediaError, match="several pages"):
        open_image(tiff(0), 100)


def test_pillows_own_limit_is_not_blamed_on_the_flag():
    header = b"GIF89a" + (20_000).to_bytes(2, "little") * 2
    with pytest.raises(MediaError, match="more pixels than Pillow opens"):
        open_image(header + saved(noise(8, 8), "GIF")[len(header) :], 1 << 30)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_damage_anywhere_gives_an_image_or_a_refusal(kind):
    rng, whole, outcomes = random.Random(0), saved(noise(16, 16), kind), set()
    for _ in range(200):
        data = bytearray(whole)
        data[rng.randrange(min(200, len(data)))] = rng.randrange(256)
        try:
            outcomes.add(open_image(bytes(data), 100_000).mode)
        except MediaError:
            outcomes.add("refused")
    assert "refused" in outcomes
    assert outcomes <= {"RGB", "refused"}
