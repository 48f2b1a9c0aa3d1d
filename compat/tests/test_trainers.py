"""Accelerate, Lightning and PEFT, unmodified."""

import lightning
import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import TERecipeKwargs
from lightning.pytorch.plugins import TransformerEnginePrecision
from torch import nn

import lamina.pytorch as te
from lamina.common.recipe import Float8CurrentScaling, Format

STEPS = 40


def network():
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 16))


def batch(device):
    x = torch.randn(64, 32, device=device)
    return x, x[:, :16].argmax(1)


def train(model, optimizer, x, y, backward=torch.Tensor.backward):
    losses = []
    for _ in range(STEPS):
        loss = F.cross_entropy(model(x).float(), y)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_trained_in_fp8(layers, losses, history):
    assert len(losses) == STEPS and losses[-1] < losses[0] / 4
    for layer in layers:
        assert type(layer) is te.Linear and layer.fp8
        for scaling in ("scaling_fwd", "scaling_bwd"):
            state = layer.fp8_meta[scaling]
            assert len(state.amax_history) == history and state.scale[0] != 1


def test_accelerate_trains_and_resumes_in_fp8(device, tmp_path):
    recipe = TERecipeKwargs(fp8_format="E4M3", amax_history_len=8, amax_compute_algo="max")
    accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[recipe])
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 1e-2))
    data = batch(device)
    losses = train(model, optimizer, *data, accelerator.backward)
    assert_trained_in_fp8([model[0], model[3]], losses, history=8)
    assert type(model[1]) is te.LayerNorm and model[0].fp8_meta["recipe"].fp8_format is Format.E4M3
    accelerator.save_state(tmp_path)
    onward = train(model, optimizer, *data, accelerator.backward)
    accelerator.load_state(tmp_path)
    assert train(model, optimizer, *data, accelerator.backward) == onward


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.losses = network(), []

    def training_step(self, data):
        loss = F.cross_entropy(self.network(data[0]).float(), data[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


@pytest.mark.parametrize("replace_layers", [None, True])
def test_lightning_trains_in_fp8(device, tmp_path, replace_layers):
    plugin = TransformerEnginePrecision(
        weights_dtype=torch.bfloat16,
        recipe={"fp8_format": "HYBRID", "amax_history_len": 4},
        replace_layers=replace_layers,
    )
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        plugins=plugin,
        max_epochs=1,
        barebones=True,
        default_root_dir=tmp_path,
    )
    with trainer.init_module():
        model = Classifier()
    trainer.fit(model, torch.utils.data.DataLoader([batch("cpu")] * STEPS, batch_size=None))
    assert_trained_in_fp8([model.network[0], model.network[3]], model.losses, history=4)
    assert model.network[0].weight.dtype is torch.bfloat16


def test_lightning_leaves_a_model_with_fp8_layers_as_it_is():
    model = nn.Sequential(te.Linear(32, 32), nn.Linear(32, 16))
    TransformerEnginePrecision(weights_dtype=torch.bfloat16).convert_module(model)
    assert type(model[1]) is nn.Linear


@pytest.mark.parametrize("fp8", [False, True])
def test_peft_trains_only_the_adapters(device, fp8):
    base = nn.Sequential(te.LayerNormLinear(32, 64), te.LayerNormMLP(64, 64), te.Linear(64, 16))
    frozen = [(parameter, parameter.detach().clone()) for parameter in base.parameters()]
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["0", "1", "2"]))
    assert [type(layer).__name__ for layer in base] == ["TeLinear"] * 3

    def forward(x):
        with te.autocast(enabled=fp8, recipe=Float8CurrentScaling()):
            return model(x)

    losses = train(forward, torch.optim.Adam(model.parameters(), 2e-2), *batch(device))
    assert losses[-1] < losses[0] / 4
    assert all(layer.base_layer.fp8 == fp8 for layer in base)
    assert all(torch.equal(*pair) for pair in frozen)
