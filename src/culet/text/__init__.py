"""Text in and out: templates, tokens, incremental decoding and stop strings."""
