"""Saving, loading and building on the meta device."""

import copy
import io
import pickle
import struct
import warnings
from functools import partial
from operator import getitem

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dsd

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling
from lamina.pytorch import ops
from tests.support.oracle import RECIPES
from tests.support.training import assert_same, region, small_layer, train

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def as_bytes(data):
    return torch.tensor(list(data), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("recipe", "store"), [("delayed", through_safetensors), *((r, through_torch) for r in RECIPES)]
)
@pytest.mark.sampled
def test_a_resumed_run_equals_an_uninterrupted_one(recipe, store):
    layer, fresh, used = (small_layer(hidden_dropout=0.1) for _ in range(3))
    train(layer, layer, recipe, (6, 2, 32), range(3))
    saved = store(layer.state_dict())
    expected = train(layer, layer, recipe, (6, 2, 32), range(3, 5))
    train(used, used, recipe, (6, 2, 32), [9])
    for resumed in (fresh, used):
        resumed.load_state_dict(saved)
        assert_same(train(resumed, resumed, recipe, (6, 2, 32), range(3, 5)), expected)


def test_a_plain_pytorch_checkpoint_loads(device):
    plain, layer = torch.nn.Linear(32, 16, device=device), te.Linear(32, 16, device=device)
    layer.load_state_dict(plain.state_dict(), strict=True)
    x = torch.randn(4, 32, device=device)
    torch.testing.assert_close(layer(x), plain(x))
    train(layer, layer, "delayed", (16, 32))
    resumed = te.Linear(32, 16, device=device)
    resumed.load_state_dict(through_torch(layer.state_dict()))
    assert_same(*(train(m, m, "delayed", (16, 32), [3]) for m in (resumed, layer)))


VERSION_1 = b"LMNA" + struct.pack(
    "<3I16f", 1, 5, 2, 57344, 2, 4, 1, 8, 1, *[0] * 5, 224, 112, 0, 7168, 0
)


def test_format_version_1_is_read_and_written():
    layer = te.Linear(4, 4)
    layer.load_state_dict({**layer.state_dict(), "_extra_state": as_bytes(VERSION_1)})
    assert layer.fp8_meta["scaling_fwd"].scale.tolist() == [2, 4, 1]
    assert layer.fp8_meta["scaling_bwd"].amax_history.tolist() == [[0, 0], [7168, 0]]
    assert bytes(layer.get_extra_state().tolist()) == VERSION_1


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (VERSION_1[:-4], "damaged"),
        (b"junk", "damaged"),
        (VERSION_1[:20] + bytes(60), "positive"),
        (b"LMNA\x02" + VERSION_1[5:], "version 2"),
        (VERSION_1[:8] + b"\x0a" + VERSION_1[9:], "10 scales"),
    ],
)
def test_a_bad_entry_changes_nothing(entry, message):
    layer = te.Linear(4, 4)
    before = layer.weight.clone()
    with pytest.raises(ValueError, match=f"_extra_state.*{message}"):
        layer.load_state_dict({**te.Linear(4, 4).state_dict(), "_extra_state": as_bytes(entry)})
    assert torch.equal(layer.weight, before)


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("the pickle ran",)


def test_a_pickle_is_never_run():
    layer, source = te.Linear(4, 4), te.Linear(4, 4).state_dict()
    pickled = pickle.dumps({"recipe": Unpickled(), "amax_history_fwd": None})
    for entry in (as_bytes(pickled), io.BytesIO(pickled)):
        with pytest.warns(UserWarning, match="history was dropped"):
            layer.load_state_dict({**source, "_extra_state": entry})
    with warnings.catch_warnings(action="error"):
        for entry in (None, as_bytes(b""), as_bytes(pickle.dumps(None))):
            layer.load_state_dict({**source, "_extra_state": entry})
    assert torch.equal(layer.weight, source["weight"])


