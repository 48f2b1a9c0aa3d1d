"""FusedAdam, FusedSGD and the multi-tensor functions, against PyTorch in float64."""

import copy
import io
from functools import partial

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import Float8CurrentScaling
from lamina.pytorch import optimizers as fused
from lamina.pytorch.optimizers import FusedAdam, FusedSGD, states
from lamina.pytorch.optimizers.watches import GivenRate

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = [(3, 700), (0,), (5,), (), (4, 0)]
FORMS = {
    "plain": (FP32, {}, 2e-6),
    "L2": (FP32, {"adam_w_mode": False}, 2e-6),
    "master": (BF16, {"master_weights": True}, 2e-6),
    "remainders": (BF16, {"master_weights": True, "store_param_remainders": True}, 2e-6),
    "capturable": (BF16, {"master_weights": True, "capturable": True}, 2e-6),
    "bf16 moments": (FP32, {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}, 3e-4),
    "fp16": (
        FP16,
        {"master_weights": True, "master_weight_dtype": FP16, "exp_avg_dtype": FP16},
        6e-3,  # three roundings of weights up to 4
    ),
    "fp8": (FP32, {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": FP16}, 3e-3),
}


def parameters(device, dtype=FP32):
    found = [torch.randn(shape).to(device, dtype) for shape in SHAPES]
    found += [torch.randn(2100).to(device, dtype)[1:], torch.randn(4, 6).to(device, dtype).t()]
    return [p.requires_grad_() for p in found]


def give_gradients(seed, *lists):
    generator = torch.Generator().manual_seed(seed)
    for alike in zip(*lists, strict=True):
        grad = torch.randn(alike[0].shape, generator=generator).to(alike[0].dtype)
        for p in alike:
            p.grad = grad.to(p.device, p.dtype, copy=True)


def wide(tensors):
    return [t.detach().cpu().double().requires_grad_() for t in tensors]


def precise(optimizer, p):
    if not optimizer.master_weights:
        return p.detach()
    master = optimizer.get_unscaled_state(p, "master_param")
    return states.join(p.detach(), master) if master.dtype == torch.int16 else master


def follows_float64(form, device):
    dtype, options, tolerance = FORMS[form]
    ours = parameters(device, dtype)
    theirs, common = wide(ours), {"lr": 1e-2, "betas": (0.8, 0.999), "weight_decay": 0.1}
    optimizer = FusedAdam(ours, **common, **options)
    oracle = (torch.optim.Adam if form == "L2" else torch.optim.AdamW)(theirs, **common)
    for seed in range(3):
        give_gradients(seed, ours, theirs)
        optimizer.step()
        oracle.step()
    assert optimizer.param_groups[0]["step"] == 3
    for p, expected in zip(ours, theirs, strict=True):
        values = precise(optimizer, p).cpu().double()
        torch.testing.assert_close(values, expected.detach(), atol=tolerance, rtol=0)
        spacing = torch.finfo(dtype).eps
        torch.testing.assert_close(p.detach().cpu().double(), values, atol=1e-7, rtol=spacing)


@pytest.mark.parametrize("form", FORMS)
def test_adams_reference_follows_float64(form):
    follows_float64(form, "cpu")


@pytest.mark.sampled
@pytest.mark.parametrize("form", FORMS)
def test_adams_kernel_follows_float64(form, kernel_device):
    follows_float64(form, kernel_device)


@pytest.mark.parametrize("form", FORMS)
def test_a_resumed_run_has_the_same_bits(form, device):
    dtype, options, _ = FORMS[form]
    first = parameters(device, dtype)[:4]
    optimizer = FusedAdam(first, **options)
    for seed in range(2):
        give_gradients(seed, first)
        optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    second, twin = [p.detach().clone().requires_grad_() for p in first], copy.deepcopy(optimizer)
    resumed = FusedAdam(second, lr=1.0, **options)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    give_gradients(2, first, second, twin.param_groups[0]["params"])
    for each in (optimizer, resumed, twin):
        each.step()
        found, expected = each.state_dict()["state"], optimizer.state_dict()["state"]
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        torch.testing.assert_close(each.param_groups[0]["params"], first, atol=0, rtol=0)


def test_adam_resumes_from_pytorchs_adamw_and_a_bad_file_changes_nothing():
    theirs = parameters("cpu")
    oracle = torch.optim.AdamW(theirs, lr=0.1)
    give_gradients(0, theirs)
    oracle.step()
    ours = [p.detach().clone().requires_grad_() for p in theirs]
    optimizer = FusedAdam(ours)
    optimizer.load_state_dict(oracle.state_dict())
    bad = copy.deepcopy(oracle.state_dict())
    bad["state"][0]["exp_avg"] += 1
    bad["state"][2]["exp_avg"] = torch.zeros(6)
    with pytest.raises(ValueError, match=r"exp_avg is \[6\]"):
        optimizer.load_state_dict(bad)
    give_gradients(1, ours, theirs)
    optimizer.step()
    oracle.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("option", ["amsgrad", "maximize"])
def test_a_loaded_option_that_is_not_built_is_named(option):
    optimizer = FusedAdam(tensors := parameters("cpu"))
    optimizer.load_state_dict(torch.optim.AdamW(tensors, **{option: True}).state_dict())
    with pytest.raises(NotImplementedError, match=option):
        optimizer.step()


@pytest.mark.parametrize("form", ["fp16", "fp8"])
def test_states_start_afresh_after_an_overflow(form):
    dtype, options, _ = FORMS[form]
    p, q = (torch.ones(4, dtype=dtype, requires_grad=True) for _ in range(2))
    optimizer, fresh = FusedAdam([p], **options), FusedAdam([q], **options)
    p.grad = torch.full_like(p, torch.inf)
    optimizer.step()
    p.detach().fill_(1)
    for each, parameter in (optimizer, p), (fresh, q):
        each.initialize_state(parameter)
        each.param_groups[0]["step"] = 0
        parameter.grad = torch.ones_like(parameter)
        each.step()
    assert torch.equal(p, q) and (p < 1).all()


def test_initialized_states_have_a_step_for_a_checkpoint_to_fill():
    optimizer = FusedAdam(tensors := parameters("cpu"))
    optimizer.initialize_state(tensors[0])
    assert optimizer.state_dict()["param_groups"][0]["step"] == 0


def test_remainders_are_exact_and_keep_nan(kernel_device):
    bits = torch.randint(-(2**31), 2**31, (4096,)).int()
    bits[:3] = torch.tensor([0x3F808000, 0x3F807FFF, 0x8000])
    values = bits.view(FP32).nan_to_num()
    assert torch.equal(states.join(*states.split(values)), values)
    p = torch.ones(3, dtype=BF16, device=kernel_device, requires_grad=True)
    p.grad = torch.tensor([1, float("nan"), float("inf")]).to(p)
    FusedAdam([p], **FORMS["remainders"][1]).step()
    assert p.isnan().tolist() == [False, True, True]


def test_remainders_that_a_checkpoint_widened_leave_the_weight_alone():
    p = torch.ones(2, dtype=BF16, requires_grad=True)
    optimizer = FusedAdam([p], **FORMS["remainders"][1])
    optimizer.set_scaled_state(p, "master_param", torch.tensor([-32768.0, 5.0]))
    with pytest.raises(ValueError, match="remainders"):
        optimizer.set_scaled_state(p, "master_param", torch.tensor([0.5, 1.0]))
    assert optimizer.state[p]["master_param"].tolist() == [-32768, 5] and p.tolist() == [1, 1]


def test_fp8_moments_are_float8_tensors():
    (p, *_) = tensors = parameters("cpu")
    give_gradients(0, tensors)
    (optimizer := FusedAdam(tensors, exp_avg_dtype=torch.uint8)).step()
    moment = optimizer.state[p]["exp_avg"]
    assert isinstance(moment, te.Float8Tensor)
    assert torch.equal(moment.dequantize(), optimizer.get_unscaled_state(p, "exp_avg"))
    torch.testing.assert_close(moment._scale_inv[0], p.grad.abs().max() / 4480)
    for seed in range(1, 20):  # Megatron-Core resumes by such a copy
        give_gradients(seed, tensors)
        optimizer.step()
        values = moment.dequantize()
        moment.zero_().copy_(values)
        assert torch.equal(optimizer.get_unscaled_state(p, "exp_avg"), values)


def test_decoupled_gradients():
    ours = parameters("cpu", BF16)
    theirs = wide(ours)
    give_gradients(0, theirs)
    for p, other in zip(ours, theirs, strict=True):
        p.decoupled_grad = other.grad.float()
    optimizer = FusedAdam(ours, master_weights=True, use_decoupled_grad=True)
    optimizer.step()
    torch.optim.AdamW(theirs, weight_decay=0).step()
    torch.testing.assert_close([precise(optimizer, p) for p in ours], [p.float() for p in theirs])
    optimizer.zero_grad()
    assert all(p.decoupled_grad is None for p in ours)


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("capturable", [False, True])
def test_a_grad_scaler_skips_an_overflow(capturable, unscales, device):
    p, q = (torch.ones(9, device=device, requires_grad=True) for _ in range(2))
    optimizer = FusedAdam([p], 0.1, eps=1, capturable=capturable)
    scaler = torch.amp.GradScaler(device.type)
    oracle = torch.optim.Adam([q], 0.1, eps=1)
    for factor in (float("inf"), 1.0, float("nan"), 2.0):
        optimizer.zero_grad()
        scaler.scale((p * factor).sum()).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    for factor in (1.0, 2.0):
        q.grad = torch.full_like(q, factor)
        oracle.step()
    torch.testing.assert_close(p, q)
    assert optimizer.param_groups[0]["step"] == 2


@pytest.mark.gpu
def test_a_graph_holds_a_capturable_step():
    ours = parameters("cuda", BF16)
    theirs, options = [p.detach().clone().requires_grad_() for p in ours], FORMS["capturable"][1]
    optimizer, eager = FusedAdam(ours, **options), FusedAdam(theirs, **options)
    give_gradients(0, ours, theirs)
    optimizer.step()
    eager.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for lr in (0.1, 0.2):
        optimizer.param_groups[0]["lr"].fill_(lr)
        eager.param_groups[0]["lr"] = lr
        graph.replay()
        eager.step()
    torch.testing.assert_close(ours, theirs)
    assert optimizer.param_groups[0]["step"] == 3


@pytest.mark.parametrize("kind", ["master", "adam", "sgd"])
def test_small_updates_add_up_in_a_quantized_weight(kind, device):
    with te.quantized_model_init():
        layer = te.Linear(32, 16, bias=False, device=device)
    weight, start = layer.weight, layer.weight.dequantize().detach()
    make = {"master": lambda *a: FusedAdam(*a, master_weights=True), "adam": FusedAdam}
    optimizer = make.get(kind, FusedSGD)([weight], 2e-4)
    for _ in range(40):
        weight.grad = torch.ones_like(start)
        optimizer.step()
    assert isinstance(weight, te.QuantizedTensor)
    assert (weight.dequantize() - start).mean().item() == pytest.approx(-8e-3, rel=0.03)


def test_cached_fp8_weights_see_the_step(device):
    layer, x = te.Linear(16, 16, device=device), torch.randn(16, 16, device=device)
    optimizer = FusedAdam(layer.parameters(), 0.1)
    with te.autocast(recipe=Float8CurrentScaling()):
        layer(x, is_first_microbatch=True).sum().backward()
        optimizer.step()
        assert torch.equal(layer(x, is_first_microbatch=False), layer(x))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"amsgrad": True}, RuntimeError, "amsgrad"),
        ({"lr": -1}, ValueError, "lr"),
        ({"betas": (0.9, 1)}, ValueError, "betas"),
        ({"exp_avg_dtype": torch.int8}, RuntimeError, "exp_avg_dtype"),
        ({"capturable": True, "exp_avg_sq_dtype": BF16}, RuntimeError, "capturable"),
        ({"capturable": True, "store_param_remainders": True}, RuntimeError, "remainders"),
    ],
)
def test_bad_options_are_named(options, error, text):
    with pytest.raises(error, match=text):
        FusedAdam(parameters("cpu"), **options)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options", [{"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}, {}]
)
def test_sgd_follows_float64(options, kernel_device):
    ours = parameters(kernel_device)
    theirs, options = wide(ours), {"lr": 0.1, "weight_decay": 0.1, **options}
    optimizer, oracle = FusedSGD(ours, **options), torch.optim.SGD(theirs, **options)
    for seed in range(2):
        give_gradients(seed, ours, theirs)
        optimizer.step()
        oracle.step()
    torch.testing.assert_close(wide(ours), theirs, atol=1e-6, rtol=0)


