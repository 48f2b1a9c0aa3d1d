"""Attention workloads, and a forward and backward step of each by Lamina and by its peers."""

import itertools
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import lamina.pytorch as te
from lamina.bench.timing import Step
from lamina.common.attention_problem import AttentionProblem, row_strides
from lamina.pytorch.attention.backends import cudnn
from lamina.vendor.cudnn_attention import Geometry

_DOCUMENTS = (
    *(8192, 4096, 3000, 2500, 2048, 1800, 1500, 1200, 1024, 1000, 900, 800, 700, 600),
    *(512, 500, 450, 400, 350, 300, 256, 200, 150, 128, 100, 61, 1),
)


class Workload(NamedTuple):
    """Self-attention in bfloat16, as "thd" if ``packed`` and otherwise as "bshd"."""

    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    causal: bool = True
    window: int = 0
    """How many keys a query sees at most; 0 for all."""
    packed: bool = False

    def flops(self) -> float:
        """Of forward and backward, which counts as 2.5 forwards."""
        pairs = 0.0
        for length in self.lengths:
            beyond = max(length - self.window, 0) if self.window else 0
            pairs += (length**2 - beyond**2) / (2 if self.causal else 1)
        return 3.5 * 4 * pairs * self.heads * self.head_size


WORKLOADS = {
    "4x4096": Workload((4096,) * 4),
    "1x16384": Workload((16384,)),
    "16x1024": Workload((1024,) * 16),
    "no mask": Workload((4096,) * 4, kv_heads=32, causal=False),
    "head 64": Workload((4096,) * 4, kv_heads=32, head_size=64),
    "head 256": Workload((4096,) * 4, heads=16, head_size=256),
    "packed": Workload(_DOCUMENTS, packed=True),
    "window": Workload((8192,) * 2, window=1024),
}


class Contest:
    """A workload's random tensors. Each step returns the output and the three gradients."""

    def __init__(self, workload: Workload) -> None:
        self.workload = w = workload
        rows = (sum(w.lengths),) if w.packed else (len(w.lengths), w.lengths[0])
        *self.qkv, self.dout = (
            torch.randn(*rows, heads, w.head_size, device="cuda", dtype=torch.bfloat16)
            for heads in (w.heads, w.kv_heads, w.kv_heads, w.heads)
        )
        for tensor in self.qkv:
            tensor.requires_grad_()
        totals = [0, *itertools.accumulate(w.lengths)]
        self.offsets = torch.tensor(totals, device="cuda", dtype=torch.int32)
        self.module = te.DotProductAttention(
            w.heads,
            w.head_size,
            num_gqa_groups=w.kv_heads,
            qkv_format="thd" if w.packed else "bshd",
            attn_mask_type="padding_causal" if w.packed else "causal" if w.causal else "no_mask",
            window_size=(w.window - 1, 0) if w.window else None,
        )
        self.arguments: dict[str, Any] = {}
        if w.packed:
            self.arguments = {"cu_seqlens_q": self.offsets, "cu_seqlens_kv": self.offsets}

    def chosen(self, backend: str | None = None) -> str:
        """The first word of ``explain``: the back end that runs, if one does."""
        with te.attention_backend(backend) if backend else nullcontext():
            return self.module.explain(*self.qkv, **self.arguments).split()[0]

    def lamina(self, backend: str | None = None) -> Step:
        """Through the public module, on ``backend`` or on the default one."""

        def step() -> list[Tensor]:
            with te.attention_backend(backend) if backend else nullcontext():
                return self._with_gradients(self.module(*self.qkv, **self.arguments))

        return step

    def flash(self) -> Step:
        """FlashAttention-2, as PyTorch ships it."""
        w = self.workload
        if not (w.packed or w.window):
            return lambda: self._sdpa(SDPBackend.FLASH_ATTENTION)
        offsets, longest = self.offsets if w.packed else None, max(w.lengths)
        options = {"window_size_left": w.window - 1, "window_size_right": 0}
        return lambda: self._with_gradients(
            torch.ops.aten._flash_attention_forward(
                *self.qkv, offsets, offsets, longest, longest, 0.0, True, False, **options
            )[0]
        )

    def cudnn(self) -> Step:
        """cuDNN through PyTorch, or where that is slow or refuses, its exact plan called bare."""
        w = self.workload
        if not (w.packed or w.window):
            return lambda: self._sdpa(SDPBackend.CUDNN_ATTENTION)
        q, k, v, dout = (t.detach().flatten(0, -3) for t in (*self.qkv, self.dout))
        problem = AttentionProblem(
            "bfloat16", w.heads, w.kv_heads, w.head_size, w.head_size, w.head_size**-0.5
        )._replace(left=w.window - 1, right=0)
        stats = q.new_empty((len(q), w.heads, 1), dtype=torch.float32)
        alike = (q, k, v, q, stats, dout, q, k, v)
        strides = tuple(row_strides("thd", t.stride()) for t in alike)
        offsets = [self.offsets.long() * t.stride(0) for t in alike]
        lengths, longest = [self.offsets.diff()] * 2, max(w.lengths)
        shape = q.device.index, problem, len(w.lengths), longest, longest, (len(q), len(q))

        def step() -> list[Tensor]:
            out, *grads = (torch.empty_like(t) for t in (q, q, k, v))
            operands = [q, k, v, out, stats, dout, *grads]
            for count in (5, 9):
                tensors = [*operands[:count], *offsets[:count], *lengths]
                cudnn.execute(Geometry(*shape, strides[:count]), tensors)
            return [out, *grads]

        return step

    def _sdpa(self, backend: SDPBackend) -> list[Tensor]:
        q, k, v = (t.transpose(1, 2) for t in self.qkv)
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(
                q, k, v, is_causal=self.workload.causal, enable_gqa=True
            )
        return self._with_gradients(out.transpose(1, 2))

    def _with_gradients(self, out: Tensor) -> list[Tensor]:
        return [out, *torch.autograd.grad(out, self.qkv, self.dout.view(out.shape))]