@pytest.mark.parametrize("route", ["reset", "to_empty", "assign"])
def test_construction_on_the_meta_device(route):
    options = {"qk_norm_type": "RMSNorm", "softmax_type": "learnable", "bias": False}
    torch.manual_seed(1)
    direct = small_layer(None, **options)
    device = next(direct.parameters()).device
    with torch.device("meta"):
        layer = small_layer(None, **options)
    assert all(parameter.is_meta for parameter in layer.parameters())
    with pytest.raises(ValueError, match="on meta"):
        layer(torch.randn(6, 2, 32, device=device))
    torch.manual_seed(1)
    if route == "assign":
        layer.load_state_dict({k: v.clone() for k, v in direct.state_dict().items()}, assign=True)
    else:
        for module in (layer.to_empty(device=device) if route == "to_empty" else layer).modules():
            getattr(module, "reset_parameters", lambda: None)()
    assert_same(layer.state_dict(), direct.state_dict())
    with te.attention_backend("reference"):
        assert_same(*(train(m, m, "delayed", (6, 2, 32)) for m in (layer, direct)))


def test_initialisation():
    mlp = te.LayerNormMLP(
        256,
        128,
        bias=False,
        zero_centered_gamma=True,
        output_layer_init_method=lambda w: w.fill_(2),
    )
    assert mlp.fc1_weight.std().item() == pytest.approx(0.023, rel=0.03)
    assert (mlp.fc2_weight == 2).all()
    assert not mlp.layer_norm_weight.any()
    assert (mlp.fc1_weight.partition_dim, mlp.fc2_weight.partition_dim) == (0, 1)
    assert type(mlp.fc1_bias) is torch.Tensor
    assert mlp.fc1_bias.numel() == 0
    assert "fc1_bias" not in mlp.state_dict()


def three_lines(module, path):
    state = module.state_dict()
    dcp.load(state, checkpoint_id=path)
    module.load_state_dict(state)


def through_its_helpers(module, path):
    state = dsd.get_model_state_dict(module)
    dcp.load(state, checkpoint_id=path)
    dsd.set_model_state_dict(module, state)


@pytest.mark.versions
@pytest.mark.parametrize("load", [three_lines, through_its_helpers])
def test_a_distributed_checkpoint_resumes_exactly(device, tmp_path, load):
    layer, fresh, used = (small_layer(device) for _ in range(3))
    train(layer, layer, "delayed", (6, 2, 32), range(2))
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
    with te.autocast(recipe=DelayedScaling(amax_history_len=3)):
        used(torch.randn(6, 2, 32, device=device))
    for resumed in (fresh, used):
        load(resumed, tmp_path)
        assert_same(resumed.state_dict(), layer.state_dict())
    with te.attention_backend("reference"):
        assert_same(*(train(m, m, "delayed", (6, 2, 32), [2]) for m in (fresh, layer)))


@pytest.mark.versions
@pytest.mark.parametrize("load", [three_lines, through_its_helpers])
def test_distributed_checkpoints_pass_to_and_from_torch(tmp_path, load):
    plain, layer, back = torch.nn.Linear(8, 8), te.Linear(8, 8, device="cpu"), torch.nn.Linear(8, 8)
    train(layer, layer, "delayed", (4, 8))
    dcp.save(plain.state_dict(), checkpoint_id=tmp_path / "plain")
    load(layer, tmp_path / "plain")
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path / "ours")
    load(back, tmp_path / "ours")
    assert_same(back.state_dict(), plain.state_dict())
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*layer_norm_"):
        load(te.LayerNormLinear(8, 8), tmp_path / "plain")


@pytest.mark.versions
def test_a_distributed_checkpoint_carries_master_copies(tmp_path):
    layer, resumed = stored_in_fp8(), stored_in_fp8()
    train(layer, layer, "delayed", (4, 32))
    dcp.async_save(layer.state_dict(), checkpoint_id=tmp_path).result()
    three_lines(resumed, tmp_path)
    assert_same(*(train(m, m, "delayed", (4, 32), [3, 4]) for m in (resumed, layer)))


