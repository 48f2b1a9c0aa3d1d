"""The expert block against dense maths in float64, and on a mesh against one device."""

from functools import partial
from importlib import import_module

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as Spec

import lamina.jax as te
from lamina.common.recipe import Float8BlockScaling
from lamina.jax.dense import grouped_dense
from lamina.jax.ep import ep_combine, ep_dispatch
from lamina.jax.flax import make_grouped_dense_cls
from lamina.jax.moe import get_moe_recv_capacity_per_rank, moe
from tests.jax.helpers import GPU, assert_matches, assert_near, both_passes, noise

EXPERTS, HIDDEN, WIDTH = 4, 16, 8
RESOURCE = te.MeshResource(dp_resource="dp", ep_resource="ep", tp_resource="tp")


def arrays_of(*tokens, dtype="float32"):
    """The input, the gate, both kernels and three biases."""
    shapes = [(*tokens, HIDDEN), (HIDDEN, EXPERTS), (EXPERTS, HIDDEN, 2 * WIDTH)]
    shapes += [(EXPERTS, WIDTH, HIDDEN), (EXPERTS, WIDTH), (EXPERTS, WIDTH), (EXPERTS, HIDDEN)]
    return [
        (noise(n, *s) / (3 if n else 1)).astype(jax.numpy.dtype(dtype))
        for n, s in enumerate(shapes)
    ]


def ours(*arrays, **options):
    y, loss, _ = moe(*arrays, num_experts_per_tok=2, aux_loss_coeff=0.5, **options)
    return (y + loss).astype(y.dtype)


def plain(x, gate, wi, wo, first_bias, second_bias, wo_bias):
    logits = x @ gate
    mask = logits >= logits.topk(2).values[..., 1:]
    first, second = torch.einsum("...i,eio->...eo", x, wi).chunk(2, -1)
    inner = F.silu(first + first_bias) * (second + second_bias)
    answers = torch.einsum("...ei,eio->...eo", inner, wo) + wo_bias
    shares = (t.double().flatten(0, -2).mean(0) for t in (logits.softmax(-1), mask))
    loss = 0.5 * EXPERTS / 2 * torch.dot(*shares)
    return (answers * logits.where(mask, -torch.inf).softmax(-1)[..., None]).sum(-2) + loss


def mesh_of(shape, kind=AxisType.Auto):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, ("dp", "ep", "tp"), (kind,) * 3, devices=devices)


@pytest.mark.parametrize(
    ("place", "dtype", "early"),
    [
        ("cpu", "float32", False),
        pytest.param("gpu", "bfloat16", False, marks=GPU.marks),
        pytest.param("gpu", "bfloat16", True, marks=GPU.marks),
    ],
)
@pytest.mark.slow
def test_the_block_equals_the_dense_one(place, dtype, early):
    block, tolerance = (
        partial(ours, apply_topk_weights_early=early),
        2e-2 if place == "gpu" else 1e-5,
    )
    assert_matches(block, plain, arrays_of(7, dtype=dtype), tolerance)


@pytest.mark.parametrize(
    ("shape", "kind", "tokens", "early"),
    [
        ((2, 2, 2), AxisType.Auto, (4, 6), True),
        ((2, 4, 1), AxisType.Explicit, (2, 4), False),  # the experts' axis cuts the sequence
    ],
)
@pytest.mark.slow
def test_experts_on_a_mesh_equal_the_dense_block(shape, kind, tokens, early):
    def sharded(x, *rest):
        if kind is AxisType.Explicit:
            x = jax.sharding.reshard(x, Spec("dp"))
        y = ours(x, *rest, apply_topk_weights_early=early, mesh_resource=RESOURCE)
        return jax.sharding.reshard(y, Spec()) if kind is AxisType.Explicit else y

    with jax.set_mesh(mesh_of(shape, kind)):
        assert_matches(sharded, plain, arrays_of(*tokens))


def test_tokens_that_were_never_placed_come_back_whole_on_an_explicit_mesh():
    with jax.set_mesh(mesh_of((1, 2, 1), AxisType.Explicit)):
        assert_matches(partial(ours, mesh_resource=RESOURCE), plain, arrays_of(2, 3))


@pytest.mark.versions
@pytest.mark.slow
def test_the_block_has_gradients_inside_a_partly_manual_shard_map():
    specs = Spec("dp"), *[Spec()] * 6
    block = partial(ours, mesh_resource=RESOURCE)

    def halves(x, *rest):
        return torch.cat([plain(half, *rest) for half in x.chunk(2)])

    with jax.set_mesh(mesh_of((2, 2, 1))):
        mapped = jax.shard_map(block, in_specs=specs, out_specs=specs[0], axis_names={"dp"})
        assert_matches(mapped, halves, arrays_of(4, 3))


@pytest.mark.versions
def test_backward_keeps_no_gathered_weights():
    arrays = arrays_of(4, 3)[:4]
    with jax.set_mesh(mesh_of((2, 2, 1))):
        block = partial(ours, mesh_resource=RESOURCE)
        saved = jax.eval_shape(lambda *arrays: jax.vjp(block, *arrays)[1], *arrays)
    shapes = [x.shape for x in jax.tree.leaves(saved)]
    for weight in arrays[2:]:
        assert [s for s in shapes if s[-2:] == weight.shape[1:]] == [weight.shape]