def test_sgd_keeps_a_late_decay_out_of_the_momentum(kernel_device):
    p = torch.ones(3, device=kernel_device, requires_grad=True)
    p.grad = torch.full_like(p, 2)
    optimizer = FusedSGD([p], 0.25, 0.5, weight_decay=1, wd_after_momentum=True)
    optimizer.step()
    assert (p.tolist(), optimizer.state[p]["momentum_buffer"].tolist()) == ([0.25] * 3, [2] * 3)


def test_a_scale_of_one_still_copies_and_checks(kernel_device):
    x, flag = torch.randn(9000, device=kernel_device), torch.zeros(1).int().to(kernel_device)
    x[5], other = torch.inf, torch.zeros_like(x)
    for target in (other, x):
        fused.multi_tensor_scale(0, flag.zero_(), [[x], [target]], 1.0)
        assert flag.item() == 1 and torch.equal(x, other)


def test_scales_and_norms_of_lists(kernel_device):
    apply, flag = fused.multi_tensor_applier, torch.zeros(1, dtype=torch.int32).to(kernel_device)
    xs = [p.detach() for p in parameters(kernel_device)]
    xs.insert(1, torch.randn(17000).to(kernel_device, BF16))
    norms = torch.stack([x.double().norm() for x in xs]).float()
    half = torch.tensor([0.5], device=kernel_device)
    total, each = apply(fused.multi_tensor_unscale_l2norm, flag, [xs], half, True)
    torch.testing.assert_close((total, each), (norms.norm()[None] / 2, norms / 2))
    total, each = apply(fused.multi_tensor_l2norm, flag, [xs], False)
    torch.testing.assert_close((total, each), (norms.norm()[None], norms[:0]))
    assert apply(fused.multi_tensor_l2norm, flag, [[]], False)[0].tolist() == [0]
    ys = [torch.empty_like(x, dtype=FP32) for x in xs]
    apply(fused.multi_tensor_scale, flag, [xs, ys], 4)
    apply(fused.multi_tensor_scale_tensor, flag, [ys, ys], half)
    torch.testing.assert_close(ys, [2 * x.float() for x in xs], atol=0, rtol=0)
    assert not flag
    for bad in ("inf", "nan"):
        xs[1][5] = float(bad)
        apply(fused.multi_tensor_scale, flag.zero_(), [xs[1:2], ys[1:2]], 1)
        assert flag
        assert not apply(fused.multi_tensor_l2norm, flag.zero_(), [xs[1:2]])[0].isfinite()
        assert flag
    for x in (steps := torch.arange(8.0).to(kernel_device))[:4], steps[::2]:
        torch.testing.assert_close(apply(fused.multi_tensor_l2norm, flag, [[x]])[0][0], x.norm())
    with pytest.raises(ValueError, match="2100 elements"):
        apply(fused.multi_tensor_scale, flag, [xs[:1], ys[1:2]], 1)


