"""Norms, activations, dropout and RoPE. Each file has a reference, a launcher and an operator."""
