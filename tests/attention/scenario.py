"""One attention call with NaN in all its padding, run through Lamina and through the oracle."""

import itertools
import random
from dataclasses import dataclass, replace

import torch

import lamina.pytorch as te
from lamina.pytorch.runtime.rng import draw_seed
from tests.attention import oracle


@dataclass(frozen=True)
class Scenario:
    """The options of a call. :meth:`drawn` picks its lengths."""

    layout: str = "bshd"
    mask: str = "causal"
    dtype: torch.dtype = torch.bfloat16
    heads: tuple = (4, 2)
    sizes: tuple = (64, 64)
    packing: str = ""  # "3hd", "h3d", "2hd", "h2d", or "hsd" for tensors stored head by head
    cross: bool = False
    window: tuple | None = None
    bottom_right: bool | None = None
    padding: str = "offsets"  # or "gaps" between packed sequences, or a mask: "left", "holes"
    bias: str = "no_bias"
    bias_axes: str = "bhq"  # those that are not broadcast; for ALiBi, "" is the default slopes
    softmax: str = "vanilla"
    softcap: float | None = None
    dropout: float = 0.0
    max_logit: bool = False
    scale: float | None = None
    q_lengths: tuple = (37, 5)
    kv_lengths: tuple = (37, 5)
    seed: int = 0

    @property
    def padded(self):
        return "padding" in self.mask

    def drawn(self, seed, longest):
        """The same options at other lengths, which favour the edges of tiles."""
        rng = random.Random(seed)
        edges = [n for n in (1, 2, 63, 64, 65, 127, 128, 129, 192, 256, 257, 384) if n <= longest]

        def lengths(batch):
            pool = [*edges, *rng.choices(range(1, longest + 1), k=len(edges))]
            if not self.padded:
                return (rng.choice(pool),) * batch
            return (rng.choice(pool[2:]), *rng.choices([0, 0, *pool], k=batch - 1))[::-1]

        q_lengths = lengths(rng.randint(1, 5 if self.padded else 3))
        kv_lengths = lengths(len(q_lengths)) if self.cross else q_lengths
        return replace(self, q_lengths=q_lengths, kv_lengths=kv_lengths, seed=seed)


class Side:
    """Where the queries, or the keys, of each sequence lie. Building it waits for no GPU."""

    def __init__(self, scenario, lengths, device):
        rng, layout = random.Random(scenario.seed), scenario.layout
        order = -1 if layout == "sbhd" else 1
        spare = rng.choice((0, 3, 70)) if scenario.padded else 0
        gaps = rng.choices((0, 1, 9, 130) if scenario.padding == "gaps" else (0,), k=len(lengths))
        offsets = [0, *itertools.accumulate(lengths)]
        slots = [0, *itertools.accumulate(map(sum, zip(lengths, gaps, strict=True)))]
        self.offsets, self.slots = (_sent(t, torch.int32, device) for t in (offsets, slots))
        self.longest = max(lengths) + spare * (layout != "thd")
        self.shape = (
            (slots[-1] + spare,) if layout == "thd" else (len(lengths), self.longest)[::order]
        )
        self.positions, self.rows = [], []
        self.real = torch.zeros(self.shape, dtype=torch.bool, device=device)
        for number, length in enumerate(lengths):
            positions = range(length)
            if scenario.padding == "left":
                positions = range(self.longest - length, self.longest)
            elif scenario.padding == "holes":
                positions = sorted(rng.sample(range(self.longest), length))
            positions = _sent(positions, torch.long, device)
            rows = (positions + slots[number],) if layout == "thd" else (number, positions)[::order]
            self.positions.append(positions)
            self.rows.append(rows)
            self.real[rows] = self.real.new_ones(())
        if layout != "thd":
            self.mask = ~(self.real if layout == "bshd" else self.real.T)[:, None, None]

    def random(self, dtype, *tail):
        values = torch.randn(*self.shape, *tail, device=self.real.device).to(dtype)
        return values.where(self.real[..., None, None], torch.nan)


def _sent(values, dtype, device):
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


