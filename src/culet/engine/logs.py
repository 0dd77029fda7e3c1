"""One log format for the command's process and the engine's."""

import logging


def log_to_stderr(name: str = "") -> None:
    """`name` tells a process's lines from those of its like."""
    speaker = f"{name}: " if name else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {speaker}%(message)s", datefmt="%H:%M:%S")
    logging.getLogger("culet").setLevel(logging.INFO)


def running_logger() -> logging.Logger:
    """What an engine says while it serves. Its process takes this logger's level from its parent."""
    return logging.getLogger("culet.engine")
