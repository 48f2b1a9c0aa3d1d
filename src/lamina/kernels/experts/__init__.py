"""Casts and GEMMs that serve all experts of a layer in one launch."""

from lamina.kernels.experts import cast, gemm, tables

__all__ = ["cast", "gemm", "tables"]
