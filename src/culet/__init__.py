"""Culet serves Gemma 4 on NVIDIA GPUs."""
