"""GroupedLinear where one kernel serves all experts."""

import copy
import random
import weakref
from contextlib import nullcontext

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import Float8BlockScaling, Float8CurrentScaling, MMParams
from lamina.pytorch.matmul import grouped
from lamina.pytorch.moe import deferred, operator
from lamina.pytorch.runtime import replay, self_check
from tests.support import oracle
from tests.support.measure import error, qdq

SPLITS = [5, 0, 131, 1]
SEVERAL_TILES, ONE_TILE = (144, 272), (48, 80)
REAL_PRODUCT = grouped.Grouped._rows
ROUNDING = 2.5e-3
"""Rounding a result to bfloat16 costs 1.7e-3."""


@pytest.fixture
def place(kernel_device):
    if kernel_device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return kernel_device


def experts(place, count=4, shape=None, dtype=torch.bfloat16, **options):
    shape = shape or (ONE_TILE if str(place) == "cpu" else SEVERAL_TILES)
    module = te.GroupedLinear(count, *shape, device=place, params_dtype=dtype, **options)
    module._one_by_one = None
    return oracle.randomize(module)


def one_by_one(module):
    """A copy that gives each expert to the dense path."""
    reference = copy.deepcopy(module)
    del reference._one_by_one
    reference._suits_kernels = lambda *_: False
    return reference


def data(module, splits, dtype=torch.bfloat16):
    """An input and an output gradient, each expert's of another size."""
    sizes = (0.5 + 0.4 * torch.arange(len(splits))).repeat_interleave(torch.tensor(splits))
    x, grad = (
        (torch.randn(sum(splits), width) * sizes[:, None]).to(
            next(module.parameters()).device, dtype
        )
        for width in (module.in_features, module.out_features)
    )
    return x.requires_grad_(), grad


def step(module, recipe, x, grad, splits, **options):
    """The output, and the gradients of the input and of the parameters that get one."""
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        y = module(x, splits, **options)
    y.backward(grad)
    module.backward_dw()
    found = [y, x.grad, *(p.grad for p in module.parameters())]
    module.zero_grad()
    x.grad = None
    return [t for t in found if t is not None]


def assert_close(found, expected, tolerance=ROUNDING):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert error(ours, theirs) < tolerance, index


def exact(module, x, grad, splits, fp8):
    def rounded(tensor, dtype=torch.float8_e4m3fn):
        return qdq(tensor, dtype) if fp8 and len(tensor) else tensor.detach().double()

    outputs, x_grads, rest = [], [], []
    for n, (rows, incoming) in enumerate(zip(x.split(splits), grad.split(splits), strict=True)):
        a, w = rounded(rows), rounded(getattr(module, f"weight{n}"))
        g = rounded(incoming, torch.float8_e5m2)
        outputs.append(a @ w.T + getattr(module, f"bias{n}").double())
        x_grads.append(g @ w)
        rest += [g.T @ a, incoming.double().sum(0)]
    return [torch.cat(outputs), torch.cat(x_grads), *rest]


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_random_problems_follow_the_oracle(place, seed, fp8):
    draw, wide = random.Random(seed), place.type == "cuda"
    count = (3, 66, 130)[seed] if wide else (3, 66, 2)[seed]
    sizes = [0, 0, 1, 127, 128, 129, 700] if wide or count < 9 else [0] * 20 + [3]
    splits = [*draw.choices(sizes, k=count - 1), draw.randint(1, 300)]
    shape = [(8, 24), (16, 32), (528, 400) if wide else (272, 144)][seed]
    module, recipe = experts(place, count, shape), Float8CurrentScaling() if fp8 else None
    x, grad = data(module, splits)
    found, expected = step(module, recipe, x, grad, splits), exact(module, x, grad, splits, fp8)
    assert_close(found[:2], expected[:2])
    for kind in (2, 3):  # too few numbers in one expert's for a tight bound
        assert_close([torch.stack(found[kind::2])], [torch.stack(expected[kind::2])])
    assert all(not found[2 + 2 * n].any() for n, size in enumerate(splits) if size == 0)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.versions
def test_float16_follows_the_oracle(place, fp8):
    module, recipe = experts(place, dtype=torch.float16), Float8CurrentScaling() if fp8 else None
    x, grad = data(module, SPLITS, torch.float16)
    found, expected = step(module, recipe, x, grad, SPLITS), exact(module, x, grad, SPLITS, fp8)
    assert_close(found[:4], expected[:4], ROUNDING if fp8 else ROUNDING / 8)


