"""GEMMs for Hopper that end in an MLP's activation, or in its backward, and in the cast."""

from lamina.kernels.mlp import specs as specs
