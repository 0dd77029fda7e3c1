"""Kept in the source, and not in the package's metadata, so that a checkout runs without being installed."""

VERSION = "0.1.0"
