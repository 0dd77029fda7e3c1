"""One reply's tokens, turned into text as they arrive."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from culet.errors import EngineError
from culet.request import FinishReason, TokenLogprobs, Update
from culet.text.params import SamplingParams
from culet.text.stops import StopStrings
from culet.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Delta(NamedTuple):
    """What one update adds to a reply. Nothing in it is ever taken back."""

    text: str
    token_ids: list[int]  # Up to and including the one that ended the reply.
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    stop_string: str | None = None  # When set, the engine does not know that the reply is over: cancel the request.


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """A whole reply as one delta."""
    last = deltas[-1]
    return last._replace(
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=None if last.logprobs is None else [scores for delta in deltas for scores in delta.logprobs or ()],
    )


class ReplyText:
    """Decodes each token once. Half a character, or the start of a stop string, waits for the tokens that follow."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._utf8 = _Utf8Decoder(errors="replace")
        self._stops = StopStrings(params.stop_strings) if params.stop_strings else None

    def push(self, update: Update) -> Delta:
        """Takes the request's updates in order, until a delta has a finish reason. Raises if the request failed."""
        if update.finish_reason == "error":
            raise EngineError(update.error)
        # A stop token counts as generated, but is no part of the text.
        spoken_ids = update.token_ids[:-1] if update.finish_reason == "stop" else update.token_ids
        text = ""
        for num_tokens, token_id in enumerate(spoken_ids, start=1):
            if token_id in self._hidden_ids:
                continue
            text += self._release(self._utf8.decode(self._tokenizer.token_bytes(token_id)))
            if self._stops and self._stops.found:
                logprobs = update.logprobs and update.logprobs[:num_tokens]
                return Delta(text, update.token_ids[:num_tokens], logprobs, "stop", self._stops.found)
        if update.finish_reason:
            text += (self._stops.held if self._stops else "") + self._utf8.decode(b"", final=True)
        return Delta(text, update.token_ids, update.logprobs, update.finish_reason)

    def _release(self, text: str) -> str:
        return self._stops.feed(text) if self._stops else text
