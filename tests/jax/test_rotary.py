"""The rotary embedding of packed and separate heads equals float64, with its gradient."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from lamina.jax.flax.positions import rotated
from tests.jax.helpers import GPU, assert_matches, noise


@pytest.mark.parametrize("place", ["interpreter", GPU])
@pytest.mark.parametrize(
    ("parts", "batch", "method"), [(1, 1, "alternate"), (2, 2, "consecutive"), (3, 2, "alternate")]
)
def test_each_layout(place, parts, batch, method):
    positions = np.random.default_rng(0).integers(0, 50, (batch, 3))
    turns = torch.tensor(np.exp(1j * positions[..., None, None, None] / 100 ** (np.arange(6) / 6)))

    def ours(x):
        x = x if parts > 1 else x[:, :, 0]
        return jnp.stack(rotated(x, jnp.asarray(positions), (1, 100), method), 2)

    def plain(x):
        axis, shape = (-1, (6, 2)) if method == "consecutive" else (-2, (2, 6))
        count = max(parts - 1, 1)
        z = torch.complex(*x[:, :, :count].unflatten(-1, shape).unbind(axis)) * turns
        return torch.cat([torch.stack([z.real, z.imag], axis).flatten(-2), x[:, :, count:]], 2)

    assert_matches(ours, plain, [noise(1, 2, 3, parts, 3, 12)])
