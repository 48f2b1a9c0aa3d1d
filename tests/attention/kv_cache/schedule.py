"""Seeded schedules of sequences that join, grow and leave, and the batches that they make."""

import random

import torch

import lamina.pytorch as te

MAX_BATCH = 4


def steps(seed, count, longest, page_size=None, pages=None, chunks=(0, 1, 1, 2, 5, 17, 70)):
    """Step dicts that fit the limits, in ever-changing orders. Every other one only decodes."""
    rng, lengths, joined = random.Random(seed), {}, 0
    for number in range(count):
        names = [name for name in lengths if rng.random() > 0.15]
        while len(names) < MAX_BATCH and (not names or rng.random() < 0.5):
            names.append(f"s{joined}" if joined % 2 else -joined)
            joined += 1
        rng.shuffle(names)
        step, grown = {}, {}
        for name in names:
            new = 1 if number % 2 else rng.choice(chunks)
            after = {**grown, name: lengths.get(name, 0) + new}
            needed = sum(-(-n // page_size) for n in after.values()) if pages else 0
            if after[name] <= longest and needed <= (pages or 0):
                step[name], grown = new, after
        lengths = grown
        yield step


def new_cache(device, longest, heads, sizes, dtype, page_size=None, pages=None, **options):
    """A cache for layers 1 and 2 whose every slot starts as NaN."""
    paging = {"is_paged": True, "page_size": page_size, "total_num_pages": pages}
    with device:
        cache = te.InferenceParams(
            MAX_BATCH,
            longest,
            heads,
            sizes[0],
            dtype,
            sizes[1],
            **(paging if page_size else {}),
            **options,
        )
    for layer in (1, 2):
        cache.allocate_memory(layer)
        for tensor in cache.cache_manager.cache[layer]:
            tensor.fill_(torch.nan)
    for scales in cache.cache_manager.scales.values():
        scales.fill_(torch.nan)
    return cache


def through_fp8(x):
    """What an FP8 cache gives back for ``x [..., d]``, in float64."""
    least = (x.float().abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=2.0**-60)
    steps = torch.tensor([2 ** (n / 8) for n in range(8)], device=x.device).view(8, *[1] * x.dim())
    scales = (least * steps).bfloat16()
    rounded = (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double()
    errors = ((rounded - x.double() / scales) * steps).square().sum(-1, keepdim=True)
    return (rounded * scales).take_along_dim(errors.argmin(0, keepdim=True), 0)[0]


def batched(parts, layout, batch=None, length=None, fill=torch.nan):
    """The sequences ``parts`` as one tensor with ``fill`` in its padding, and the rows of each."""
    batch, length = batch or len(parts), length or max(1, *map(len, parts))
    shape = {"thd": (batch * length,), "bshd": (batch, length), "sbhd": (length, batch)}[layout]
    tensor, places, start = parts[0].new_full((*shape, *parts[0].shape[1:]), fill), [], 0
    for number, part in enumerate(parts):
        own, packed = slice(len(part)), slice(start, start + len(part))
        places.append({"thd": packed, "bshd": (number, own), "sbhd": (own, number)}[layout])
        tensor[places[-1]], start = part, start + len(part)
    return tensor, places
