"""Errors whose message is written for the user: what is wrong, the numbers, and the remedy."""

# Starts every refusal of an overflow. Coding agents compact their history on these words, or on the code that they get.
PROMPT_TOO_LONG = "prompt is too long"


class CuletError(Exception):
    """The base of every error that Culet raises on purpose."""


class ConfigError(CuletError, ValueError):
    """The flags, the model's config and the device do not fit together."""


class CheckpointError(CuletError):
    """The model's files cannot be found, fetched or read."""


class InvalidRequestError(CuletError, ValueError):
    """One request is refused. `param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(CuletError):
    """The engine could not finish a request that it had accepted."""
