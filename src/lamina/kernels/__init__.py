"""Triton and Gluon kernels with their launch descriptions. Nothing here imports a framework."""
