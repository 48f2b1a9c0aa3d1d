"""JAX's transformations, and what they do to the state of delayed scaling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import lamina.jax as te
from lamina.common.recipe import DelayedScaling
from tests.jax.helpers import GPU, assert_near, both_passes, noise, random_variables

RECIPE = DelayedScaling(amax_history_len=3)
DENSE = te.flax.DenseGeneral(16, use_bias=False)


def state_of(variables):
    return variables[te.NVTE_FP8_COLLECTION_NAME]["kernel_scaling"]


@pytest.mark.parametrize("place", ["cpu", GPU])
def test_vmap_scan_and_remat_equal_a_loop(place):
    # On a GPU this is the gpt layer of test_parity.py, whose kernels are compiled already.
    hidden, rows, dtype = (256, 160, "bfloat16") if place == "gpu" else (16, 6, "float32")
    options = {"use_bias": True, "enable_relative_embedding": False, "scale_attn_logits": True}
    layer = te.flax.TransformerLayer(hidden, 2 * hidden, 2, dtype=dtype, **options)
    grads, xs = noise(0, 2, 2, 2, rows, hidden, dtype=dtype)

    def apply(variables, x):
        return layer.apply(variables, x, deterministic=True)

    def transformed(stacked, xs):
        policy = jax.checkpoint_policies.save_only_these_names("context", "ffn1")
        mapped = jax.vmap(jax.checkpoint(apply, policy=policy), (None, 0))
        return jax.lax.scan(lambda xs, variables: (mapped(variables, xs), None), xs, stacked)[0]

    def looped(stacked, xs):
        for n in range(2):
            variables = jax.tree.map(lambda x: x[n], stacked)  # noqa: B023
            xs = jnp.stack([apply(variables, x) for x in xs])
        return xs

    with te.autocast(True, RECIPE):
        first = random_variables(layer, xs[0], deterministic=True)
        stacked = jax.tree.map(lambda x: np.stack([x, x[::-1] if x.ndim else x]), first)
        found, wanted = (both_passes(f)(grads, stacked, xs) for f in (transformed, looped))
    states = [
        result[1][0].pop("fp8_metas")["mlp"]["wi_kernel_scaling"] for result in (found, wanted)
    ]
    tolerance = 0.03 if place == "gpu" else 1e-5
    assert_near(found, wanted, tolerance)
    assert_near(*(state["amax_history"] for state in states), tolerance)


def test_a_module_that_runs_twice_keeps_sound_scales():
    x = 100 * noise(0, 8, 16)

    @jax.jit
    def step(variables):
        grads = jax.grad(lambda v: (DENSE.apply(v, x) + DENSE.apply(v, x / 50)).sum())(variables)
        return te.update_collections({"params": variables["params"]}, grads)

    with te.autocast(True, RECIPE):
        variables = random_variables(DENSE, x)
        for _ in range(6):
            variables = step(variables)
        out = jax.jit(DENSE.apply)(variables, x)
    state = state_of(variables)
    assert state["scale"][0] / state["uses"] == pytest.approx(448 / (1.02 * abs(x).max()))
    assert_near(out, x @ variables["params"]["kernel"], 0.05)


def test_a_nan_reaches_the_output_but_not_the_history():
    x, step = noise(0, 4, 16), both_passes(DENSE.apply)
    x[1, 2] = np.inf
    with te.autocast(True, RECIPE):
        variables = random_variables(DENSE, x)
        out, (grads, _) = step(np.ones((4, 16), np.float32), variables, x)
    assert np.isnan(out).all(1).tolist() == [False, True, False, False]
    kernel = abs(variables["params"]["kernel"]).max()
    np.testing.assert_array_equal(state_of(grads)["amax_history"][0], [0, kernel, 1])


def test_the_users_own_functions_set_the_scales():
    def halved(amax, old, top, recipe):
        return top / amax / recipe.margin

    recipe = DelayedScaling(
        2, amax_compute_algo=lambda h: h.sum(0), scaling_factor_compute_algo=halved
    )
    x, step = np.full((4, 16), 7, np.float32), both_passes(DENSE.apply)
    with te.autocast(True, recipe):
        variables = random_variables(DENSE, x)
        for _ in range(3):
            variables = {**step(x, variables, x)[1][0], "params": variables["params"]}
    np.testing.assert_allclose(state_of(variables)["scale"][::2], [448 / 28, 57344 / 28])


def test_one_jitted_function_follows_each_region():
    x, apply = noise(0, 4, 16), jax.jit(DENSE.apply)
    with te.fp8_autocast(True, RECIPE):
        variables = random_variables(DENSE, x)
        rounded = apply(variables, x)
        with te.autocast():
            exact = apply(variables, x)
    assert_near(exact, x @ variables["params"]["kernel"], 1e-6)
    assert 1e-2 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 1e-1


def test_update_collections_keeps_the_kind_of_mapping():
    merged = te.update_collections({"b": 3}, FrozenDict(a=1, b=2))
    assert isinstance(merged, FrozenDict)
    assert merged.unfreeze() == te.update_collections(FrozenDict(b=3), {"a": 1}) == {"a": 1, "b": 3}


@pytest.mark.parametrize("kind", [dict, FrozenDict])
def test_a_module_that_sits_out_a_step_keeps_its_state(kind):
    x = 1e-4 * noise(0, 8, 16)

    def step(variables, on):
        grads = jax.grad(lambda v: jax.lax.cond(on, DENSE.apply, lambda v, x: x, v, x).sum())(
            variables
        )
        return te.update_collections({**grads, "params": variables["params"]}, variables)

    with te.autocast(True, RECIPE):
        before = jax.jit(step)(kind(random_variables(DENSE, x)), True)
        stacked = jax.tree.map(lambda x: np.stack([x, x]), before)
        after = jax.jit(jax.vmap(step))(stacked, np.array([False, True]))
        idle, busy = (jax.tree.map(lambda x, n=n: x[n], after) for n in range(2))
        out = jax.jit(DENSE.apply)(idle, x)
    assert_near(idle, before, 0)
    assert state_of(busy)["scale"][0] == pytest.approx(448 / abs(x).max())
    assert_near(out, x @ before["params"]["kernel"], 0.05)


@pytest.mark.parametrize("combine", [np.sum, np.max])
def test_states_of_several_shards_combine_without_saturating(combine):
    xs, step = noise(0, 4, 8, 16), both_passes(DENSE.apply)
    xs[0] *= 20
    with te.autocast(True, RECIPE):
        variables = random_variables(DENSE, xs[0])
        grads = jax.tree.map(lambda *x: combine(x, 0), *(step(x, variables, x)[1][0] for x in xs))
        out, _ = step(xs[0], {**grads, "params": variables["params"]}, xs[0])
    assert_near(out, xs[0] @ variables["params"]["kernel"], 0.05)