@pytest.mark.parametrize("place", ["cpu", "interpreter"])
@pytest.mark.slow
def test_in_fp8_each_device_has_the_scales_of_one(place, monkeypatch):
    """Only the order of sums differs: in bfloat16, each device rounds its share of them."""
    dtype, launched = "float32", None
    if place == "interpreter":
        dtype, launched = (
            "bfloat16",
            import_module("tests.jax.experts").interpret_experts(monkeypatch),
        )
    arrays, grad = arrays_of(2, 3, dtype=dtype)[:4], noise(9, 2, 3, HIDDEN, dtype=dtype)
    with te.autocast(True, mesh_resource=RESOURCE):
        wanted = both_passes(ours)(grad, *arrays)
        launches = list(launched or ())
        with jax.set_mesh(mesh_of((1, 2, 1))):
            found = both_passes(ours)(grad, *arrays)
    assert_near(found, wanted, 1e-5 if launched is None else 5e-3)
    assert launched is None or launched[len(launches) :].count("multiply_experts") == 2 * 6


@pytest.mark.slow
def test_no_token_is_dropped_when_all_choose_one_device():
    x, gate, wi, wo = arrays_of(2, 4)[:4]
    x, gate, mesh = abs(x), abs(gate) * np.float32([1, 1, -1, -1]), mesh_of((1, 2, 1))
    run = partial(moe, x, gate, wi, wo, num_experts_per_tok=2, mesh_resource=RESOURCE)
    wanted, loss, needed = run()
    assert loss is None and needed.tolist() == [16]
    with jax.set_mesh(mesh):
        found, _, needed = run()
        assert needed.tolist() == [16, 0] and get_moe_recv_capacity_per_rank(4, 2, 4, 2) == 16
        assert_near(found, wanted, 1e-6)
        found, _, needed = run(
            recv_capacity_per_rank=get_moe_recv_capacity_per_rank(4, 2, 4, 2, 1.8)
        )
        assert needed.tolist() == [16, 0] and np.isnan(found).all()


@pytest.mark.slow
def test_too_small_a_capacity_spoils_every_gradient_of_the_routed_rows():
    block = partial(moe, num_experts_per_tok=2, recv_capacity_per_rank=5)
    step = both_passes(lambda *arrays: block(*arrays)[0])
    y, (x, gate, *experts) = step(noise(9, 3, HIDDEN), *arrays_of(3)[:6])
    assert all(np.isnan(a).all() for a in (y, x, *experts)) and np.isnan(gate).any()


@pytest.mark.slow
def test_dispatch_and_combine_inside_a_shard_map():
    mask, mesh = noise(3, 6, EXPERTS) > 0, mesh_of((1, 2, 1))

    @partial(jax.shard_map, mesh=mesh, in_specs=Spec("ep"), out_specs=Spec("ep"))
    def block(mask, x, probs, kernel):
        rows, _, places, sizes = ep_dispatch(x, mask, 12, axis_name="ep")
        return ep_combine(grouped_dense(rows, kernel, sizes), places, probs, "ep")

    def dense(x, probs, kernel):
        return torch.einsum("te,ti,eio->to", probs * torch.tensor(mask), x, kernel)

    arrays = noise(0, 6, 3), noise(1, 6, EXPERTS), noise(2, EXPERTS, 3, 5)
    assert_matches(partial(block, mask), dense, arrays)


@pytest.mark.slow
def test_the_module_is_ragged_dot_in_its_recipe():
    x, kernel, sizes = noise(0, 5, 4), noise(1, 2, 4, 3), np.int32([1, 3])
    exact = np.concatenate([x[:1] @ kernel[0], x[1:4] @ kernel[1], np.zeros((1, 3))])
    assert_near(make_grouped_dense_cls()()(x, kernel, sizes), exact, 1e-6)
    found = make_grouped_dense_cls(Float8BlockScaling())().apply({}, x, kernel, sizes)
    with te.autocast(True, Float8BlockScaling()):
        assert_near(found, grouped_dense(x, kernel, sizes), 0)
    assert 1e-3 < abs(found - exact).max() < 0.5


@pytest.mark.versions
def test_on_an_explicit_mesh_the_parts_take_whole_rows():
    def plain(x, kernel):
        return torch.cat([x[:1] @ kernel[0], x[1:] @ kernel[1]])

    arrays = noise(0, 4, 3), noise(1, 2, 3, 5)
    with jax.set_mesh(mesh_of((2, 1, 1), AxisType.Explicit)):
        assert_matches(partial(grouped_dense, group_sizes=[1, 3]), plain, arrays)
        x = jax.device_put(arrays[0], Spec("dp"))
        with pytest.raises(NotImplementedError, match=r"x is .* explicit mesh axis"):
            grouped_dense(x, arrays[1], [1, 3])
        with pytest.raises(NotImplementedError, match=r"inp is .* explicit mesh axis"):
            te.permutation.token_dispatch(x, np.eye(4), 4)


def on_mesh(shape, *tokens):
    with jax.set_mesh(mesh_of(shape)):
        moe(*arrays_of(*tokens), num_experts_per_tok=2, mesh_resource=RESOURCE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours(*arrays_of(3), num_experts=8), r"gate_kernel has shape \[16, 4\]"),
        (lambda: ours(*arrays_of(3), quant_before_fsdp_ag=True), "quant_before_fsdp_ag"),
        (lambda: ours(*arrays_of(3), activation_type="bend"), "'bend'"),
        (lambda: on_mesh((1, 8, 1), 8), "4 experts, which 8 devices cannot share"),
        (lambda: on_mesh((1, 2, 1), 3, 5), "3 x 5 tokens"),
        (lambda: ep_dispatch(noise(0, 2, 2), np.eye(2), 2), "shard_map"),
    ],
)
def test_what_cannot_run_says_why(call, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        call()
