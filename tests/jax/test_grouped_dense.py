"""``grouped_dense`` against float64, and against PyTorch's ``GroupedLinear``."""

import random
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import lamina.jax as te
import lamina.pytorch
from lamina.common import recipe as recipes
from lamina.common.formats import Usage
from lamina.common.precision import precision_of
from lamina.jax import bridge
from lamina.jax.dense import grouped_dense
from lamina.jax.functional import grouped
from lamina.jax.primitives import expert_choice, grouped_reference, trial
from tests.jax.helpers import as_float64, assert_matches, assert_near, both_passes, noise

HOPPER = pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.hopper])
SIZES, ROWS = [5, 0, 131, 1], 140
RECIPES = {
    "bf16": None,
    "current": recipes.Float8CurrentScaling(),
    "block": recipes.Float8BlockScaling(),
    "delayed": recipes.DelayedScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "dequantized": recipes.Float8CurrentScaling(backward_override="dequantized"),
    "high_precision": recipes.Float8BlockScaling(backward_override="high_precision"),
}


@pytest.fixture
def launched(place, _platform, monkeypatch):
    """In the interpreter, the names of the kernels that have run."""
    if place != "interpreter":
        return None
    from tests.jax.experts import interpret_experts

    return interpret_experts(monkeypatch)


def problem(k=48, n=80):
    """The output's gradient, the input, the kernel and the bias. Each expert has its own size."""
    factors = np.repeat([1, 1, 30, 0.01, np.nan], [*SIZES, ROWS - sum(SIZES)])[:, None]
    kernel = noise(2, 4, k, n) * np.float32([0.1, 9, 0.003, 1])[:, None, None]
    arrays = noise(0, ROWS, n) * factors, noise(1, ROWS, k) * factors, kernel, noise(3, 4, n)
    return [x.astype(jnp.bfloat16) for x in arrays]


def in_pytorch(recipe, grad, x, kernel, bias):
    grad, x, kernel, bias = (
        torch.tensor(as_float64(a)).bfloat16() for a in (grad, x, kernel, bias)
    )
    module = lamina.pytorch.GroupedLinear(*kernel.shape, params_dtype=x.dtype, device="cpu")
    module._suits_kernels = lambda *_: False
    weights, biases = ([getattr(module, f"{n}{e}") for e in range(4)] for n in ("weight", "bias"))
    for parameter, values in zip((*weights, *biases), (*kernel.mT, *bias), strict=True):
        parameter.data.copy_(values)
    rows = x[: sum(SIZES)].requires_grad_()
    with lamina.pytorch.autocast(recipe is not None, recipe=recipe):
        y = module(rows, SIZES)
    y.backward(grad[: len(y)])
    padded = [torch.nn.functional.pad(t, (0, 0, 0, ROWS - len(y))) for t in (y, rows.grad)]
    kernel, bias = (torch.stack([p.grad for p in group]) for group in (weights, biases))
    return padded[0], (padded[1], kernel.mT, bias)


def by_expert(results):
    y, (x, kernel, bias) = results
    rows = [np.split(as_float64(a), np.cumsum(SIZES)) for a in (y, x)]
    return rows, list(as_float64(kernel)), list(as_float64(bias))


@pytest.mark.parametrize(
    ("place", "name", "flipped"),
    [
        *(("cpu", name, name in ("block", "dequantized")) for name in RECIPES),
        ("interpreter", "bf16", False),
        ("interpreter", "current", False),
        ("interpreter", "block", True),
        *(
            pytest.param("gpu", name, flipped, marks=HOPPER.marks)
            for name in RECIPES
            for flipped in (False, True)
        ),
    ],
)
@pytest.mark.sampled
def test_each_expert_has_the_results_of_grouped_linear(place, name, flipped, launched):
    """Spare rows hold NaN. Another scale would move FP8 results by some percent."""

    def ours(x, kernel, bias):
        kernel, dims = (kernel.mT, ((1,), (2,))) if flipped else (kernel, ((1,), (1,)))
        return grouped_dense(x, kernel, jnp.array(SIZES), dims, bias)

    arrays, recipe = problem(144, 272) if place == "gpu" else problem(), RECIPES[name]
    with te.autocast(recipe is not None, recipe):
        found = both_passes(ours)(*arrays)
    tolerance = 3e-3 if place == "gpu" or name == "mxfp8" else 3e-4
    assert_near(by_expert(found), by_expert(in_pytorch(recipe, *arrays)), tolerance)
    assert launched is None or launched.count("multiply_experts") == 3


