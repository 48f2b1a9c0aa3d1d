"""A step that fails does not count, and a layer that cannot decode rightly raises."""

import random
from contextlib import contextmanager, nullcontext

import pytest
import torch

import lamina.pytorch as te
from lamina.pytorch.attention.inference import PagedKVCacheManager
from lamina.pytorch.attention.kv_cache import managers, progress
from lamina.pytorch.attention.kv_cache.cached import watch
from tests.attention import oracle
from tests.attention.kv_cache.schedule import MAX_BATCH, batched
from tests.support.measure import error

SIZE, LONGEST = 8, 12
CPU = torch.device("cpu")


class Injected(Exception):
    pass


def fail(*_):
    raise Injected


class Server:
    """Layers of bare attention and their cache, beside the tokens of the steps that succeeded."""

    def __init__(self, device=CPU, numbers=(1, 2, 3), page_size=None, pages=None, **options):
        paging = {"is_paged": bool(page_size), "page_size": page_size, "total_num_pages": pages}
        with device:
            self.cache = te.InferenceParams(
                MAX_BATCH, LONGEST, 1, SIZE, torch.float32, **paging, **options
            )
        shared = {"qkv_format": "bshd", "attn_mask_type": "padding_causal"}
        modules = {n: te.DotProductAttention(1, SIZE, layer_number=n, **shared) for n in numbers}
        self.layers, self.device, self.history = [modules[n] for n in numbers], device, {}

    def model(self, x, stop=None):
        """``stop`` is a depth, and whether to fail "before" its layer or "inside" its MLP."""
        for depth, layer in enumerate(self.layers):
            if stop == (depth, "before"):
                fail()
            with watch(self.cache, layer.layer_number):
                x = x + layer(x, x, x.roll(1, -1), inference_params=self.cache)[:, :, None]
                if stop == (depth, "inside"):
                    fail()
        return x

    def draw(self, step):
        self.new = {n: torch.randn(count, 1, SIZE, device=self.device) for n, count in step.items()}
        x, self.places = batched(list(self.new.values()), "bshd", MAX_BATCH, 5, fill=0)
        return x

    def verify(self, out):
        self.history = {
            name: torch.cat((self.history.get(name, new[:0]), new))
            for name, new in self.new.items()
        }
        assert dict(self.cache.sequences) == {name: len(x) for name, x in self.history.items()}
        for (name, new), place in zip(self.new.items(), self.places, strict=True):
            if len(new):
                x = self.history[name].double()
                allow = torch.ones(len(x), len(x), dtype=torch.bool, device=self.device).tril()
                for _ in self.layers:
                    x = x + oracle.attend(x, x, x.roll(1, -1), allow)[0]
                assert error(out[place], x[-len(new) :]) < 1e-5

    def succeed(self, step, call=None):
        self.cache.pre_step(step)
        self.verify((call or self.model)(self.draw(step)))

    def stop(self, step, where):
        self.cache.pre_step(step)
        with pytest.raises(Injected):
            self.model(self.draw(step), where)


def random_step(rng, lengths, fresh):
    names = [name for name in lengths if rng.random() < 0.75] + [fresh] * (rng.random() < 0.6)
    rng.shuffle(names)
    return {name: rng.choice((0, 1, 1, 2, 5)) for name in names} or {fresh: 3}


