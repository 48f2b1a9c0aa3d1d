"""The books that InferenceParams keeps, and its refusals."""

import numpy as np
import pytest
import torch

import lamina.pytorch as te
from tests.attention.kv_cache.schedule import MAX_BATCH, batched, new_cache, steps

CPU = torch.device("cpu")
OFFSETS = torch.tensor([0, 3, 4], dtype=torch.int32)
RIGHT_PADDING = (torch.arange(3) >= OFFSETS.diff()[:, None])[:, None, None]


def small_cache(device=CPU, page_size=4, pages=6):
    return new_cache(device, 16, 2, (8, 8), torch.float32, page_size, pages)


def attention(**options):
    options = {"qkv_format": "bshd", "attn_mask_type": "padding_causal", **options}
    return te.DotProductAttention(2, 8, **options)


def run_step(cache, step):
    """Store zeros for a step, so that it counts."""
    cache.pre_step(step)
    k = cache.cache_manager.cache[1][0].new_zeros(sum(step.values()), 2, 8)
    cache.step(1, k, k, "thd")


def books(cache):
    manager = cache.cache_manager
    tensors = cache.cu_seqlens_q, cache.cu_seqlens_kv, cache.get_seqlens_pre_step()
    lengths = [list(cache.sequences.items()), list(manager.sequences.items())]
    return [*lengths, *(t.tolist() for t in (*tensors, manager.page_table))]


def test_lengths_follow_the_mapping(device):
    cache = small_cache(device)
    run_step(cache, {7: 5, "x": 2})
    cache.pre_step({3: np.int64(1), 7: 2})
    assert books(cache)[0] == [(3, 1), (7, 7)]
    assert books(cache)[2:5] == [[0, 1, 3, 3, 3], [0, 1, 8, 8, 8], [0, 5, 0, 0]]
    cache.reset()
    assert books(cache) == books(small_cache(device))


