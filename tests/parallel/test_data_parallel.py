"""DDP and FSDP2, alone and over tensor parallelism, train as one device does on the whole batch."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import lamina.pytorch as te
from tests.parallel.sharding import assert_close, cut, precision, region
from tests.parallel.world import pairs
from tests.support.measure import error
from tests.support.oracle import randomize


def blocks(dtype, device, hidden=32, **parallel):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd"}
    options |= {"fuse_qkv_params": True, "params_dtype": dtype, "device": device, **parallel}
    return torch.nn.Sequential(
        *(te.TransformerLayer(hidden, 2 * hidden, 2, **options) for _ in "ab")
    )


def shard_fully(model, group, device, compiled=False):
    """Shard a model that is on the meta device, then give it memory and values."""
    mesh = DeviceMesh.from_group(group, device.type)
    torch.compiler.reset()
    for block in model:
        if compiled:
            block.compile(backend="aot_eager", fullgraph=True)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh).to_empty(device=device)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


def local(whole, like):
    """The part of ``whole`` that this rank holds of the parameter ``like``."""
    if not isinstance(like, DTensor):
        return whole
    return whole.chunk(like.device_mesh.size())[like.device_mesh.get_local_rank()]


def values(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def train_beside(ranks, whole, model, recipe, tolerance, data_group, tp_group=None):
    """Two SGD steps. Ranks average their gradients, so one device's loss is scaled to match."""
    tp_rank, batch = tp_group.rank() if tp_group else 0, partial(torch.randn, 2 * ranks.size, 16)
    named = list(zip(whole.named_parameters(), model.parameters(), strict=True))
    with torch.no_grad():
        for (name, theirs), ours in named:
            values(ours).copy_(local(cut(name, theirs, ours, tp_rank), ours))
    optimizer, like = (
        torch.optim.SGD([*whole.parameters(), *model.parameters()], 0.01, foreach=False),
        named[0][0][1],
    )
    if recipe == "delayed":  # without history each rank would scale by its own part of the batch
        x = batch(like.shape[-1]).to(like) / 2
        with region(recipe):
            y = whole(x)
        y.backward(x)
        whole.zero_grad()
        for theirs, ours in zip(
            whole.modules(), getattr(model, "module", model).modules(), strict=True
        ):
            if hasattr(theirs, "fp8_meta"):
                ours.set_extra_state(theirs.get_extra_state())
    for step in range(2):
        for matrix in (p for p in optimizer.param_groups[0]["params"] if p.dim() == 2):
            values(matrix.data).clamp_(-0.15, 0.15)  # so each shard has the whole weight's amax
        x, grad = (batch(like.shape[-1]).to(like) * (1 + step) for _ in "xg")
        with region(recipe):
            expected, actual = whole(x), model(ranks.own(x))
        assert_close(actual, ranks.own(expected), tolerance, "output")
        torch.autograd.backward([expected, actual], [grad, ranks.own(grad)])
        for (name, theirs), ours in named:
            theirs.grad /= data_group.size()
            if getattr(ours, "sequence_parallel", False):
                torch.distributed.all_reduce(values(ours.grad), group=tp_group)
            wanted = local(cut(name, theirs.grad, ours, tp_rank), ours)
            assert_close(values(ours.grad), wanted, tolerance, name)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("recipe", ["off", "delayed"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.sampled
@pytest.mark.versions
def test_alone(ranks, wrapper, recipe):
    dtype, tolerance = precision(ranks, recipe, gemms=8)
    build = partial(blocks, dtype, hidden=128 if ranks.device.type == "cuda" else 32)
    if wrapper == "ddp":
        model = DistributedDataParallel(build(ranks.device))
    else:
        model = shard_fully(build("meta"), ranks.group, ranks.device)
    train_beside(ranks, randomize(build(ranks.device)), model, recipe, tolerance, ranks.group)


@pytest.mark.parametrize(
    ("wrapper", "recipe"),
    [("ddp", "off"), ("ddp", "delayed"), ("fsdp", "delayed"), ("fsdp", "block")],
)
@pytest.mark.slow
def test_over_tensor_parallelism(four, wrapper, recipe):
    (tp_group, data_group), (dtype, tolerance) = pairs(), precision(four, recipe, gemms=8)
    te.initialize_ub([64, 32], 2)
    flags = dict.fromkeys(("set_parallel_mode", "sequence_parallel", "ub_tp_comm_overlap"), True)
    build = partial(blocks, dtype, tp_group=tp_group, **flags)
    if wrapper == "ddp":
        model = DistributedDataParallel(build("cpu"), process_group=data_group)
    else:
        model = shard_fully(build("meta"), data_group, four.device)
    whole = randomize(blocks(dtype, "cpu"))
    train_beside(four, whole, model, recipe, tolerance, data_group, tp_group)


@pytest.mark.slow
def test_fsdp_with_compiled_blocks(two):
    dtype, tolerance = precision(two, "delayed", gemms=8)
    model = shard_fully(blocks(dtype, "meta"), two.group, two.device, compiled=True)
    train_beside(two, randomize(blocks(dtype, "cpu")), model, "delayed", tolerance, two.group)


@pytest.mark.versions
def test_fsdp_starts_from_one_devices_values(two):
    options = {"dtype": torch.float32, "init_method": torch.nn.init.orthogonal_}
    whole = blocks(device="cpu", **options)
    torch.manual_seed(0)
    model = shard_fully(blocks(device="meta", **options), two.group, two.device)
    for (name, theirs), ours in zip(whole.named_parameters(), model.parameters(), strict=True):
        assert torch.equal(ours.full_tensor(), theirs), name


@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
@pytest.mark.versions
def test_fsdp_keeps_no_whole_weight_for_backward(two, recipe):
    plain = te.Linear(256, 512, device="cpu")
    linear = copy.deepcopy(plain)
    fully_shard(linear, mesh=DeviceMesh.from_group(two.group, "cpu"), reshard_after_forward=True)
    saved = []
    for _ in range(2):
        x = torch.randn(16, 256, requires_grad=True)
        saved.clear()
        with region(recipe):
            expected = plain(x)
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: saved.append(t) or t, lambda t: t
            ):
                actual = linear(x)
        assert sum(tensor.untyped_storage().nbytes() for tensor in saved) < 256 * 512 / 2
        grads = [torch.autograd.grad(y, x, expected.detach())[0] for y in (expected, actual)]
        assert torch.equal(*grads)


def test_fsdp_around_any_one_child(two):
    options = {"qk_norm_type": "RMSNorm", "softmax_type": "learnable", "output_layernorm": True}
    whole = randomize(blocks(torch.float64, "cpu", **options)[0]).double()
    x = torch.randn(2, 8, 32, dtype=torch.float64, requires_grad=True)
    (expected := whole(x)).square().sum().backward()
    for name in [name for name, child in whole.named_modules() if name and [*child.parameters()]]:
        layer = copy.deepcopy(whole)
        mesh = DeviceMesh.from_group(two.group, "cpu")
        fully_shard(layer.get_submodule(name), mesh=mesh, reshard_after_forward=True)
        (actual := layer(x)).square().sum().backward()
        assert error(actual, expected) < 1e-12, name
        for theirs, ours in zip(whole.parameters(), layer.parameters(), strict=True):
            assert torch.allclose(values(ours.grad), local(theirs.grad, ours), 1e-9, 1e-12), name


def test_a_returned_bias_outlives_fsdps_gather(two):
    options = {"return_bias": True, "device": "cpu"}
    for whole, splits in [
        (te.Linear(16, 16, **options), ()),
        (te.LayerNormLinear(16, 16, **options), ()),
        (te.LayerNormMLP(16, 16, **options), ()),
        (te.GroupedLinear(2, 16, 16, **options), ([3, 1],)),
        (te.GroupedLinear(2, 16, 16, single_grouped_bias=True, **options), ([3, 1],)),
    ]:
        mesh, x = DeviceMesh.from_group(two.group, "cpu"), torch.randn(4, 16, requires_grad=True)
        module = fully_shard(copy.deepcopy(randomize(whole)), mesh=mesh, reshard_after_forward=True)
        for each in whole, module:
            y, biases = each(x, *splits)
            assert all(bias.untyped_storage().nbytes() for bias in biases)
            (y + sum(biases)).square().sum().backward()
        for theirs, ours in zip(whole.parameters(), module.parameters(), strict=True):
            assert torch.allclose(values(ours.grad), local(theirs.grad, ours), atol=1e-5)


def test_parameters_keep_their_marks(two):
    options = {"set_parallel_mode": True, "sequence_parallel": True, "qk_norm_type": "RMSNorm"}
    build = partial(blocks, torch.float32, tp_size=2, **options)

    def marks(model):
        names = ("sequence_parallel", "partition_dim")
        return [[getattr(p, name, None) for name in names] for p in model.parameters()]

    model, loaded = build("cpu"), build("meta")
    loaded.load_state_dict(model.state_dict(), assign=True)
    sharded = fully_shard(build("cpu"), mesh=DeviceMesh.from_group(two.group, "cpu"))
    assert [False, None] in marks(model) and [None, 1] in marks(model)
    for other in (loaded, sharded, build("meta").to_empty(device="cpu"), copy.deepcopy(model)):
        assert marks(other) == marks(model)


def step(modules, x):
    """Train each module on ``x``, whose size must suit its scales."""
    with region("delayed"):
        outputs = [module(x) for module in modules]
    sum(y.sum() for y in outputs).backward()
    for module, y in zip(modules, outputs, strict=True):
        assert error(y, module(x)) < 0.06


def input_scale(module):
    return module.fp8_meta["scaling_fwd"].scale[0]


@pytest.mark.parametrize("gradients", [False, True])
def test_one_rank_may_save_and_evaluate_alone(ranks, gradients):
    linear = te.Linear(16, 16, device=ranks.device)
    x = torch.randn(4, 16).to(ranks.device)
    for _ in range(2):
        step([linear], x * (1 + ranks.rank))
        for _ in range(2 if ranks.rank == 0 else 0):
            linear.state_dict()
            with region("delayed"), torch.set_grad_enabled(gradients):
                linear(x)
    assert input_scale(linear).item() == pytest.approx(448 / ranks.size / x.abs().max().item())


@pytest.mark.parametrize("kind", ["weights", "count"])
def test_different_modules_share_no_scales(two, kind):
    gc.collect()  # an earlier test's module, of the same weights, would pass for a replica
    common, x = te.Linear(16, 16, device="cpu"), torch.randn(4, 16) * 1e6**two.rank
    torch.manual_seed(two.rank)
    own = [te.Linear(16, 16, device="cpu") for _ in range(1 if kind == "weights" else two.rank)]
    for _ in range(3):
        with region("delayed"):
            loss = common(torch.ones(4, 16) * (1 + two.rank)).sum()
            outputs = [module(x) for module in own]
        sum((y.sum() for y in outputs), loss).backward()
        assert all(error(y, module(x)) < 0.06 for module, y in zip(own, outputs, strict=True))
    assert input_scale(common) == 224


def test_replicas_agree_once_a_late_rank_joins(two):
    first, second = (te.Linear(16, 16, device="cpu") for _ in "ab")
    for late in (True, True, False, False):
        step([first] if late and two.rank else [first, second], torch.ones(4, 16) * (1 + two.rank))
    assert input_scale(first) == input_scale(second) == 224


def test_a_pipeline_does_not_wait_for_amax(two):
    torch.manual_seed(two.rank)
    stage = te.Linear(16, 16, device="cpu")
    for _ in range(3):
        x, grad = torch.ones(4, 16), torch.ones(4, 16)
        if two.rank:
            torch.distributed.recv(x, 0)
        with region("delayed"):
            y = stage(x.requires_grad_())
        if not two.rank:
            torch.distributed.send(y.detach(), 1)
            torch.distributed.recv(grad, 1)
        y.backward(grad)
        if two.rank:
            torch.distributed.send(x.grad, 0)
        assert error(x.grad, grad @ stage.weight) < 0.12


def test_ranks_may_drop_modules_at_different_times(two):
    kept, dropped = (te.Linear(16, 16, device="cpu") for _ in "ab")
    x = torch.ones(4, 16) * (1 + two.rank)
    step([dropped, kept], x)
    history = weakref.ref(dropped._linear_state.scales.history)
    if two.rank:
        del dropped
        gc.collect()
    for _ in range(2):
        step([kept], x)
    assert (history() is None) == bool(two.rank) and input_scale(kept) == 224
