"""Recompute on equals recompute off, bit for bit."""

import copy
import random
import weakref
from functools import partial

import pytest
import torch
import torch.utils.checkpoint

import lamina.pytorch as te
from tests.support.measure import error
from tests.support.oracle import RECIPES, randomize
from tests.support.training import assert_same, region, small_layer, train

PLAIN = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
REENTRANT = partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)


def nested(outer, inner):
    return lambda f, x: outer(lambda x: inner(f, x * 1), x)


def offloading(f, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        return f(x)


CHECKPOINTS = {
    "ours": te.checkpoint,
    "torch": PLAIN,
    "reentrant": REENTRANT,
    "ours in ours": nested(te.checkpoint, partial(te.checkpoint, use_reentrant=False)),
    "torch in reentrant": nested(REENTRANT, PLAIN),
    "reentrant in torch": nested(PLAIN, REENTRANT),
    "reentrant in reentrant": nested(REENTRANT, REENTRANT),
    "hooks in torch": lambda f, x: PLAIN(lambda x: offloading(f, x).clamp(min=-1e30), x),
}
SIMPLE = ["ours", "torch", "reentrant"]
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [*zip(("off", "current", "block"), SIMPLE, strict=True), ("delayed", "ours")],
)
@pytest.mark.sampled
def test_two_layers_with_dropout(recipe, kind):
    layers = torch.nn.Sequential(
        *(small_layer(hidden_dropout=0.2, attention_dropout=0.1) for _ in "ab")
    )
    others, checkpoint = copy.deepcopy(layers), CHECKPOINTS[kind]
    run = partial(train, recipe=recipe, shape=(6, 2, 32), steps=range(2))
    actual = run(others, lambda x: checkpoint(others[1], checkpoint(others[0], x)))
    assert_same(actual, run(layers, layers))


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_mlp_recomputes_itself(device, recipe):
    mlp, other = (te.LayerNormMLP(32, 48, checkpoint=on, device=device) for on in (False, True))
    other.load_state_dict(mlp.state_dict())
    assert_same(train(other, other, recipe, (9, 32)), train(mlp, mlp, recipe, (9, 32)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_scales_follow_tiny_gradients(device, reentrant):
    layer = te.Linear(64, 64, device=device)
    other = copy.deepcopy(layer)
    for _ in range(3):
        x, grad = (
            torch.randn(64, 64).to(device).requires_grad_(),
            torch.randn(64, 64).to(device) * 1e-7,
        )
        with region("delayed"):
            outputs = layer(x), te.checkpoint(other, inp=x, use_reentrant=reentrant)
        plain, recomputed = (torch.autograd.grad(y, x, grad)[0] for y in outputs)
        assert_same(recomputed, plain)
        assert error(plain, grad @ layer.weight) < 0.09


def run_schedule(layers, calls, checkpoint, seed):
    """Micro-batches under any recipes, whose backward passes come in any order and any region."""
    draw, waiting, results = random.Random(seed), [], []
    torch.manual_seed(seed)

    def block(picks, x):
        for number, recipe in picks:
            with region(recipe):
                x = calls[number](x)
        return x

    for step in range(6):
        x = torch.randn(9, 32) * 10 ** draw.uniform(-1, 1)
        y = x = x.to(layers[0].weight.device).requires_grad_()
        with region(draw.choice(["delayed", "delayed", "current", "off", None, None])):
            for _ in range(2):
                inner = draw.choices([None, None, None, "delayed", "off"], k=2)
                y = checkpoint(partial(block, [(draw.randrange(2), name) for name in inner]), y)
        waiting.append((x, y))
        while waiting and (step == 5 or draw.random() < 0.4):
            x, y = waiting.pop(draw.randrange(len(waiting)))
            with region(draw.choice([None, "current"])):
                y.square().sum().backward()
            results += [y, x.grad]
    # A shared weight's gradients are added up in an order that depends on the checkpoint.
    return [*results, *(m.get_extra_state() for m in layers)], [m.weight.grad for m in layers]


def assert_schedule(device, kind, seed, wrap=lambda layer: layer):
    layers = [randomize(te.Linear(32, 32, device=device)) for _ in "ab"]
    others = copy.deepcopy(layers)
    actual = run_schedule(others, [*map(wrap, others)], CHECKPOINTS[kind], seed)
    expected = run_schedule(layers, layers, lambda f, x: f(x), seed)
    assert_same(actual[0], expected[0])
    assert all(error(a, b) < 1e-6 for a, b in zip(actual[1], expected[1], strict=True))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.sampled
@pytest.mark.versions
def test_random_schedules(device, kind, seed):
    assert_schedule(device, kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SIMPLE)
def test_random_schedules_of_compiled_modules(device, kind):
    with torch._dynamo.config.patch(recompile_limit=64):
        assert_schedule(device, kind, 0, torch.compile(backend="aot_eager", fullgraph=True))


@pytest.mark.slow
@pytest.mark.versions
def test_micro_batches_in_flight_with_a_checkpoint_inside_the_graph(device):
    layer, results = randomize(te.Linear(32, 32, device=device)), []
    other = copy.deepcopy(layer)
    whole = torch.compile(
        lambda x: PLAIN(lambda x: other(other(x)), x), backend="aot_eager", fullgraph=True
    )
    for call in (whole, lambda x: layer(layer(x))):
        torch.manual_seed(0)
        inputs = [(torch.randn(9, 32) * n).to(device).requires_grad_() for n in (1, 30, 0.01)]
        outputs = [region("delayed")(call)(x) for x in inputs]
        for y in outputs:
            y.square().sum().backward()
        results.append([*(x.grad for x in inputs), (layer if results else other).weight.grad])
    assert_same(*results)


@pytest.mark.parametrize("kind", SIMPLE)
@pytest.mark.versions
def test_a_checkpoint_that_is_dropped_frees_its_scales(kind):
    layer, x = te.Linear(32, 32, device="cpu"), torch.randn(4, 32, requires_grad=True)
    with region("delayed"):
        y = CHECKPOINTS[kind](layer, x)
    scales = weakref.ref(layer._linear_state.scales.scales_copy)
    train(layer, layer, "delayed", (4, 32), [0])
    assert scales() is not None
    del y
    assert scales() is None


def test_what_cannot_be_repeated_is_refused():
    layer, x = te.Linear(32, 32, device="cpu"), torch.randn(4, 32, requires_grad=True)
    with region("delayed"):
        y = REENTRANT(lambda x: x * torch.no_grad()(layer)(x), x)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        y.sum().backward()
    x.register_hook(layer)
    with pytest.raises(RuntimeError, match="during backward"):
        x.sum().backward()


@pytest.mark.parametrize("kind", [*SIMPLE, "rewinding"])
def test_attention_dropout_from_a_tracker(kind):
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 3)
    layer = small_layer(attention_dropout=0.3, get_rng_state_tracker=lambda: tracker)
    other, start = copy.deepcopy(layer), tracker.get_states()
    checkpoint = CHECKPOINTS.get(
        kind, partial(te.checkpoint, get_rng_state_tracker=lambda: tracker)
    )
    actual = train(other, partial(checkpoint, other), "off", (6, 2, 32), range(2))
    tracker.set_states(start)
    assert_same(actual, train(layer, layer, "off", (6, 2, 32), range(2)))


def test_the_tracker_is_rewound_and_then_goes_on():
    tracker = te.CudaRNGStatesTracker()
    x = torch.ones(50, device=te.Linear(1, 1).weight.device, requires_grad=True)

    def noisy(x):
        with tracker.fork():
            return x * torch.rand_like(x)

    results = []
    for call in (noisy, partial(te.checkpoint, noisy, get_rng_state_tracker=lambda: tracker)):
        tracker.reset()
        tracker.add("model-parallel-rng", 7)
        first, second = call(x), call(x)
        results.append([first, second, *torch.autograd.grad(first.sum(), x), noisy(x)])
    assert_same(*results)
    assert not torch.equal(first, second)


def test_the_tracker_refuses_repeats_and_leaves_the_default_stream_alone():
    tracker = te.CudaRNGStatesTracker()
    tracker.add("a", 1)
    for name, seed in (("a", 2), ("b", 1)):
        with pytest.raises(RuntimeError, match="already"):
            tracker.add(name, seed)
    with pytest.raises(KeyError, match="'b'"), tracker.fork("b"):
        pass
    weights = []
    for forked in (True, False):
        torch.manual_seed(0)
        if forked:
            weights.append(
                te.Linear(4, 4, get_rng_state_tracker=lambda: tracker, rng_tracker_name="a").weight
            )
        weights.append(te.Linear(4, 4).weight)
    assert torch.equal(weights[1], weights[2])
    assert not torch.equal(weights[0], weights[1])


def test_checkpoint_mlp_keeps_less_and_changes_nothing():
    layer, other = small_layer(), small_layer(checkpoint_mlp=True)
    other.load_state_dict(layer.state_dict())
    assert_same(*(train(m, m, "delayed", (6, 2, 32)) for m in (other, layer)))
    for module, keeps in ((layer, True), (other, False)):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=shapes: s.append(t.shape), id):
            module(torch.randn(7, 1, 32))
        assert ((7, 2 * 48) in shapes) == keeps


@pytest.mark.parametrize("kind", ["torch", "reentrant"])
def test_an_evaluation_between_forward_and_backward(kind):
    layer = te.Linear(32, 32, device="cpu")
    other = copy.deepcopy(layer)

    def call(x):
        y = CHECKPOINTS[kind](other, x)
        with torch.no_grad(), te.autocast(enabled=False):
            other(x)
        return y

    assert_same(train(other, call, "delayed", (9, 32)), train(layer, layer, "delayed", (9, 32)))
