"""Differentiable operations on whole arrays, which may be sharded."""
