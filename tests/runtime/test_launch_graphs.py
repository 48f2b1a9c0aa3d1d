"""Launch lists that meet the same addresses again run as CUDA graphs, with the same bits."""

import copy

import pytest
import torch

import lamina.pytorch as te
from lamina.pytorch.runtime import launch_graphs, replay
from tests.support.oracle import RECIPES
from tests.support.training import assert_same, region

pytestmark = pytest.mark.gpu


def step(layer, recipe, size):
    x = torch.randn(64, 2, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with region(recipe):
        y = layer(size * x)
    y.backward(x.detach())
    results = [t.detach().cpu() for t in (y, x.grad, *(p.grad for p in layer.parameters()))]
    layer.zero_grad()
    return results


def trained(layer, recipe):
    torch.manual_seed(0)
    return [step(layer, recipe, size) for size in range(1, 40)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_graphs_give_the_bits_of_plain_calls(monkeypatch, recipe):
    from lamina.vendor.cuda_graph import Graph

    launches, launch = [], Graph.launch
    monkeypatch.setattr(Graph, "launch", lambda *call: launches.append(1) or launch(*call))
    monkeypatch.setattr(launch_graphs, "PLAIN_RUNS", 1)
    layer = te.TransformerLayer(256, 512, 4, params_dtype=torch.bfloat16)
    other = copy.deepcopy(layer)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        results = trained(layer, recipe)
    assert len(launches) > 40
    monkeypatch.setattr(replay, "_on_current_gpu", lambda tensor: False)
    assert_same(results, trained(other, recipe))


def test_a_capture_of_the_callers_own_takes_the_launches():
    layer = te.LayerNormMLP(256, 512, params_dtype=torch.bfloat16).requires_grad_(False)
    x, graph = torch.randn(64, 256, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    for _ in range(30):
        layer(x)
    with torch.cuda.graph(graph):
        outputs = [layer(x).clone() for _ in range(30)]
    x.normal_()
    graph.replay()
    assert_same(outputs, [layer(x)] * 30)
