"""Launch lists that meet the same addresses again run as CUDA graphs, with the same bits."""

import copy
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data._utils import pin_memory

import lamina.pytorch as te
from lamina.pytorch.runtime import launch_graphs, replay
from tests.support.oracle import RECIPES
from tests.support.training import assert_same, region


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


@pytest.mark.gpu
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


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_other_threads_may_wait_for_the_device():
    layer = te.LayerNormMLP(256, 512, params_dtype=torch.bfloat16).requires_grad_(False)
    x, done = torch.randn(64, 256, device="cuda", dtype=torch.bfloat16), threading.Event()
    expected = layer(x)

    def wait():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wait)
        try:
            assert all(torch.equal(layer(x), expected) for _ in range(100))
        finally:
            done.set()
        waiting.result()


@pytest.fixture
def events(monkeypatch):
    """What reaches a driver that is not there."""
    seen = []

    def capture(work):
        seen.append("capture")
        return SimpleNamespace(launch=lambda stream: seen.append("graph"))

    for name in ("isCurrentStreamCapturing", "getCurrentRawStream", "getDevice"):
        monkeypatch.setattr(torch._C, f"_cuda_{name}", lambda *_: 0, raising=False)
    monkeypatch.setattr(launch_graphs, "_capture", capture)
    monkeypatch.setattr(launch_graphs, "_owners", [])
    monkeypatch.setattr(launch_graphs, "PLAIN_RUNS", 2)
    return seen


def run(graphs, events, count, address=0):
    events.clear()
    for _ in range(count):
        graphs.run((address,), events.append, "plain")
    return events


def test_no_capture_starts_beside_a_thread_that_uses_torch(events):
    graphs, started, done = launch_graphs.LaunchGraphs(), threading.Event(), threading.Event()
    users = threading.Thread(target=lambda: started.set() or done.wait(), daemon=True)
    users.start()
    started.wait()
    found = [*run(graphs, events, 6)]
    done.set()
    users.join()
    assert found == ["plain"] * 6
    assert run(graphs, events, 2) == ["capture", "graph", "graph"]


def test_a_data_loaders_thread_does_not_prevent_a_capture(events):
    inbox, done = queue.Queue(), threading.Event()
    scope = {"__name__": pin_memory.__name__, "torch": torch}
    loader = threading.Thread(target=eval("lambda q: q.get()", scope), args=[inbox], daemon=True)
    progress_bar = threading.Thread(target=done.wait, daemon=True)
    loader.start(), progress_bar.start()
    found = run(launch_graphs.LaunchGraphs(), events, 3)
    inbox.put(None), done.set()
    loader.join(), progress_bar.join()
    assert found == ["plain", "plain", "capture", "graph"]


def test_after_a_failed_capture_the_launches_run(events, monkeypatch):
    def fail(work):
        events.append("failure")
        raise RuntimeError("capturing launches failed")

    monkeypatch.setattr(launch_graphs, "_capture", fail)
    assert (
        run(launch_graphs.LaunchGraphs(), events, 9) == ["plain"] * 2 + ["failure"] + ["plain"] * 7
    )


def test_all_lists_share_one_limit(events, monkeypatch):
    monkeypatch.setattr(launch_graphs, "_MOST_SETS", 10)
    lists = [launch_graphs.LaunchGraphs() for _ in range(7)]
    for address in range(9):
        for graphs in lists:
            assert run(graphs, events, 3, address)[-1] == "graph"
            assert sum(map(len, lists)) <= 10
