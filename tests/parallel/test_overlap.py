"""Overlap changes timing and nothing else."""

import gc
import itertools
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lamina.pytorch as te
from lamina.planning.overlap_schedule import LANES, gather_schedule, scatter_schedule
from lamina.planning.overlap_settings import Place, places
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.comm.links import PeerLink
from lamina.pytorch.comm.overlap import Lanes
from lamina.pytorch.matmul.chunked import chunked_matmul
from lamina.pytorch.quantization.storage import Operand
from tests.parallel.sharding import MAIN_RECIPES, Pair, assert_close, precision, region, uneven
from tests.parallel.world import pairs
from tests.support import oracle

SEQUENCE = {"set_parallel_mode": True, "sequence_parallel": True}
NO_DROPOUT = {"hidden_dropout": 0, "attention_dropout": 0}


@pytest.mark.parametrize("schedule", [gather_schedule, scatter_schedule])
def test_schedules_cover_every_row_and_pair_up(schedule):
    for size, rows, splits, unit in itertools.product(
        (2, 3, 8), (1, 100, 384), (1, 4, 24), (1, 128)
    ):
        plans = [schedule(rank, size, rows, splits, unit) for rank in range(size)]
        for rank, (steps, heights) in enumerate(plans):
            covered = [(s.owner, row) for s in steps for row in range(s.start, s.stop)]
            assert sorted(covered) == list(itertools.product(range(size), range(rows)))
            assert steps[0 if schedule is gather_schedule else -1].owner == rank
            for number, step in enumerate(steps):
                theirs = plans[step.owner].steps[number]
                assert (theirs.partner, theirs.start, theirs.stop) == (rank, step.start, step.stop)
                assert step.start % unit == 0
                assert sum(heights[: step.chunk]) == step.owner * rows + step.start


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("heights", [(256,) * 8, (200, 128, 72)])
def test_a_gemm_in_chunks(device, heights, dtype):
    x, weight = (torch.randn(rows, 256, device=device).to(dtype) for rows in (sum(heights), 512))
    scale = () if dtype is torch.bfloat16 else (torch.ones(1, device=device),)
    bias, out = (torch.randn(n, 512, device=device).bfloat16() for n in (1, len(x)))
    operands = Operand(x, *scale), Operand(weight, *scale)
    multiply = chunked_matmul(*operands, heights, 512, out.dtype, bias[0], True)
    with Lanes(x) as enter:
        for number, (rows, part) in enumerate(
            zip(x.split(heights), out.split(heights), strict=True)
        ):
            enter(number % LANES)
            multiply(Operand(rows, *scale), part)
    assert_close(out, x.double() @ weight.double().T + bias.double(), 5e-3)


def test_places_follow_host_names():
    expected = [Place(0, 0, 0), Place(1, 0, 1), Place(2, 1, 0), Place(3, 1, 1)]
    assert places(["b", "a", "b", "a"]) == expected


def plain_layer(p, x):
    """The default TransformerLayer, for ``x [tokens, 1, hidden]`` and four heads."""
    x, prefix = x[:, 0], "self_attention.layernorm_qkv."
    normed = oracle.input_norm(p, prefix, x)
    names = ("query_", "key_", "value_")
    q, k, v = (oracle.linear(p, prefix + name, normed).unflatten(1, (4, -1)) for name in names)
    x = x + oracle.linear(p, "self_attention.proj.", oracle.attend(q, k, v, causal=True))
    normed = oracle.input_norm(p, "layernorm_mlp.", x)
    return (x + oracle.mlp(p, "layernorm_mlp.", normed, "gelu"))[:, None]


@pytest.mark.slow
def test_buffers_serve_any_token_count(ranks):
    dtype, tolerance = precision(ranks, "off", gemms=4)
    te.initialize_ub([256, 128], ranks.size)
    options = {"params_dtype": dtype, "device": ranks.device, **NO_DROPOUT}
    build = partial(te.TransformerLayer, 128, 256, 4, **options)
    pair = Pair(ranks, build, ub_tp_comm_overlap=True, **SEQUENCE)
    for tokens in (256, 96, 200, 400):
        p, x = oracle.parameters_of(pair.whole), torch.randn(tokens, 1, 128).to(ranks.device, dtype)
        x64, part = oracle.doubled(x), ranks.own(x).clone().requires_grad_()
        expected, actual, grad = plain_layer(p, x64), pair.shard(part), torch.randn_like(x64)
        torch.autograd.backward([expected, actual], [grad, ranks.own(grad).to(actual)])
        assert_close(actual, ranks.own(expected), tolerance, "output")
        assert_close(part.grad, ranks.own(x64.grad), tolerance, "input gradient")
        for name, parameter in pair.whole.named_parameters():
            parameter.grad = p[name].grad.to(parameter)
        for name, ours, theirs in pair.gradients():
            if not name.endswith("key_bias"):
                assert_close(ours, theirs, tolerance, name)
        pair.shard.zero_grad()


def steps_of(module, x, recipe, count=2):
    results = []
    for _ in range(count):
        leaf = x.clone().requires_grad_()
        with region(recipe):
            y = module(leaf)
        results += [y, *torch.autograd.grad(y, [leaf, *module.parameters()], x)]
    return results


