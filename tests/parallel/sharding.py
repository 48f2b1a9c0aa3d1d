"""A whole module beside its tensor-parallel shard, and the comparison of their steps."""

import torch

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from lamina.pytorch.quantization.delayed.extra_state import Snapshot, encode
from lamina.pytorch.quantization.delayed.state import SLOTS
from tests.support.measure import error
from tests.support.oracle import randomize

# A shard's own amax gives it another scale than the whole has. A power of two changes no rounding
# above the subnormals, so these recipes still agree with one device.
RECIPES = {
    "off": None,
    "delayed": DelayedScaling(),
    "current": Float8CurrentScaling(use_power_2_scales=True),
    "block": Float8BlockScaling(),
    "tiles": Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
    "high_precision": Float8CurrentScaling(
        use_power_2_scales=True, backward_override="high_precision"
    ),
    "dequantized": Float8BlockScaling(backward_override="dequantized"),
}
MAIN_RECIPES = list(RECIPES)[:4]
OVERLAPS = {
    "plain": {},
    "bulk": dict.fromkeys(
        ("ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad", "ub_bulk_wgrad"), True
    ),
    "chunked": dict.fromkeys(("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad"), True),
}


def region(recipe):
    return te.autocast(enabled=recipe != "off", recipe=RECIPES[recipe])


def assert_close(actual, expected, tolerance, name=""):
    assert error(actual, expected) <= tolerance, f"{name}: {error(actual, expected)}"


def cut(name, whole, like, rank, gated=False):
    """The part of a whole parameter, or of its gradient, that is shaped ``like`` a rank's."""
    for dim, (total, own) in enumerate(zip(whole.shape, like.shape, strict=True)):
        if total != own and gated and "fc1_" in name:
            return torch.cat([half.chunk(total // own)[rank] for half in whole.chunk(2)])
        if total != own:
            return whole.chunk(total // own, dim)[rank]
    return whole


class Pair:
    """``build(**options)`` twice: whole, and as this rank's shard with the same values."""

    def __init__(self, ranks, build, gated=False, group=None, **parallel):
        self.ranks, self.gated, self.group = ranks, gated, group or ranks.group
        self.whole = randomize(build())
        self.shard = build(tp_group=self.group, **parallel)
        with torch.no_grad():
            for matrix in (p for p in self.whole.parameters() if p.dim() == 2):
                bound = matrix.std().item()  # so that each shard has the whole weight's amax
                matrix.clamp_(-bound, bound)
            for name, parameter in self.shard.named_parameters():
                parameter.copy_(self.own(name, self.whole.get_parameter(name), parameter))

    def own(self, name, whole, like):
        return cut(name, whole, like, self.group.rank(), self.gated)

    def gradients(self):
        """Each name, the shard's gradient, and the whole's part."""
        for name, parameter in self.shard.named_parameters():
            if (grad := parameter.grad) is None:
                assert self.whole.get_parameter(name).grad is None, name
                continue
            yield name, grad, self.own(name, self.whole.get_parameter(name).grad, grad)

    def step(self, x, dims, recipe, tolerance, call=lambda module, x: module(x), needs_grad=True):
        """Compare one step. ``dims`` say where the input and the output are sharded, if at all."""

        def own(tensor, dim):
            size, rank = self.group.size(), self.group.rank()
            return tensor if dim is None else tensor.tensor_split(size, dim)[rank]

        if recipe == "delayed":
            start_scales(self.whole, self.shard)
        x = x.detach().requires_grad_(needs_grad)
        part = own(x, dims[0]).detach().requires_grad_(needs_grad)
        with region(recipe):
            expected, actual = call(self.whole, x), call(self.shard, part)
        assert_close(actual, own(expected, dims[1]), tolerance, "output")
        grad = uneven(expected.shape, expected.dtype, expected.device)
        torch.autograd.backward([expected, actual], [grad, own(grad, dims[1])])
        if needs_grad:
            assert_close(part.grad, own(x.grad, dims[0]), tolerance, "input gradient")
        for name, ours, theirs in self.gradients():
            # A bias on the keys shifts a row's scores alike, so its gradient is pure rounding.
            if not name.endswith(("key_bias", "k_norm.bias")):
                assert_close(ours, theirs, tolerance, name)
        self.whole.zero_grad()
        self.shard.zero_grad()


def start_scales(*models):
    """Without a history, each shard of a tensor would be scaled by its own amax."""
    for module in (part for model in models for part in model.modules()):
        if hasattr(module, "fp8_meta") and not (meta := module.fp8_meta)["fp8_checkpoint"]:
            scales = torch.full([SLOTS * meta["num_gemms"]], 2.0)
            module.set_extra_state(encode(Snapshot(scales, torch.zeros(1, len(scales)), 57344.0)))


def uneven(shape, dtype, device):
    """Normal values that grow along dimension 0, so that each rank's rows have their own amax."""
    growth = torch.linspace(0.5, 4, shape[0]).view(-1, *[1] * (len(shape) - 1))
    return (torch.randn(shape) * growth).to(device, dtype)


def precision(ranks, recipe, gemms=1):
    """The type to compute in, and how far a shard may then be from one device.

    On a GPU ranks round their partial sums to bfloat16. With several FP8 GEMMs in a row, any such
    difference tips some later roundings, which are steps of 6% to 25%.
    """
    if ranks.device.type == "cuda":
        return torch.bfloat16, 1e-2 if gemms == 1 else 2e-2 if recipe == "off" else 9e-2
    return (torch.float64, 1e-11) if recipe == "off" else (torch.float32, 2e-3 * gemms)
