"""A decoding step through ``skinny_linear``: four launches a layer, beside attention's."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lamina.common.skinny_problem import MOST_ROWS, SkinnyProblem
from lamina.pytorch.hf.attention import Attention
from lamina.pytorch.hf.families import LayerForm
from lamina.pytorch.hf.layer import Layer
from lamina.pytorch.hf.mlp import MLP
from lamina.pytorch.hf.model import Head
from lamina.pytorch.hf.norm import norm_of
from lamina.pytorch.hf.override import fusable
from lamina.pytorch.hf.projection import Pieces
from lamina.pytorch.matmul.skinny import skinny_linear
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.autocast_state import current_region
from lamina.pytorch.runtime.device import capabilities, runs_kernels
from lamina.pytorch.runtime.inputs import autocast_dtype

_MOST_PLAIN_ROWS = 32
"""Beyond this, a 16-bit weight is left to cuBLASLt."""


class _Gemm(NamedTuple):
    """The arguments of ``skinny_linear`` that hold for a whole call of ``generate``."""

    problem: SkinnyProblem
    weights: list[Operand]
    gamma: Tensor | None
    bias: Tensor | None


class Skinny:
    """``most_rows`` is the largest batch to run this way; 0 if that might change the result."""

    def __init__(self, model: Any) -> None:
        head, decoder, self.most_rows = model.lm_head, model.model, 0
        weight = model.get_input_embeddings().weight
        if fusable(head, Head) is None or type(head.weight) is not nn.Parameter:
            return
        if weight.itemsize != 2 or autocast_dtype(weight) or current_region().key:
            return
        self._dtype = weight.dtype
        self._head: Any = self._gemm(Pieces([head.weight], [head.bias], []), decoder.norm)
        self._layers: Any = {layer: self._gemms(layer) for layer in decoder.layers}
        gemms: list[Any] = [self._head, *(gemm for four in self._layers.values() for gemm in four)]
        if not runs_kernels(weight) or any(gemm is None for gemm in gemms):
            return
        if all(gemm.weights[0].scale is None for gemm in gemms):
            self.most_rows = _MOST_PLAIN_ROWS
        elif not capabilities(weight.device).no_fp8:
            self.most_rows = MOST_ROWS

    def layer(self, layer: Any, x: Tensor, keywords: dict[str, Any]) -> Tensor:
        """What ``layer(x, **keywords)`` gives for ``x [rows, 1, features]``."""
        gemms: Sequence[_Gemm] = self._layers[layer]
        (qkv, out, up, down), attention, x = gemms, layer.self_attn, x[:, 0]
        context = attention._lamina.attend(attention, skinny_linear(x, *qkv)[:, None], keywords)
        x = skinny_linear(context[:, 0], *out, addend=x)
        return skinny_linear(skinny_linear(x, *up), *down, addend=x)[:, None]

    def logits(self, x: Tensor) -> Tensor:
        """The final norm and the output projection."""
        return skinny_linear(x, *self._head)

    def _gemms(self, layer: Any) -> list[_Gemm | None]:
        whole, attention = fusable(layer, Layer), fusable(layer.self_attn, Attention)
        mlp = fusable(layer.mlp, MLP)
        activation = None if mlp is None else mlp.activation(layer.mlp)
        if not (whole and attention and mlp and activation and activation.gated):
            return [None]
        around = whole.around(layer, 0), whole.around(layer, 1)
        if whole.form.before != LayerForm().before or any(s[1:] != (None, 1) for s in around):
            return [None]
        qkv, out, up, down = map(
            Pieces.of, (*attention.children(layer.self_attn), *mlp.children(layer.mlp))
        )
        return [
            self._gemm(qkv, around[0][0]),
            self._gemm(out),
            self._gemm(up, around[1][0], activation.function),
            self._gemm(down),
        ]

    def _gemm(self, pieces: Pieces | None, norm: Any = None, gate: str = "") -> _Gemm | None:
        kind = norm_of(norm)
        if pieces is None or pieces.adapters or (norm and (kind is None or kind.gamma_offset)):
            return None
        weights, biases, _ = pieces
        stored = [weight for weight in weights if isinstance(weight, QuantizedTensor)]
        if stored and (len(stored) < len(weights) or any(w._format.blocked for w in stored)):
            return None
        gamma = None if norm is None else norm.weight
        if any(t is not None and t.dtype != self._dtype for t in (gamma, *weights, *biases)):
            return None
        *starts, rows = accumulate(len(weight) for weight in weights)
        problem = SkinnyProblem(
            rows // (2 if gate else 1), kind.eps if kind else 0.0, gate, (*starts,)
        )
        operands = [w._operand for w in stored] or [Operand(weight) for weight in weights]
        return _Gemm(problem, operands, gamma, None if biases[0] is None else torch.cat(biases))
