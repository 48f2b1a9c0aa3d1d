"""A dry run asks for the kernels that the call then launches, and changes nothing."""

import contextlib
import itertools

import pytest
import torch
from torch.nn.utils import parametrize

import lamina.pytorch as te
from lamina.common import recipe
from lamina.pytorch.matmul import reference
from lamina.pytorch.module import dry_layer
from lamina.pytorch.runtime import dry_run, launch, operator
from tests.support import pretend

binary = pytest.importorskip("lamina.kernels.binary")
LLAMA = {"bias": False, "normalization": "RMSNorm", "activation": "swiglu"}
RECIPES = [None, recipe.DelayedScaling(), recipe.Float8CurrentScaling()]
HEADS = itertools.count(21)  # no other test has so many, and only a first call is run dry


@pytest.mark.compiles
@pytest.mark.parametrize("chosen", RECIPES, ids=lambda chosen: type(chosen).__name__)
@pytest.mark.parametrize("options", [LLAMA, {}], ids=["llama", "defaults"])
@pytest.mark.parametrize("level", [operator, dry_layer], ids=["operator", "layer"])
def test_every_kernel_of_a_layer_is_foreseen(level, options, chosen, monkeypatch):
    foreseen, missed = set(), []

    def key(spec, tensors):
        return binary._identify(spec, len(tensors), launch._pointers(tensors, x.device)[1])[0]

    def run(spec, tensors, device):
        missed.append(None if key(spec, tensors) in foreseen else spec.kernel.__name__)

    pretend.cpu_is_a_gpu(monkeypatch, (9, 0), processors=132)
    monkeypatch.setattr(level, "wants_dry_run", lambda *_: not dry_run.DRY_RUN.device)
    monkeypatch.setattr(launch, "_compile", lambda *call: foreseen.add(key(*call[:2])))
    monkeypatch.setattr(launch, "_run", run)
    heads = next(HEADS)
    layer = te.TransformerLayer(
        64 * heads, 64, heads, params_dtype=torch.bfloat16, device="cpu", **options
    )
    x = torch.randn(16, 2, 64 * heads, dtype=torch.bfloat16, requires_grad=True)
    with te.autocast(enabled=chosen is not None, recipe=chosen):
        y = layer(x, rotary_pos_emb=te.RotaryPositionEmbedding(64)(16).cpu())
    y.backward(torch.ones_like(y))
    assert len(missed) > 10
    assert set(missed) <= {None, "update_scales"}  # which belongs to no operator


@pytest.mark.compiles
@pytest.mark.parametrize(
    "chosen",
    [*RECIPES, recipe.DelayedScaling(fp8_dpa=True)],
    ids=["off", "delayed", "current", "dpa"],
)
@pytest.mark.parametrize("lengths", [(1000, 9216), (9216, 1000)])
@pytest.mark.parametrize("heads", [8, 32], ids=["narrow qkv", "wide qkv"])
def test_the_routes_of_other_lengths_are_foreseen(heads, lengths, chosen, monkeypatch):
    foreseen, launched = set(), {}

    def key(spec, tensors):
        return binary._identify(spec, len(tensors), launch._pointers(tensors, x.device)[1])[0]

    def blank(a, b, shape, dtype, *_):
        return a.data.new_empty(shape, dtype=dtype)

    pretend.cpu_is_a_gpu(monkeypatch, (9, 0), processors=132)
    monkeypatch.setattr(reference, "matmul", blank)
    monkeypatch.setattr(dry_layer, "_seen", set())
    monkeypatch.setattr(dry_layer, "wants_dry_run", lambda _: not dry_run.DRY_RUN.device)
    monkeypatch.setattr(launch, "_compile", lambda *call: foreseen.add(key(*call[:2])))
    monkeypatch.setattr(launch, "_run", lambda *call: launched.setdefault(key(*call[:2]), length))
    options = LLAMA | {"num_gqa_groups": 4, "params_dtype": torch.bfloat16, "device": "cpu"}
    layer = te.TransformerLayer(
        1024, 4096, heads, kv_channels=128, attn_input_format="bshd", **options
    )
    angles = te.RotaryPositionEmbedding(128)(max(lengths)).cpu()
    for length in lengths:
        x = torch.empty(1, length, 1024, dtype=torch.bfloat16, requires_grad=True)
        with te.autocast(enabled=chosen is not None, recipe=chosen):
            y = layer(x, rotary_pos_emb=angles)
        y.backward(x.detach())
    assert set(launched.values()) == set(lengths)
    assert {key[0].__name__ for key in launched.keys() - foreseen} <= {"update_scales"}


def test_a_dry_run_writes_nothing_and_may_fail():
    x, seen = torch.ones(4, 6)[:, ::2], []

    def work(tensors):
        seen.extend([tensors[0].zero_().stride(), tensors[1]])
        tensors[0].sum().item()

    dry_run.dry_run(x.device, work, [x, None])
    assert seen == [(6, 2), None]
    assert x.eq(1).all()
    assert dry_run.DRY_RUN.device is None


@pytest.mark.parametrize("forced", [False, True])
def test_a_layers_dry_run_changes_no_result(forced, monkeypatch):
    """Dropout, delayed scales, cached weights, ``main_grad`` and hooks all keep state."""

    def train():
        torch.manual_seed(0)
        options = {"fuse_qkv_params": True, "fuse_wgrad_accumulation": True, "device": "cpu"}
        layer, seen = te.TransformerLayer(32, 32, 2, **options), []
        layer.layernorm_mlp.register_forward_hook(lambda m, x, y: seen.append(y[0]))
        for parameter in layer.parameters():
            parameter.main_grad = torch.zeros_like(parameter)
        for first in (True, False):
            with te.autocast(recipe=recipe.DelayedScaling()), torch.autocast("cpu", enabled=forced):
                y = layer(torch.randn(8, 2, 32), is_first_microbatch=first)
            y.float().square().sum().backward()
        return [*seen, *(p.main_grad for p in layer.parameters()), *layer.state_dict().values()]

    expected = train()
    monkeypatch.setattr(dry_layer, "_seen", set())
    for level in (operator, dry_layer):
        monkeypatch.setattr(level, "wants_dry_run", lambda _: not dry_run.DRY_RUN.device)
    torch.testing.assert_close(train(), expected, rtol=0, atol=0)
    assert len(dry_layer._seen) == 1


@pytest.mark.parametrize("observer", ["global hook", "patched forward", "cached parametrization"])
def test_no_code_of_the_users_sees_a_layers_dry_run(observer, monkeypatch):
    layer, x = te.TransformerLayer(32, 32, 2, device="cpu").eval(), torch.randn(8, 2, 32)
    expected, seen, mlp = layer(x), [], layer.layernorm_mlp
    monkeypatch.setattr(dry_layer, "_seen", set())
    monkeypatch.setattr(dry_layer, "wants_dry_run", lambda _: not dry_run.DRY_RUN.device)
    with contextlib.ExitStack() as stack:
        if observer == "global hook":
            register = torch.nn.modules.module.register_module_forward_pre_hook
            stack.enter_context(register(lambda _, inputs: seen.append(inputs[0])))
        elif observer == "patched forward":
            forward = mlp.forward
            mlp.forward = lambda x, **options: seen.append(x) or forward(x, **options)
        else:
            parametrize.register_parametrization(mlp, "fc1_weight", torch.nn.Identity())
            stack.enter_context(parametrize.cached())
        torch.testing.assert_close(layer(x), expected)
    assert not any(t.is_meta for t in seen)
