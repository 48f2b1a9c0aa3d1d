"""A small Llama-style language model over bytes, built from Lamina's layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import lamina.pytorch as te

VOCABULARY = 256


class Size(NamedTuple):
    """The shape of the model, and of one batch: ``batch`` windows of ``context`` bytes."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    context: int
    batch: int

    @staticmethod
    def suiting(device: torch.device) -> "Size":
        """A size that learns to spell within a minute on ``device``."""
        if device.type == "cuda":
            return Size(layers=4, hidden=512, ffn=1536, heads=8, kv_heads=2, context=256, batch=16)
        return Size(layers=2, hidden=128, ffn=256, heads=4, kv_heads=2, context=64, batch=16)


class ByteLlama(torch.nn.Module):
    """RMSNorm, RoPE, grouped-query attention and SwiGLU. ``layer_options`` reach every layer."""

    def __init__(self, size: Size, **layer_options: Any) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, size.hidden)
        torch.nn.init.normal_(self.embedding.weight, std=0.1)
        self.rope = te.RotaryPositionEmbedding(size.hidden // size.heads)
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(
                size.hidden,
                size.ffn,
                size.heads,
                num_gqa_groups=size.kv_heads,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                layer_number=number,
                fuse_qkv_params=True,
                bias=False,
                activation="swiglu",
                normalization="RMSNorm",
                attn_input_format="bshd",
                **layer_options,
            )
            for number in range(1, size.layers + 1)
        )
        self.norm = te.RMSNorm(size.hidden)
        # PyTorch's own Linear ignores te.autocast, which keeps the logits out of FP8.
        self.head = torch.nn.Linear(size.hidden, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, shards: int = 1) -> Tensor:
        """Logits ``[batch, length, 256]`` of the byte after each of ``tokens [batch, length]``.

        Under context parallelism ``tokens`` is one of so many ``shards`` of each sequence.
        """
        x, angles = self.embedding(tokens), self.rope(tokens.shape[1] * shards)
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=angles)
        with torch.autocast(x.device.type, enabled=False):  # many CPUs are slow in bfloat16
            return self.head(self.norm(x.float()))

    @torch.no_grad()
    def sample(self, prompt: Tensor, count: int, temperature: float = 0.7) -> bytes:
        """Continue ``prompt [length]`` by ``count`` bytes, seeing ``length`` of them at a time."""
        tokens = prompt.long()
        for _ in range(count):
            logits = self(tokens[None, -len(prompt) :])[0, -1]
            tokens = torch.cat([tokens, (logits / temperature).softmax(0).multinomial(1)])
        return bytes(tokens[len(prompt) :].tolist())
