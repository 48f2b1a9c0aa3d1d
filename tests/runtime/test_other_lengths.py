"""A module's first call names the kernels of every length, with or without a layer around it."""

import time
from types import SimpleNamespace

import pytest
import torch

import lamina.pytorch as te
from lamina.common import recipe
from lamina.common.hardware import TRIED_TRITONS
from lamina.kernels import compile_queue
from lamina.pytorch.matmul import dense, reference
from lamina.pytorch.module import dry_layer
from lamina.pytorch.runtime import launch, operator
from lamina.pytorch.runtime.dry_run import DRY_RUN
from tests.support import pretend

triton = pytest.importorskip("triton")
binary = pytest.importorskip("lamina.kernels.binary")
BF16, WIDTH = torch.bfloat16, 1024
LENGTHS = 1, 37, 256, 1000, 2048, 9217
RECIPES = {
    "bf16": None,
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "fp8_dpa": recipe.DelayedScaling(fp8_dpa=True),
}


def values(device, *shape):
    make = torch.empty if device == "cpu" else torch.randn  # on the CPU no kernel runs
    return make(shape, dtype=BF16, device=device, requires_grad=torch.is_grad_enabled())


def on_rows(module, device):
    return lambda n: module(values(device, 1, n, WIDTH))


def linear(device):
    return on_rows(te.Linear(WIDTH, 256, params_dtype=BF16, device=device), device)


def norm_linear(device):
    return on_rows(te.LayerNormLinear(WIDTH, 256, params_dtype=BF16, device=device), device)


def mlp(device):
    options = {"activation": "swiglu", "params_dtype": BF16, "device": device}
    return on_rows(te.LayerNormMLP(WIDTH, 4096, **options), device)


def ops(device):
    shapes = (WIDTH, 8192), (4096, WIDTH)
    up, down = [te.ops.Linear(*shape, dtype=BF16, device=device) for shape in shapes]
    norm = te.ops.LayerNorm(WIDTH, dtype=BF16, device=device)
    return on_rows(te.ops.Sequential(norm, up, te.ops.SwiGLU(), down), device)


def grouped(device):
    module = te.GroupedLinear(2, 256, 256, params_dtype=BF16, device=device)
    return lambda n: module(values(device, n, 256), [n // 3, n - n // 3])


def packed_attention(device):
    options = {"num_gqa_groups": 2, "qkv_format": "thd", "attn_mask_type": "padding_causal"}
    module = te.DotProductAttention(8, 128, **options)

    def attend(n):
        cu = torch.tensor([*range(min(n, 1 + n % 3)), n], dtype=torch.int32, device=device)
        qkv = [values(device, n, heads, 128) for heads in (8, 2, 2)]
        return module(*qkv, cu_seqlens_q=cu, cu_seqlens_kv=cu, max_seqlen_q=n, max_seqlen_kv=n)

    return attend


def attention_block(device):
    """So wide that the projection packs the gradients of q, k and v."""
    options = {"num_gqa_groups": 4, "qkv_format": "bshd", "params_dtype": BF16, "device": device}
    return on_rows(te.MultiheadAttention(WIDTH, 24, 128, attention_dropout=0, **options), device)


def llama(device):
    transformers = pytest.importorskip("transformers")
    from lamina.pytorch import hf

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4096, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 128}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).to(device, BF16)
    hf.convert(model)
    return lambda n: model(inputs_embeds=values(device, 1, n, WIDTH), use_cache=False)[0]


CASES = [(linear, "block"), (norm_linear, "delayed"), (grouped, "current"), (ops, "bf16")]
CASES += [(mlp, name) for name in ("bf16", "delayed", "current", "block")]
CASES += [(packed_attention, "bf16"), (packed_attention, "fp8_dpa")]
CASES += [(attention_block, "fp8_dpa"), (llama, "current")]
each_case = pytest.mark.parametrize(("build", "name"), CASES)


def step(run, name, length):
    with te.autocast(enabled=name != "bf16", recipe=RECIPES[name]):
        y = run(length)
    y.backward(y.detach())


def forget_dry_runs():
    for seen in (dry_layer._seen, *operator._seen.values()):
        seen.clear()