def test_pages_are_never_shared_moved_or_lost(device):
    cache, owned = small_cache(device, 3, 11), {}
    tensors = (cache.cu_seqlens_q, cache.cu_seqlens_kv, cache.cache_manager.page_table)
    addresses = [t.data_ptr() for t in tensors]
    for step in steps(0, 150 if device.type == "cpu" else 30, 16, 3, 11, chunks=(0, 1, 4, 9)):
        run_step(cache, step)
        rows, before = cache.cache_manager.page_table.tolist(), owned
        owned = {
            name: rows[n][: -(-length // 3)]
            for n, (name, length) in enumerate(cache.sequences.items())
        }
        in_use = [page for pages in owned.values() for page in pages]
        assert len(set(in_use)) == len(in_use) and set(in_use) <= set(range(11))
        assert sum(map(sum, rows)) == sum(in_use)  # unused entries are 0
        for name in owned.keys() & before.keys():
            assert owned[name][: len(before[name])] == before[name]
    cache.pre_step({"a": 15, "b": 15, "c": 3})
    tensors = (cache.cu_seqlens_q, cache.cu_seqlens_kv, cache.cache_manager.page_table)
    assert [t.data_ptr() for t in tensors] == addresses


@pytest.mark.parametrize(
    ("step", "kind", "message"),
    [
        (dict.fromkeys(range(6), 1), ValueError, "max_batch_size=4 by 2"),
        ({1: 1, 0: 10}, ValueError, "sequence 0 to 19 tokens.*max_sequence_length=16 by 3"),
        ({0: 4, 2: 16}, ValueError, "needs 8 pages.*total_num_pages=6 by 2"),
        ({0: 1, 1: -1}, ValueError, r"step_dict\[1\] is -1"),
        ({0: 1.0}, TypeError, r"step_dict\[0\] is 1.0"),
        ({torch.tensor(0): 1}, TypeError, "tensor"),
        ([(0, 1)], TypeError, "step_dict is a list"),
    ],
)
def test_a_refused_step_changes_nothing(step, kind, message):
    cache = small_cache()
    run_step(cache, {0: 9, 1: 12})
    before = books(cache)
    with pytest.raises(kind, match=message):
        cache.pre_step(step)
    assert books(cache) == before
    cache.pre_step({2: 12, 0: 3})  # it fits only because sequence 1 frees its pages


@pytest.mark.parametrize("page_size", [None, 3])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
def test_step_and_the_dense_copy_follow_the_batch(device, page_size, layout):
    cache, history = small_cache(device, page_size, None), {}
    for step in ({0: 5, 1: 2, 2: 3}, {2: 4, 3: 1, 1: 1}):
        cache.pre_step(step)
        new = {name: torch.randn(count, 2, 8, device=device) for name, count in step.items()}
        history = {n: torch.cat((history.get(n, k[:0]), k)) for n, k in new.items()}
        k = batched(list(new.values()), layout)[0]
        k_cache, _, cu_q, cu_kv, longest, name = cache.step(1, k, -k, layout)
    assert cu_q is cache.cu_seqlens_q and cu_kv is cache.cu_seqlens_kv
    assert (longest, name) == (16, "bshd" if layout == "bshd" else f"{layout}_2bshd")
    expected = batched(list(history.values()), "bshd", length=16, fill=0)[0]
    dense_k, dense_v = cache.convert_paged_to_nonpaged(1)
    assert torch.equal(dense_k, expected) and torch.equal(dense_v, -expected)
    if page_size is None:
        assert all(torch.equal(k_cache[n, : len(k)], k) for n, k in enumerate(history.values()))


def test_a_module_may_repeat_a_step_but_two_may_not_share_a_layer():
    cache, first, second, x = small_cache(), attention(), attention(), torch.randn(1, 3, 2, 8)
    cache.pre_step({0: 3})
    assert second.explain(x, x, x, inference_params=cache).startswith("reference")
    out = first(x, x, x, inference_params=cache)
    with pytest.raises(ValueError, match="two modules with layer_number=1"):
        second(x, -x, -x, inference_params=cache)
    assert torch.equal(cache.convert_paged_to_nonpaged(1)[0][:, :3], x)
    assert torch.equal(first(x, x, x, inference_params=cache), out)
    cache.pre_step({1: 3})
    assert torch.equal(second(x, x, x, inference_params=cache), out)


@pytest.mark.parametrize(
    ("shape", "options", "kind", "message"),
    [
        ((1, 3), {}, ValueError, "a batch of 2 or more"),
        ((MAX_BATCH + 1, 3), {}, ValueError, "max_batch_size=4"),
        ((2, 2), {}, ValueError, "a length of at least 3"),
        ((3,), {"qkv_format": "thd"}, ValueError, "at least 4 tokens"),
        ((2, 3), {"attn_mask_type": "causal"}, ValueError, "attn_mask_type is 'causal'"),
        ((4,), {"qkv_format": "thd", "pad_between_seqs": True}, ValueError, "pad_between_seqs"),
        ((2, 3), {"attention_mask": RIGHT_PADDING.flip(-1)}, ValueError, "hides tokens"),
        ((4,), {"qkv_format": "thd", "cu_seqlens_q": OFFSETS // 2}, ValueError, "q differs"),
        ((8,), {"qkv_format": "thd", "cu_seqlens_q_padded": OFFSETS * 2}, ValueError, "differs"),
        ((2, 3), {"inference_params": object()}, TypeError, "inference_params is a object"),
    ],
)
def test_a_call_that_does_not_suit_its_step_is_refused(shape, options, kind, message):
    cache, x = small_cache(), torch.randn(*shape, 2, 8)
    cache.pre_step({0: 3, 1: 1})
    with pytest.raises(kind, match=message):
        attention()(x, x, x, **{"inference_params": cache, **options})
    assert cache.cache_manager.cache[1][0].isnan().all()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_descriptions_that_agree_with_the_step_change_nothing(device, compiled):
    cache, module, x = small_cache(device), attention(), torch.randn(2, 3, 2, 8, device=device)
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    mask, offsets = RIGHT_PADDING.to(device), OFFSETS.to(device)
    given = {"inference_params": cache, "cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    for _ in range(2):
        cache.pre_step({0: 3, 1: 1})
        out = call(x, x, x, mask, **given)
        assert torch.equal(out, module(x, x, x, inference_params=cache))
    if device.type == "cpu":
        with pytest.raises(RuntimeError if compiled else ValueError, match="hides tokens"):
            call(x, x, x, ~mask, **given)


def test_tensors_that_do_not_suit_the_cache_are_refused():
    cache, x = small_cache(), torch.randn(1, 1, 2, 8)
    with pytest.raises(ValueError, match="call its pre_step"):
        attention()(x, x, x, inference_params=cache)
    cache.pre_step({0: 1})
    with pytest.raises(TypeError, match=r"inference_params has dtype torch\.float32"):
        attention()(*[x.bfloat16()] * 3, inference_params=cache)
    with pytest.raises(ValueError, match="num_heads_kv"):
        attention(num_gqa_groups=1)(x, x[:, :, :1], x[:, :, :1], inference_params=cache)


@pytest.mark.parametrize(
    "options",
    [
        {"num_heads_kv": None},
        {"head_dim_k": 0},
        {"dtype": None},
        {"max_sequence_length": 1.5},
        {"qkv_format": "bhsd"},
        {"page_size": None},
        {"total_num_pages": 0},
        {"custom_cache_manager": dict},
    ],
)
def test_bad_constructor_arguments_are_named(options):
    sizes = {"max_sequence_length": 8, "num_heads_kv": 1, "head_dim_k": 8, "page_size": 4}
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        te.InferenceParams(2, **{**sizes, "dtype": torch.float32, "is_paged": True, **options})