FAST = MMParams(use_split_accumulator=False)
RECIPES = {name: make() for name, make in oracle.RECIPES.items()} | {
    "fast": Float8CurrentScaling(fp8_gemm_dgrad=FAST, fp8_gemm_wgrad=FAST),
    "tiled input": Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_it_equals_the_dense_path_over_steps(place, recipe):
    module = experts(place, shape=SEVERAL_TILES if recipe in ("block", "tiled input") else None)
    reference = one_by_one(module)
    for splits, first in ((SPLITS, None), ([0, 130, 7, 0], True), (SPLITS, False)):
        arguments = RECIPES[recipe], *data(module, splits), splits
        found, expected = (
            step(m, *arguments, is_first_microbatch=first) for m in (module, reference)
        )
        assert_close(found, expected)
    assert torch.equal(module.get_extra_state(), reference.get_extra_state())


@pytest.mark.parametrize("recipe", ["off", "delayed"])
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "strided", "mixed", "late"])
@pytest.mark.sampled
def test_main_grad(place, recipe, kind):
    options = {"fuse_wgrad_accumulation": True, "delay_wgrad_compute": kind == "late"}
    module = experts(place, bias=False, **options)
    pair = module, one_by_one(module)
    for weights in zip(*(m.parameters() for m in pair), strict=True):
        start = torch.randn(weights[0].shape, device=place)
        start = start.bfloat16() if kind == "bfloat16" else start
        for weight in weights:
            weight.main_grad = start.t().contiguous().t() if kind == "strided" else start.clone()
    for m in pair:
        m.weight2.overwrite_main_grad = kind == "mixed"
    for first in (False, True):
        arguments = RECIPES[recipe], *data(module, SPLITS), SPLITS
        assert_close(*(step(m, *arguments, is_first_microbatch=first) for m in pair))
        sums = ([w.main_grad for w in m.parameters()] for m in pair)
        assert_close(*sums, 2 * ROUNDING if kind == "bfloat16" else 5e-4)  # that rounds twice


@pytest.mark.parametrize("recipe", ["off", "delayed"])
@pytest.mark.parametrize("kind", ["late", "autocast", "fsdp", "frozen", "fixed input", "views"])
@pytest.mark.sampled
@pytest.mark.slow
def test_other_ways_to_train(place, recipe, kind):
    dtype = torch.float32 if kind in ("autocast", "fsdp") else torch.bfloat16
    module = experts(place, dtype=dtype, delay_wgrad_compute=kind == "late")
    module._is_fsdp_managed_module = kind == "fsdp"
    x, grad = data(module, SPLITS)
    for weight in list(module.parameters())[::2]:
        weight.requires_grad_(kind != "frozen")
    if kind == "fixed input":
        x = x.detach()
    reference = one_by_one(module)
    if kind == "views":
        x, grad = x.detach().t().contiguous().t().requires_grad_(), grad[:1].expand_as(grad)
        module.weight1.data = module.weight1.data.t().contiguous().t()
        shifted = torch.cat([module.weight2.new_zeros(1), module.weight2.detach().flatten()])
        module.weight2.data = shifted[1:].view_as(module.weight2)
    with torch.autocast(place.type, torch.bfloat16, dtype is torch.float32):
        for _ in range(2):
            assert_close(*(step(m, RECIPES[recipe], x, grad, SPLITS) for m in (module, reference)))


def test_copies_of_strided_weights_live_until_the_product_is_launched(place, monkeypatch):
    module, copies, alive = experts(place, bias=False), [], []
    for weight in module.parameters():
        weight.data = weight.data.t().contiguous().t()
    packed, launch = grouped.packed, grouped.launch

    def copying(tensor):
        result = packed(tensor)
        if not result.is_meta:  # a first call on a GPU has a dry run, whose copies are gone by then
            copies.append(weakref.ref(result))
        return result

    def launching(*arguments):
        alive.append(sum(copy() is not None for copy in copies))
        return None if arguments[0].maps else launch(*arguments)

    monkeypatch.setattr(grouped.Grouped, "_rows", REAL_PRODUCT)
    monkeypatch.setattr(grouped, "packed", copying)
    monkeypatch.setattr(grouped, "launch", launching)
    module(data(module, SPLITS)[0], SPLITS)
    assert alive[-1] == len(copies) >= len(SPLITS)


