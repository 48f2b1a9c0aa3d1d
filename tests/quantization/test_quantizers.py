"""The public quantizers, and the fields of their tensors."""

import copy
import pickle

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import MXFP8BlockScaling
from lamina.pytorch.tensor import utils
from tests.support import microscaled as oracle
from tests.support.measure import error, qdq

pytestmark = pytest.mark.versions

E4, E5 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
BOTH = {"rowwise": True, "columnwise": True}
RHT = {"with_rht": True, "with_post_rht_amax": True}
QUANTIZERS = {
    "current": (lambda: te.Float8CurrentScalingQuantizer(E4, "cpu"), te.Float8Tensor),
    "tiles": (lambda: te.Float8BlockQuantizer(E4, **BOTH), te.Float8BlockwiseQTensor),
    "rows": (
        lambda: te.Float8BlockQuantizer(E4, **BOTH, block_scaling_dim=1),
        te.Float8BlockwiseQTensor,
    ),
    "mxfp8": (lambda: te.MXFP8Quantizer(E4), te.MXFP8Tensor),
    "nvfp4": (lambda: te.NVFP4Quantizer(**RHT), te.NVFP4Tensor),
    "nvfp4-2d": (lambda: te.NVFP4Quantizer(with_2d_quantization=True), te.NVFP4Tensor),
}


def as_e4m3(data):
    return data.view(torch.float8_e4m3fn).double().cpu()


@pytest.mark.parametrize("shape", [(2, 32, 256), (7, 50), (300,), (), (0, 32)], ids=str)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_any_shape_and_a_straight_gradient(name, shape):
    (make, kind), x = QUANTIZERS[name], torch.randn(shape, requires_grad=True)
    q, grad = make()(x), torch.randn(shape)
    assert type(q) is type(q.data) is kind and (q.shape, q.dtype) == (x.shape, x.dtype)
    assert q._rowwise_data.is_contiguous() and q._rowwise_data.dtype == torch.uint8
    assert not x.numel() or error(q.dequantize(), x) < (0.13 if "fp4" in name else 0.04)
    (q.dequantize() * grad).sum().backward()
    assert torch.equal(x.grad, grad)
    empty = make().make_empty(shape, device="cpu")
    assert not empty.dequantize().any() and make().quantize(x, out=empty) is empty
    for other in (empty, copy.deepcopy(empty), pickle.loads(pickle.dumps(empty)), empty.clone()):
        assert torch.equal(other.dequantize(), q.dequantize()) and type(other) is kind


@pytest.mark.parametrize("scale", [1.0, 37.5])
def test_a_given_scale(device, scale):
    x, amax = torch.randn(3, 16, 48, device=device) * 9, torch.zeros(1, device=device)
    quantizer = te.Float8Quantizer(torch.tensor(scale, device=device), amax, E4)
    q = quantizer(x)
    assert torch.equal(as_e4m3(q._data), oracle.nearest((x * scale).cpu().double(), oracle.E4M3))
    assert q._scale_inv == torch.tensor(scale).reciprocal().item() and q._fp8_dtype is E4
    assert torch.equal(q._transpose, q._data.movedim(2, 0)) and not q._transpose_invalid
    assert amax == x.abs().max()
    q.quantize_(2 * x)
    assert amax == 2 * x.abs().max() and q._get_quantizer().scale is quantizer.scale
    quantizer.calibrate(-4 * x)
    assert amax == 4 * x.abs().max()


def test_floors_and_powers_of_two(device):
    x = torch.full((16, 16), 1e-3, device=device)
    floored = te.Float8CurrentScalingQuantizer(E5, device, amax_epsilon=7.0)(x)
    assert floored._scale_inv == 2.0**-13
    assert te.Float8CurrentScalingQuantizer(E4, force_pow_2_scales=True)(x)._scale_inv == 2.0**-18
    blocks = te.Float8BlockQuantizer(E4, **BOTH, amax_epsilon=7.0)(x)
    assert blocks._rowwise_scale_inv.tolist() == [[2.0**-6, 0, 0, 0]]


