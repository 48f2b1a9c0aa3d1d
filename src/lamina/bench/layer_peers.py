"""The layer workloads, and the same layer in plain PyTorch for the peers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class Workload(NamedTuple):
    """``gpt`` means LayerNorm, GELU and biases; otherwise RMSNorm, SwiGLU, RoPE and no biases."""

    batch: int
    length: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    gpt: bool = False


WORKLOADS = {
    "llama": Workload(4, 4096, 4096, 14336, 32, 8),
    "gpt": Workload(8, 2048, 4096, 16384, 32, 32, gpt=True),
    "small": Workload(1, 512, 1024, 4096, 16, 4),
}


def on_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention on cuDNN, which is PyTorch's fastest for large inputs."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return attend(q, k, v, is_causal=True)


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """PyTorch's attention, on ``[batch, length, heads, head size]``."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).transpose(1, 2)


class PlainLayer(nn.Module):
    """A pre-norm layer with fused QKV and gate weights."""

    def __init__(self, workload: Workload, dropout: float = 0.0, qk_norm: bool = False) -> None:
        super().__init__()
        self.workload, self.dropout = workload, dropout
        _, _, hidden, ffn, heads, kv_heads, gpt = workload
        norm = nn.LayerNorm if gpt else nn.RMSNorm
        self.attention_norm, self.mlp_norm = norm(hidden), norm(hidden)
        self.qkv = nn.Linear(hidden, hidden // heads * (heads + 2 * kv_heads), bias=gpt)
        self.proj = nn.Linear(hidden, hidden, bias=gpt)
        self.fc1 = nn.Linear(hidden, ffn if gpt else 2 * ffn, bias=gpt)
        self.fc2 = nn.Linear(ffn, hidden, bias=gpt)
        self.qk_norm = qk_norm
        if qk_norm:
            self.q_norm, self.k_norm = nn.RMSNorm(hidden // heads), nn.RMSNorm(hidden // heads)

    def forward(self, x: Tensor, angles: Tensor, core: Callable[..., Tensor] = on_cudnn) -> Tensor:
        """``angles`` is ``[length, 1, head size / 2]``."""
        _, _, hidden, ffn, heads, kv_heads, gpt = self.workload
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, hidden // heads))
        q, k, v = qkv.split([heads, kv_heads, kv_heads], -2)
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if not gpt:
            q, k = _rotate(q, angles), _rotate(k, angles)
        x = x + self._dropped(self.proj(core(q, k, v).flatten(-2)))
        inner = self.fc1(self.mlp_norm(x))
        if gpt:
            return x + self._dropped(self.fc2(F.gelu(inner, approximate="tanh")))
        return x + self._dropped(self.fc2(F.silu(inner[..., :ffn]) * inner[..., ffn:]))

    def _dropped(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.dropout else x


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    (x, y), cos, sin = heads.float().chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(heads.dtype)
