"""Differentiable functions, one operator each."""