def test_a_callers_buffer_holds_mxfp8s_columnwise_data():
    x, recipe = torch.randn(3, 64, 160) * torch.logspace(-3, 3, 160), MXFP8BlockScaling()
    q, buffer = te.MXFP8Quantizer(E4)(x[0]), torch.zeros(64, 160, dtype=torch.uint8)
    q._columnwise_data = buffer
    for values, write in (
        (x[1], q.quantize_),
        (x[2], lambda master: utils.quantize_master_weights([q], [master], [0], None)),
    ):
        write(values)
        utils.post_all_gather_processing(q)
        down = (q._columnwise_scale_inv[:2, :160].double() - 127).exp2().repeat_interleave(32, 0)
        assert torch.equal(as_e4m3(buffer) * down, oracle.mxfp8(values.t()).t())
    with pytest.raises(ValueError, match="must have a pair"):
        utils.quantize_master_weights([q], [x[0]], [0], None, [buffer])
    layer, grad = te.Linear(160, 64, bias=False, device="cpu"), torch.randn(32, 64)
    layer.weight, inputs = torch.nn.Parameter(q), torch.randn(32, 160, requires_grad=True)
    with te.autocast(recipe=recipe):
        layer(inputs).backward(grad)
    assert error(inputs.grad, oracle.mxfp8(grad) @ oracle.mxfp8(x[2].t()).t()) < 1e-6


def test_mxfp8_fields():
    x = torch.randn(64, 160) * torch.logspace(-3, 3, 160)
    q = te.MXFP8Quantizer(E4)(x)
    assert q._rowwise_scale_inv.shape == (128, 8) and q._columnwise_scale_inv.shape == (4, 256)
    across = (q._rowwise_scale_inv[:64, :5].double() - 127).exp2().repeat_interleave(32, 1)
    down = (q._columnwise_scale_inv[:2, :160].double() - 127).exp2().repeat_interleave(32, 0)
    assert torch.equal(as_e4m3(q._rowwise_data) * across, oracle.mxfp8(x))
    assert torch.equal(as_e4m3(q._columnwise_data) * down, oracle.mxfp8(x.t()).t())
    q.update_usage(rowwise_usage=False)
    assert q._rowwise_data is None and torch.equal(q.dequantize().double(), oracle.mxfp8(x.t()).t())
    with pytest.raises(RuntimeError, match="lacks that form"):
        q.update_usage(rowwise_usage=True)


