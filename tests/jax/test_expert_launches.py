"""The experts' launches in JAX are those of PyTorch: the same specs, buffers and binaries."""

from contextlib import nullcontext
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
import torch

pytest.importorskip("triton")

import lamina.jax as te
import lamina.pytorch as lamina_torch
from lamina.common.recipe import Float8BlockScaling, Float8CurrentScaling
from lamina.jax import bridge
from lamina.jax.functional.grouped import grouped_linear
from lamina.jax.permutation import token_combine, token_dispatch
from lamina.jax.primitives import trial
from lamina.jax.quantize import SETTINGS
from lamina.jax.router import fused_topk_with_score_function
from lamina.pytorch.moe import operator
from lamina.pytorch.runtime import autocast_state, launch
from tests.support import pretend

TOKENS, EXPERTS, K, N = 70, 4, 144, 272
ROWS, OPTIONS = 2 * TOKENS, (2, False, None, None, None, "softmax", None)
IN_XLA = {"place_tokens", "invert_places"}
RECIPES = {"bf16": None, "current": Float8CurrentScaling(), "block": Float8BlockScaling()}
FRESH = jax.make_user_context(None)
pytestmark = pytest.mark.versions


def in_pytorch(monkeypatch, recipe, transposed, master):
    """Each launch's spec and tensors, for the stacked weights that converted models have."""
    launches = []

    def note(spec, tensors, _):
        launches.append((spec, tensors))
        if name_of(spec) == "place_tokens":  # on a CPU, its result is checked
            tensors[-1].zero_()

    monkeypatch.setattr(launch, "_run", note)
    shapes = (TOKENS, K), (TOKENS, EXPERTS), (EXPERTS, N)
    x, logits, bias = (torch.zeros(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes)
    weight = torch.zeros(EXPERTS, *(N, K)[:: -1 if transposed else 1], dtype=getattr(torch, master))
    probs, mask = lamina_torch.router.fused_topk_with_score_function(logits, *OPTIONS)
    rows, places = lamina_torch.moe_permute(x, mask, ROWS)
    with lamina_torch.autocast(recipe is not None, recipe=recipe):
        key = autocast_state.current_region().key
    types = x.dtype, x.dtype, weight.dtype
    options = operator.Options(key, *types, EXPERTS, K, N, False, True, transposed, fills=True)
    head = operator.Inputs(rows, torch.zeros(EXPERTS, dtype=torch.int32), bias=bias)
    y = operator.grouped_linear(options, head, [weight.requires_grad_()]).clone()  # not deferred
    y = lamina_torch.moe_unpermute(y, places, merging_probs=probs)
    y.backward(torch.zeros_like(y))
    return [(spec, tensors) for spec, tensors in launches if name_of(spec) not in IN_XLA]


def in_jax(monkeypatch, recipe, transposed, master):
    """Each launch's spec and refs, in the pass that a gradient runs."""
    launches = {}
    monkeypatch.setattr(bridge, "gpu", lambda: bridge.Gpu((9, 0), 132, (0,)))
    monkeypatch.setattr(bridge, "_using", nullcontext)
    monkeypatch.setattr(
        bridge, "_bind_kernel", lambda spec, refs, _: launches.setdefault((spec, *refs))
    )
    monkeypatch.setattr(trial, "is_tried", lambda: True)

    def block(x, logits, bias, kernel):
        probs, mask = fused_topk_with_score_function(logits, *OPTIONS)
        rows, _, places, _, sizes = token_dispatch(x, mask, ROWS)
        y = grouped_linear(SETTINGS.value.precision, rows, kernel, bias, sizes, transposed)
        return token_combine(y, places, probs)

    def step(*arrays):
        y, backward = jax.vjp(block, *arrays)
        return backward(y)

    arrays = [jnp.zeros(s, "bfloat16") for s in ((TOKENS, K), (TOKENS, EXPERTS), (EXPERTS, N))]
    kernel = jax.ShapeDtypeStruct((EXPERTS, *(N, K)[:: -1 if transposed else 1]), master)
    # A context of its own keeps these traces from other tests, and theirs from this one.
    with te.autocast(recipe is not None, recipe), FRESH(object()):
        jax.eval_shape(step, *arrays, kernel)
    return [(spec, refs) for spec, *refs in launches]


def name_of(spec):
    return spec.kernel.fn.__name__


def described(spec, pointers):
    """All of a launch. The distance between slots goes unread without delayed scales."""
    scalars = {name: value for name, value in spec.scalars.items() if name != "slot_step"}
    buffers = [p if p is None else (str(p.dtype).split(".")[-1], *p.shape) for p in pointers]
    return repr((name_of(spec), spec.grid, scalars, spec.options, spec.maps, buffers))


@pytest.mark.parametrize(
    ("name", "transposed", "master"),
    [
        ("bf16", True, "bfloat16"),
        ("bf16", False, "float32"),
        ("current", True, "bfloat16"),
        ("current", False, "float32"),
        ("block", True, "bfloat16"),
        ("block", False, "bfloat16"),
    ],
)
@pytest.mark.sampled
def test_the_launches_are_those_of_pytorch(monkeypatch, name, transposed, master):
    pretend.cpu_is_a_gpu(monkeypatch, (9, 0), 132)
    sides = [side(monkeypatch, RECIPES[name], transposed, master) for side in (in_jax, in_pytorch)]
    # In JAX it is XLA that writes NaN in the bias's gradient if the sizes are bad.
    (extra,) = (entry for entry in sides[1] if entry[0].scalars.get("width") == EXPERTS * N)
    assert name_of(extra[0]) == "fill_spare_rows"
    sides[1] = [entry for entry in sides[1] if entry is not extra]
    ours, theirs = ({described(*entry) for entry in side} for side in sides)
    assert sum(name_of(spec) == "multiply_experts" for spec, _ in sides[0]) == 3
    assert ours == theirs


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_bridge_compiles_the_binaries_of_pytorch(monkeypatch, tmp_path, name):
    """Triton asks for the same entries of its cache, so it saw the same types and alignments."""
    from triton.runtime.jit import JITFunction

    from lamina.kernels.binary import compile_spec

    bind, keys = bridge._bind_kernel, []
    pretend.compile_only(monkeypatch, (9, 0), tmp_path)  # whose binaries no other test sees

    def note(kernel, key, *_):
        keys.append((kernel.fn, key))
        return SimpleNamespace(run=None, function=None, packed_metadata=None)

    monkeypatch.setattr(JITFunction, "_do_compile", note)
    for spec, refs in in_jax(monkeypatch, RECIPES[name], True, "bfloat16"):
        bind(spec, refs, 0)
    ours, keys = set(keys), []
    for spec, tensors in in_pytorch(monkeypatch, RECIPES[name], True, "bfloat16"):
        compile_spec(spec, tensors)
    assert ours == set(keys) != set()