@pytest.mark.parametrize("recipe", ["off", "current", "block"])
@pytest.mark.sampled
def test_a_nan_stays_with_its_expert(place, recipe):
    module = experts(place)
    x, grad = data(module, SPLITS)
    with torch.no_grad():
        x[5], grad[135] = torch.nan, torch.nan  # the first and the last row of expert 2
    y, x_grad, *rest = step(module, RECIPES[recipe], x, grad, SPLITS)
    assert y[5].isnan().all() and x_grad[135].isnan().all() and rest[4].isnan().all()
    others = y[:5], y[136:], x_grad[:5], x_grad[136:], *rest[:4], *rest[6:]
    assert all(t.isfinite().all() for t in others)


@pytest.mark.parametrize("recipe", ["off", "delayed", "block"])
@pytest.mark.slow
def test_compiled_equals_eager(place, recipe):
    module = experts(place)
    reference = copy.deepcopy(module)
    reference.compile(backend="inductor" if place.type == "cuda" else "aot_eager", fullgraph=True)
    torch.compiler.reset()
    for splits in (SPLITS, [7, 0, 20, 1], [9, 0, 300, 1]):
        arguments = RECIPES[recipe], *data(module, splits), splits
        found, expected = (
            step(m, *arguments, is_first_microbatch=True) for m in (reference, module)
        )
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("recipe", ["off", "delayed", "block"])
@pytest.mark.parametrize("kind", ["stored", "original input", "single", "single stored"])
@pytest.mark.sampled
@pytest.mark.slow
def test_other_ways_to_keep_weights_and_inputs(place, recipe, kind):
    with te.quantized_model_init("stored" in kind and recipe != "off", RECIPES[recipe]):
        options = {"save_original_input": kind == "original input"}
        module = experts(place, single_grouped_weight="single" in kind, **options)
    arguments = RECIPES[recipe], *data(module, SPLITS), SPLITS
    assert_close(step(module, *arguments), step(one_by_one(module), *arguments))


@pytest.mark.parametrize("recipe", ["off", "current"])
@pytest.mark.sampled
def test_counts_on_the_device(place, recipe):
    module = experts(place)
    module._checked = lambda splits, _: splits  # a CPU that stands for a GPU would read them
    x, grad = data(module, SPLITS)
    counts = torch.tensor([5, 0, 100, 1], device=place)
    y, x_grad, *rest = step(module, RECIPES[recipe], x, grad, counts)
    used = x.detach()[:106].requires_grad_(), grad[:106], counts.tolist()
    expected = step(module, RECIPES[recipe], *used)
    assert all(map(torch.equal, (y[:106], x_grad[:106], *rest), expected))
    assert not y[106:].any() and not x_grad[106:].any()
    for bad in ([5, 0, 132, 1], [6, -1, 131, 1]):
        found = step(module, RECIPES[recipe], x, grad, torch.tensor(bad, device=place))
        assert len(found) == 10 and all(t.isnan().all() for t in found)
    found = step(module, RECIPES[recipe], x, grad, torch.zeros_like(counts))
    assert not any(t.any() for t in found)


@pytest.mark.parametrize("kind", ["main_grad", "single main_grad", "late", "compiled"])
@pytest.mark.sampled
def test_bad_counts_show_in_every_route_of_weight_gradients(place, kind):
    options = {"single_grouped_weight": "single" in kind, "delay_wgrad_compute": kind == "late"}
    module = experts(place, bias=False, fuse_wgrad_accumulation="main" in kind, **options)
    module._checked = lambda splits, _: splits
    if kind == "compiled":
        module.compile(backend="aot_eager", fullgraph=True)
    for weight in module.parameters():
        weight.main_grad = torch.ones(weight.shape, device=place)
    x, grad = data(module, SPLITS)

    def sums(counts):
        found = step(module, None, x, grad, torch.tensor(counts, device=place))[2:]
        return torch.stack(found or [w.main_grad - 1 for w in module.parameters()])

    assert not sums([0, 0, 0, 0]).any()  # and what main_grad held stays
    assert sums(SPLITS).isfinite().all()
    assert sums([5, 0, 132, 1]).norm().isnan()


def block_of_experts(place, recipe, watch):
    """The output and all gradients. ``watch`` sees each GEMM's output, and may replace it."""
    torch.manual_seed(0)
    first, second = experts(place, 3, (48, 256)), experts(place, 3, (128, 48), bias=False)
    x, grad = torch.randn(2, 70, 48).to(place, torch.bfloat16)
    probs, mask = (
        torch.rand(70, 3).to(place),
        (torch.rand(70, 3) < torch.tensor([1, 0, 0.3])).to(place),
    )
    leaves = [x.requires_grad_(), probs.requires_grad_(), *first.parameters(), *second.parameters()]
    with te.autocast(recipe=RECIPES[recipe]):
        rows, row_map = te.moe_permute(x, mask)
        rows = watch(first(rows, mask.sum(0)))
        y = te.moe_unpermute(watch(second(te.ops.SwiGLU()(rows), mask.sum(0))), row_map, probs)
    return [y, *torch.autograd.grad(y, leaves, grad)]


