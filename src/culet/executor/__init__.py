"""One device: its buffers, CUDA graphs and sampling."""
