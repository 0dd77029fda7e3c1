"""Benchmark workloads and their reports."""