def test_nvfp4_fields():
    x = torch.randn(48, 160)
    q, flipped = te.NVFP4Quantizer(**RHT)(x), oracle.rotated(x.t())
    for side, values in (("rowwise", x), ("columnwise", flipped)):
        data, scales = getattr(q, f"_{side}_data"), getattr(q, f"_{side}_scale_inv")
        codes, (rows, columns) = torch.stack([data & 15, data >> 4], 2).long(), values.shape
        assert scales.shape == {"rowwise": (128, 12), "columnwise": (256, 4)}[side]
        decoded = (oracle.E2M1[codes & 7] * (1 - 2 * (codes >> 3))).flatten(1)
        decoded *= as_e4m3(scales)[:rows, : columns // 16].repeat_interleave(16, 1)
        assert error(decoded * getattr(q, f"_amax_{side}") / 2688, oracle.nvfp4(values)) < 1e-6
    q.update_usage(rowwise_usage=False)
    unrotated = oracle.nvfp4(flipped).unflatten(1, (-1, 16)) @ oracle.HADAMARD.T
    assert error(q.dequantize(), unrotated.flatten(1).t()) < 1e-6


@pytest.mark.parametrize("name", [*QUANTIZERS, "nvfp4 by row"])
def test_a_copy_of_each_field_copies_the_tensor(name):
    """As Megatron-Core's ranks pass on what they load under ``stream_ckpt_dequant``."""
    make = QUANTIZERS[name][0]() if name in QUANTIZERS else te.NVFP4Quantizer(row_scaled_nvfp4=True)
    target, source = make(torch.randn(32, 48)), make(5 * torch.randn(32, 48))
    for field in ("_{}_data", "_{}_scale_inv", "_amax_{}"):
        for side in map(field.format, ("rowwise", "columnwise")):
            if hasattr(source, side):
                getattr(target, side).copy_(getattr(source, side))
    assert torch.equal(target.dequantize(), source.dequantize())
    for tensor in (target, source):
        tensor.update_usage(rowwise_usage=False)
    assert torch.equal(target.dequantize(), source.dequantize())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_an_nvfp4_amax_scales_every_row(mode):
    with mode():
        q = te.NVFP4Quantizer()(x := torch.randn(40, 48))
        q._amax_rowwise.view(()).mul_(2)
    assert error(q.dequantize(), 2 * oracle.nvfp4(x)) < 1e-6
    saved = pickle.loads(pickle.dumps(q._amax_rowwise))
    assert type(saved) is torch.Tensor and saved == 2 * x.abs().max()


@pytest.mark.parametrize("name", QUANTIZERS)
def test_views_and_assignments_share_bytes(name):
    make, kind = QUANTIZERS[name]
    x = torch.randn(32, 128)
    q = make()(x)
    views = [q.view(2, 16, 128), q.reshape(1, -1, 128), *[q.view(-1)] * (name == "current")]
    other = make().make_empty(x.shape, device="cpu")
    other.data = q
    views[-1].quantize_(x.flip(0).view(views[-1].shape))
    for view in (*views, other):
        assert type(view) is kind and view._rowwise_data.data_ptr() == q._rowwise_data.data_ptr()
        assert torch.equal(view.dequantize().view(32, 128), make()(x.flip(0)).dequantize())


def test_a_float8_tensor_shares_what_it_is_given():
    data, inverse = torch.zeros(3, 5, dtype=torch.uint8), torch.ones(1)
    q = te.Float8Tensor((3, 5), torch.float32, data=data, fp8_scale_inv=inverse, fp8_dtype=E4)
    q.quantize_(x := torch.randn(3, 5))
    assert error(as_e4m3(data) * inverse, qdq(x)) < 1e-6
    q._scale_inv, q._transpose = inverse * 2, None
    assert error(q.dequantize(), 2 * qdq(x)) < 1e-6 and q._transpose_invalid


def test_updates_in_a_callers_buffer_add_up_until_the_bytes_are_gathered():
    with te.quantized_model_init():
        weight = te.Linear(32, 16, device="cpu").weight
    utils.replace_raw_data(weight, buffer := torch.empty(512, dtype=torch.uint8))
    first = weight.detach().dequantize()
    weight.data.add_(1e-5)
    assert torch.equal(weight.detach().clone().double().float(), first + 1e-5)
    buffer.zero_()
    utils.post_all_gather_processing(weight)
    assert not weight.any()


def test_the_rest_of_a_buffer_may_be_gathered_before_backward():
    with te.quantized_model_init():
        layer = te.Linear(32, 16, device="cpu")
    own, rest = torch.empty(1024, dtype=torch.uint8).chunk(2)
    utils.replace_raw_data(layer.weight, own)
    with te.autocast():
        y = layer(x := torch.randn(4, 32, requires_grad=True))
    rest.zero_()
    y.sum().backward()
    assert error(x.grad, layer.weight.dequantize().sum(0).expand(4, 32)) < 1e-6


def test_backward_refuses_a_buffer_that_the_weight_has_left():
    with te.quantized_model_init():
        layer = te.Linear(32, 16, device="cpu")
    first, second = torch.stack([layer.weight._data] * 2)
    layer.weight._data = first
    with te.autocast():
        y = layer(torch.randn(4, 32, requires_grad=True))
    layer.weight._data = first
    y.sum().backward(retain_graph=True)
    layer.weight._data = second
    assert layer.weight._data._base is None
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


def test_quantize_keeps_no_master_copy():
    with te.quantized_model_init():
        weight = te.Linear(32, 16, params_dtype=torch.bfloat16, device="cpu").weight
    weight.data.add_(1)
    weight.quantize_(x := torch.randn(16, 32))
    assert weight._master is None
    assert error(weight.dequantize(dtype=torch.float32), qdq(x.bfloat16())) < 1e-6


@pytest.mark.parametrize("name", ["current", "tiles", "rows", "nvfp4-2d"])
def test_a_callers_buffer_becomes_the_storage(name):
    quantizer = QUANTIZERS[name][0]()
    q, other = quantizer(x := torch.randn(24, 40)), quantizer(-x)
    before, buffer = q.dequantize(), torch.empty(q._rowwise_data.numel(), dtype=torch.uint8)
    utils.replace_raw_data(q.data, buffer)
    assert torch.equal(q.dequantize(), before)
    buffer.copy_(other._rowwise_data.flatten())
    utils.post_all_gather_processing([q, x])
    assert torch.equal(q.dequantize(), -before)
    q.update_usage(rowwise_usage=False)
    assert error(q.dequantize(), -before) < 0.04
    with pytest.raises(NotImplementedError, match="quantize_master_weights"):
        q.view(-1)[3:].zero_()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["current", "nvfp4"])
