"""Sorting tokens by expert."""

from lamina.pytorch.permutation import *
