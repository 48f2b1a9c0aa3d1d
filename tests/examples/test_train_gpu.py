"""The example on a GPU, at its own size. Run with ``-s`` to see the figures."""

import gc
from functools import cache
from typing import NamedTuple

import pytest
import torch

from byte_llama import Size
from train import PYTHON_MANUAL, RECIPES, Trainer

pytestmark = pytest.mark.gpu


class Record(NamedTuple):
    loss: float
    """The mean over steps 451 to 500. Every recipe sees the same batches."""
    allocated: list[int]
    reserved: list[int]


def new_trainer(recipe):
    device = torch.device("cuda")
    return Trainer(PYTHON_MANUAL, recipe, Size.suiting(device), device)


@cache
def record(recipe):
    gc.collect()  # an earlier model, freed midway, would hide a leak
    trainer, allocated, reserved = new_trainer(recipe), [], []
    losses = torch.zeros(500, device="cuda")
    for step in range(500):
        losses[step] = trainer.step()
        statistics = torch.cuda.memory_stats_as_nested_dict()
        allocated.append(statistics["allocated_bytes"]["all"]["current"])
        reserved.append(statistics["reserved_bytes"]["all"]["current"])
    return Record(losses[-50:].mean().item(), allocated, reserved)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_never_waits_for_the_gpu(recipe):
    trainer = new_trainer(recipe)
    first = trainer.step()  # compiles, plans and allocates
    trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [trainer.step() for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first


@pytest.mark.parametrize("recipe", RECIPES)
def test_memory_is_flat_from_step_10(recipe):
    _, allocated, reserved = record(recipe)
    print(f"{recipe}: allocated {allocated[9]} B at step 10, {allocated[-1]} B at step 500")
    assert set(allocated[9:]) == {allocated[9]}
    assert max(reserved[9:]) == reserved[9]


@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
def test_loss_after_500_steps_is_within_2_percent(recipe):
    loss, baseline = record(recipe).loss, record("bf16").loss
    print(f"{recipe}: loss {loss:.4f}, bf16 {baseline:.4f}, {loss / baseline - 1:+.2%}")
    assert 0.5 < baseline < 1.5, "the model should have learnt the text, but not by heart"
    assert loss != baseline, "FP8 was not used"
    assert loss == pytest.approx(baseline, rel=0.02)
