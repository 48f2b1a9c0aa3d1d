"""Benchmarks of Lamina beside its peers."""
