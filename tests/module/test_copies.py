"""Copies of modules that draw from a tracker, and checkpoints of state that is not Lamina's."""

import copy
import pickle

import pytest
import torch

import lamina.pytorch as te


def test_a_lambda_tracker_survives_copy_and_pickle():
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 3)
    options = {"hidden_dropout": 0, "attention_dropout": 0.5}
    layer = te.TransformerLayer(16, 16, 2, get_rng_state_tracker=lambda: tracker, **options)
    x = torch.randn(8, 2, 16, device=layer.layernorm_mlp.fc1_weight.device)
    assert copy.deepcopy(layer).layernorm_mlp.get_rng_state_tracker() is tracker
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(layer))))
    for _ in range(2):
        assert torch.equal(loaded(x), layer(x))
        for each in (layer, loaded):
            each.layernorm_mlp.reset_parameters()


@pytest.mark.slow
def test_the_planners_leave_other_state_alone():
    from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner

    te.Linear(4, 4).state_dict()
    state = {"weight": torch.ones(2), "_extra_state": torch.ones(3, dtype=torch.uint8)}
    for planner in (DefaultSavePlanner(), DefaultLoadPlanner()):
        planner.set_up_planner(state)
        assert {key: len(t) for key, t in planner.state_dict.items()} == {
            "weight": 2,
            "_extra_state": 3,
        }
