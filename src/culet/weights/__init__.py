"""Checkpoint dialects in, a few in-memory layouts out."""
