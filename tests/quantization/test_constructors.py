"""Block tensors that are built from their fields."""

import copy
import pickle

import pytest
import torch

import lamina.pytorch as te
from lamina.common import recipe
from lamina.pytorch.tensor import utils
from tests.support import microscaled as oracle
from tests.support.measure import error

E4, E5 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
BOTH = {"rowwise": True, "columnwise": True}
SIDES = tuple(BOTH)
QUANTIZERS = {
    "tiles": te.Float8BlockQuantizer(E4, **BOTH),
    "rows": te.Float8BlockQuantizer(E4, **BOTH, block_scaling_dim=1),
    "mxfp8": te.MXFP8Quantizer(E4),
    "mxfp8-2d": te.MXFP8Quantizer(E4, with_2d_quantization=True),
    "nvfp4": te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
    "nvfp4-2d": te.NVFP4Quantizer(with_2d_quantization=True),
    "nvfp4 by row": te.NVFP4Quantizer(row_scaled_nvfp4=True),
}


def values(*shape, device="cpu"):
    return torch.randn(shape, device=device) * torch.logspace(-2, 2, shape[-1], device=device)


def fields(q, sides=SIDES):
    """Copies, under the constructor's names."""
    names = [name for s in sides for name in (f"{s}_data", f"{s}_scale_inv", f"amax_{s}")]
    found = {name: getattr(q, f"_{name}", None) for name in names}
    return {n: t.new_empty(t.shape).copy_(t) for n, t in found.items() if t is not None}


def built(q, given, **more):
    options = {"quantizer": q._get_quantizer()}
    if not isinstance(q, te.NVFP4Tensor):
        options["fp8_dtype"] = q._fp8_dtype
    if isinstance(q, te.Float8BlockwiseQTensor):
        options["is_2D_scaled"] = q._is_2D_scaled
    return type(q)(q.shape, q.dtype, **options | given | more)


@pytest.mark.parametrize("shape", [(128, 256), (2, 24, 160), (7, 50), (300,), (0, 32)], ids=str)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_the_fields_give_the_tensor_again(device, name, shape):
    q = QUANTIZERS[name](values(*shape, device=device))
    for sides in (SIDES, SIDES[:1], SIDES[1:])[: 3 - q._format.transposable]:
        if q._format.rotated and "columnwise" in sides and q.numel() // shape[-1] % 16:
            with pytest.raises(ValueError, match="multiple of 16 rows"):
                built(q, fields(q, sides))
            continue
        made, expected = built(q, fields(q, sides), device=device), q.clone()
        expected.update_usage(*(side in sides for side in SIDES))
        for other in (made, made.clone(), copy.deepcopy(made), pickle.loads(pickle.dumps(made))):
            assert type(other) is type(q) and torch.equal(other.dequantize(), expected.dequantize())
            for side in SIDES:
                data = getattr(other, f"_{side}_data")
                assert (data is not None) == (side in sides)
                assert data is None or torch.equal(data, getattr(q, f"_{side}_data"))


@pytest.mark.parametrize("spare", [0, 3])
def test_mxfp8_from_bytes_and_scales_whose_padding_is_nan(device, spare):
    data = torch.randn(64, 96).to(torch.float8_e5m2)
    across, down = torch.randint(120, 135, (64, 3)), torch.randint(120, 135, (2, 96))
    for side, scales, axis in (("rowwise", across, 1), ("columnwise", down, 0)):
        wider = torch.nn.functional.pad(scales, (0, spare, 0, spare), value=255).byte()
        given = {f"{side}_data": data.view(torch.uint8), f"{side}_scale_inv": wider}
        given = {name: field.to(device) for name, field in given.items()}
        q = te.MXFP8Tensor((64, 96), torch.float32, **given, fp8_dtype=E5)
        expected = data.double() * (scales.double() - 127).exp2().repeat_interleave(32, axis)
        assert torch.equal(q.dequantize().double().cpu(), expected)


@pytest.mark.parametrize("shape", [(128, 512), (40, 160)], ids=str)
@pytest.mark.parametrize("name", ["tiles", "rows", "mxfp8", "mxfp8-2d"])
def test_the_callers_memory_is_shared_both_ways(device, name, shape):
    quantizer, x = QUANTIZERS[name], values(4, *shape, device=device)
    q = quantizer(x[0])
    given = fields(q, SIDES[: 2 - q._format.transposable])
    made = built(q, given)
    for field, new in zip(given.values(), fields(quantizer(x[1])).values(), strict=False):
        field.copy_(new)
    assert torch.equal(made.dequantize(), quantizer(x[1]).dequantize())
    for source, write in (
        (x[2], made.quantize_),
        (x[3], lambda source: made.copy_(quantizer(source))),
        (x[0], lambda source: utils.quantize_master_weights([made], [source], [0], None, None, 1)),
    ):
        write(source)
        utils.post_all_gather_processing(made)
        expected = quantizer(source)
        assert torch.equal(built(q, given).dequantize(), expected.dequantize())
        if "columnwise_data" in given:
            other = built(q, {n: field for n, field in given.items() if "column" in n})
            assert error(other.dequantize(), source) < 0.06


