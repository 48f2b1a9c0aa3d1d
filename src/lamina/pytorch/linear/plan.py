"""The records that describe one call of the linear path."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lamina.common.prologue import Activation, Norm
from lamina.pytorch.linear.delayed_wgrad import DelayedGrads
from lamina.pytorch.linear.main_grad import MainGrads
from lamina.pytorch.quantization.delayed.state import ScaleState
from lamina.pytorch.quantization.recompute import check_replay

Route = MainGrads | DelayedGrads | None
"""Where an eager call's weight gradients go, if not straight to autograd."""


class Chain(NamedTuple):
    """The options of one call."""

    key: str
    """The autocast region's settings."""
    in_features: int
    hidden_features: int
    """The width of the last GEMM's input."""
    wgrad_dtype: torch.dtype
    normalization: str = ""
    eps: float = 0.0
    zero_centered: bool = False
    return_norm: bool = False
    add_input: bool = False
    """Add the input to the output."""
    return_input: bool = False
    """Return the input too, so that the norm's backward adds the gradient of a residual branch."""
    recompute: bool = False
    recast: bool = False
    """Keep the weights themselves, which FSDP frees until backward, and cast them again there."""
    splits: str = ""
    """How the stages are split among tensor-parallel ranks, if they are."""
    first_gemm: int = 0
    """The first stage's place among its module's GEMMs, which decides its delayed scales."""
    function: str = ""
    """With the fields below, the second stage's Activation."""
    gated: bool = False
    limit: float = 0.0
    alpha: float = 0.0
    offset: float = 0.0

    @property
    def norm(self) -> Norm:
        """The first stage's prologue, if there is a ``normalization``."""
        return Norm(self.normalization == "LayerNorm", self.eps, float(self.zero_centered))

    @property
    def activation(self) -> Activation:
        """The second stage's prologue."""
        return Activation(*self[-5:])


class Head(NamedTuple):
    """The operator's first inputs; or which of them need a gradient; or their gradients."""

    x: Any = None
    residual: Any = None
    gamma: Any = None
    beta: Any = None
    handle: Any = None
    scales: Any = None


class Stage(NamedTuple):
    """The same for the inputs that follow, for each GEMM."""

    weight: Any = None
    bias: Any = None
    stand_in: Any = None
    """Asks for the weight's gradient, for a traced ``main_grad`` or for ``backward_dw``."""
    cached: Any = None
    """With the fields below, the weight in FP8 from an earlier micro-batch."""
    cached_scale: Any = None
    cached_t: Any = None
    cached_t_scale: Any = None

    @property
    def wgrad_dtype(self) -> torch.dtype:
        """The type of the gradient that autograd expects."""
        return (self.weight if self.stand_in is None else self.stand_in).dtype


class Kept(NamedTuple):
    """What one stage saves for backward."""

    source: Any
    """The prologue's input."""
    input: Any
    input_scale: Any
    weight: Any
    weight_scale: Any
    """With ``recast``, the delayed scales that forward saw, if any."""


class Local(NamedTuple):
    """What an eager call's backward needs beyond tensors."""

    route: Route
    state: ScaleState
    version: int

    def begin_backward(self) -> Route:
        """The route, once it is clear that it and any recompute are sound."""
        check_replay(self.state, self.version)
        if self.route is not None:
            self.route.check()
        return self.route

    def only(self, index: int) -> "Local":
        """The same for a chain that has just this one of the module's GEMMs."""
        return self._replace(route=self.route and self.route.only(index))


_HEAD, _STAGE = len(Head._fields), len(Stage._fields)


def parts(flat: Sequence[Any]) -> tuple[Head, list[Stage]]:
    """Group the operator's flat list of inputs."""
    stages = [Stage(*flat[start : start + _STAGE]) for start in range(_HEAD, len(flat), _STAGE)]
    return Head(*flat[:_HEAD]), stages


def wanted(needs: Sequence[bool]) -> tuple[list[Stage], list[bool], list[bool]]:
    """For each stage: which inputs need a gradient, and whether the dgrad and wgrad GEMMs run."""
    head, stages = parts(needs)
    dgrads = [head.x or head.gamma or head.beta]
    for stage in stages[:-1]:
        dgrads.append(dgrads[-1] or any(stage))
    return stages, dgrads, [stage.weight or stage.stand_in for stage in stages]
