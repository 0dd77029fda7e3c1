"""How many drafts were checked and how many stood, by their position in the round."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Acceptance:
    drafted: tuple[int, ...]
    accepted: tuple[int, ...]  # A draft stands only if all before it do.

    @staticmethod
    def none_yet(max_drafts: int) -> "Acceptance":
        return Acceptance((0,) * max_drafts, (0,) * max_drafts)

    def plus(self, num_drafts: int, yields: Sequence[int]) -> "Acceptance":
        """After a step whose decodes had `num_drafts` each and yielded these counts of tokens."""
        return Acceptance(
            tuple(count + len(yields) * (index < num_drafts) for index, count in enumerate(self.drafted)),
            tuple(count + sum(size > index + 1 for size in yields) for index, count in enumerate(self.accepted)),
        )

    def rates_since(self, earlier: "Acceptance") -> list[float]:
        """The share that stood, for each position that has been drafted since."""
        counts = zip(self.accepted, earlier.accepted, self.drafted, earlier.drafted, strict=True)
        return [
            (stood - had_stood) / (made - had_made) for stood, had_stood, made, had_made in counts if made > had_made
        ]

    def counters(self) -> dict[str, int]:
        by_name = {"drafted_tokens": self.drafted, "accepted_tokens": self.accepted}
        return {name: sum(counts) for name, counts in by_name.items()} | {
            f"{name}_at_{position}": count
            for name, counts in by_name.items()
            for position, count in enumerate(counts, start=1)
        }
