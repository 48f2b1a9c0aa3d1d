"""A graphed module equals the eager one, and refuses whatever its graphs cannot serve."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lamina.pytorch as te
from tests.support.oracle import RECIPES
from tests.support.training import assert_same, region, small_layer, train

SHAPE = (16, 2, 32)


def graphed(module, recipe, **options):
    like = next(module.parameters())
    sample = torch.randn(SHAPE).to(like).requires_grad_()
    fp8 = {"enabled": recipe != "off", "recipe": RECIPES[recipe]()}
    return te.make_graphed_callables(module, (sample,), **fp8, **options)


@pytest.mark.parametrize("recipe", RECIPES)
def test_twenty_steps_with_dropout(device, recipe):
    layer = small_layer(device, hidden_dropout=0.1, params_dtype=torch.bfloat16)
    other = copy.deepcopy(layer)
    steps = range(20 if device.type == "cuda" else 2)
    with te.attention_backend("triton" if device.type == "cuda" else "reference"):  # repeatable
        graphed(other, recipe)
        assert_same(*(train(m, m, recipe, SHAPE, steps, torch.bfloat16) for m in (other, layer)))
    assert_same(other.state_dict(), layer.state_dict())


@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_with_cached_weights(device, fused):
    results = []
    for graph_it in (False, True):
        torch.manual_seed(0)
        mlp = te.LayerNormMLP(32, 48, fuse_wgrad_accumulation=fused, device=device)
        weights = (mlp.fc1_weight, mlp.fc2_weight)
        for weight in weights:
            weight.main_grad = torch.ones_like(weight)
        if graph_it:
            graphed(mlp, "delayed", cache_quantized_params=True)
        seen = [weight.main_grad.clone() for weight in weights]
        torch.manual_seed(1)
        for first in (True, False, False) * 3:
            x = torch.randn(SHAPE).to(device).requires_grad_()
            with region("delayed"):
                y = mlp(x, is_first_microbatch=first)
            y.square().sum().backward()
            seen += [y, x.grad, *((w.main_grad if fused else w.grad).clone() for w in weights)]
            if len(seen) % 8 == 2:  # before a first micro-batch, and before a later one
                with torch.no_grad():
                    mlp.fc1_weight.mul_(1.1)
        results.append(seen)
    assert_same(*results)


def test_several_modules_with_keywords_and_evaluation(device):
    pair = (
        te.LayerNormLinear(32, 32, return_bias=True, device=device),
        te.Linear(32, 8, device=device),
    )
    others = copy.deepcopy(pair)
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
    others = te.make_graphed_callables(
        others, ((x,), ()), sample_kwargs=({}, {"inp": x}), fp8_enabled=(True, False), pool=pool
    )

    def run(first, second):
        def call(x):
            with te.autocast():
                y, bias = first(x)
            return second(inp=y + bias)

        trained = train(torch.nn.ModuleList([first, second]), call, "off", SHAPE)
        return trained, first.eval()(x[:3])

    assert_same(run(*others), run(*pair))


def test_other_calls_are_refused(device):
    layer = graphed(te.Linear(32, 32, device=device), "current")
    x = torch.randn(SHAPE, device=device)
    with pytest.raises(ValueError, match="recipe"):
        layer(x)
    with region("current"):
        with pytest.raises(ValueError, match=r"\(15, 2, 32\).*needs.*\(16, 2, 32\)"):
            layer(x[1:])
        with pytest.raises(ValueError, match="is_first_microbatch"):
            layer(x, is_first_microbatch=True)
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
        with pytest.raises(RuntimeError, match="replaced"):
            layer(x)
    with pytest.raises(ValueError, match="fp8_enabled"):
        te.make_graphed_callables(layer, (x,), enabled=True, fp8_enabled=True)


def test_only_children_with_parameters_are_fixed(device):
    layer = graphed(small_layer(device), "off")
    x = torch.randn(SHAPE, device=device)
    before = layer(x)
    layer.probe = torch.nn.Identity()
    assert_same(layer(x), before)
    layer.probe.linear = torch.nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="replaced"):
        layer(x)


def test_nested_arguments(device):
    table = te.RotaryPositionEmbedding(16)(16).to(device)
    layer = small_layer(device)
    other = graphed(copy.deepcopy(layer), "off", sample_kwargs={"rotary_pos_emb": (table, table)})
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    assert_same(*(m(x, rotary_pos_emb=(table, 2 * table)) for m in (other, layer)))
    with pytest.raises(ValueError, match="keywords of its sample"):
        other(x, rotary_pos_emb=table)


def test_a_replaced_main_grad_is_refused(device):
    layer = te.Linear(32, 32, fuse_wgrad_accumulation=True, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    graphed(layer, "off")
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    with pytest.raises(RuntimeError, match="main_grad"):
        layer(torch.randn(SHAPE, device=device))


@pytest.mark.gpu
def test_a_sample_that_the_host_would_read_is_refused():
    samples = torch.randn(4, 8, device="cuda"), torch.tensor([1, 3])
    with pytest.raises(ValueError, match="a sample is on cpu"):
        te.make_graphed_callables(te.GroupedLinear(2, 8, 8), samples)


def test_dropout_from_a_tracker_is_refused():
    layer = small_layer(attention_dropout=0.1)
    layer.self_attention.core_attention = te.DotProductAttention(
        2, 16, attention_dropout=0.1, get_rng_state_tracker=te.CudaRNGStatesTracker
    )
    with pytest.raises(NotImplementedError, match="get_rng_state_tracker"):
        graphed(layer, "off")


@pytest.mark.gpu
def test_a_replay_runs_no_python_and_guards_its_activations(monkeypatch):
    layer = graphed(te.Linear(32, 32), "off")
    monkeypatch.setattr(type(layer), "_run", lambda *_, **__: pytest.fail("the module ran"))
    x = torch.randn(SHAPE, device="cuda", requires_grad=True)
    earlier, later = layer(x), layer(2 * x)
    torch.testing.assert_close(later, 2 * earlier)
    with pytest.raises(RuntimeError, match="overwritten"):
        earlier.sum().backward()


def test_a_graph_made_for_later_micro_batches_follows_the_weights(device):
    layer = te.Linear(32, 32, device=device)
    later = {"is_first_microbatch": False}
    other = graphed(copy.deepcopy(layer), "current", sample_kwargs=later)
    assert_same(*(train(m, partial(m, **later), "current", SHAPE) for m in (other, layer)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_graphed_module(device, reentrant):
    layer = te.LayerNormMLP(32, 48, device=device)
    other = graphed(copy.deepcopy(layer), "delayed")
    call = partial(checkpoint, lambda x: other(x).sin(), use_reentrant=reentrant)
    expected = train(layer, lambda x: layer(x).sin(), "delayed", SHAPE)
    assert_same(train(other, call, "delayed", SHAPE), expected)
