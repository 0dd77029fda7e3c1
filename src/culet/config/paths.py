"""Paths as users type them."""

from pathlib import Path


def existing_path(name: str) -> Path | None:
    """With `~` written out. None if it leads nowhere, which includes a home that does not exist and a name too long."""
    try:
        path = Path(name).expanduser()
        return path if path.exists() else None
    except (OSError, RuntimeError):
        return None
