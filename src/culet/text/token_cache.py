"""Remembers the tokens of recent texts, since an agent sends its whole history again with every turn.

The tokenizer encodes each run of text between two special tokens on its own, so a run's tokens are the same wherever it
stands. Reusing them gives exactly the ids of encoding the prompt whole.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from culet.request import pack_ids

EncodeRuns = Callable[[list[str]], Sequence[Sequence[int]]]

_MAX_BYTES = 64 << 20  # Several million tokens, which is as many as the KV cache's two tiers hold.
_ENTRY_BYTES, _TOKEN_BYTES = 384, 4


class TokenCache:
    """Safe to share between threads. The least recently used runs leave first."""

    def __init__(self, encode: EncodeRuns, max_bytes: int = _MAX_BYTES) -> None:
        self.num_bytes = 0
        self._encode, self._max_bytes = encode, max_bytes
        self._tokens: OrderedDict[tuple[str | None, str], Sequence[int]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, scope: str | None, runs: list[str]) -> list[Sequence[int]]:
        """Scopes share no entry, or timing would tell one what another had sent."""
        found = {}
        with self._lock:
            for run in runs:
                if (token_ids := self._tokens.get(key := (scope, run))) is not None:
                    self._tokens.move_to_end(key)
                    found[run] = token_ids
        if missing := [run for run in dict.fromkeys(runs) if run not in found]:
            found.update(zip(missing, map(pack_ids, self._encode(missing)), strict=True))
            with self._lock:
                for run in missing:
                    self._keep((scope, run), found[run])
        return [found[run] for run in runs]

    def _keep(self, key: tuple[str | None, str], token_ids: Sequence[int]) -> None:
        if key not in self._tokens:  # Another thread may have added it meanwhile.
            self._tokens[key] = token_ids
            self.num_bytes += _size(key, token_ids)
        while self.num_bytes > self._max_bytes:
            self.num_bytes -= _size(*self._tokens.popitem(last=False))


def _size(key: tuple[str | None, str], token_ids: Sequence[int]) -> int:
    # A string that is not ASCII takes up to four bytes a character, and may hold a copy of itself in UTF-8.
    text_bytes = sum(len(text) * (1 if text.isascii() else 8) for text in key if text)
    return _ENTRY_BYTES + text_bytes + _TOKEN_BYTES * len(token_ids)
