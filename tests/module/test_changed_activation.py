"""An activation that is set after construction takes effect."""

import pytest
import torch

import lamina.pytorch as te


def test_it_takes_effect_or_raises(device):
    built, changed = (te.LayerNormMLP(8, 16, activation=a, device=device) for a in ("relu", "gelu"))
    changed.load_state_dict(built.state_dict())
    x = torch.randn(3, 8, device=device)
    assert not changed(x).equal(built(x))
    changed.activation = "relu"
    with pytest.raises(ValueError, match="does not fit swiglu"):
        changed.activation = "swiglu"
    assert changed(x).equal(built(x))
