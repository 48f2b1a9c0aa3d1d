"""The layer workloads, and the same layer in plain PyTorch for the peers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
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


class PlainLayer(nn.Module):
    """A causal pre-norm layer with fused QKV and gate weights, on cuDNN's attention."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload
        _, _, hidden, ffn, heads, kv_heads, gpt = workload
        norm = nn.LayerNorm if gpt else nn.RMSNorm
        self.attention_norm, self.mlp_norm = norm(hidden), norm(hidden)
        self.qkv = nn.Linear(hidden, hidden // heads * (heads + 2 * kv_heads), bias=gpt)
        self.proj = nn.Linear(hidden, hidden, bias=gpt)
        self.fc1 = nn.Linear(hidden, ffn if gpt else 2 * ffn, bias=gpt)
        self.fc2 = nn.Linear(ffn, hidden, bias=gpt)

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        """``angles`` is ``[length, 1, head size / 2]``."""
        _, _, hidden, ffn, heads, kv_heads, gpt = self.workload
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, hidden // heads))
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
        if not gpt:
            q, k = _rotate(q, angles), _rotate(k, angles)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            context = F.scaled_dot_product_attention(
                q.transpose(1, 2),
                k.transpose(1, 2),
                v.transpose(1, 2),
                is_causal=True,
                enable_gqa=True,
            )
        x = x + self.proj(context.transpose(1, 2).flatten(2))
        inner = self.fc1(self.mlp_norm(x))
        if gpt:
            return x + self.fc2(F.gelu(inner, approximate="tanh"))
        return x + self.fc2(F.silu(inner[..., :ffn]) * inner[..., ffn:])


def _rotate(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    (x, y), cos, sin = heads.float().chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(heads.dtype)