def test_multi_tensor_adam():
    ours = parameters("cpu")
    theirs, flag = wide(ours), torch.ones(1, dtype=torch.int32)
    give_gradients(0, ours, theirs)
    lists = [[p.grad for p in ours], ours, *([torch.zeros_like(p) for p in ours] for _ in range(2))]
    for skip in (1, 0):
        fused.multi_tensor_adam(0, flag.fill_(skip), lists, 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.01)
    torch.optim.AdamW(theirs, 0.1).step()
    torch.testing.assert_close(wide(ours), theirs, atol=1e-6, rtol=0)


def change_weights(kind, module):
    with torch.no_grad():
        if kind == "pruned":
            module.weight.mul_(torch.arange(16, device=module.weight.device) % 2)
        elif kind == "loaded":
            module.load_state_dict({"weight": torch.randn(8, 16).to(BF16)})
        else:
            module.weight.data = torch.randn_like(module.weight)


def trained(device, quantized=False, **options):
    with te.quantized_model_init(quantized):
        module = te.Linear(16, 8, bias=False, params_dtype=BF16, device=device)
    optimizer = FusedAdam(module.parameters(), 1e-3, (0.0, 0.0), master_weights=True, **options)
    for seed in range(2):
        give_gradients(seed, [module.weight])
        optimizer.step()
    return module, optimizer


