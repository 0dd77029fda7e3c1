"""The models' forward passes."""