@pytest.mark.parametrize("place", ["interpreter", HOPPER])
@pytest.mark.parametrize("name", ["current", "block"])
@pytest.mark.slow
def test_the_casts_have_the_bits_of_their_references(place, name, launched):
    precision = precision_of(RECIPES[name], True)
    groups = grouped_reference.Groups(ROWS, 4, "bfloat16")
    x, kernel = problem()[1], noise(0, 4, 48, 80)

    @partial(jax.jit, static_argnums=0)
    def casts(kernels, sizes, x, kernel):
        run = partial(expert_choice.compute, kernels)
        table = run(grouped_reference.plan, (groups,), sizes)
        rows, weights = (Usage(None, fmt, True, True) for fmt in precision[:2])
        tiles = run(grouped_reference.cast_rows, (groups, rows), table, x)
        used = jax.tree.map(lambda stack: stack[:4], tiles)  # the others are never written
        stored = run(grouped_reference.cast_weights, (groups, weights), kernel)
        forms = stored.rowwise, stored.columnwise
        return table, used, [(form.data, form.scale[..., 0]) for form in forms]  # nor is padding

    found = casts(True, np.int32(SIZES), x, kernel)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_near(found, casts(False, np.int32(SIZES), x, kernel), 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled
def test_random_problems_follow_float64(seed):
    draw = random.Random(seed)
    sizes = draw.choices([0, 1, 7, 129], k=draw.randint(1, 5))
    rows, k, n = sum(sizes) + draw.randint(1, 3), draw.randint(1, 20), draw.randint(1, 20)

    def plain(x, kernel, bias):
        parts = x[: sum(sizes)].split(sizes)
        y = torch.cat([part @ w + b for part, w, b in zip(parts, kernel, bias, strict=True)])
        return torch.nn.functional.pad(y, (0, 0, 0, rows - len(y)))

    arrays = noise(0, rows, k), noise(1, len(sizes), k, n), noise(2, len(sizes), n)
    assert_matches(lambda x, w, b: grouped_dense(x, w, jnp.array(sizes), bias=b), plain, arrays)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        *(("cpu", name) for name in ("bf16", "current", "mxfp8")),
        ("interpreter", "bf16"),
        pytest.param("gpu", "current", marks=HOPPER.marks),
    ],
)
@pytest.mark.sampled
def test_traced_sizes_that_do_not_fit_give_nan(place, name, launched):
    arrays = [noise(0, *s, dtype="bfloat16") for s in ((3, 8), (3, 8), (2, 8, 8), (2, 8))]
    step = jax.jit(lambda s: both_passes(lambda x, w, b: grouped_dense(x, w, s, bias=b))(*arrays))
    with te.autocast(name != "bf16", RECIPES[name]):
        for sizes in ([2, 2], [-1, 2], [2**31 - 1, 2**31 - 1]):
            assert all(
                np.isnan(as_float64(x)).all() for x in jax.tree.leaves(step(np.int32(sizes)))
            )
        assert not any(as_float64(x).any() for x in jax.tree.leaves(step(np.int32([0, 0]))))


@pytest.mark.parametrize("place", ["interpreter"])
@pytest.mark.slow
def test_other_gpus_multiply_fp8_with_the_dense_gemm(place, monkeypatch):
    facts, bind, products = replace(bridge.gpu(), capability=(8, 9)), bridge._bind_gemm, []
    monkeypatch.setattr(bridge, "gpu", lambda: facts)
    monkeypatch.setattr(bridge, "_bind_gemm", lambda *call: products.append(call) or bind(*call))

    def plain(x, kernel):
        return torch.cat([x[:2] @ kernel[0].T, x[2:] @ kernel[1].T])

    ours = partial(grouped_dense, group_sizes=[2, 3], contracting_dims=((1,), (2,)))
    arrays = [noise(0, *s, dtype="bfloat16") for s in ((5, 16), (2, 48, 16))]
    with te.autocast(True, RECIPES["current"]):
        assert_matches(ours, plain, arrays, 0.1)  # E5M2 gradients have 3 bits
    assert len(products) >= 3


@pytest.mark.parametrize("sizes", [np.array([2, 2]), np.array([2**32, 1]), np.uint8([255, 2])])
def test_known_sizes_that_do_not_fit_raise(sizes):
    with pytest.raises(ValueError, match=r"group_sizes is .* 3 rows"):
        grouped_dense(noise(0, 3, 2), noise(0, 2, 2, 2), sizes)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.slow
def test_vmap_maps_the_rows_and_not_the_kernel(fp8):
    x, kernel, sizes = noise(0, 2, 5, 4), noise(1, 2, 4, 3), np.int32([[1, 3], [5, 0]])

    def step(x, sizes):
        return jax.grad(lambda w: (grouped_dense(x, w, sizes) ** 2).sum())(kernel)

    with te.autocast(fp8):
        one = jax.jit(step)
        assert_near(jax.jit(jax.vmap(step))(x, sizes), np.stack([*map(one, x, sizes)]), 1e-6)


@pytest.mark.parametrize("place", ["interpreter"])
@pytest.mark.slow
def test_a_gemm_that_fails_its_trial_steps_aside(place, monkeypatch):
    from tests.jax import experts

    launched = experts.interpret_experts(monkeypatch, trials=True)
    x, kernel = noise(0, 3, 8, dtype="bfloat16"), noise(1, 1, 8, 8, dtype="bfloat16")
    wanted, sizes = as_float64(x) @ as_float64(kernel[0]), np.int32([3])
    trial.agrees.cache_clear()
    try:
        assert_near(jax.jit(lambda x: grouped_dense(x, kernel, sizes))(x), wanted, 3e-3)
        assert launched.count("multiply_experts") == 3 + 1
        trial.agrees.cache_clear()
        monkeypatch.setattr(experts.experts, "_wgrad", lambda *call: call[3].zero_())
        with pytest.warns(UserWarning, match="grouped GEMM failed its self-check"):
            assert_near(jax.jit(lambda x: grouped_dense(x, kernel, sizes))(x), wanted, 3e-3)
        assert launched.count("multiply_experts") == 3 + 1 + 3
    finally:
        trial.agrees.cache_clear()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.filterwarnings("error:.*self-check")
@pytest.mark.parametrize("name", ["bf16", "current", "block"])
def test_the_kernels_pass_their_trials(name):
    precision = precision_of(RECIPES[name] or RECIPES["current"], name != "bf16")
    case = precision, True, 272, 168, *["bfloat16"] * 3
    assert bridge.gpu().capability == (9, 0)
    assert trial.agrees("grouped GEMM", grouped._try, case)
