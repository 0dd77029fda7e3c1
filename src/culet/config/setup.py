"""What an engine's settings came to once its model was loaded."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Setup:
    device: str
    weight_format: str
    draft_method: str | None
