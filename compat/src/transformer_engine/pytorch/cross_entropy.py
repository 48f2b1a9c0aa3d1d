"""The loss over a split vocabulary."""

from lamina.pytorch import parallel_cross_entropy
