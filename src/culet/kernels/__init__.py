"""Each operation's PyTorch twin, launcher and tile choice, beside its CUDA source."""
