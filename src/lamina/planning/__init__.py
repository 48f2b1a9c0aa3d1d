"""Decisions that need no framework: which back end or algorithm runs a problem."""
