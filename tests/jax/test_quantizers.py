"""Quantizers give PyTorch's bits, and sets of them give what their recipes give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as Spec

import lamina.jax as te
import lamina.pytorch as pt
from lamina.common import recipe as recipes
from lamina.common.precision import precision_of
from lamina.jax import bridge
from lamina.jax import quantize as q
from lamina.jax.quantize import QuantizeLayout, QuantizerFactory, QuantizerSet, ScalingMode
from lamina.jax.quantize.sets import quantization_of
from tests.jax.helpers import GPU, assert_near, both_passes, distance, noise, random_variables

E4M3, E5M2, BOTH = jnp.float8_e4m3fn, jnp.float8_e5m2, QuantizeLayout.ROWWISE_COLWISE
K4, K5, FORMS = pt.DType.kFloat8E4M3, pt.DType.kFloat8E5M2, {"rowwise": True, "columnwise": True}
PAIRS = {
    "current": (q.CurrentScaleQuantizer(E5M2), pt.Float8CurrentScalingQuantizer(K5)),
    "floor": (
        q.CurrentScaleQuantizer(force_pow_2_scales=True, amax_epsilon=5000.0),
        pt.Float8CurrentScalingQuantizer(K4, force_pow_2_scales=True, amax_epsilon=5000.0),
    ),
    "given": (
        q.DelayedScaleQuantizer(scale=np.float32([30])),
        pt.Float8Quantizer(torch.tensor([30.0]), torch.zeros(1), K4),
    ),
    "rows": (
        q.BlockScaleQuantizer(E4M3, ScalingMode.BLOCK_1D_SCALING, amax_epsilon=0.5),
        pt.Float8BlockQuantizer(K4, block_scaling_dim=1, amax_epsilon=0.5, **FORMS),
    ),
    "squares": (
        q.BlockScaleQuantizer(E4M3, ScalingMode.BLOCK_2D_SCALING, force_pow_2_scales=False),
        pt.Float8BlockQuantizer(K4, force_pow_2_scales=False, **FORMS),
    ),
    "mxfp8": (q.BlockScaleQuantizer(), pt.MXFP8Quantizer(K4)),
    "nvfp4": (
        q.NVFP4Quantizer(use_rht=True),
        pt.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
    ),
    "nvfp4 squares": (
        q.NVFP4Quantizer(scaling_mode=ScalingMode.NVFP4_2D_SCALING),
        pt.NVFP4Quantizer(with_2d_quantization=True),
    ),
}
DELAYED = recipes.DelayedScaling(amax_history_len=3, margin=1)


def rounded(x, scale=None, dtype=E4M3):
    top = float(jnp.finfo(dtype).max)
    scale = np.float32(top) / abs(x).max() if scale is None else np.float32(scale)
    return np.clip(x * scale, -top, top).astype(dtype).astype(float) / scale


@pytest.mark.parametrize(
    ("place", "name"),
    [
        *(("cpu", name) for name in PAIRS),
        ("interpreter", "current"),
        *(pytest.param("gpu", name, marks=GPU.marks) for name in PAIRS),
    ],
)
@pytest.mark.sampled
def test_a_quantizer_gives_pytorchs_bits_and_its_fields_decode_them(place, name):
    ours, theirs = PAIRS[name]
    x = (noise(0, 5, 8, 150) * np.exp(noise(1, 5, 8, 1))).astype("bfloat16")
    matrix = x.astype("f").reshape(40, 150)
    assert ours.format == theirs.format

    def fields(form):
        factors = form.scale_inv.astype("f"), form.tensor_scale_inv
        return form.operand.data, form.data.astype("f"), *factors, form.dequantize()

    @jax.jit
    def cast(quantizer, x):
        tensor = quantizer.replace(q_layout=BOTH).quantize(x, dq_dtype="float32")
        return fields(tensor.get_rowwise_tensor()), fields(tensor.get_colwise_tensor())

    wanted = theirs.writer(theirs._usage(), torch.device("cpu")).reference(torch.tensor(matrix))
    height, width = ours.format.block if ours.format.blocked else (256, 256)
    for form, other, plain in zip(cast(ours, x), wanted[1:3], (matrix, matrix.T), strict=True):
        bits, data, scales, whole, values = jax.tree.map(np.asarray, form)
        np.testing.assert_array_equal(bits.view("u1"), other.data.view(torch.uint8))
        assert values.shape == x.shape
        values = values.reshape(matrix.shape) if plain is matrix else values.reshape(matrix.shape).T
        assert name == "given" or distance(values, plain) < (0.2 if "fp4" in name else 0.06)
        if plain is matrix or not ours.format.rotated:
            assert data.shape == (x.shape if plain is matrix else (150, 5, 8))
            scales = np.kron(scales, np.ones((height, width)))[: len(plain), : plain.shape[1]]
            decoded = data.reshape(plain.shape) * scales * (1 if whole is None else whole)
            assert_near(values, decoded, 1e-6)
        if plain is matrix:
            assert_near(values, theirs(torch.tensor(matrix)).dequantize(), 1e-7)


@pytest.mark.parametrize("place", ["interpreter"])
@pytest.mark.parametrize("name", ["current", "squares", "mxfp8", "nvfp4 squares"])
def test_a_quantizer_launches_what_a_layer_launches(place, name, monkeypatch):
    quantizer, x, launches = PAIRS[name][0], noise(0, 7, 24), []
    launch = bridge.Recorder.launch
    monkeypatch.setattr(bridge.Recorder, "launch", lambda *a: launches.append(a[1]) or launch(*a))
    jax.eval_shape(quantizer.replace(q_layout=BOTH).quantize, x)
    own, launches[:] = list(launches), []
    with_set = {"quantizer_set": QuantizerSet(quantizer, quantizer, quantizer)}
    jax.eval_shape(jax.grad(lambda x: te.dense.dense(x, noise(1, 24, 5), **with_set).sum()), x)
    assert own and all(spec in launches for spec in own)


@pytest.mark.parametrize("place", ["interpreter", GPU])
@pytest.mark.parametrize(
    "recipe",
    [
        recipes.NVFP4BlockScaling(disable_rht=True, row_scaled_activation=True),
        recipes.NVFP4BlockScaling(disable_rht=True, nvfp4_4over6="all"),
    ],
    ids=["row-scaled", "4over6"],
)
def test_a_cast_without_a_kernel_takes_the_amax_that_a_kernel_measured(place, recipe):
    quantizer = QuantizerFactory.create_set(fp8_recipe=recipe).x.replace(q_layout=BOTH)
    x = noise(0, 32, 48) * 1e-4  # under a scale of 1, every block's own scale would underflow
    tensor = jax.jit(quantizer.quantize)(x)
    for form in (tensor.get_rowwise_tensor(), tensor.get_colwise_tensor()):
        assert distance(form.dequantize(), x) < 0.11


@pytest.mark.parametrize("place", ["interpreter"])
@pytest.mark.parametrize("option", ["use_rht", "stochastic_rounding"])
def test_a_format_that_no_recipe_has_takes_the_reference(place, option, monkeypatch):
    from lamina.jax.primitives import fused

    def trace(mode):
        quantizer = q.NVFP4Quantizer(scaling_mode=mode, **{option: True})
        formats = QuantizerSet(quantizer, q.CurrentScaleQuantizer())
        jax.eval_shape(lambda x: te.dense.dense(x, x, quantizer_set=formats), noise(0, 16, 16))
        return len(casts)

    casts, cast = [], fused.cast_nvfp4
    monkeypatch.setattr(fused, "cast_nvfp4", lambda *a: casts.append(a) or cast(*a))
    assert (trace(ScalingMode.NVFP4_2D_SCALING), trace(ScalingMode.NVFP4_1D_SCALING)) == (0, 1)


def test_amax_epsilon_does_not_hide_the_amax():
    assert q.CurrentScaleQuantizer(amax_epsilon=8.0).quantize(np.float32([[1, -3]])).amax == 3


def test_flatten_axis_chooses_the_columns():
    x, quantizer = noise(0, 3, 4, 10), q.BlockScaleQuantizer()
    tensor = quantizer.quantize(x, flatten_axis=-2)
    assert tensor.scale_inv.shape == (3, 2) and tensor.scale_inv.dtype == jnp.float8_e8m0fnu
    wanted = quantizer.quantize(x.reshape(3, 40)).dequantize()
    np.testing.assert_array_equal(tensor.dequantize(), np.reshape(wanted, x.shape))


@pytest.mark.slow
def test_a_delayed_quantizer_follows_its_history():
    x, quantizer = noise(0, 4, 8), q.DelayedScaleQuantizer(amax_history=np.zeros(2, "f"), margin=1)

    @jax.jit
    def step(quantizer, x):
        tensor = quantizer.quantize(x)
        return tensor.dequantize(), quantizer.updated(tensor.amax)

    scale = 224 / abs(x).max()
    for factor, wanted in ((1, None), (3, scale), (1, scale / 3), (1, scale / 3), (1, scale)):
        found, quantizer = step(quantizer, factor * x)
        assert_near(found, rounded(factor * x, wanted), 1e-6)
    by_hand = q.DelayedScaleQuantizer(amax_history=np.float32([2, 7]))
    assert_near(by_hand.quantize(x).dequantize(), rounded(x, 64), 1e-6)


@pytest.mark.parametrize(
    "recipe",
    [
        DELAYED,
        recipes.DelayedScaling(fp8_format=recipes.Format.E4M3, amax_compute_algo="most_recent"),
        recipes.Float8CurrentScaling(True, backward_override="dequantized"),
        recipes.Float8CurrentScaling(fp8_gemm_wgrad=recipes.MMParams(False)),
        recipes.Float8BlockScaling(True),
        recipes.MXFP8BlockScaling(enable_2d_quantization=True),
        recipes.NVFP4BlockScaling(),
        recipes.NVFP4BlockScaling(row_scaled_activation=True, nvfp4_4over6="weights"),
    ],
)
def test_the_set_of_a_recipe_asks_for_its_precision(recipe):
    wanted = precision_of(recipe, True)
    with te.autocast(True, recipe):
        implicit = QuantizerFactory.create_set()
    for made in (implicit, QuantizerFactory.create_set(fp8_recipe=recipe)):
        assert quantization_of(made).precision._replace(alignment=wanted.alignment) == wanted


def test_a_set_goes_before_autocast():
    x, kernel = noise(0, 3, 8), noise(1, 8, 4)
    dense = jax.jit(lambda quantizers: te.dense.dense(x, kernel, quantizer_set=quantizers))
    with te.autocast(True, recipes.NVFP4BlockScaling()):
        assert_near(dense(q.noop_quantizer_set), x.astype(float) @ kernel, 1e-6)
        current = QuantizerFactory.create_set(scaling_mode=ScalingMode.CURRENT_TENSOR_SCALING)
        assert_near(dense(current), rounded(x) @ rounded(kernel), 1e-6)
    assert QuantizerFactory.create_set() == q.noop_quantizer_set
    assert QuantizerFactory.create_set(2, ScalingMode.NO_SCALING) == (q.noop_quantizer_set,) * 2


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.slow
def test_the_gradient_of_a_delayed_set_is_its_next_value(mixed):
    (grad, x), kernel = noise(0, 2, 6, 8), noise(1, 8, 8)
    quantizers = QuantizerFactory.create_set(fp8_recipe=DELAYED)
    if mixed:
        quantizers = quantizers.replace(x=q.CurrentScaleQuantizer())
    step = both_passes(lambda x, kernel, s: te.dense.dense(x, kernel, quantizer_set=s))
    y, (*_, quantizers) = step(grad, x, kernel, quantizers)
    assert_near(y, rounded(x) @ rounded(kernel), 1e-6)
    assert_near(quantizers.dgrad.amax_history, np.array([abs(grad).max(), 0, 0]), 1e-7)
    y, (*grads, following) = step(3 * grad, 3 * x, kernel, quantizers)  # these saturate
    x8 = rounded(3 * x, None if mixed else 224 / abs(x).max())
    grad8, kernel8 = rounded(3 * grad, 28672 / abs(grad).max(), E5M2), rounded(kernel)
    assert_near((y, grads), (x8 @ kernel8, [grad8 @ kernel8.T, x8.T @ grad8]), 1e-6)
    summed = jax.tree.map(np.add, quantizers, following)  # of runs that measured other maxima
    assert_near(step(grad, 9 * x, kernel, summed)[0], rounded(9 * x) @ kernel8, 1e-6)


@pytest.mark.slow
def test_a_wrapped_function_has_the_state_and_the_results_of_a_module():
    module, (grad, x) = te.flax.LayerNormMLP(12, layernorm_type="rmsnorm"), noise(0, 2, 5, 8)

    def mlp(generate, x, p):
        kernels, sets = (p["wi_kernel"], p["wo_kernel"]), (generate("_1"), generate("_2"))
        return te.layernorm_mlp.layernorm_mlp(
            x, p["scale"], None, kernels, None, "rmsnorm", quantizer_sets=sets
        )

    wrapper = te.flax.wrap_function_in_te_state_module(mlp, DELAYED)()
    with te.autocast(True, DELAYED):
        variables = random_variables(module, x)
    params = variables["params"]
    state = random_variables(wrapper, x, params)
    theirs, ours = both_passes(lambda v, x: module.apply(v, x)[0]), both_passes(wrapper.apply)
    for factor in (1, 4, 2):
        with te.autocast(True, DELAYED):
            wanted, (grads, x_grad) = theirs(factor * grad, variables, x**factor)
        found, (state, *others) = ours(factor * grad, state, x**factor, params)
        assert_near((found, others), (wanted, [x_grad, grads["params"]]), 1e-6)
        assert_near(*(jax.tree.leaves(v["fp8_metas"]) for v in (state, grads)), 1e-6)
        variables = {**grads, "params": params}
    assert type(wrapper).__name__ == "TEWrapper_mlp"


def test_each_gemm_of_an_mlp_follows_its_own_set():
    x, wi, wo = noise(0, 3, 2, 8), noise(1, 8, 1, 6), noise(2, 6, 4)
    current = QuantizerFactory.create_set(scaling_mode=ScalingMode.CURRENT_TENSOR_SCALING)
    options = {"activation_type": ("relu",), "transpose_batch_sequence": True}
    options["quantizer_sets"] = q.noop_quantizer_set, current
    arrays = np.ones(8, "f"), None, (wi, wo), None, "rmsnorm"
    found = jax.jit(lambda x: te.layernorm_mlp.layernorm_mlp(x, *arrays, **options))(x)
    normed = x / np.sqrt(np.mean(x.astype(float) ** 2, 2, keepdims=True) + 1e-6)
    assert_near(found, rounded(np.maximum(normed @ wi[:, 0], 0)) @ rounded(wo), 1e-5)


def test_the_other_functions_take_a_set():
    x, kernel, ones = noise(0, 5, 8), noise(1, 2, 8, 4), np.ones(8, "f")

    @jax.jit
    def run(x):
        mode = ScalingMode.CURRENT_TENSOR_SCALING
        whole, grouped = (QuantizerFactory.create_set(1, mode, n_groups=n) for n in (None, 2))
        return (
            te.dense.grouped_dense(x, kernel, np.int32([2, 3]), quantizer_set=grouped),
            te.layernorm_dense.layernorm_dense(x, kernel[0], ones, 0 * ones, quantizer_set=whole),
        )

    parts = [rounded(part) @ rounded(own) for part, own in zip((x[:2], x[2:]), kernel, strict=True)]
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True, dtype=float) + 1e-6)
    assert_near(run(x), (np.concatenate(parts), rounded(normed) @ rounded(kernel[0])), 1e-5)


def test_a_quantizer_rounds_an_activation_and_passes_its_gradient_on():
    grad, x = noise(0, 3, 8), noise(1, 3, 2, 8)
    step = both_passes(lambda x, q: te.activation.activation(x, ("relu", "linear"), q))
    gate = np.maximum(x[:, 0], 0)
    plain, x_grad = gate * x[:, 1], np.stack([(gate > 0) * x[:, 1], gate], 1) * grad[:, None]
    y, (found, _) = step(grad, x, None)
    assert_near((y, found), (plain, x_grad), 1e-6)
    y, (found, quantizer) = step(grad, x, q.DelayedScaleQuantizer(amax_history=np.zeros(2, "f")))
    assert_near((y, found), (rounded(plain), x_grad), 1e-6)
    assert_near(step(grad, 2 * x, quantizer)[0], rounded(4 * plain, 448 / abs(plain).max()), 1e-6)


def test_a_quantizer_rounds_a_norm():
    x, gamma = noise(0, 3, 8), noise(1, 8)
    norm = both_passes(lambda x, q: te.layernorm.layernorm(x, gamma, None, "rmsnorm", quantizer=q))
    (y, (x_grad, _)), (found, (same, _)) = norm(x, x, None), norm(x, x, q.CurrentScaleQuantizer())
    assert_near((found, same), (rounded(np.asarray(y)), x_grad), 1e-6)


@pytest.mark.versions
def test_a_quantizer_keeps_an_explicit_sharding():
    x, mesh = noise(0, 4, 2, 8), jax.make_mesh((2,), ("dp",), (AxisType.Explicit,))
    step = both_passes(lambda x: te.activation.activation(x, ("relu", "linear"), PAIRS["mxfp8"][0]))
    wanted = step(x[:, 0], x)
    with jax.set_mesh(mesh):
        found = step(*jax.device_put((x[:, 0], x), Spec("dp")))
    assert found[0].sharding.spec[0] == "dp"
    assert_near(found, wanted, 1e-7)


@pytest.mark.parametrize("resource", [te.MeshResource(), te.MeshResource("dp", "tp")])
@pytest.mark.slow
def test_sets_and_logical_axes_on_a_mesh(resource):
    mesh, names = jax.make_mesh((2, 2), ("dp", "tp"), (AxisType.Auto,) * 2), te.sharding
    with names.global_shard_guard(te.MeshResource("dp", "tp")):
        rules = te.flax.extend_logical_axis_rules(())
    hints = {"dot_2_input_axes": (names.BATCH_AXES, names.SEQLEN_AXES, names.HIDDEN_TP_AXES)}
    (grad, x), kernels = noise(0, 2, 2, 3, 8), (noise(1, 8, 1, 4), noise(2, 4, 8))
    arrays = grad, x, kernels, QuantizerFactory.create_set(2, fp8_recipe=DELAYED)

    def mlp(x, kernels, sets):
        return te.layernorm_mlp.layernorm_mlp(
            x, np.ones(8, "f"), None, kernels, None, "rmsnorm", quantizer_sets=sets, **hints
        )

    wanted = both_passes(mlp)(*arrays)
    with jax.set_mesh(mesh), names.global_shard_guard(resource), nn.logical_axis_rules(rules):
        traced = both_passes(mlp).trace(*arrays)
        assert_near(traced.lower().compile()(*arrays), wanted, 1e-5)
    assert ("sharding_constraint" in str(traced.jaxpr)) == (resource.dp_resource is None)


def dense_with(quantizer_set, **options):
    return lambda: te.dense.dense(X, X.T, quantizer_set=quantizer_set, **options)


X, CURRENT = noise(0, 2, 4), q.CurrentScaleQuantizer()
SHORT = q.DelayedScaleQuantizer(amax_history=np.zeros(2, "f"))
BAD = {
    "q_dtype is 'int8'": lambda: q.CurrentScaleQuantizer(jnp.int8),
    "scaling_mode is None": QuantizerFactory.create,
    "MXFP8's amax_epsilon": lambda: q.BlockScaleQuantizer(amax_epsilon=1.0),
    "takes no margin": lambda: QuantizerFactory.create_set(fp8_recipe=DELAYED, margin=1),
    "has no gradient": lambda: jax.jvp(lambda x: CURRENT.quantize(x).dequantize(), (X,), (X,)),
    "no column-wise form": lambda: CURRENT.quantize(X).get_colwise_tensor(),
    "flatten_axis is 2": lambda: CURRENT.quantize(X, flatten_axis=2),
    "quantizer_set gave None": dense_with(QuantizerSet(CURRENT)),
    "must be a QuantizerSet": dense_with(CURRENT),
    "must share these": dense_with(QuantizerSet(SHORT, SHORT.replace(margin=2), SHORT)),
    "n_groups=2": dense_with(QuantizerSet(CURRENT.replace(n_groups=2), CURRENT)),
    "collective_op_set": dense_with(None, collective_op_set=object()),
    "give a DelayedScalingRequest": te.autocast(
        True, recipes.CustomRecipe(lambda _: SHORT)
    ).__enter__,
    r"must be \[..., 1, width\]": lambda: te.activation.activation(X, ("gelu",)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        BAD[message]()


def test_maxtexts_dot_general_keeps_its_state_in_a_collection_of_its_own():
    class Dot(te.flax.module.TransformerEngineBase):
        @nn.compact
        def __call__(self, x, kernel, dims, **_):
            made = self.generate_quantizer_set("", "_overwrite_with_gradient", "casts", DELAYED)
            return te.dense.dense(x, kernel, contracting_dims=dims[0], quantizer_set=made)

    model, x = nn.Dense(4, use_bias=False, dot_general_cls=Dot), noise(0, 2, 3, 8)
    variables = random_variables(model, x)
    grads = jax.jit(jax.grad(lambda v: model.apply(v, x).sum()))(variables)
    state = grads["_overwrite_with_gradient"]["Dot_0"]["kernel_scaling"]
    wanted = [abs(x).max(), abs(variables["params"]["kernel"]).max(), 1]
    assert_near((state["amax_history"][0], state["uses"]), (np.array(wanted), 1), 1e-6)
