"""A wide MLP in FP8 keeps slopes, and on Hopper ends its GEMMs in epilogues, as PyTorch's does."""

import jax
import jax.extend
import pytest
import torch

import lamina.jax as te
import lamina.pytorch as tep
from lamina.common.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from lamina.jax import bridge
from lamina.jax.functional import activated
from tests.jax.helpers import as_float64, assert_near, both_passes, noise, random_variables

RECIPES = {
    "delayed": DelayedScaling(amax_history_len=2),
    "current": Float8CurrentScaling(),
    "block": Float8BlockScaling(),
}
ACTIVATIONS = {"swiglu": ("silu", "linear"), "gelu": ("gelu",)}
NAMES = {"scale": "layer_norm_weight", "ln_bias": "layer_norm_bias", "wi_kernel": "fc1_weight"}
NAMES |= {"wi_bias": "fc1_bias", "wo_kernel": "fc2_weight", "wo_bias": "fc2_bias"}
HOPPER = [pytest.mark.gpu, pytest.mark.hopper]


def in_pytorch_layout(params):
    flat = {n: x.reshape(len(x), -1).T if "kernel" in n else x.ravel() for n, x in params.items()}
    return {NAMES[name]: as_float64(x) for name, x in flat.items()}


def in_pytorch(layer, recipe, grad, x):
    grad, x = (torch.tensor(as_float64(z)).to(layer.fc1_weight).requires_grad_() for z in (grad, x))
    layer.zero_grad()
    with tep.autocast(True, recipe=recipe):
        y = layer(x)
    y.backward(grad)
    return y, x.grad, {name: p.grad for name, p in layer.named_parameters() if p.numel()}


def in_float64(params, device, grad, x):
    p = {n: torch.tensor(z, device=device, requires_grad=True) for n, z in params.items()}
    grad, x = (torch.tensor(as_float64(z), device=device, requires_grad=True) for z in (grad, x))
    f = torch.nn.functional
    y = f.layer_norm(x, x.shape[-1:], p["layer_norm_weight"], p["layer_norm_bias"], 1e-5)
    y = f.linear(y, p["fc1_weight"], p.get("fc1_bias"))
    first, *rest = y.split(p["fc2_weight"].shape[1], -1)
    y = f.silu(first) * rest[0] if rest else f.gelu(first, approximate="tanh")
    y = f.linear(y, p["fc2_weight"], p.get("fc2_bias"))
    y.backward(grad)
    return y, x.grad, {name: z.grad for name, z in p.items()}


@pytest.mark.parametrize(
    ("place", "recipe", "activation"),
    [
        ("cpu", "current", "gelu"),
        pytest.param("interpreter", "delayed", "swiglu", marks=pytest.mark.slow),
        pytest.param("gpu", "delayed", "swiglu", marks=HOPPER),
        pytest.param("gpu", "delayed", "gelu", marks=HOPPER),
        pytest.param("gpu", "current", "swiglu", marks=HOPPER),
        pytest.param("gpu", "block", "swiglu", marks=HOPPER),
    ],
)
def test_it_agrees_with_pytorch_and_float64(place, recipe, activation, monkeypatch):
    rows, hidden, width, dtype, device = 8500, 1024, 4096, "bfloat16", "cuda"
    if place != "gpu":
        rows, hidden, width, dtype, device = 21, 32, 128, "float32", "cpu"
        monkeypatch.setattr("lamina.planning.mlp.WIDE", width)
    bias, chosen = activation == "gelu", RECIPES[recipe]
    options = {"activations": ACTIVATIONS[activation], "use_bias": bias, "dtype": dtype}
    ours = te.flax.LayerNormMLP(width, epsilon=1e-5, **options)
    options = {"activation": activation, "bias": bias, "params_dtype": getattr(torch, dtype)}
    theirs = tep.LayerNormMLP(hidden, width, device=device, **options)
    step = both_passes(te.autocast(True, chosen)(lambda v, x: ours.apply(v, x)[0]))
    variables = te.autocast(True, chosen)(random_variables)(ours, noise(0, 1, rows, hidden))
    params = in_pytorch_layout(variables["params"])
    for name, value in params.items():
        theirs.get_parameter(name).data.copy_(torch.tensor(value))
    for seed in range(2, 3 + (recipe == "delayed")):  # the weights have seed 1
        grad, x = noise(seed, 2, 1, rows, hidden, dtype=dtype)
        y, (grads, x_grad) = step(grad, variables, x)
        variables = {**grads, "params": variables["params"]}
        found = y, x_grad, in_pytorch_layout(grads["params"])
        assert_near(found, in_pytorch(theirs, chosen, grad, x), 0.02 if place == "gpu" else 2e-3)
        assert_near(found, in_float64(params, device, grad, x), 0.15)


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_epilogues_pass_the_check_that_a_new_triton_gets(monkeypatch):
    cases = []
    monkeypatch.setattr(activated, "passes", lambda *trial: cases.append(trial[2]))
    _trace(RECIPES["delayed"], None, 8400)
    assert len(cases) == 3
    for case in cases:
        found, wanted = (jax.jit(activated._try, static_argnums=(0, 1))(case, k) for k in (1, 0))
        assert_near(found, wanted, 0.01)


def _trace(recipe, policy, rows):
    """A step of an MLP that is large enough for epilogues."""
    mlp = te.flax.LayerNormMLP(4096, activations=("silu", "linear"), dtype="bfloat16")
    x = jax.ShapeDtypeStruct((1, rows, 1024), "bfloat16")

    def loss(variables, x):
        return jax.numpy.sin(mlp.apply(variables, x)[0]).sum()

    with te.autocast(True, recipe):
        variables = jax.eval_shape(mlp.init, jax.random.key(0), x)
        loss = loss if policy is None else jax.checkpoint(loss, policy=policy)
        return jax.make_jaxpr(jax.value_and_grad(loss, (0, 1)))(variables, x).jaxpr


@pytest.mark.parametrize(("recipe", "launches"), [("delayed", 4), ("current", 1)])
@pytest.mark.sampled
def test_recomputation_repeats_no_epilogue(recipe, launches, monkeypatch):
    """Under delayed scaling each pass has a launch that measures, and one that writes."""
    pytest.importorskip("triton")
    monkeypatch.setattr(bridge, "gpu", lambda: bridge.Gpu((9, 0), 132, ordinals=()))
    monkeypatch.setattr(activated, "passes", lambda *_: True)

    def count(jaxpr):
        """Only an epilogue reads both factors and has no workspace."""
        calls = (call for call in jaxpr.eqns if "buffer_callback" in call.primitive.name)
        own = sum(
            sum(x.aval.dtype.itemsize == 1 for x in call.invars) >= 2
            and call.outvars[-1].aval.shape != (bridge.WORKSPACE_BYTES,)
            for call in calls
        )
        return own + sum(map(count, jax.extend.core.subjaxprs(jaxpr)))

    policy = te.checkpoint_policies.te_gemms_saveable
    assert count(_trace(RECIPES[recipe], policy, 8401)) == launches
