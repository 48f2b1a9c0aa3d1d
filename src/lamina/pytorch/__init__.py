"""Transformer Engine's PyTorch interface: ``import lamina.pytorch as te``."""
