"""FP8 attention's way to the GPU: it launches what PyTorch does, once it has passed its check."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import lamina.jax as te
from lamina.common.attention_problem import FP8_RECORD, AttentionProblem
from lamina.common.recipe import Float8CurrentScaling
from lamina.jax import bridge
from lamina.jax.attention import SequenceDescriptor
from lamina.jax.primitives import (
    attention_check,
    attention_choice,
    attention_fp8,
    attention_kernels,
)
from lamina.jax.primitives.attention_inputs import AttentionInputs
from lamina.jax.primitives.sequences import Spans
from lamina.planning import fp8_attention
from lamina.pytorch.attention.backends import fp8, protocol
from lamina.pytorch.attention.backends.fp8_batch import Fp8Batch
from tests.jax import interpreted
from tests.jax.helpers import as_float64, noise
from tests.support import pretend

DENSE = AttentionProblem("bfloat16", 4, 2, 128, 128, 0.1, right=0, needs_grad=True, fp8="both")
PACKED = DENSE._replace(q_format="thd", kv_format="thd", padded=True)
ROWS = 16384


@pytest.fixture
def launches(monkeypatch):
    """Each spec, with its inputs and outputs, that JAX traces for a Hopper GPU."""
    seen, launch = [], bridge.Recorder.launch

    def spy(self, spec, *inputs):
        seen.append((spec, [*inputs, *(outputs := launch(self, spec, *inputs))]))
        return outputs

    monkeypatch.setattr(bridge, "gpu", lambda: bridge.Gpu((9, 0), 132, ordinals=()))
    monkeypatch.setattr(bridge.Recorder, "launch", spy)
    monkeypatch.setattr(attention_check, "self_check", lambda name, problem: [])
    jax.clear_caches()
    yield seen
    jax.clear_caches()


def trace_step(problem, rows=ROWS):
    """With k and v in one array."""
    segments = (2, 3) if problem.q_format == "thd" else (2,)
    lengths = SequenceDescriptor.from_seqlens(np.ones(segments, int)) if problem.padded else None
    module = te.flax.DotProductAttention(128, 4, 2, qkv_layout="bshd_bs2hd", scale_factor=0.1)
    q, kv = (jax.ShapeDtypeStruct((2, rows, *heads, 128), jnp.bfloat16) for heads in ([4], [2, 2]))
    with te.autocast(True, Float8CurrentScaling(fp8_dpa=True)):
        jax.eval_shape(
            jax.grad(lambda *a: module.apply({}, *a, None, lengths).sum(), (0, 1)), q, kv
        )


def described(launches, identify):
    """Everything about the launches, with each buffer named by the order in which it first came."""
    numbers, rows = {}, []
    for spec, pointers in launches:
        if spec.kernel.fn.__name__ == "_copy_records":  # backward is a program of its own
            numbers = {}
        named = [x if x is None else identify(x) for x in pointers]
        named = [x and (numbers.setdefault(x[0], len(numbers)), *x[1:]) for x in named]
        rows.append(
            (spec.kernel, spec.grid, spec.outputs, spec.scalars, spec.options, spec.maps, named)
        )
    return rows


@pytest.mark.parametrize("problem", [DENSE, DENSE._replace(padded=True), PACKED])
def test_it_launches_what_pytorch_launches(problem, launches, monkeypatch):
    theirs = []

    def empty(shape, dtype):
        return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")

    def spy(spec, *inputs):
        outputs = [buffer and empty(*buffer[:2]) for buffer in spec.outputs]
        theirs.append((spec, [*inputs, *outputs]))
        return outputs

    packed = problem.q_format == "thd"
    tokens, offsets = (2 * ROWS,) if packed else (2, ROWS), {}
    for name in ("cu_q", "cu_kv", "starts_q", "starts_kv")[: 2 * problem.padded + 2 * packed]:
        offsets[name] = empty(7 if packed else 3, "int32")
    q, kv = (empty((*tokens, *heads, 128), "bfloat16") for heads in ([4], [2, 2]))
    inputs = protocol.AttentionInputs(q, *kv.unbind(-3), **offsets)
    pretend.cpu_is_a_gpu(monkeypatch, (9, 0), 132)
    monkeypatch.setattr(
        fp8, "capabilities", lambda _, ask=fp8.capabilities: ask(torch.device("cpu"))
    )
    monkeypatch.setattr(fp8, "launch", spy)
    found = fp8.forward(problem, inputs)
    fp8.backward(problem, inputs, found.out, found.lse, torch.empty_like(q), found.records)

    def of_tensor(x):
        memory = id(x if x._base is None else x._base)
        return memory, x.storage_offset() * x.itemsize, str(x.dtype)[6:], x.shape, x.stride()

    trace_step(problem)
    first = [n for n, (spec, _) in enumerate(launches) if spec.kernel is theirs[0][0].kernel][-1]
    ours = described(launches[first:], lambda x: (x.slot, x.offset, x.dtype, x.shape, x.stride()))
    assert ours == described(theirs, of_tensor)


def kernels(launches):
    return {spec.kernel.fn.__name__ for spec, _ in launches if spec.maps}


def test_short_sequences_stay_in_high_precision(launches):
    trace_step(DENSE, 512)
    assert kernels(launches) and not any("fp8" in name for name in kernels(launches))


def test_kernels_that_fail_their_check_step_aside(launches, monkeypatch):
    monkeypatch.setattr(attention_choice, "is_tried", lambda: False)
    monkeypatch.setattr(attention_check, "self_check", lambda name, _: ["no"] * (name == "fp8"))
    trace_step(DENSE)
    assert kernels(launches) and not any("fp8" in name for name in kernels(launches))


@pytest.mark.parametrize("factor", [1, 1.1])
@pytest.mark.slow
def test_the_check_passes_right_results_and_no_others(factor, monkeypatch):
    """The emulation stands in for the kernels."""

    def backward(name, problem, sizes, *arrays):
        dq, dk, dv, _ = attention_fp8.backward(problem, *arrays)
        return dq, dk * factor, dv

    monkeypatch.setattr(attention_kernels, "forward", lambda *a: attention_fp8.forward(*a[1::2]))
    monkeypatch.setattr(attention_kernels, "backward", backward)
    problem = fp8_attention.specimen(PACKED._replace(qk_size=64), "thd")
    with nullcontext() if factor == 1 else pytest.warns(match="differ from the reference"):
        assert bool(attention_check.self_check.__wrapped__("fp8", problem)) == (factor != 1)


@pytest.mark.parametrize("place", ["interpreter"])
@pytest.mark.parametrize("outlier", [1, 16])
@pytest.mark.slow
def test_the_casts_have_the_bits_of_the_kernels_and_of_pytorch(place, outlier, monkeypatch):
    problem, given = PACKED._replace(heads=2, kv_heads=1, qk_size=64, v_size=64), {}
    q, k, v = (noise(n, 1, 80, heads, 64, dtype="bfloat16") for n, heads in enumerate((2, 1, 1)))
    k[..., 7] += 9
    k[..., 8] *= 8
    k[:, 9, :, 10:] *= outlier
    spans = Spans(np.int32([[70]]), np.int32([[6]]))
    inputs = AttentionInputs((q, k, v), q_spans=spans, kv_spans=spans)

    def bind(spec, refs, ordinal):  # the interpreter does not run the main kernel
        def keep(stream, pointers):
            for name, ref, at in zip(spec.kernel.arg_names, refs, pointers[:6], strict=False):
                given[name] = as_float64(interpreted._tensor(at, ref.dtype, *ref.shape))

        return keep if spec.maps else interpreted._kernel(spec, refs, ordinal)

    def emulated(inputs):
        casts = attention_fp8.Casts(problem, inputs)
        copies = [x[0, 6:76, 0].swapaxes(0, 1) for x in (casts.q, casts.k, casts.v)]
        return copies, jnp.stack([casts.q_unit, casts.k_unit, casts.v_unit]).ravel()

    monkeypatch.setattr(bridge, "_bind_kernel", bind)
    forward = partial(attention_kernels.forward, "fp8", problem, inputs.sizes(problem))
    assert jax.block_until_ready(jax.jit(forward)(inputs))[2].shape == (1, FP8_RECORD)
    copies, units = jax.device_get(jax.jit(emulated)(inputs))
    given["v"] = given["v"].reshape(64, 8, 4, 2, 2).transpose(1, 3, 2, 4, 0)
    tensors = (torch.tensor(as_float64(x[:, 6:76])).float().transpose(1, 2) for x in (q, k, v))
    batch = Fp8Batch(problem, protocol.AttentionInputs(*tensors), None)
    mantissa, exponent = np.frexp(problem.scale * np.log2(np.e))
    batch.q, power = batch.q * mantissa, 2.0**exponent
    np.testing.assert_array_equal(units, given["records"][0, :3])
    assert (given["k_steps"][0] < 0) == (outlier > 1)
    given["q"] *= given["q_steps"][:, None] / (units[0] * units[1] * power)
    given["k"] *= given["k_steps"][:, None]
    for name, copy, unit in zip("qkv", copies, units, strict=True):
        np.testing.assert_array_equal(copy, given[name].reshape(-1, 128, 64)[:, :70])
        np.testing.assert_allclose(copy, as_float64(getattr(batch, name)[0] / unit), rtol=3e-7)


@pytest.mark.compiles
def test_every_launch_compiles_on_the_bridges_pointers(launches, monkeypatch, tmp_path):
    from lamina.kernels.binary import compile_spec

    pretend.compile_only(monkeypatch, (9, 0), metadata_in=tmp_path)
    trace_step(PACKED)
    assert kernels(launches) == {"fp8_attention_forward", "fp8_attention_backward"}
    assert all(compile_spec(*launch).metadata.shared <= 227 << 10 for launch in launches)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("problem", [DENSE, DENSE._replace(padded=True), PACKED])
@pytest.mark.parametrize("size", [64, 128])
def test_the_kernels_pass_their_check(problem, size):
    specimen = fp8_attention.specimen(problem._replace(qk_size=size), problem.q_format)
    assert attention_check.self_check("fp8", specimen) == []