class Call:
    """A scenario's module and tensors."""

    def __init__(self, scenario, device):
        torch.manual_seed(scenario.seed)
        self.scenario = s = scenario
        self.device = device
        self.queries = Side(s, s.q_lengths, device)
        self.keys = Side(s, s.kv_lengths, device) if s.cross else self.queries
        self.module = te.DotProductAttention(
            s.heads[0],
            s.sizes,
            num_gqa_groups=s.heads[1],
            attention_dropout=s.dropout,
            qkv_format=s.layout,
            attn_mask_type=s.mask,
            window_size=s.window,
            bottom_right_diagonal=s.bottom_right,
            attention_type="cross" if s.cross else "self",
            softmax_scale=s.scale,
            softmax_type=s.softmax,
            return_max_logit=s.max_logit,
            softcap=s.softcap,
        ).to(device)
        self.leaves = dict(zip("qkv", self._qkv(), strict=True))
        self.dout = self.queries.random(s.dtype, s.heads[0], s.sizes[1])
        self.arguments = self._mask_arguments() | self._bias_arguments()
        if s.softmax == "learnable":
            offset = self.leaves["sinks"] = self.module.softmax_offset
            offset.data = torch.randn_like(offset).to(s.dtype).float()
        for leaf in self.leaves.values():
            leaf.requires_grad_()

    def _qkv(self):
        s = self.scenario
        q = self.queries.random(s.dtype, s.heads[0], s.sizes[0])
        k, v = (self.keys.random(s.dtype, s.heads[1], size) for size in s.sizes)
        if s.packing == "hsd":
            return [t.movedim(-2, 0).contiguous().movedim(0, -2) for t in (q, k, v)]
        if s.packing:
            axis = -3 if s.packing.endswith("hd") else -2
            together = (q, k, v) if "3" in s.packing else (k, v)
            return (q, *(t.detach() for t in torch.stack(together, axis).unbind(axis)))[-3:]
        return q, k, v

    def _mask_arguments(self):
        s, queries, keys = self.scenario, self.queries, self.keys
        if s.mask == "arbitrary":
            shape = len(s.q_lengths), 1, queries.longest, keys.longest
            mask = torch.rand(shape, device=self.device) < 0.5
            mask[:, :, 1::7] = True
            return {"attention_mask": mask}
        if not s.padded:
            return {}
        if s.padding in ("left", "holes"):
            return {"attention_mask": (queries.mask, keys.mask) if s.cross else queries.mask}
        arguments = {"cu_seqlens_q": queries.offsets, "cu_seqlens_kv": keys.offsets}
        if s.padding == "gaps":
            arguments |= {"cu_seqlens_q_padded": queries.slots, "cu_seqlens_kv_padded": keys.slots}
        return arguments

    def _bias_arguments(self):
        s, batch = self.scenario, len(self.scenario.q_lengths)
        arguments = {"core_attention_bias_type": s.bias}
        extents = {"b": batch, "h": s.heads[0], "q": self.queries.longest}
        shape = [extent if axis in s.bias_axes else 1 for axis, extent in extents.items()]
        if s.bias == "alibi" and s.bias_axes:
            slopes = torch.rand(shape[0], s.heads[0], device=self.device) / 8
            arguments["alibi_slopes"] = slopes if "b" in s.bias_axes else slopes[0]
        elif s.bias.endswith("scale_bias"):
            bias = torch.randn(*shape, self.keys.longest, device=self.device).to(s.dtype)
            if s.bias_axes == "bhq":
                real = torch.zeros_like(bias, dtype=torch.bool)
                for number in range(batch):
                    real[number][self._pairs(number)] = real.new_ones(())
                bias[~real] = torch.nan
            arguments["core_attention_bias"] = self.leaves["bias"] = bias
        return arguments

    def _pairs(self, number):
        return slice(None), self.queries.positions[number][:, None], self.keys.positions[number]

    @property
    def qkv(self):
        return [self.leaves[name] for name in "qkv"]

    def takes(self, backend):
        with te.attention_backend(backend):
            return self.module.explain(*self.qkv, **self.arguments).startswith(backend)

    def run(self, backend, module=None):
        """Lamina's results by name."""
        torch.manual_seed(self.scenario.seed)
        poison_free_memory(self.device)
        with te.attention_backend(backend):
            out = (self.module if module is None else module)(*self.qkv, **self.arguments)
        results = {}
        if self.scenario.max_logit:
            out, results["max_logit"] = out
        results["out"] = out = out.unflatten(-1, self.dout.shape[-2:])
        poison_free_memory(self.device)
        grads = torch.autograd.grad(out, list(self.leaves.values()), self.dout)
        return results | {f"d{name}": g for name, g in zip(self.leaves, grads, strict=True)}

    def expected(self, dtype):
        """The oracle's results, computed in ``dtype``."""
        torch.manual_seed(self.scenario.seed)
        seed = draw_seed(self.device)
        leaves = {n: t.detach().to(dtype).requires_grad_() for n, t in self.leaves.items()}
        out = torch.zeros_like(self.dout, dtype=dtype)
        top = out.new_full((self.scenario.heads[0],), -torch.inf)
        for number, rows in enumerate(self.queries.rows):
            out[rows], scores = self._attend(number, leaves, seed)
            top = torch.cat((top[:, None], scores.detach().flatten(1)), 1).amax(1)
        grads = torch.autograd.grad(out, list(leaves.values()), self.dout.to(dtype))
        results = {"out": out} | {f"d{name}": g for name, g in zip(leaves, grads, strict=True)}
        return results | ({"max_logit": top} if self.scenario.max_logit else {})

    def _attend(self, number, leaves, seed):
        s, heads = self.scenario, self.scenario.heads[0]
        q = leaves["q"][self.queries.rows[number]]
        k, v = (leaves[name][self.keys.rows[number]] for name in "kv")
        is_causal = "causal" in s.mask
        bottom_right = "bottom_right" in s.mask if is_causal else s.bottom_right is not False
        distance = oracle.distances(len(q), len(k), bottom_right, self.device)
        allow = (distance <= 0) | (not is_causal)
        if s.window:
            allow = allow & (distance >= -s.window[0]) & (distance <= s.window[1])
        if s.mask == "arbitrary":
            allow = allow & ~self.arguments["attention_mask"][number]
        scale = s.sizes[0] ** -0.5 if s.scale is None else s.scale
        before = after = 0
        if "bias" in leaves:
            bias = leaves["bias"].expand(len(s.q_lengths), -1, self.queries.longest, -1)
            bias = bias[number][self._pairs(number)]
            before, after = (bias * scale, 0) if s.bias == "pre_scale_bias" else (0, bias)
        if s.bias == "alibi":
            slopes = self.arguments.get("alibi_slopes", oracle.default_slopes(heads)).to(
                self.device
            )
            slopes = slopes.expand(len(s.q_lengths), heads)[number].double()
            after = (-slopes[:, None, None] * distance.abs()).to(q.dtype)

        def rescore(scores):
            scores = scores + before
            return (s.softcap * torch.tanh(scores / s.softcap) if s.softcap else scores) + after

        sinks = q.new_zeros(heads) if s.softmax == "off-by-one" else leaves.get("sinks")
        keep = None
        if s.dropout:
            keep = oracle.dropout_factors(seed, number, (heads, *distance.shape), s.dropout).to(q)
        return oracle.attend(q, k, v, allow, scale, rescore=rescore, sinks=sinks, keep=keep)

    def faults(self, *backends):
        """Where a back end errs by more than twice plain PyTorch, plus one unit of rounding."""
        exact, plain = self.expected(torch.float64), self.expected(self.scenario.dtype)
        sides = {"out": self.queries, "dq": self.queries, "dk": self.keys, "dv": self.keys}
        allowed = {name: 2 * _worst(plain[name], t) + self._unit(t) for name, t in exact.items()}
        checks = {}
        for backend in backends:
            results = self.run(backend)
            assert results.keys() == exact.keys()
            for name, result in results.items():
                checks[f"{backend} {name}"] = _worst(result, exact[name]), allowed[name]
            for name, side in sides.items():
                padding = results[name].masked_fill(side.real[..., None, None], 0).double()
                checks[f"{backend} {name} in padding"] = padding.abs().max(), padding.new_zeros(())
        figures = torch.stack([torch.stack(pair) for pair in checks.values()]).tolist()
        return [
            f"{what}: error {error:.3g}, allowed {bound:.3g}"
            for what, (error, bound) in zip(checks, figures, strict=True)
            if not error <= bound
        ]

    def _unit(self, exact):
        """One unit of rounding at the result's size, or at its terms' if they cancel exactly."""
        largest = exact.detach().nan_to_num(neginf=0).abs().max()
        terms = self.scenario.sizes[1]
        return torch.finfo(self.scenario.dtype).eps * largest.where(largest > 1e-9, terms**0.5)


def _worst(actual, exact):
    assert actual.shape == exact.shape
    return (actual.double() - exact).detach().where(actual != exact, 0).abs().max()


def poison_free_memory(device):
    """Leave NaN in the blocks that the allocator is about to hand out."""
    sizes = [2**18, 2**16, 2**14]
    if device.type == "cuda":
        # Some free blocks cannot be asked for exactly, so each call makes the cache grow.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 2**28:
            torch.cuda.empty_cache()
        own = ((0, 0), torch.cuda.current_stream().cuda_stream)
        segments = torch.cuda.memory_snapshot()
        segments = [s for s in segments if (tuple(s["segment_pool_id"]), s["stream"]) == own]
        blocks = [block for segment in segments for block in segment["blocks"]]
        free = [block["size"] for block in blocks if block["state"] == "inactive"]
        sizes = [*sorted(free, reverse=True), *([] if sum(free) > 2**26 else [2**26, 2**20, 2**20])]
    held = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
    del held
