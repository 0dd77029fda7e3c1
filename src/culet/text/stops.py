"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text through until a stop string ends, holding back whatever may turn out to begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._matchers = [_Matcher(string) for string in strings]
        self.held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        pending = self.held + text
        # The match that ends first wins, then the longest, so the cut does not depend on how the text was split.
        matches = [(end, -len(matcher.string)) for matcher in self._matchers if (end := matcher.advance(text))]
        if matches:
            end, negated_length = min(matches)
            end += len(self.held)
            self.found, self.held = pending[end + negated_length : end], ""
            return pending[: end + negated_length]
        num_safe_chars = len(pending) - max(matcher.num_matched_chars for matcher in self._matchers)
        self.held = pending[num_safe_chars:]
        return pending[:num_safe_chars]

    def release(self) -> str:
        """Gives up the held text, since what follows does not continue it."""
        for matcher in self._matchers:
            matcher.num_matched_chars = 0
        held, self.held = self.held, ""
        return held


class _Matcher:
    """Knuth-Morris-Pratt for one string: constant time a character, however the string overlaps itself."""

    def __init__(self, string: str) -> None:
        self.string = string
        self.num_matched_chars = 0
        self._borders = [0, 0]  # By prefix length: the longest shorter prefix that is also its suffix.

    def advance(self, text: str) -> int | None:
        """How far into `text` the first match ends, if one does."""
        if self.num_matched_chars == 0 and self.string[0] not in text:
            return None
        for end, char in enumerate(text, start=1):
            self.num_matched_chars = self._extend(self.num_matched_chars, char)
            if self.num_matched_chars == len(self.string):
                return end
            if self.num_matched_chars == len(self._borders):  # Made only as needed, since each reply has its own.
                self._borders.append(self._extend(self._borders[-1], self.string[self.num_matched_chars - 1]))
        return None

    def _extend(self, length: int, char: str) -> int:
        while length and self.string[length] != char:
            length = self._borders[length]
        return length + (self.string[length] == char)
