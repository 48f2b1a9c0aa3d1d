"""The linear operator behind every module that has a GEMM."""
