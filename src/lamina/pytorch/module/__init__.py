"""Modules hold parameters and check arguments; the maths is in ``functional``."""