@pytest.mark.versions
def test_set_model_state_dict_takes_a_full_torch_checkpoint():
    plain, layer = torch.nn.Linear(8, 8), te.Linear(8, 8, device="cpu")
    options = dsd.StateDictOptions(full_state_dict=True)
    dsd.set_model_state_dict(layer, plain.state_dict(), options=options)
    assert torch.equal(layer.weight, plain.weight)


@pytest.mark.parametrize("change", ["load", "reset"])
def test_new_weights_start_without_the_old_scales(change):
    used, fresh = (te.Linear(32, 32, device="cpu") for _ in range(2))
    train(used, used, "delayed", (4, 32), [50, 51])
    before = used.get_extra_state()
    used.load_state_dict({}, strict=False)
    assert torch.equal(used.get_extra_state(), before)
    if change == "load":
        used.load_state_dict(fresh.state_dict())
    else:
        used.reset_parameters()
        fresh.load_state_dict(dict(used.named_parameters()))
    assert_same(*(train(m, m, "delayed", (4, 32)) for m in (used, fresh)))


def stored_in_fp8():
    with te.quantized_model_init():
        return te.LayerNormMLP(32, 16)


MODULES = {
    "layer": lambda: small_layer(None, qk_norm_type="RMSNorm", init_method=lambda w: w.normal_()),
    "delayed gradient": lambda: te.Linear(32, 16, delay_wgrad_compute=True),
    "pieces": lambda: te.LayerNormLinear(32, 16, parameters_split=("a", "b")),
    "experts": lambda: te.GroupedLinear(2, 32, 16),
    "quantized": stored_in_fp8,
    "ops": lambda: ops.Sequential(
        ops.RMSNorm(32), ops.BasicLinear(32, 8), ops.Bias(8), ops.GEGLU()
    ),
}


@pytest.mark.parametrize("recipe", ["delayed", "block"])
@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.sampled
def test_a_module_can_be_copied_in_the_middle_of_a_step(device, kind, recipe):
    module, x = MODULES[kind]().to(device), torch.randn(4, 2, 32, device=device)

    def call(module, first):
        options = {} if kind == "ops" else {"is_first_microbatch": first}
        with region(recipe):
            return module(x, *[[5, 3]] * (kind == "experts"), **options)

    call(module, True).sum().backward()
    in_flight = call(module, False)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    for other in copies:
        assert_same(other.state_dict(), module.state_dict())
    expected = call(module, True)
    for other in copies:
        assert_same(call(other, False), expected)
    in_flight.sum().backward()


def test_attention_is_copied_with_its_cache_and_tracker():
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 1)
    options = {"attn_mask_type": "padding_causal", "qkv_format": "bshd", "layer_number": 1}
    get_tracker = partial(getitem, [tracker], 0)
    attention = te.MultiheadAttention(32, 2, get_rng_state_tracker=get_tracker, **options).eval()
    cache = te.InferenceParams(1, 8, num_heads_kv=2, head_dim_k=16, dtype=torch.float32)
    x, outputs = torch.randn(1, 4, 32).to(attention.proj.weight), []
    with torch.no_grad():
        cache.pre_step({0: 3})
        attention(x[:, :3], inference_params=cache)
        pair, unpickled = (attention, cache), pickle.loads(pickle.dumps(attention))
        for module, own in (copy.deepcopy(pair), (unpickled, copy.deepcopy(cache)), pair):
            own.pre_step({0: 1})
            outputs.append(module(x[:, 3:], inference_params=own))
    assert_same(outputs[:2], outputs[1:])


def test_a_pickle_says_when_it_lacks_an_initializer():
    layer = te.Linear(4, 4, init_method=lambda w: w.fill_(2))
    other = copy.deepcopy(layer)
    other.weight.data.zero_()
    other.reset_parameters()
    assert (other.weight == 2).all()
    with pytest.raises(RuntimeError, match="pickled without its init_method"):
        pickle.loads(pickle.dumps(layer)).reset_parameters()
