"""The GEMM tuner's side of the GPU: its memory, its stopwatch and its entry points."""