@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
@pytest.mark.slow
def test_a_block_casts_its_gradients_as_it_computes_them(place, recipe, monkeypatch):
    expected = block_of_experts(place, recipe, torch.clone)
    monkeypatch.setattr(deferred._Promise, "keep", None)
    assert_close(block_of_experts(place, recipe, lambda rows: rows), expected, 1e-3)


@pytest.mark.slow
def test_whoever_reads_such_a_gradient_sees_its_values(place):
    def watched(rows):
        rows.register_hook(seen.append)
        rows.register_hook(lambda grad: 2 * grad if len(seen) % 2 else None)
        return rows

    seen = []
    expected = block_of_experts(place, "current", lambda rows: watched(rows.clone()))
    assert_close(block_of_experts(place, "current", watched), expected, 1e-3)
    assert all(map(torch.equal, seen[2:], seen[:2])) and seen[3].data_ptr()
    module, gate = experts(place, 1, (48, 256)), te.ops.SwiGLU()
    with te.autocast():
        rows = module(data(module, [9])[0], [9])
    grad, apart = torch.ones_like(rows[:, :128]), rows.detach().requires_grad_()
    alone, both = (
        [torch.autograd.grad(f(t), t, grad)[0] for t in (rows, apart)]
        for f in (gate, lambda t: gate(t) + t[:, 128:])
    )
    grad.zero_()
    assert torch.equal(*alone) and torch.equal(*both)


def test_such_a_gradient_refuses_a_change_to_what_it_comes_from(place):
    module, probs = experts(place, 1), torch.rand(9, 1, device=place, requires_grad=True)
    optimizer = torch.optim.SGD([probs])
    probs.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    rows, row_map = te.moe_permute(data(module, [9])[0], probs >= 0)
    with te.autocast():
        y = te.moe_unpermute(module(rows, [9]), row_map, probs)
    with pytest.raises(RuntimeError, match="modified in place"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("recipe", "name", "kind"),
    [
        ("current", "ScaledSwiGLU", "plain"),
        ("block", "ScaledSwiGLU", "compiled"),
        ("delayed", "ScaledSReLU", "plain"),
        ("delayed", "ScaledClampedQGeGLU", "fixed input"),
        ("current", "ScaledSwiGLU", "original input"),
    ],
)
@pytest.mark.sampled
def test_a_sequence_computes_its_activation_inside_the_cast(place, recipe, name, kind, monkeypatch):
    gate, width = getattr(te.ops, name)(), 144 if name == "ScaledSReLU" else 288
    linear = oracle.randomize(te.ops.GroupedLinear(4, 144, 48, device=place, dtype=torch.bfloat16))
    linear.save_original_input = kind == "original input"
    x, grad = (torch.randn(sum(SPLITS), n).to(place, torch.bfloat16) for n in (width, 48))
    shares, twin = torch.rand(len(x), device=place, requires_grad=True), copy.deepcopy(linear)
    inputs = [shares] if kind == "fixed input" else [shares, x.requires_grad_()]

    def results(forward, module):
        with te.autocast(recipe=RECIPES[recipe]):
            y = forward(x, shares, SPLITS)
        return [y, *torch.autograd.grad(y, [*inputs, *module.parameters()], grad)]

    expected = [results(lambda *given: twin(gate(*given[:2]), SPLITS), twin) for _ in range(2)]
    monkeypatch.setattr(te.ops.grouped, "gate_operator", None)
    block = te.ops.Sequential(gate, linear)
    if kind == "compiled":
        block.compile(backend="aot_eager", fullgraph=True)
    for wanted in expected:
        assert all(map(torch.equal, results(block, linear), wanted))
    if kind == "plain" and recipe == "current":
        first, second = x.detach().double().chunk(2, 1)
        rows = (torch.nn.functional.silu(first) * second * shares.detach()[:, None]).bfloat16()
        assert_close(wanted[:1], exact(linear, rows, grad, SPLITS, True)[:1])