@pytest.mark.parametrize("role", ["weight", "input"])
@pytest.mark.parametrize("field", ["data", "fp8_scale_inv"])
def test_a_write_to_a_float8_tensors_fields_never_changes_its_gradients(role, field):
    def gradient(write):
        torch.manual_seed(0)
        data = torch.randn(64, 64).to(torch.float8_e4m3fn).view(torch.uint8).clone()
        given = {"data": data, "fp8_scale_inv": torch.ones(1)}
        made = te.Float8Tensor(data.shape, torch.float32, fp8_dtype=E4, **given)
        layer, x = te.Linear(64, 64, device="cpu"), values(64, 64).requires_grad_()
        if role == "weight":
            layer.weight = torch.nn.Parameter(made)
        with te.autocast():
            y = layer(x if role == "weight" else made)
        if write:
            given[field].zero_()
        return torch.autograd.grad(y.sum(), x if role == "weight" else layer.weight)[0]

    try:
        assert torch.equal(gradient(True), gradient(False))
    except RuntimeError as refusal:
        assert "modified by an inplace operation" in str(refusal)


def test_a_layer_converts_a_quantized_weight_that_it_was_given():
    layer, q = te.Linear(128, 128, device="cpu"), QUANTIZERS["mxfp8"](values(128, 128))
    layer.weight = torch.nn.Parameter(q)
    expected = q.dequantize().bfloat16()
    layer.to(torch.bfloat16)
    assert type(layer.weight) is type(q) and torch.equal(layer.weight.dequantize(), expected)


def test_backward_notices_a_write_to_the_callers_memory():
    q = QUANTIZERS["mxfp8"](values(128, 128))
    layer, given = te.Linear(128, 128, bias=False, device="cpu"), fields(q)
    layer.weight = torch.nn.Parameter(built(q, given))
    with te.autocast(recipe=recipe.MXFP8BlockScaling()):
        y = layer(values(32, 128).requires_grad_())
    given["columnwise_data"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_nvfp4_copies():
    q = QUANTIZERS["nvfp4"](values(32, 64))
    made = built(q, given := fields(q))
    for field in given.values():
        field.zero_()
    assert torch.equal(made.dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("kind", "inputs", "weights"),
    [
        (recipe.MXFP8BlockScaling, "mxfp8", "mxfp8"),
        (recipe.Float8BlockScaling, "rows", "tiles"),
        (lambda: recipe.NVFP4BlockScaling(disable_stochastic_rounding=True), "nvfp4", "nvfp4-2d"),
    ],
)
@pytest.mark.parametrize(("tokens", "width", "outputs"), [(128, 512, 128), (48, 160, 96)])
def test_a_layer_takes_them(device, kind, inputs, weights, tokens, width, outputs):
    x, weight = values(tokens, width, device=device), values(outputs, width, device=device)
    layer, found = te.Linear(width, outputs, bias=False, device=device), []
    grad, pair = values(tokens, outputs, device=device), (inputs, weights)
    for remade in (False, True):
        left, right = (QUANTIZERS[name](t) for name, t in zip(pair, (x, weight), strict=True))
        if remade:
            left, right = (built(q, fields(q)) for q in (left, right))
        layer.weight = torch.nn.Parameter(right)
        with te.autocast(recipe=kind()):
            y = layer(left.requires_grad_())
        found.append((y, *torch.autograd.grad(y, (left, layer.weight), grad)))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    if inputs == "mxfp8":
        x, weight, grad = x.cpu(), weight.cpu(), grad.cpu()
        products = (x, weight), (grad, weight.t()), (grad.t(), x.t())
        for actual, (a, b) in zip(found[1], products, strict=True):
            assert error(actual, oracle.mxfp8(a) @ oracle.mxfp8(b).t()) < 1e-5


def test_the_shapes_of_mxfp8s_scales():
    q, quantizer = QUANTIZERS["mxfp8"](values(2, 32, 160)), QUANTIZERS["mxfp8"]
    assert quantizer.get_scale_shape(q.shape, False) == q._rowwise_scale_inv.shape == (128, 8)
    assert quantizer.get_scale_shape(q.shape, True) == q._columnwise_scale_inv.shape == (4, 256)


@pytest.mark.parametrize(
    ("name", "change", "kind", "match"),
    [
        ("mxfp8", {"rowwise_data": None, "rowwise_scale_inv": None}, ValueError, "both None"),
        ("mxfp8", {"rowwise_data": None}, TypeError, "rowwise_data is None"),
        ("mxfp8", {"rowwise_data": torch.zeros(64, 32).byte()}, ValueError, "4096 contiguous"),
        ("mxfp8", {"rowwise_scale_inv": torch.zeros(64, 1).byte()}, ValueError, r"cover \[64, 2\]"),
        ("mxfp8", {"rowwise_scale_inv": torch.zeros(64, 2)}, TypeError, "must be torch.uint8"),
        ("mxfp8", {"with_gemm_swizzled_scales": True}, NotImplementedError, "swizzled"),
        ("mxfp8", {"fp8_dtype": E5}, ValueError, "another format"),
        ("mxfp8", {"quantizer": QUANTIZERS["rows"]}, ValueError, "another format"),
        ("mxfp8", {"device": "meta"}, ValueError, "device is meta"),
        ("mxfp8", {"data_format": 1}, TypeError, "data_format"),
        ("rows", {"is_2D_scaled": True}, ValueError, "another format"),
        ("nvfp4", {"quantizer": None}, TypeError, "NVFP4Quantizer"),
        ("nvfp4", {"amax_rowwise": torch.ones(64)}, ValueError, "amax_rowwise is"),
    ],
)
def test_bad_fields(name, change, kind, match):
    q = QUANTIZERS[name](values(64, 64))
    with pytest.raises(kind, match=match):
        built(q, fields(q, SIDES[:1]), **change)


def test_square_blocks_need_their_rows():
    q = QUANTIZERS["tiles"](values(64, 64))
    with pytest.raises(NotImplementedError, match="needs its rowwise_data"):
        built(q, fields(q, SIDES[1:]))
