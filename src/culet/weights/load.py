"""Chooses where a model's weights come from."""

from pathlib import Path

import torch

from culet.config.engine import EngineConfig
from culet.config.parse import read_model_config
from culet.weights.checkpoint import CheckpointWeights
from culet.weights.dummy import DummyWeights
from culet.weights.files import TensorFiles
from culet.weights.hub import fetch_weights
from culet.weights.selection import selected_by_config, selected_by_flag
from culet.weights.source import WeightSource


def open_weights(config: EngineConfig, folder: Path, device: torch.device, dtype: torch.dtype) -> WeightSource:
    """`folder` holds the model's metadata. The source keeps files mapped and a buffer pinned: drop it after loading."""
    model = read_model_config(folder)
    by_flag = selected_by_flag(config)
    if config.load_format != "dummy":
        return CheckpointWeights(TensorFiles(fetch_weights(config)), model, by_flag, device, dtype)
    by_config = selected_by_config(folder)
    return DummyWeights(model, config.seed, lambda module: by_flag(module) or by_config(module), device, dtype)
