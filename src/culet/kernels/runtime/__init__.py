"""Compiling the CUDA sources and launching them."""
