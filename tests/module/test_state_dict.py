"""Saving, loading and building on the meta device."""

import io
import pickle
import re
import struct
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import lamina.pytorch as te
from tests.support.oracle import RECIPES
from tests.support.training import assert_same, small_layer, train


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def as_bytes(data):
    return torch.tensor(list(data), dtype=torch.uint8)


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
@pytest.mark.parametrize("recipe", RECIPES)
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


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_manual_resumes_from_a_distributed_checkpoint(tmp_path):
    layer, model = small_layer(), small_layer()
    train(layer, layer, "delayed", (6, 2, 32))
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
    manual = (Path(__file__).parents[2] / "docs" / "fp8.md").read_text()
    sample = re.search(r"```py\n(.*?)```", manual, re.DOTALL)[1]
    exec(sample, {"torch": torch, "dcp": dcp, "model": model, "path": tmp_path})
    assert_same(model.state_dict(), layer.state_dict())
