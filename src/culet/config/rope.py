"""From a config's RoPE settings to one frequency for each pair of a head's columns."""

import math

from culet.config.fields import Fields


def rope_frequencies(rope: Fields, head_dim: int, default_theta: float | None = None) -> tuple[float, ...]:
    type_key = "type" if "type" in rope and "rope_type" not in rope else "rope_type"
    rope_type = rope.choice(type_key, ("default", "proportional", "llama3"), "default")
    theta = rope.number("rope_theta", default_theta)
    frequencies = [theta ** (-2 * pair / head_dim) for pair in range(head_dim // 2)]
    if "divisors" in rope:
        return _divided(rope, frequencies)
    if rope_type == "proportional":
        return _proportional(rope, frequencies)
    if rope.number("partial_rotary_factor", 1.0) != 1.0:
        rope.refuse("partial_rotary_factor", "Culet supports it only with proportional RoPE")
    return _llama3(rope, frequencies) if rope_type == "llama3" else tuple(frequencies)


def _divided(rope: Fields, frequencies: list[float]) -> tuple[float, ...]:
    """GGUF spells every kind of scaling as a divisor for each pair, and 1e30 for a pair that does not turn."""
    divisors = rope.values["divisors"]
    if not isinstance(divisors, list) or len(divisors) != len(frequencies) or not all(item > 0 for item in divisors):
        rope.refuse("divisors", f"the tensor rope_freqs must hold {len(frequencies)} positive numbers")
    return tuple(f / divisor if divisor < 1e20 else 0.0 for f, divisor in zip(frequencies, divisors, strict=True))


def _proportional(rope: Fields, frequencies: list[float]) -> tuple[float, ...]:
    """Only the fastest pairs turn. Unlike ordinary partial RoPE, they keep the whole head's pairing and exponents."""
    share = rope.number("partial_rotary_factor", 1.0)
    if share > 1:
        rope.refuse("partial_rotary_factor", "it must be at most 1")
    num_turning = int(share * len(frequencies))
    factor = rope.number("factor", 1.0)
    return tuple(frequency / factor if pair < num_turning else 0.0 for pair, frequency in enumerate(frequencies))


def _llama3(rope: Fields, frequencies: list[float]) -> tuple[float, ...]:
    """Pairs that turned often in the training context keep their speed, rare ones slow down, and the rest blend."""
    factor = rope.number("factor")
    few_turns, many_turns = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many_turns <= few_turns:
        rope.refuse("high_freq_factor", f"it must exceed low_freq_factor ({few_turns})")
    trained_positions = rope.integer("original_max_position_embeddings")

    def stretch(frequency: float) -> float:
        turns = trained_positions * frequency / math.tau
        kept = min(max((turns - few_turns) / (many_turns - few_turns), 0.0), 1.0)
        return frequency * (kept + (1 - kept) / factor)

    return tuple(map(stretch, frequencies))