@pytest.mark.parametrize("recipe", MAIN_RECIPES)
@pytest.mark.sampled
def test_overlap_on_equals_overlap_off(ranks, recipe):
    dtype, tolerance = precision(ranks, recipe)
    splits = {"fc1_fprop": {"num_splits": 2 * ranks.size}, "fc2_fprop": {"method": "ring_exchange"}}
    te.initialize_ub([256 * ranks.size, 128], ranks.size, dtype=dtype, ub_cfgs=splits)
    x = torch.randn(ranks.size, 512 // ranks.size, 128)[ranks.rank].to(ranks.device, dtype)
    chunked = {"ub_overlap_ag": True, "ub_overlap_rs": True}
    bulk = {"ub_bulk_dgrad": True, "ub_bulk_wgrad": True}
    results = []
    for flags in ({}, chunked | bulk, chunked | {"ub_overlap_rs_dgrad": True}):
        torch.manual_seed(ranks.rank)
        options = {"params_dtype": dtype, "device": ranks.device, "tp_group": ranks.group}
        mlp = te.LayerNormMLP(128, 128 * ranks.size, **options, **SEQUENCE, **flags)
        results.append(steps_of(mlp, x, recipe))
    for overlapped in results[1:]:
        for on, off in zip(overlapped, results[0], strict=True):
            assert_close(on, off, tolerance)


def test_ub_cfgs_cut_the_transfers(two):
    modes = [te.UserBufferQuantizationMode.NONE, te.UserBufferQuantizationMode.FP8]
    configs = [{"qkv_fprop": {"num_splits": 8, "num_sm": 2}}, None]
    te.initialize_ub([1024, 16], 2, quantization_modes=modes, ub_cfgs=configs)
    options = {"parallel_mode": "column", "sequence_parallel": True, "tp_group": two.group}
    linear = te.Linear(16, 16, device="cpu", ub_overlap_ag=True, ub_name="qkv", **options)
    for recipe, transfers in (("off", 4), ("current", 1)):
        spy = mock.patch.object(Group, "shift", autospec=True, side_effect=Group.shift)
        with spy as shift, region(recipe):
            linear(torch.randn(512, 16))
        assert shift.call_count == transfers


@pytest.mark.parametrize("strided", [False, True])
def test_several_groups(four, strided):
    te.initialize_ub([32, 16], 2)
    build = partial(te.LayerNormMLP, 16, 32, params_dtype=torch.float64, device="cpu")
    flags = {"ub_overlap_ag": True, "ub_overlap_rs": True}
    pair = Pair(four, build, group=pairs()[strided], **SEQUENCE, **flags)
    pair.step(uneven((32, 16), torch.float64, "cpu"), (0, 0), "off", 1e-11)


@pytest.mark.parametrize(("has_mpi", "expected"), [(True, "mpi"), (False, "gloo")])
def test_bootstrap_backend(two, has_mpi, expected):
    asked, new_group, environment = [], dist.new_group, dict(os.environ)

    def gloo_instead(*args, backend, **keywords):
        asked.append(backend)
        return new_group(*args, backend="gloo", **keywords)

    with (
        mock.patch.object(dist, "is_mpi_available", return_value=has_mpi),
        mock.patch.object(dist, "new_group", gloo_instead),
        mock.patch.object(dist.distributed_c10d, "new_group", gloo_instead),
    ):
        te.initialize_ub([8, 8], 2)
    assert set(asked) == {expected}
    assert dict(os.environ) == environment


def overlapped_mlp(ranks):
    flags = dict.fromkeys(
        ("ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad", "ub_bulk_wgrad"), True
    )
    options = {"params_dtype": torch.bfloat16, "tp_group": ranks.group}
    return te.LayerNormMLP(128, 256, **options, **SEQUENCE, **flags)


def test_symmetric_memory_is_used_counted_and_freed(gpus):
    x = torch.randn(256, 128, device=gpus.device, dtype=torch.bfloat16)
    for _ in range(2):
        before = torch.cuda.memory_allocated()
        te.initialize_ub([16384, 1024], 2)
        needed = 3 * 8192 * 1024 * 2  # an inbox of two shards, and an outbox
        assert torch.cuda.memory_allocated() - before >= needed
        spy = partial(mock.patch.object, PeerLink, autospec=True)
        with (
            spy("fetch", side_effect=PeerLink.fetch) as fetch,
            spy("senders", side_effect=PeerLink.senders) as senders,
        ):
            steps_of(overlapped_mlp(gpus), x, "off", count=1)
        assert (fetch.call_count, senders.call_count) == (3, 2)
        del fetch, senders
        gc.collect()  # the spies hold tensors
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        te.destroy_ub()
        freed = allocated - torch.cuda.memory_allocated(), reserved - torch.cuda.memory_reserved()
        assert min(freed) >= needed, (freed, needed)


def test_a_slow_rank_corrupts_nothing(gpus):
    """Each rank in turn falls behind, on buffers that the next call fills with other values."""
    te.initialize_ub([512, 128], 2)
    torch.manual_seed(gpus.rank)
    mlp, inputs = overlapped_mlp(gpus), torch.randn(6, 256, 128).to(gpus.device, torch.bfloat16)
    expected, actual = [steps_of(mlp, x, "off", count=1) for x in inputs], []
    for number, x in enumerate(inputs):
        torch.cuda._sleep(20_000_000 * (number % 2 == gpus.rank))
        actual.append(steps_of(mlp, x, "off", count=1))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
