"""GroupedLinear, and the padding of its blocks."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lamina.pytorch as te
from lamina.common.recipe import MXFP8BlockScaling, NVFP4BlockScaling
from tests.support import oracle
from tests.support.measure import error, qdq

SPLITS = [5, 0, 131, 1]
ROWS = sum(SPLITS)


def experts(device, **options):
    return oracle.randomize(te.GroupedLinear(4, 40, 24, device=device, **options))


def expected(p, x, splits=SPLITS):
    blocks = enumerate(x.flatten(0, -2).split(splits))
    y = torch.cat([F.linear(rows, p[f"weight{n}"], p.get(f"bias{n}")) for n, rows in blocks])
    return y.view(*x.shape[:-1], -1)


def run(module, recipe, x, *arguments, **options):
    with te.autocast(enabled=recipe != "off", recipe=oracle.RECIPES[recipe]()):
        return module(x, *arguments, **options)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
def test_it_follows_the_oracle(device, dtype, tolerance, bias):
    module = experts(device, params_dtype=dtype, bias=bias)
    x = torch.randn(1, ROWS, 40).to(device, dtype)
    call = partial(module, m_splits=torch.tensor(SPLITS))
    oracle.assert_follows(module, call, expected, x, tolerance)


def test_each_expert_is_rounded_with_scales_of_its_own(device):
    module = experts(device, bias=False)
    x = torch.randn(ROWS, 40, device=device) * torch.logspace(-4, 4, ROWS, device=device)[:, None]
    blocks = zip(x.split(SPLITS), run(module, "current", x, SPLITS).split(SPLITS), strict=True)
    for (rows, y), weight in zip(blocks, module.parameters(), strict=True):
        if len(rows):
            assert error(y, qdq(rows) @ qdq(weight).T) < 1e-3


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("recipe", oracle.RECIPES)
def test_it_equals_separate_layers_over_steps(device, recipe, held):
    with te.quantized_model_init(held, oracle.RECIPES[recipe]()):
        module = experts(device, fuse_wgrad_accumulation=True)
        layers = [te.Linear(40, 24, device=device, fuse_wgrad_accumulation=True) for _ in SPLITS]
    pairs = [(getattr(module, f"weight{n}"), layer.weight) for n, layer in enumerate(layers)]
    for n, layer in enumerate(layers):
        with torch.no_grad():
            layer.weight.copy_(pairs[n][0])
            layer.bias.copy_(getattr(module, f"bias{n}"))
        for weight in pairs[n]:
            weight.main_grad = torch.ones(24, 40, device=device)

    def separately(x, splits, **options):
        blocks = zip(layers, x.split(splits), strict=True)
        return torch.cat([layer(rows, **options) for layer, rows in blocks])

    for step, splits in enumerate([SPLITS, [3, 9, 0, 2], [0, 0, 0, 0], SPLITS]):
        x, results = torch.randn(sum(splits), 40, device=device, requires_grad=True), []
        for model in (module, separately):
            y = run(model, recipe, x, splits, is_first_microbatch=step % 2 == 0)
            x.grad = None
            y.square().sum().backward()
            results.append((y, x.grad))
        assert all(map(torch.equal, *results))
        assert all(torch.equal(ours.main_grad, theirs.main_grad) for ours, theirs in pairs)
        assert step != 2 or not any(ours.main_grad.any() for ours, _ in pairs)


def test_one_extra_state_restores_every_experts_scales(device):
    module, x = experts(device), torch.randn(ROWS, 40, device=device)
    run(module, "delayed", x, SPLITS).square().sum().backward()
    state = module.state_dict()
    assert list(state) == [f"{k}{n}" for n in range(4) for k in ("weight", "bias")] + [
        "_extra_state"
    ]
    scales = module.fp8_meta["scaling_fwd"].scale.view(4, 3)
    assert scales[0, 0] == 448 / x[:5].abs().max() and scales[1, 0] == 1
    restored = experts(device)
    restored.load_state_dict(state)
    assert torch.equal(*(run(m, "delayed", x, SPLITS) for m in (module, restored)))


def test_return_bias_autocast_and_sharded_shapes(device):
    module, x = experts(device, return_bias=True), torch.randn(ROWS, 40, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y, biases = module(x, SPLITS)
    weights = {k: v for k, v in oracle.parameters_of(module).items() if "weight" in k}
    assert y.dtype is torch.bfloat16 and error(y, expected(weights, x.double().cpu())) < 6e-3
    assert torch.equal(biases[2], module.bias2.bfloat16())
    _, none = experts(device, return_bias=True, bias=False)(x, SPLITS)
    assert [bias.numel() for bias in none] == [0] * 4
    for mode, shape in {"column": (12, 40), "row": (24, 20)}.items():
        shard = experts(device, bias=False, tp_size=2, parallel_mode=mode)
        assert shard.weight3.shape == shape
        assert shard(x[:, : shape[1]], SPLITS).shape == (ROWS, shape[0])


@pytest.mark.parametrize("recipe", ["off", "delayed"])
@pytest.mark.slow
def test_compiled_equals_eager(device, recipe):
    module, reference = experts(device), experts(device)
    reference.load_state_dict(module.state_dict())
    compiled = torch.compile(reference, backend="aot_eager", fullgraph=True)
    for splits in (SPLITS, [7, 0, 20, 1]):
        x, results = torch.randn(sum(splits), 40, device=device, requires_grad=True), []
        for model in (module, compiled):
            y = run(model, recipe, x, splits)
            results.append((y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])))
        assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("splits", "kind", "message"),
    [
        ([5, 0, 130, 1], ValueError, "adds up to 136; inp has 137 rows"),
        ([5, 132], ValueError, "has 2 entries"),
        ([6, -1, 131, 1], ValueError, "is -1"),
        (torch.tensor(SPLITS).float(), TypeError, "integer"),
        (ROWS, TypeError, "must be a list"),
    ],
)
def test_bad_splits_raise_and_change_nothing(splits, kind, message):
    module = experts("cpu")
    with pytest.raises(kind, match=f"m_splits.*{message}"):
        run(module, "delayed", torch.randn(ROWS, 40), splits)
    assert not module.fp8 and module.get_extra_state().numel() == 0


def test_bad_options():
    with pytest.raises(ValueError, match="bias"):
        experts("cpu", tp_size=2, parallel_mode="row")
    with pytest.raises(ValueError, match="ub_overlap_ag"):
        experts("cpu", ub_overlap_ag=True)
    with pytest.raises(ValueError, match="dgrad_out"):
        experts("cpu")(torch.randn(ROWS, 40), SPLITS, dgrad_out=torch.empty(ROWS, 24))
    with pytest.raises(TypeError, match="out has dtype"):
        experts("cpu")(torch.randn(ROWS, 40), SPLITS, out=torch.empty(ROWS, 24).half())


@pytest.mark.parametrize("recipe", ["off", "delayed"])
@pytest.mark.parametrize("kind", ["plain", "main_grad", "late"])
def test_single_parameters_equal_separate_ones(device, recipe, kind):
    options = {
        "fuse_wgrad_accumulation": kind == "main_grad",
        "delay_wgrad_compute": kind == "late",
    }
    apart = experts(device, **options)
    single = experts(device, single_grouped_weight=True, single_grouped_bias=True, **options)
    weights, biases = list(apart.parameters())[::2], list(apart.parameters())[1::2]
    single.load_state_dict({"weight": torch.stack(weights), "bias": torch.stack(biases)})
    for weight in (single.weight, *weights):
        weight.main_grad = torch.ones_like(weight)
    x, results = torch.randn(ROWS, 40, device=device, requires_grad=True), []
    for module in (single, apart):
        y, x.grad = run(module, recipe, x, SPLITS), None
        y.square().sum().backward()
        module.backward_dw()
        results.append([y, x.grad, module.get_extra_state().float()])
    name = "main_grad" if kind == "main_grad" else "grad"
    results[0] += [getattr(single.weight, name), single.bias.grad]
    results[1] += [torch.stack([getattr(w, name) for w in weights])]
    results[1] += [torch.stack([bias.grad for bias in biases])]
    assert all(error(*pair) < 1e-6 for pair in zip(*results, strict=True) if pair[0].numel())


@pytest.mark.parametrize(
    ("make", "unit"),
    [(MXFP8BlockScaling, 32), (lambda: NVFP4BlockScaling(disable_stochastic_rounding=True), 128)],
)
def test_microscaled_recipes_equal_separate_layers(make, unit):
    module, x = experts("cpu", bias=False), torch.randn(ROWS, 40, requires_grad=True)
    layers = [te.Linear(40, 24, bias=False, device="cpu") for _ in SPLITS]
    for layer, weight in zip(layers, module.parameters(), strict=True):
        layer.weight = weight
    with te.autocast(recipe=make()):
        parts = [layer(rows) for layer, rows in zip(layers, x.split(SPLITS), strict=True)]
        ys = module(x, SPLITS), torch.cat(parts)
        assert te.Fp8Padding(4)(x, SPLITS)[1][:2] == [unit, 0]
    results = [(y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])) for y in ys]
    assert all(map(torch.equal, *results)) and error(ys[0], module(x, SPLITS)) > 1e-2


def test_padding_and_its_inverse(device):
    x = torch.randn(ROWS, 3, device=device, requires_grad=True)
    padded, sizes = te.Fp8Padding(4)(x, SPLITS)
    real = torch.cat([torch.arange(5), 16 + torch.arange(131), torch.tensor([160])]).to(device)
    assert sizes == [16, 0, 144, 16]
    assert torch.equal(padded, x.new_zeros(176, 3).index_copy(0, real, x))
    grad = torch.randn_like(padded)
    assert torch.equal(torch.autograd.grad(padded, x, grad)[0], grad[real])
    back = te.Fp8Unpadding(4)(padded, SPLITS)
    assert torch.equal(back, x) and torch.equal(torch.autograd.grad(back, padded, x)[0], padded)
    assert te.Fp8Padding(4, align_size=1)(x, SPLITS)[0] is x
    with pytest.raises(ValueError, match="176 once padded; inp has 137"):
        te.Fp8Unpadding(4)(x, SPLITS)


def test_the_kernels_record_each_experts_amax_in_its_own_slots(kernel_device):
    module = oracle.randomize(te.GroupedLinear(3, 16, 16, device=kernel_device))
    x, grad = torch.randn(2, 9, 16, device=kernel_device)
    run(module, "delayed", x, [4, 0, 5]).backward(grad)
    forward, backward = (module.fp8_meta[f"scaling_{n}"].amax_history[-1] for n in ("fwd", "bwd"))
    for n, rows in ((0, slice(4)), (2, slice(4, 9))):
        weight = getattr(module, f"weight{n}")
        assert forward[3 * n] == x[rows].abs().max() and forward[3 * n + 1] == weight.abs().max()
        assert backward[2 * n] == grad[rows].abs().max()
    assert forward[3] == 0 and not module.weight1.grad.any() and not module.bias1.grad.any()


def test_a_callers_buffers_serve_step_after_step(device):
    module, x = experts(device), torch.randn(1, ROWS, 40, device=device, requires_grad=True)
    out, dgrad = (torch.empty(ROWS, width, device=device) for width in (24, 40))
    wide, parameters = x.detach().double().requires_grad_(), dict(module.named_parameters())
    for _ in range(2):
        y, grad = module(x, SPLITS, out=out, dgrad_out=dgrad), torch.randn_like(out)[None]
        y.backward(grad)
        wanted = expected({name: p.detach().double() for name, p in parameters.items()}, wide)
        (own,) = torch.autograd.grad(wanted, wide, grad.double(), retain_graph=True)
        wanted.backward(grad.double())
        assert y.data_ptr() == out.data_ptr() and not out.requires_grad
        assert max(error(y, wanted), error(dgrad, own[0]), error(x.grad, wide.grad)) < 1e-5
