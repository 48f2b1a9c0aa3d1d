"""What is particular to a cache in FP8. ``test_schedules.py`` runs it through the usual steps."""

import pytest
import torch

import lamina.pytorch as te
from lamina.pytorch.attention.inference import Rotation
from lamina.pytorch.attention.kv_cache.cached import Cache
from tests.attention import oracle
from tests.attention.kv_cache.schedule import new_cache, through_fp8
from tests.support import pretend
from tests.support.measure import error

FP8 = torch.float8_e4m3fn


def build(device, page_size=16):
    cache = new_cache(device, 64, 2, (64, 64), torch.bfloat16, page_size, cache_dtype=FP8)
    return cache, te.DotProductAttention(4, 64, 2, qkv_format="bshd", attn_mask_type="padding")


def test_it_takes_half_the_memory():
    manager = build(torch.device("cpu"))[0].cache_manager
    k, v = manager.cache[1]
    assert k.dtype == v.dtype == FP8 and k.shape == (16, 16, 2, 64)
    assert manager.scales[1].nbytes == (k.nbytes + v.nbytes) // 32


@pytest.mark.sampled
@pytest.mark.parametrize(("q_size", "v_size"), [(1e9, 1e-12), (1e-9, 1e20), (1, 0)])
def test_no_magnitude_needs_calibration(kernel_device, q_size, v_size):
    """All are beyond float16, and the tokens' values differ a millionfold."""
    cache, module = build(kernel_device)
    q, k, v = (torch.randn(1, 4, heads, 64, device=kernel_device) for heads in (4, 2, 2))
    v *= torch.tensor([1e-3, 1, 1e3, 0], device=kernel_device)[:, None, None]
    q, k, v = (t.bfloat16() for t in (q * q_size, k / q_size, v * v_size))
    cache.pre_step({0: 4})
    out = module(q, k, v, inference_params=cache)[0]
    seen = torch.ones(4, 4, dtype=torch.bool, device=kernel_device)
    expected = oracle.attend(q[0].double(), through_fp8(k[0]), through_fp8(v[0]), seen)[0]
    assert error(out, expected.flatten(1)) < 2**-8 if v_size else not out.any()


