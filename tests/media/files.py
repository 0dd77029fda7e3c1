"""Images and sounds to test with, as files."""

import base64
import io

import numpy as np
import pytest
from PIL import Image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def tone(seconds, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def recorded(samples, rate=16_000, kind="WAV", subtype=None):
    file = io.BytesIO()
    pytest.importorskip("soundfile").write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"


def image_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(url) if isinstance(url, bytes) else url, **fields}}


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": in_base64(data), "format": "wav"}}