@pytest.mark.parametrize("kind", ["pruned", "loaded", "assigned"])
@pytest.mark.parametrize("options", [{}, {"store_param_remainders": True}])
def test_master_weights_follow_a_write_between_steps(kernel_device, kind, options):
    module, optimizer = trained(kernel_device, **options)
    change_weights(kind, module)
    expected = module.weight.detach().double() - 1e-3 * module.weight.grad.sign().double()
    optimizer.step()  # without moments, a step is the gradient's sign
    found = precise(optimizer, module.weight).double()
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("kind", ["pruned", "loaded"])
def test_master_weights_follow_a_quantized_weight(device, kind):
    module, optimizer = trained(device, quantized=True)
    change_weights(kind, module)
    expected = module.weight.detach().double() - 1e-3 * module.weight.grad.sign().double()
    optimizer.step()
    found = precise(optimizer, module.weight).double()
    torch.testing.assert_close(found, expected, rtol=2**-3, atol=2e-4)


@pytest.mark.parametrize("quantized", [False, True])
def test_weights_that_are_swapped_out_and_back_keep_their_masters(device, quantized):
    module, optimizer = trained(device, quantized)
    twin, other = copy.deepcopy((module, optimizer))
    kept = copy.deepcopy(module.state_dict())
    change_weights("loaded", module)
    module.load_state_dict(kept)
    give_gradients(2, [module.weight], [twin.weight])
    optimizer.step()
    other.step()
    assert torch.equal(precise(optimizer, module.weight), precise(other, twin.weight))


