"""Delayed scaling: each module's scales and amax history, their update and their stored form."""