@pytest.mark.hopper
@pytest.mark.parametrize("recipe", ["off", "delayed", "current", "block"])
@pytest.mark.parametrize("kind", ["list", "tensor", "single", "fsdp", "main_grad"])
def test_replays_follow_new_counts_weights_and_scales(recipe, kind, monkeypatch):
    options = {"single_grouped_weight": kind == "single", "fuse_wgrad_accumulation": "main" in kind}
    block = torch.nn.ModuleList(experts("cuda", 4, s, **options) for s in ((144, 256), (128, 144)))
    block[0]._is_fsdp_managed_module = block[1]._is_fsdp_managed_module = kind == "fsdp"

    def train(block):
        torch.manual_seed(0)
        for parameter in block.parameters():
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        for n in range(30):
            x, grad = (1 + n % 3) * torch.randn(2, 70, 144, device="cuda", dtype=torch.bfloat16)
            probs, ids = torch.rand(70, 4, device="cuda").topk(2)
            counts = ids.flatten().bincount(minlength=4)
            counts = counts if kind == "tensor" else counts.tolist()
            leaves = [x.requires_grad_(), probs.requires_grad_(), *block.parameters()]
            with te.autocast(enabled=recipe != "off", recipe=RECIPES[recipe]):
                rows, row_map = te.moe_permute(x, ids, map_type="index")
                rows = block[1](te.ops.SwiGLU()(block[0](rows, counts)), counts)
                y = te.moe_unpermute(rows, row_map, probs, map_type="index")
            y.backward(grad)
            found = y, *(t.grad for t in leaves), *(t.main_grad for t in leaves[2:])
            yield from (t.cpu() for t in found if t is not None)
            block.zero_grad()
            moved = leaves[2 + n % len(leaves[2:])]
            moved.data = moved.data.flip(-1) if n % 7 == 6 else moved.data.neg_()

    replay.forget()
    twin, run, lists = copy.deepcopy(block), replay.LaunchList.replay, set()
    monkeypatch.setattr(
        replay.LaunchList, "replay", lambda own, *rest: lists.add(id(own)) or run(own, *rest)
    )
    found = [*train(block)]
    assert len(lists) >= 4
    monkeypatch.setattr(operator, "replayed", replay.plainly)
    assert all(map(torch.equal, found, train(twin)))


@pytest.mark.hopper
@pytest.mark.parametrize("bad", [[5, 0, 132, 1], [6, -1, 131, 1]])
def test_bad_counts_on_the_gpu_raise_when_debugging(bad, monkeypatch):
    monkeypatch.setenv("NVTE_DEBUG", "1")
    module = experts("cuda")
    with pytest.raises(ValueError, match="m_splits"):
        module(data(module, SPLITS)[0], torch.tensor(bad, device="cuda"))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("recipe", "fault"), [*((name, False) for name in oracle.RECIPES), ("off", True)]
)
def test_an_untried_triton_is_checked_first(recipe, fault, monkeypatch, request):
    module, chosen = experts("cuda"), RECIPES[recipe]
    reference, arguments = one_by_one(module), (chosen, *data(module, SPLITS), SPLITS)
    monkeypatch.setattr(self_check, "TRIED_TRITONS", ())
    request.addfinalizer(self_check._outcome.cache_clear)
    if fault:
        monkeypatch.setattr(grouped.Grouped, "dgrad", lambda self, grad, w, out: out.zero_())
        del module._one_by_one
    state = torch.cuda.get_rng_state()
    with pytest.warns(UserWarning, match="steps aside") if fault else nullcontext():
        assert_close(step(module, *arguments), step(reference, *arguments))
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.hopper
@pytest.mark.parametrize("recipe", ["off", "delayed"])
def test_a_graph_replays_it(recipe):
    module, chosen = experts("cuda"), RECIPES[recipe]
    reference, (x, _) = copy.deepcopy(module), data(module, SPLITS)
    te.make_graphed_callables(reference, (x, SPLITS), enabled=chosen is not None, recipe=chosen)
    for _ in range(3):
        arguments = chosen, *data(module, SPLITS), SPLITS
        assert all(map(torch.equal, step(reference, *arguments), step(module, *arguments)))


@pytest.mark.hopper
@pytest.mark.parametrize("recipe", ["off", "current", "block"])
def test_many_tiles_equal_the_dense_path(recipe):
    splits = [3000, 0, 1, 900, 0, 4097, 128, 66]
    module = experts("cuda", len(splits), (2048, 1408))
    arguments = RECIPES[recipe], *data(module, splits), splits
    assert_close(step(module, *arguments), step(one_by_one(module), *arguments))
