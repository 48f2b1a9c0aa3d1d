"""FP8 attention's rounding, in plain PyTorch. ``kernels.attention.fp8`` has the method."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.common.attention_problem import INT8_LEAST_STEP, INT8_SPREAD, AttentionProblem
from lamina.pytorch.attention.backends.dense_batch import DenseBatch
from lamina.pytorch.attention.backends.protocol import AttentionInputs

_BLOCK, _TOP = 128, 448.0
_LOG2_E = math.log2(math.e)
SAMPLED = _BLOCK
"""The rows from which a centre is estimated."""


class Fp8Batch(DenseBatch):
    """A dense batch whose every product has rounded factors. Sums are in full precision."""

    def __init__(self, problem: AttentionProblem, inputs: AttentionInputs, members: Tensor) -> None:
        super().__init__(problem, inputs, members)
        centre = centre_of(_sample(self.k, problem.kv_heads))
        self.taken = self._by_group(self.q, centre.mT)[..., 0] * problem.scale
        """What centring the keys takes from each row's scores."""
        q, k = self.q, self.k - centre
        balance = _balance(q, k)
        q_even, k_even = q * self._for_heads(balance, q), k / balance
        q_unit, k_unit, self.v_unit = (
            self._unit(q_even, q),
            self._unit(k_even, k),
            self._unit(self.v, self.v),
        )
        self.plain_q, self.plain_k = _rounded(q, q_unit), _rounded(k, k_unit)
        mantissa = math.frexp(problem.scale * _LOG2_E)[0]
        q, k = _rotated(q_even / q_unit), _rotated(k_even / k_unit)
        q_steps = _step_for(q.abs().amax(3, True) * mantissa, 1) / mantissa
        self.q, self.k = _in_steps(q, q_steps) * q_unit, _in_steps(k, _key_steps(k)) * k_unit
        self.v = _rounded(self.v, self.v_unit)

    def forward(self, top: Tensor | None) -> tuple[Tensor, Tensor, None]:
        """The output and the lse."""
        out, lse = torch.zeros_like(self.q), torch.full_like(self.taken, -torch.inf)
        for block in self._blocks():
            scores = self._scores(block)[0]
            total = scores.logsumexp(-1)
            edges = block.keys.start % _BLOCK, -block.keys.stop % _BLOCK
            scores = pad(scores, edges, value=-torch.inf).unflatten(-1, (-1, _BLOCK))
            level = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
            weights = _rounded((scores - level).exp(), 1 / 256)
            weights *= (level - total.where(total != -torch.inf, 0)[..., None, None]).exp()
            weights = weights.flatten(-2).narrow(-1, edges[0], block.keys.stop - block.keys.start)
            out[:, :, block.rows] = self._by_group(weights, self.v[:, :, block.keys])
            lse[:, :, block.rows] = total
        return out, lse + self.taken, None

    def backward(
        self, out: Tensor, lse: Tensor, dout: Tensor, dbias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of q, k and v."""
        unit = self._unit(dout, dout)
        dout, lse = _rounded(dout, unit), (lse - self.taken).where(lse != -torch.inf, torch.inf)
        ds_unit = 2 * unit * self._for_heads(self.v_unit, dout)
        ds_unit = ds_unit.clamp(min=torch.finfo(ds_unit.dtype).tiny)  # two least units underflow
        dq, dk, dv = (torch.zeros_like(t) for t in (self.q, self.k, self.v))
        for block in self._blocks():
            rows, keys = ((..., part, slice(None)) for part in block)
            weights = (self._scores(block)[0] - lse[..., block.rows, None]).clamp(max=0).exp()
            dv[keys] += self._over_group(_rounded(weights, 1 / _TOP), dout[rows])
            dweights = self._by_group(dout[rows], self.v[keys].mT)
            dscores = weights * (dweights - (out[rows] * dout[rows]).sum(-1, keepdim=True))
            dscores = _rounded(dscores, ds_unit, torch.float8_e5m2) * self.problem.scale
            dq[rows] = self._by_group(dscores, self.plain_k[keys])
            dk[keys] += self._over_group(dscores, self.plain_q[rows])
        return dq, dk, dv

    def _unit(self, x: Tensor, plain: Tensor) -> Tensor:
        """For each head, the power of two that fits x's norms, and ``plain``'s values, in E4M3."""
        norms = torch.linalg.vector_norm(x, dim=3, keepdim=True, dtype=torch.float64)
        largest = self._stacked(norms.maximum(plain.abs().amax(3, keepdim=True))).amax(2, True)
        unit = (largest / _TOP).log2().ceil().clamp(min=-100).exp2()
        return self._for_heads(unit.where(unit.isfinite(), torch.nan).to(x.dtype), x)

    def _for_heads(self, by_group: Tensor, x: Tensor) -> Tensor:
        return by_group.repeat_interleave(x.shape[1] // self.problem.kv_heads, 1)


def _sample(x: Tensor, groups: int) -> Tensor:
    """Evenly spaced rows for each key head, from each of its heads in turn."""
    index = torch.arange(_BLOCK, device=x.device)
    x = x.unflatten(1, (groups, -1))
    return x[:, :, index % x.shape[2], index * x.shape[3] // _BLOCK]


def centre_of(sample: Tensor) -> Tensor:
    """The mean of keys ``[b, h, s, d]``, in the channels where it beats their spread."""
    mean = sample.mean(2, keepdim=True)
    return mean.where(5 * mean * mean > sample.square().mean(2, keepdim=True), 0)


def _typical(sample: Tensor) -> Tensor:
    """Each channel's mean logarithm, read off the bits."""
    sample = sample.float().abs()
    bits = (sample + sample.mean((2, 3), True) / 1024).view(torch.int32)
    return (bits >> 15).sum(2, True) / (256 * _BLOCK)


def _balance(q: Tensor, k: Tensor) -> Tensor:
    """The power of two, up to 4, that makes each channel about as large in q as in k."""
    lead = (_typical(_sample(k, k.shape[1])) - _typical(_sample(q, k.shape[1]))) / 2
    lead = (lead - lead.mean(3, True) + 0.5).floor().to(q.dtype)
    return (lead.clamp(-2, 2) * (min(q.shape[2], k.shape[2]) >= 64)).exp2()


def _rotated(x: Tensor) -> Tensor:
    index = torch.arange(64, device=x.device)
    bits = index[:, None] & (index ^ (index[:, None] >> 1))
    signs = 1 - 2 * ((bits[..., None] >> index[:6]).sum(-1) & 1)
    return (x.half().to(x.dtype).unflatten(-1, (-1, 64)) @ (signs.to(x.dtype) / 8)).flatten(-2)


def _step_for(largest: Tensor, bits: int) -> Tensor:
    fraction, exponent = (largest * (1 / 127)).clamp(min=INT8_LEAST_STEP).frexp()
    return (fraction * 2**bits).ceil().ldexp(exponent - bits)


def _key_steps(k: Tensor) -> Tensor:
    """One for each block whose keys are alike in size, and else one for each key."""
    sizes = pad(k.abs().amax(3), (0, -k.shape[2] % _BLOCK)).unflatten(2, (-1, _BLOCK))
    common = _step_for(sizes.amax(3, True), 1)
    alike = sizes.where(sizes > 0, torch.inf).amin(3, True) * INT8_SPREAD >= common * 127
    return common.where(alike, _step_for(sizes, 3)).flatten(2)[:, :, : k.shape[2], None]


def _in_steps(x: Tensor, steps: Tensor) -> Tensor:
    return (x * (1 / steps)).round() * steps


def _rounded(x: Tensor, unit: Tensor | float, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    top = torch.finfo(dtype).max
    return (x / unit).clamp(-top, top).to(dtype).to(x.dtype) * unit