def test_inside_compiled_code(name):
    torch.compiler.reset()
    quantizer, results = QUANTIZERS[name][0](), []

    def function(x):
        return quantizer(x.sin()).dequantize().square().sum()

    for call in (function, torch.compile(function, backend="aot_eager")):
        x = torch.linspace(-3, 3, 2 * 24 * 40).view(2, 24, 40).requires_grad_()
        results.append((y := call(x), *torch.autograd.grad(y, x)))
    torch.testing.assert_close(*results)


def test_bad_input():
    x = torch.randn(32, 32)
    mx, q = te.MXFP8Quantizer(E4), te.NVFP4Quantizer()(x)
    for kind, match, call in [
        (ValueError, "fp8_dtype", lambda: te.MXFP8Quantizer(te.DType.kFloat32)),
        (TypeError, "scale is", lambda: te.Float8Quantizer(2.0, torch.zeros(1), E4)),
        (TypeError, "floating-point", lambda: mx(x.int())),
        (TypeError, "this quantizer's format", lambda: mx.update_quantized(x, q)),
        (ValueError, r"is \[32\]", lambda: q.quantize_(x[0])),
        (ValueError, "both off", lambda: te.NVFP4Quantizer(rowwise=False, columnwise=False)(x)),
        (NotImplementedError, "with_post_rht_amax", lambda: te.NVFP4Quantizer(with_rht=True)),
        (ValueError, "_columnwise_data is", lambda: setattr(mx(x), "_columnwise_data", x)),
        (ValueError, "512 contiguous", lambda: utils.replace_raw_data(q, x.byte())),
        (NotImplementedError, "MXFP8", lambda: utils.replace_raw_data(mx(x), x.byte())),
        (ValueError, "even", lambda: utils.quantize_master_weights([q], [x[0]], [1], None)),
        (ValueError, "of 1024", lambda: utils.quantize_master_weights([q], [x], [2], None)),
    ]:
        with pytest.raises(kind, match=match):
            call()


@pytest.mark.parametrize("part", [lambda t: t[3:, 16:48], lambda t: t.chunk(2, 1)[1]])
def test_a_slice_of_a_quantized_activation_keeps_its_gradient(part):
    x, grad = torch.randn(16, 64, requires_grad=True), torch.randn(32)
    quantized, layer = QUANTIZERS["current"][0]()(x), te.Linear(32, 32, bias=False, device="cpu")
    y = layer(part(quantized))
    y.backward(grad.expand_as(y))
    expected = torch.zeros(16, 64, dtype=torch.float64)
    part(expected).copy_(grad.double() @ layer.weight.detach().double())
    assert error(y, part(qdq(x)) @ layer.weight.double().T) < 1e-6
    assert error(x.grad, expected) < 1e-6