@pytest.mark.sampled
@pytest.mark.parametrize(("rotary", "interleaved"), [(48, False), (64, True), (6, False)])
def test_keys_are_rotated_before_they_are_scaled(kernel_device, rotary, interleaved):
    cache, module = build(kernel_device, None)
    q, k, v = (torch.randn(1, 2, n, 64, device=kernel_device).bfloat16() for n in (4, 2, 2))
    half = torch.randn(2, rotary // 2, device=kernel_device)
    angles = half.repeat_interleave(2, 1) if interleaved else half.repeat(1, 2)
    cache.pre_step({0: 2})
    module(q, k, v, inference_params=Cache(cache, Rotation(angles, angles, interleaved)))
    turned = k[0].double()
    head = turned[..., :rotary]
    x, y = (head[..., ::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)
    pairs = torch.complex(x, y) * torch.exp(1j * half.double())[:, None]
    x[:], y[:] = pairs.real, pairs.imag
    for stored, new in zip(cache.convert_paged_to_nonpaged(1), (turned, v[0]), strict=True):
        assert error(stored[0, :2], through_fp8(new)) < 2**-8 and not stored[0, 2:].any()


def test_the_choice_of_scales_lowers_the_error_of_a_few_large_channels(kernel_device):
    cache, _ = build(kernel_device)
    k = torch.randn(1, 12, 2, 64, device=kernel_device)
    k = (k + 20 * (torch.arange(64, device=kernel_device) < 5) * (1 + k / 4)).bfloat16()
    cache.pre_step({0: 12})
    scale = k.double().abs().amax(-1, keepdim=True) / 448
    plain = (k / scale).to(FP8).double() * scale
    assert error(cache.step(1, k, k, "bshd")[0][0, :12], k[0]) < 0.8 * error(plain, k)


def test_centers_keep_an_offset_from_the_rounding(kernel_device):
    cache = te.InferenceParams(1, 16, 2, 64, torch.bfloat16, cache_dtype=FP8)
    module = build(kernel_device)[1]
    q, k, v = (torch.randn(1, 6, n, 64, device=kernel_device) for n in (4, 2, 2))
    centers = 50 * torch.randn(2, 64, device=kernel_device)
    q, k, v = (t.bfloat16() for t in (q, k + centers, v))
    cache.center_keys(1, centers)
    cache.pre_step({0: 6})
    out = module(q, k, v, inference_params=cache)[0]
    keys = through_fp8(k[0] - centers) + centers
    seen = torch.ones(6, 6, dtype=torch.bool, device=kernel_device)
    assert (
        error(out, oracle.attend(q[0].double(), keys, through_fp8(v[0]), seen)[0].flatten(1))
        < 2**-7
    )
    assert error(cache.convert_paged_to_nonpaged(1)[0][0, :6], k[0]) < 2**-8


def test_centers_are_refused_where_they_would_change_a_result():
    cache, centers = build(torch.device("cpu"))[0], torch.ones(2, 64)
    with pytest.raises(RuntimeError, match="layer 1 is allocated"):
        cache.center_keys(1, centers)
    with pytest.raises(ValueError, match=r"it must be \(2, 64\)"):
        cache.center_keys(3, centers[0])
    with pytest.raises(ValueError, match="needs an FP8 cache_dtype"):
        te.InferenceParams(1, 8, 2, 64, torch.bfloat16).center_keys(1, centers)
    cache.center_keys(3, centers)
    cache.pre_step({0: 1})
    x, common = torch.ones(1, 1, 2, 64).bfloat16(), {"qkv_format": "bshd", "layer_number": 3}
    for option in ({"softcap": 5.0}, {"softmax_type": "off-by-one"}, {"return_max_logit": True}):
        module = te.DotProductAttention(2, 64, attn_mask_type="padding", **common, **option)
        with pytest.raises(ValueError, match="center_keys shifts the scores of layer 3"):
            module(x, x, x, inference_params=cache)


@pytest.mark.parametrize("page_size", [None, 16])
def test_step_returns_decoded_keys(device, page_size):
    cache, _ = build(device, page_size)
    k, v = torch.randn(2, 1, 5, 2, 64, device=device).bfloat16()
    cache.pre_step({0: 5})
    for stored, new in zip(cache.step(1, k, v, "bshd"), (k, v), strict=False):
        assert stored.dtype == torch.bfloat16 and error(stored[0, :5], through_fp8(new[0])) < 2**-8


@pytest.mark.parametrize(
    ("kind", "size", "options", "message"),
    [
        (TypeError, 64, {"dtype": FP8}, "FP8 is a cache_dtype"),
        (ValueError, 64, {"cache_dtype": torch.float8_e5m2}, "cache_dtype"),
        (ValueError, 40, {"cache_dtype": FP8}, "multiples of 16"),
    ],
)
def test_refusals(kind, size, options, message):
    with pytest.raises(kind, match=message):
        te.InferenceParams(1, 8, 1, size, **{"dtype": torch.bfloat16} | options)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=str)
def test_decoding_reads_every_tile_ahead(monkeypatch, cache_dtype):
    """Triton drops a loop's pipelining in silence, which more than halves the speed."""
    binaries = pretend.compile_only(monkeypatch, (9, 0))
    cache = new_cache(
        torch.device("cpu"), 64, 2, (128, 128), torch.bfloat16, 16, cache_dtype=cache_dtype
    )
    module = te.DotProductAttention(8, 128, 2, qkv_format="bshd", attn_mask_type="padding_causal")
    cache.pre_step({0: 1})
    module(*(torch.ones(1, 1, n, 128).bfloat16() for n in (8, 2, 2)), inference_params=cache)
    (code,) = {binary.asm["ttgir"] for binary in binaries if binary.name == "attention_decode"}
    tiles = 2 if cache_dtype is None else 3
    assert code.count("ttg.async_copy_global_to_local") >= 3 * tiles
