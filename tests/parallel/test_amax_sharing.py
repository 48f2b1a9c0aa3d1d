"""Which ranks share delayed scales."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling
from tests.parallel.world import pairs
from tests.support.measure import error


def train(module, x, group=None):
    """Three steps, and then the input's scale."""
    for _ in range(3):
        with te.autocast(recipe=DelayedScaling(), amax_reduction_group=group):
            y = module(x)
        y.sum().backward()
        assert error(y, module(x)) < 0.06
    return module.fp8_meta["scaling_fwd"].scale[0].item()


def shard(**options):
    tp = {"tp_group": pairs()[0], "parallel_mode": "column"}
    return te.Linear(16, 32, device="cpu", **tp, **options)


@pytest.mark.parametrize("sequence", [False, True])
def test_tensor_parallel_stages_share_no_scales(four, sequence):
    stage = four.rank // 2
    x = torch.randn(4, 16) * 1e6**stage
    torch.manual_seed(stage)
    assert train(shard(sequence_parallel=sequence), x) == 1


@pytest.mark.parametrize("replicas_only", [False, True])
def test_shards_and_their_replicas_share_scales(four, replicas_only):
    group, x = pairs()[1] if replicas_only else None, torch.ones(4, 16) * (1 + four.rank // 2)
    assert train(shard(), x, group) == 224


@pytest.mark.slow
def test_a_backward_pass_on_one_rank_alone_raises(two):
    group = dist.new_group(timeout=timedelta(seconds=2))
    if two.rank == 0:
        with pytest.raises(RuntimeError, match="not every rank"):
            train(te.Linear(16, 16, device="cpu"), torch.ones(4, 16), group)
    dist.barrier()