@pytest.mark.parametrize(("page_size", "pages"), [(None, None), (2, 10)])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.sampled
def test_random_steps_with_failures(device, page_size, pages, seed):
    rng, server = random.Random(seed), Server(device, page_size=page_size, pages=pages)
    cache, left_out = server.cache, set()
    server.succeed({"first": 4})
    for number in range(70):
        lengths = {name: len(x) for name, x in server.history.items()}
        step = random_step(rng, lengths, number)
        after = [lengths.get(name, 0) + count for name, count in step.items()]
        is_full = len(step) > MAX_BATCH or max(after) > LONGEST
        if is_full or (pages and sum(-(-n // page_size) for n in after) > pages):
            with pytest.raises(ValueError, match=r"exceeds|was lost"):
                cache.pre_step(step)
            continue
        try:
            cache.pre_step(step)
        except ValueError as refusal:
            assert "was lost" in str(refusal) and left_out & step.keys()
            continue
        stop = rng.randrange(3), rng.choice(("before", "inside"))
        if rng.random() < 0.5 and any(step.values()):
            with pytest.raises(Injected):
                server.model(server.draw(step), stop)
            left_out |= lengths.keys() - step.keys()
            retry = rng.choice(("other step", "same step", "forward"))
            if retry != "forward" and stop in ((1, "before"), (2, "before")):
                cache.cancel_step()
            if retry == "other step":
                continue
            if retry == "same step":
                cache.pre_step(step)
            elif stop[1] == "before":  # no layer saw it, so only the same input may be repeated
                x = batched(list(server.new.values()), "bshd", MAX_BATCH, 5, fill=0)[0]
                server.verify(server.model(x))
                left_out = set()
                continue
        server.verify(server.model(server.draw(step)))
        left_out = set()


@pytest.mark.parametrize("where", [(0, "before"), (0, "inside"), (2, "inside")])
def test_the_very_first_step_fails(where):
    server = Server()
    server.stop({"a": 4}, where)
    server.succeed({"a": 4})
    server.succeed({"a": 1})


@pytest.mark.parametrize(("where", "retry"), [((1, "before"), 4), ((0, "before"), 2)])
def test_a_first_failure_that_no_layer_saw_is_refused_later(where, retry):
    server = Server()
    server.stop({"a": 4}, where)
    with pytest.raises(ValueError, match="has not stored the earlier tokens"):
        server.succeed({"a": retry})
    server.succeed({"b": 2})


def test_a_cancelled_step_does_not_count():
    server = Server()
    server.succeed({"a": 3})
    server.cache.pre_step({"a": 2})
    server.model(server.draw({"a": 2}))
    server.cache.cancel_step()
    assert server.cache.sequences == {"a": 3}
    server.succeed({"a": 1})


def test_a_stray_call_does_not_cancel_a_finished_step():
    server = Server()
    server.succeed({"a": 3})
    with pytest.raises(TypeError):
        server.model(server.draw({"a": 1}).bfloat16())
    server.succeed({"a": 1})


def test_a_retry_may_start_at_the_layer_that_failed():
    server = Server()
    server.succeed({"a": 3})
    layers, x = server.layers, server.draw({"a": 2})
    server.cache.pre_step({"a": 2})
    server.layers = layers[:2]
    x = server.model(x)
    server.layers = layers[2:]
    with pytest.raises(Injected):
        server.model(x, (0, "inside"))
    out, server.layers = server.model(x), layers
    server.verify(out)
    server.succeed({"a": 1})


@pytest.mark.parametrize("pages", [2, 4])
def test_a_sequence_that_a_failed_step_finished_is_back_or_refused(pages):
    server = Server(page_size=2, pages=pages)
    server.succeed({"a": 3})
    server.stop({"b": 4}, (2, "inside"))
    with pytest.raises(ValueError, match="'a' was lost") if pages == 2 else nullcontext():
        server.succeed({"a": 1})
    server.succeed({"b": 4})


def test_pre_step_fails_while_it_hands_out_pages(monkeypatch):
    server = Server(page_size=2, pages=6)
    server.succeed({"a": 3, "b": 5})
    with monkeypatch.context() as patch, pytest.raises(Injected):
        patch.setattr(managers, "staged", fail)
        server.cache.pre_step({"c": 5, "a": 3})
    server.succeed({"b": 1, "a": 3})
    server.succeed({"b": 5})


def test_a_manager_with_books_of_its_own_is_not_rewound():
    class Own(PagedKVCacheManager):
        def pre_step(self, step_dict):
            return super().pre_step(step_dict)

    server = Server(page_size=2, custom_cache_manager=Own)
    server.succeed({"a": 3})
    server.stop({"a": 1}, (1, "inside"))
    with pytest.raises(ValueError, match="custom manager"):
        server.cache.pre_step({"a": 1})
    server.succeed({"b": 2})


def test_a_step_that_leaves_out_a_layer_is_refused_until_it_is_cancelled():
    server = Server()
    server.succeed({"a": 3})
    server.stop({"a": 1}, (1, "before"))
    with pytest.raises(ValueError, match="left out layer_number=2"):
        server.cache.pre_step({"a": 1})
    server.cache.cancel_step()
    server.succeed({"a": 1})


def test_keys_that_are_copied_in_count():
    source, server = Server(), Server()
    server.succeed({"other": 1})
    server.cache.reset()
    source.succeed({"a": 4})
    server.cache.pre_step({"a": 4})
    for layer, pages in server.cache.cache_manager.cache.items():
        for ours, theirs in zip(pages, source.cache.cache_manager.cache[layer], strict=True):
            ours.copy_(theirs)
    server.history = source.history
    server.succeed({"a": 1})


@pytest.mark.parametrize("numbers", [(1, 1), (1, 2, 1)])
def test_a_layer_at_two_depths_is_right_until_it_is_refused(device, numbers):
    server = Server(device, numbers)
    server.succeed({"a": 4})
    with pytest.raises(ValueError, match=r"layer_number=1 stored different keys.*two depths"):
        server.cache.pre_step({"a": 1})


def compiled(server, after=lambda x: x):
    torch.compiler.reset()

    def backend(graph, _):
        return lambda *inputs: after(graph(*inputs))

    for layer in server.layers:
        server.cache.allocate_memory(layer.layer_number)
    return torch.compile(server.model, fullgraph=True, backend=backend)


@pytest.mark.slow
@torch.no_grad()
def test_compiled_steps_that_fail():
    server, failures = Server(numbers=(1, 2)), []
    call = compiled(server, lambda outputs: failures.pop()() if failures else outputs)
    with torch._dynamo.config.patch(error_on_recompile=True):
        server.succeed({"a": 3}, call)
        server.cache.pre_step({"a": 1, "b": 2})  # and the model is never called
        server.cache.pre_step({"a": 6})
        with pytest.raises(ValueError, match="a length of at least 6"):
            call(server.draw({"a": 1}))
        server.cache.pre_step({"a": 1})
        failures.append(fail)
        with pytest.raises(Injected):  # after every append
            call(server.draw({"a": 1}))
        server.succeed({"a": 1}, call)
        server.succeed({"b": 2, "a": 1}, call)


@pytest.mark.slow
def test_a_compiled_layer_at_two_depths_is_refused():
    server = Server(numbers=(1, 1))
    server.succeed({"a": 4}, compiled(server))
    with pytest.raises(ValueError, match="two depths"):
        server.cache.pre_step({"a": 1})


@contextmanager
def patched(target, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, name, value)
        yield


def captured(server):
    """A CUDA graph of the model; on a CPU, a call that the cache likewise sees only once."""
    server.cache.pre_step({"warm-up": 1})
    static = server.draw({"warm-up": 1})[:, :1].clone()
    for _ in range(2):
        server.model(static)
    graph = torch.cuda.CUDAGraph() if static.is_cuda else None
    with torch.cuda.graph(graph) if graph else patched(progress, "is_capturing", lambda _: True):
        out = server.model(static)
    server.cache.reset()

    def replay(x):
        static.copy_(x[:, :1])
        if graph:
            graph.replay()
            return out
        with patched(progress.Progress, "store", lambda *_: None):
            return server.model(static)

    return replay


def test_failures_between_replays(device):
    server = Server(device)
    replay = captured(server)
    server.succeed({"a": 1}, replay)
    server.stop({"a": 1, "b": 4}, (0, "before"))  # too long for the graph
    server.succeed({"a": 1, "b": 4})
    server.succeed({"b": 1, "a": 1}, replay)
    server.stop({"a": 1, "b": 1}, (1, "inside"))
    server.cache.pre_step({"a": 1, "b": 1})
    server.cache.cancel_step()
    for _ in range(2):
        server.succeed({"a": 1, "b": 1}, replay)


def test_a_graph_with_a_layer_at_two_depths_is_refused(device):
    server = Server(device, (1, 1))
    server.succeed({"a": 1}, captured(server))
    with pytest.raises(ValueError, match="CUDA graph runs a layer twice"):
        server.cache.pre_step({"a": 1})