def test_a_weight_zeroed_behind_its_remainders_stays_finite(kernel_device):
    module, optimizer = trained(kernel_device, store_param_remainders=True)
    module.weight.data.mul_(0)  # zeros of both signs
    optimizer.step()
    expected = -1e-3 * module.weight.grad.sign().float()
    torch.testing.assert_close(precise(optimizer, module.weight), expected, rtol=1e-4, atol=0)


def test_a_remainder_is_never_negative_beside_a_zero():
    """So the step drops none that it stored itself."""
    upper = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])[:, None] << 16
    masters = (upper + torch.arange(2**16)).int().view(FP32)
    rounded, remainder = states.split(masters)
    assert not ((rounded == 0) & (remainder < 0)).any()
    found = states.join(rounded, remainder)
    torch.testing.assert_close(found, masters, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", ["announced", "remainders", "quantized"])
def test_a_write_through_data_reaches_the_step(device, way):
    module, optimizer = trained(
        device, way == "quantized", store_param_remainders=way == "remainders"
    )
    module.weight.data.mul_(torch.arange(16, device=device) % 2)
    if way == "announced":
        torch.autograd.graph.increment_version(module.weight)
    optimizer.step()
    found, grad = precise(optimizer, module.weight), module.weight.grad
    torch.testing.assert_close(found[:, ::2], -1e-3 * grad[:, ::2].sign().float())


def test_a_loaded_master_counts_and_a_first_one_follows(device):
    module, optimizer = trained(device)
    weight, master = module.weight, torch.full((8, 16), 1.001, device=device)
    optimizer.set_scaled_state(weight, "master_param", master)
    change_weights("loaded", module)
    optimizer.step()
    torch.testing.assert_close(precise(optimizer, weight), master - 1e-3 * weight.grad.sign())
    optimizer.initialize_state(weight)
    change_weights("loaded", module)
    expected = weight.detach().float() - 1e-3 * weight.grad.sign().float()
    optimizer.step()
    torch.testing.assert_close(precise(optimizer, weight), expected)


def two_groups(device, lr):
    """Without moments and with a gradient of -1, each weight is the sum of its rates."""
    weights = [torch.zeros(3, device=device, requires_grad=True) for _ in range(2)]
    for weight in weights:
        weight.grad = -torch.ones_like(weight)
    optimizer = FusedAdam([{"params": [w]} for w in weights], lr, (0.0, 0.0), capturable=True)
    optimizer.step()
    return optimizer, lambda: [w[0].item() for w in weights]


@pytest.mark.parametrize("on_host", [False, True])
def test_a_capturable_step_follows_a_tensor_lr(device, on_host):
    lr = torch.tensor(1.0, device="cpu" if on_host else device)
    optimizer, sums = two_groups(device, lr)
    lr.fill_(2)
    optimizer.step()
    assert sums() == pytest.approx([3, 3])
    optimizer.param_groups[1]["lr"].fill_(4)  # as a scheduler does
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    assert sums() == pytest.approx([5, 7])
    optimizer.param_groups[0]["lr"] = 16.0
    lr.fill_(8)
    optimizer.step()
    assert sums() == pytest.approx([21, 15])


@pytest.mark.gpu
def test_a_graph_follows_a_tensor_lr():
    lr = torch.tensor(1.0, device="cuda")
    optimizer, sums = two_groups("cuda", lr)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    lr.fill_(2)
    graph.replay()
    optimizer.param_groups[1]["lr"].fill_(4)
    graph.replay()
    assert sums() == pytest.approx([5, 7])


def test_what_a_graph_would_replay_follows_a_tensor_lr():
    lr, rate = torch.tensor(1.0, dtype=torch.float64), torch.tensor(4.0)
    replay = partial(GivenRate(lr).update, rate, capturing=True)
    replay()
    assert rate == 4
    lr.fill_(2)
    replay()
    assert rate == 2
    rate.fill_(8)
    replay()
    assert rate == 8


@pytest.mark.parametrize("has_master", [False, True])
def test_multi_tensor_adam_adds_up_small_updates_to_a_quantized_weight(has_master):
    with te.quantized_model_init():
        weight = te.Linear(16, 8, device="cpu").weight
    start, flag = weight.dequantize().detach(), torch.zeros(1, dtype=torch.int32)
    masters = [[start.clone()]] if has_master else []
    lists = [[torch.ones(8, 16)], [weight], [torch.zeros(8, 16)], [torch.zeros(8, 16)], *masters]
    for step in range(1, 21):
        fused.multi_tensor_adam(0, flag, lists, 1e-5, 0.9, 0.999, 1e-8, step, 1, 1, 0.0)
    found = masters[0][0] if has_master else weight.detach() + 0
    torch.testing.assert_close(found.double(), start.double() - 2e-4, rtol=0, atol=1e-6)
