"""Choosing a GEMM's kernel: candidates, the tuner and its table."""
