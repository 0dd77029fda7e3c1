"""Which linear modules a flag or a config wants in FP8."""

import re
from collections.abc import Callable
from pathlib import Path

from culet.config.engine import EngineConfig
from culet.config.fields import Fields

Selection = Callable[[str], bool]  # Of a module's name within the text model.


def selected_by_flag(config: EngineConfig) -> Selection:
    """The head decides near ties and the per-layer-embedding linears are small, so both keep their precision."""
    return lambda module: config.quantization == "fp8" and (".self_attn." in module or ".mlp." in module)


def selected_by_config(folder: Path) -> Selection:
    """What a checkpoint with this config.json would hold in FP8. Only dummy weights need to ask."""
    root = Fields.read(folder / "config.json")
    if "quantization_config" not in root:
        return lambda module: False
    quantization = root.section("quantization_config")
    quantization.choice("quant_method", ("compressed-tensors",))
    groups = quantization.section("config_groups")
    targets = [pattern for name in groups.values for pattern in _fp8_targets(groups.section(name))]
    ignored = _patterns(quantization, "ignore")
    prefix = "model.language_model." if "text_config" in root else "model."

    def selected(module: str) -> bool:
        name = module if module == "lm_head" else prefix + module
        return any(target.match(name) for target in targets) and not any(entry.match(name) for entry in ignored)

    return selected


def _fp8_targets(group: Fields) -> list[re.Pattern[str]]:
    weights = group.section("weights")
    weights.choice("type", ("float",))
    if weights.integer("num_bits") != 8:
        weights.refuse("num_bits", "Culet supports only 8")
    weights.choice("strategy", ("channel",))
    return _patterns(group, "targets")


def _patterns(fields: Fields, key: str) -> list[re.Pattern[str]]:
    """An entry is the class name "Linear", a module's whole name, or "re:" and a regex for the start of one."""

    def expression(entry: str) -> str:
        if entry == "Linear":
            return ""
        return entry.removeprefix("re:") if entry.startswith("re:") else re.escape(entry) + "$"

    try:
        return [re.compile(expression(entry)) for entry in fields.strings(key)]
    except re.error as error:
        fields.refuse(key, f"{error.pattern!r} is not a regular expression")
