"""Casts and GEMMs that serve all experts of a layer in one launch."""

from lamina.kernels.experts import cast, dispatch, gemm, tables

__all__ = ["cast", "dispatch", "gemm", "tables"]