@pytest.fixture
def kernels(monkeypatch):
    """The keys of those that dry runs name as a call's ``own`` or as ``spare``, and that run."""
    found = SimpleNamespace(own=set(), spare=set(), launched=set(), execute=True)
    name, run = launch._compile, launch._run

    def key(spec, tensors, device):
        return binary._identify(spec, len(tensors), launch._pointers(tensors, device)[1])[0]

    def named(spec, tensors, device):
        (found.spare if DRY_RUN.spare else found.own).add(key(spec, tensors, DRY_RUN.device))
        if found.execute:
            name(spec, tensors, device)

    def launched(spec, tensors, device):
        if spec.kernel.__name__ != "update_scales":  # which follows the modules, not the length
            found.launched.add(key(spec, tensors, device))
        if found.execute:
            run(spec, tensors, device)

    monkeypatch.setattr(launch, "_compile", named)
    monkeypatch.setattr(launch, "_run", launched)
    forget_dry_runs()
    yield found
    forget_dry_runs()


@pytest.fixture
def posing(kernels, monkeypatch):
    """The same, for a CPU that poses as an H100 and computes nothing."""

    def blank(a, b, shape, dtype, *_):
        return a.data.new_empty(shape, dtype=dtype)

    kernels.execute = False
    pretend.cpu_is_a_gpu(monkeypatch, (9, 0), processors=132)
    monkeypatch.setattr(reference, "matmul", blank)
    monkeypatch.setattr(dense, "_HAS_BLOCK_SCALING", True)
    for level in (operator, dry_layer):
        monkeypatch.setattr(level, "wants_dry_run", lambda _: not DRY_RUN.device)
    return kernels


def names(keys):
    return sorted(key[0].__name__ for key in keys)


@pytest.mark.compiles
@pytest.mark.parametrize("first", [128, 9216])
@each_case
def test_the_first_call_names_the_kernels_of_all_lengths(build, name, first, posing):
    run = build("cpu")
    step(run, name, first)
    assert posing.launched and names(posing.launched - posing.own) == []
    known = posing.own | posing.spare
    for length in LENGTHS:
        forget_dry_runs()  # on the CPU, only a dry run reaches the kernels around cuBLASLt
        step(run, name, length)
    assert names((posing.launched | posing.own) - known) == []


@pytest.mark.compiles
@pytest.mark.parametrize(("build", "name"), [(mlp, "delayed"), (packed_attention, "fp8_dpa")])
def test_the_kernels_of_other_routes_are_spare(build, name, posing):
    step(build("cpu"), name, 128)
    assert posing.own == posing.launched
    assert {"gemm_activation", "fp8_attention_backward"} & {*names(posing.spare - posing.own)}


@pytest.mark.compiles
@pytest.mark.parametrize("length", [128, 9216], ids=["one operator", "four operators"])
def test_operators_do_not_repeat_the_dry_run_of_their_layer(length, posing, monkeypatch):
    repeated = []
    monkeypatch.setattr(operator, "dry_run", lambda *call: repeated.append(call))
    layer = te.TransformerLayer(WIDTH, 4096, 8, params_dtype=BF16, device="cpu")
    step(on_rows(layer, "cpu"), "delayed", length)
    assert posing.launched and names(posing.launched - posing.own) == []
    assert len(repeated) == 0


@pytest.mark.compiles
@pytest.mark.parametrize("stored_in_fp8", [False, True])
def test_a_decoding_step_names_the_kernels_of_all_batches(stored_in_fp8, posing, monkeypatch):
    pytest.importorskip("transformers")
    from lamina.pytorch.hf import skinny

    monkeypatch.setattr(skinny, "_seen", set())
    monkeypatch.setattr(skinny, "wants_dry_run", lambda _: True)
    with te.quantized_model_init(stored_in_fp8):
        run = llama("cpu")
    with torch.no_grad():
        run(3)
        known = posing.own | posing.spare
        for rows in (1, 16, 17, 33, 64, 65, 128, 129, 256):
            run(rows)
    used = {key for key in posing.launched if key[0].__name__.startswith("skinny")}
    assert len(used) > 8 and names(used - known) == []


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.skipif(triton.__version__ not in TRIED_TRITONS, reason="self-checks compile too")
@each_case
def test_a_new_length_compiles_nothing(build, name, kernels, monkeypatch):
    run, compiled = build("cuda"), []
    step(run, name, 128)
    known = kernels.own | kernels.spare | kernels.launched
    while compile_queue._waiting or compile_queue._running:
        time.sleep(0.05)
    # Triton calls this for each kernel that the process lacks, even if it is on disk.
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: compiled.append(fn.name)
    )
    for length in LENGTHS:
        step(run, name, length)
    torch.cuda.synchronize()
    assert kernels.launched and names(kernels.launched - known) == []
    assert [kernel for kernel in compiled if not kernel.endswith("update_scales")] == []
