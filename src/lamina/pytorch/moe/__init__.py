"""Mixtures of experts: ``GroupedLinear`` and the permutation of tokens."""
