"""Every module compiles whole, from its first call, and gives what eager mode gives."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from torch.nn.utils import parametrize

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling
from tests.support.training import assert_same, region, small_layer, train

MODULES = {
    "Linear": lambda: te.Linear(32, 24, device="cpu"),
    "LayerNorm": lambda: te.LayerNorm(32, device="cpu"),
    "RMSNorm": lambda: te.RMSNorm(32, device="cpu"),
    "LayerNormLinear": lambda: te.LayerNormLinear(
        32, 24, parameters_split=("a", "b"), device="cpu"
    ),
    "LayerNormMLP": lambda: te.LayerNormMLP(32, 40, checkpoint=True, device="cpu"),
    "MultiheadAttention": lambda: te.MultiheadAttention(
        32, 2, qk_norm_type="L2Normalization", device="cpu"
    ),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


no_recompiles = partial(torch._dynamo.config.patch, error_on_recompile=True)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_compiles(module, recipe, wrap=lambda m: m, shape=(6, 2, 32), **options):
    other = copy.deepcopy(module)
    with no_recompiles():
        actual = train(other, compiled(wrap(other), **options), recipe, shape)
    assert_same(actual, train(module, wrap(module), recipe, shape))
    assert_same(other.state_dict(), module.state_dict())


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.sampled
@pytest.mark.versions
def test_each_module(name):
    assert_compiles(MODULES[name](), "delayed")


@pytest.mark.parametrize("recipe", ["off", "current", "block"])
@pytest.mark.sampled
def test_each_other_recipe(recipe):
    assert_compiles(MODULES["LayerNormMLP"](), recipe)


@pytest.mark.slow
@pytest.mark.versions
def test_a_layer_with_rope_and_dropout():
    rope = te.RotaryPositionEmbedding(16).cpu()
    layer = small_layer(hidden_dropout=0.1, drop_path_rate=0.1)
    assert_compiles(layer, "delayed", lambda m: lambda x: m(x, rotary_pos_emb=rope(8)))


@pytest.mark.slow
@pytest.mark.versions
def test_guards_see_the_calling_threads_region():
    layer, x = MODULES["Linear"](), torch.randn(4, 32)
    run, plain = compiled(layer), layer(x)
    with ThreadPoolExecutor(1) as pool:
        with te.autocast():
            quantized = layer(x)
            assert_same([run(x), pool.submit(run, x).result()], [quantized, plain])
        assert_same([pool.submit(te.autocast()(run), x).result(), run(x)], [quantized, plain])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_new_sizes_do_not_recompile(recipe):
    layer = small_layer() if recipe == "delayed" else MODULES["LayerNormMLP"]()
    run = compiled(layer, dynamic=True)
    for length in (50, 171):
        with no_recompiles():
            assert train(layer, run, recipe, (length, 3, 32), [0])[0].shape == (length, 3, 32)


@pytest.mark.parametrize(
    "make", [lambda: DelayedScaling(margin=1, interval=1), Float8CurrentScaling]
)
@pytest.mark.sampled
@pytest.mark.versions
def test_a_region_inside_the_graph(make):
    def wrap(module):
        def run(x):
            with te.autocast(recipe=make()):
                return module(x)

        return run

    assert_compiles(MODULES["LayerNormMLP"](), "off", wrap)


@pytest.mark.slow
@pytest.mark.parametrize(
    "checkpoint", [te.checkpoint, partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)]
)
@pytest.mark.versions
def test_recompute_inside_the_graph(checkpoint):
    assert_compiles(small_layer(), "delayed", lambda m: lambda x: checkpoint(m, x))


@pytest.mark.slow
def test_layers_compiled_one_by_one_share_a_graph():
    for _ in range(2):
        assert_compiles(small_layer(), "delayed")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.slow
@pytest.mark.versions
def test_micro_batches_in_flight_with_main_grad(device, backend):
    results = []
    for compile_it in (False, True):
        torch.manual_seed(0)
        layer = te.Linear(32, 32, fuse_wgrad_accumulation=True, device=device)
        layer.weight.main_grad = torch.ones(32 * 32 + 1, device=device)[1:].view(32, 32)
        run = compiled(layer, backend) if compile_it else layer
        inputs = [(torch.randn(9, 32, device=device) * n).requires_grad_() for n in (1, 9, 3)]
        outputs = []
        for x in inputs:
            with region("delayed"):
                outputs.append(run(x, is_first_microbatch=x is inputs[0]))
        for y in outputs:
            y.square().sum().backward()
        assert layer.weight.grad is None
        results.append([layer.weight.main_grad, *outputs, *(x.grad for x in inputs)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [pytest.param("off", marks=pytest.mark.gpu), "delayed"])
def test_inductor(device, recipe):
    layer, angles = small_layer(device), te.RotaryPositionEmbedding(16)(6).to(device)
    other = copy.deepcopy(layer)
    run = compiled(other, "inductor")
    with te.attention_backend("reference"):
        actual = train(other, partial(run, rotary_pos_emb=angles), recipe, (6, 2, 32))
        expected = train(layer, partial(layer, rotary_pos_emb=angles), recipe, (6, 2, 32))
    torch.testing.assert_close(actual, expected)


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.sampled
def test_parameters_are_looked_up_at_each_call(wrap):
    first, second = te.Linear(8, 8, bias=False, device="cpu"), te.Linear(8, 8, device="cpu")
    run, x = wrap(lambda x: second(first(x))), torch.randn(3, 8)
    run(x)
    second.weight = weight = first.weight
    first.bias = bias = torch.nn.Parameter(torch.randn(8))
    parametrize.register_parametrization(second, "weight", Doubled())
    actual, expected = run(x), (x @ weight.T + bias) @ (2 * weight).T
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), (weight, bias)) for y in (actual, expected))
    )


@pytest.mark.slow
def test_a_recipe_whose_numbers_change():
    layer = MODULES["Linear"]()
    other = copy.deepcopy(layer)

    def run(module, recipe, x):
        with te.autocast(recipe=recipe):
            return module(x)

    whole = compiled(run, dynamic=True)
    for recipe in (DelayedScaling(margin=2), DelayedScaling(margin=3)):
        actual = train(other, partial(whole, other, recipe), "off", (9, 32))
        assert_same(actual, train(layer, partial(run, layer, recipe), "off", (9, 32)))


@pytest.mark.slow
def test_dropout_from_a_tracker():
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 3)
    layer = small_layer(attention_dropout=0.3, get_rng_state_tracker=lambda: tracker)
    other, start = copy.deepcopy(layer), tracker.get_states()
    actual = train(other, compiled(lambda x: te.checkpoint(other, x)), "off", (6, 2, 32))
    tracker.set_states(start)
    assert_same(actual, train(layer, layer, "off", (6, 2, 32)))


@pytest.mark.slow
@pytest.mark.versions
def test_compiled_autograd_gives_the_eager_gradients_and_refuses_delayed_scaling():
    module = te.LayerNormMLP(32, 40, device="cpu")
    other, how = copy.deepcopy(module), {"shape": (6, 32), "steps": [0]}
    expected = train(other, other, "current", **how)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert_same(train(module, module, "current", **how), expected)
        with pytest.raises(NotImplementedError, match="compiled autograd"):
            train(module, module, "delayed", **how)
