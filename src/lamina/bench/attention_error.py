"""``lamina bench attention --measure error``: FP8 attention against float64, beside TE's."""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lamina.bench import report
from lamina.bench.te import OURS, THEIRS, libraries
from lamina.pytorch.runtime.device import resolve

LENGTH, HEADS, SEEDS = 4096, (8, 2), 8
SIZE = 128
"""The peer has no FP8 attention for heads of 64."""
RESULTS = ("output", "dQ", "dK", "dV")
_STEPS = 5
"""On each input, so that the peer's delayed scales come to fit it. The last one counts."""


def _channels(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1], device=x.device) % 64 == 5


INPUTS: dict[str, Callable[[Tensor, str], Tensor]] = {
    "normal": lambda x, _: x,
    "large scores": lambda x, name: x * (2.5 if name in "qk" else 1),
    "large values": lambda x, _: x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 0.001),
    "large channels": lambda x, name: x * (1 + 5 * _channels(x) * (name in "qk")),
    "large tokens": lambda x, _: x * (1 + 9 * (torch.rand_like(x[..., :1]) < 0.01)),
    "offset keys": lambda x, name: x + 20 * _channels(x) * (name == "k"),
}
"""What each kind makes of normally distributed ``q``, ``k`` or ``v``."""


def _both_passes(attend: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    out = attend(*leaves).view_as(tensors[3])
    return out.detach(), *torch.autograd.grad(out, leaves, tensors[3])


def _exactly(*qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def _in_fp8(library: str) -> Callable[..., Tensor]:
    te = import_module(f"{library}.pytorch")
    recipes = import_module(f"{library}.common.recipe")
    recipe = recipes.DelayedScaling(amax_history_len=1, fp8_dpa=True)
    module = te.DotProductAttention(HEADS[0], SIZE, HEADS[1], qkv_format="bshd")
    # In a model, the first linear layer's backward is what renews the gradients' delayed scales.
    first = te.Linear(SIZE, 16, params_dtype=torch.bfloat16)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        forced = te.attention_backend("fp8") if library == OURS else nullcontext()
        with te.autocast(recipe=recipe), forced:
            out: Tensor = module(q + 0 * first(q[0, :16, 0].contiguous()).sum(), k, v)
        return out

    return attend


def _errors(kind: str, seed: int, contenders: list[Callable[..., Tensor]]) -> Tensor:
    """``[contender, result]``: the norm of each error over that of the exact result."""
    torch.manual_seed(seed)
    q, k, v, dout = (
        torch.randn(1, LENGTH, HEADS[n], SIZE, device=resolve(None)) for n in (0, 1, 1, 0)
    )
    tensors = [x.bfloat16() for x in (*map(INPUTS[kind], (q, k, v), "qkv"), dout)]
    exact = _both_passes(_exactly, *(x.double() for x in tensors))
    found = [[_both_passes(c, *tensors) for _ in range(_STEPS)][-1] for c in contenders]
    return torch.stack(
        [
            torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)])
            for results in found
        ]
    )


def run(json: Path | None) -> None:
    """Each figure is a root mean square over the seeds, in percent."""
    peers, rows, above = libraries(), [], []
    contenders = [_in_fp8(library) for library in peers]
    for kind in INPUTS:
        found = torch.stack([_errors(kind, seed, contenders) for seed in range(SEEDS)])
        means = (100 * found.square().mean(0).sqrt()).tolist()
        row: report.Row = {"input": kind} | dict(zip(RESULTS, means[0], strict=True))
        if THEIRS in peers:
            row |= {f"TE {name}": x for name, x in zip(RESULTS, means[1], strict=True)}
            above += (~(found[:, 0] <= found[:, 1])).flatten().tolist()
        rows.append(row)
    summary = {"errors compared": len(above), "above TE's": sum(above)} if above else {}
    report.publish("FP8 attention's error against float64, in percent", rows, json, summary)
