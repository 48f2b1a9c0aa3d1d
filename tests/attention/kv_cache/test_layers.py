"""Whole layers with a cache give what they give on each whole sequence without one."""

import pytest
import torch

import lamina.pytorch as te
from lamina.pytorch.attention.inference import NonPagedKVCacheManager, PagedKVCacheManager
from tests.attention.kv_cache.schedule import MAX_BATCH, batched, new_cache, steps
from tests.support.measure import error

HIDDEN, SIZE, LONGEST = 64, 16, 40
OPTIONS = {
    "plain": ("bshd", 4, {}),
    "grouped_weight": ("sbhd", None, {"fuse_qkv_params": True, "rotary_pos_interleaved": True}),
    "norm_then_rope": ("thd", 16, {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True}),
    "rope_then_norm": ("bshd", None, {"qk_norm_type": "RMSNorm", "window_size": (6, 0)}),
    "rope_then_norm_packed": ("thd", 3, {"qk_norm_type": "LayerNorm"}),
}


class Model(torch.nn.Module):
    def __init__(self, layout, device, **options):
        super().__init__()
        shared = {"self_attn_mask_type": "padding_causal", "attn_input_format": layout, **options}
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(
                HIDDEN, 96, 4, 2, layer_number=n, init_method=wide, device=device, **shared
            )
            for n in (1, 2)
        )
        interleaved = options.get("rotary_pos_interleaved", False)
        self.table = te.RotaryPositionEmbedding(SIZE, 0.5, interleaved=interleaved)(LONGEST).to(
            device
        )
        self.layout = layout
        self.eval()

    def forward(self, x, **arguments):
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.table, **arguments)
        return x

    def uncached(self, tokens):
        x, (place,) = batched([tokens], self.layout)
        cu = torch.tensor([0, len(tokens)], dtype=torch.int32, device=x.device)
        return self(x, cu_seqlens_q=cu)[place]


def wide(weight):
    """Large enough for positions to matter to the scores."""
    torch.nn.init.normal_(weight, std=0.2)


@torch.no_grad()
def follow(model, cache, call, schedule, **extents):
    history = {}
    for step in filter(None, schedule):
        cache.pre_step(step)
        new = [torch.randn(n, HIDDEN, device=model.table.device) for n in step.values()]
        history = {
            name: torch.cat((history.get(name, tokens[:0]), tokens))
            for name, tokens in zip(step, new, strict=True)
        }
        x, places = batched(new, model.layout, **extents)
        out = call(x)
        for (name, count), place in zip(step.items(), places, strict=True):
            assert error(out[place], model.uncached(history[name])[-count:]) < 1e-5


def schedule(count):
    return steps(1, count, LONGEST, chunks=(1, 2, 9))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled
def test_layers_equal_their_uncached_selves(device, name):
    layout, page_size, options = OPTIONS[name]
    model = Model(layout, device, **options)
    cache = new_cache(device, LONGEST, 2, (SIZE, SIZE), torch.float32, page_size)
    follow(model, cache, lambda x: model(x, inference_params=cache), schedule(6))


@pytest.mark.parametrize("kernel_device", ["interpreter"], indirect=True)
@pytest.mark.parametrize("name", ["grouped_weight", "norm_then_rope"])
@pytest.mark.sampled
def test_fused_append_in_the_interpreter(kernel_device, name):
    layout, page_size, options = OPTIONS[name]
    model = Model(layout, kernel_device, **options)
    del model.layers[1]
    cache = new_cache(kernel_device, LONGEST, 2, (SIZE, SIZE), torch.float32, page_size)
    with te.attention_backend("reference"):
        follow(model, cache, lambda x: model(x, inference_params=cache), [{0: 2}, {1: 2, 0: 1}])


@pytest.mark.parametrize(
    ("base", "page_size"), [(NonPagedKVCacheManager, None), (PagedKVCacheManager, 4)]
)
def test_a_custom_manager_sees_every_append(device, base, page_size):
    seen = []

    class Watching(base):
        def step(self, layer_number, *arguments):
            seen.append(layer_number)
            return super().step(layer_number, *arguments)

    model = Model("bshd", device)
    cache = new_cache(
        device, LONGEST, 2, (SIZE, SIZE), torch.float32, page_size, custom_cache_manager=Watching
    )
    follow(model, cache, lambda x: model(x, inference_params=cache), schedule(5))
    assert seen == [1, 2] * 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "norm_then_rope"])
def test_one_compiled_graph_serves_every_step(name):
    layout, page_size, options = OPTIONS[name]
    model = Model(layout, torch.device("cpu"), **options)
    del model.layers[1]
    cache = new_cache(torch.device("cpu"), LONGEST, 2, (SIZE, SIZE), torch.float32, page_size)
    torch.compiler.reset()
    call = torch.compile(
        lambda x: model(x, inference_params=cache), fullgraph=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        follow(model, cache, call, schedule(4), batch=MAX_BATCH, length=9)


@pytest.mark.gpu
def test_one_cuda_graph_serves_every_step():
    device, graph = torch.device("cuda", 0), torch.cuda.CUDAGraph()
    model, cache = (
        Model("bshd", device),
        te.InferenceParams(MAX_BATCH, LONGEST, 2, SIZE, torch.float32),
    )
    static = torch.zeros(MAX_BATCH, 9, HIDDEN, device=device)
    cache.pre_step({"dummy": 1})
    with torch.no_grad():
        model(static, inference_params=cache)
        with torch.cuda.graph(graph):
            out = model(static, inference_params=cache)
    cache.reset()

    def replay(x):
        static.copy_(x)
        graph.replay()
        return out

    follow(model, cache, replay, schedule(20), batch=MAX_BATCH, length=9)


def test_first_use_allocates_on_the_layers_device_in_any_grad_mode(device):
    model = Model("bshd", device)
    with torch.inference_mode():
        cache = te.InferenceParams(2, LONGEST, 2, SIZE, torch.float32)
        cache.pre_step({0: 3})
        model(torch.randn(1, 3, HIDDEN, device=device), inference_params=cache)
    assert [k.device for k, _ in cache.cache_manager.cache.values()] == [device] * 2
    cache.pre_step({0: 1})
    out = model(torch.randn(1, 1, HIDDEN, device=device), inference_params=cache)
    with pytest.raises(NotImplementedError, match="inference_params has no backward"):
        out.sum().backward()


def test_cross_attention_bypasses_the_cache(device):
    model = Model("bshd", device, layer_type="decoder")
    cache = new_cache(device, LONGEST, 2, (SIZE, SIZE), torch.float32)
    x, memory = torch.randn(2, 1, 6, HIDDEN, device=device)
    layer, cu = model.layers[0], torch.tensor([0, 6], dtype=torch.int32, device=device)
    parts = []
    for part in x.split((4, 2), 1):
        cache.pre_step({0: part.shape[1]})
        parts.append(layer(part, encoder_output=memory, inference_params=cache))
    assert error(torch.cat(parts, 1), layer(x, encoder_output=memory, cu_seqlens_q=cu)) < 1e-5


def test_a_rope_table_that_is_too_short_is_refused():
    model = Model("bshd", torch.device("cpu"))
    cache = new_cache(torch.device("cpu"), 64, 2, (SIZE, SIZE), torch.float32)
    cache.pre_step({0: LONGEST})
    cache.pre_step({0: 1})
    with pytest.raises(ValueError, match="has 40 positions; it needs 41"):
        model(torch.randn(1, 1, HIDDEN), inference_params=cache)
