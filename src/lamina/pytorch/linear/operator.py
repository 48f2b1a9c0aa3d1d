"""The linear operator: its bodies, and what it looks up at every call, replayed or not."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from lamina.pytorch.fused.pack import Unpacked
from lamina.pytorch.linear.backward import backward
from lamina.pytorch.linear.forward import forward
from lamina.pytorch.linear.plan import HEAD, Inputs, LinearPlan, Saved, wanted
from lamina.pytorch.linear.weight_grad import MainGrads
from lamina.pytorch.quantization.delayed.state import amax_to_record, gradient_scales
from lamina.pytorch.runtime.operator import Operator, Tensors

_INPUT_HANDLE, _SAVED_HANDLE = Inputs._fields.index("handle"), Saved._fields.index("handle")


@lru_cache(maxsize=1024)
def _in_place(plan: LinearPlan) -> LinearPlan:
    return plan._replace(in_place=True)


class _LinearOperator(Operator):
    """``local`` is the call's ``WeightGradMode``."""

    takes_quantized = True

    def forward(
        self, options: LinearPlan, inputs: Tensors, needs: Sequence[bool], local: Any
    ) -> tuple[Tensors, Tensors]:
        amax = amax_to_record(inputs[_INPUT_HANDLE])
        return super().forward(options, (*inputs, amax), needs, None)

    def backward(
        self, options: LinearPlan, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any
    ) -> Tensors:
        if grads[0] is None:  # no GEMM will run
            return super().backward(options, (None, None, *saved), grads, needs, None)
        if local is not None:
            local = local.in_this_pass()
        handle = saved[_INPUT_HANDLE if options.recompute else _SAVED_HANDLE]
        leading: Tensors = gradient_scales(handle, options.recipe_key, grads[0])
        if type(grad := grads[0]) is Unpacked and grad.whole is not None:
            grads = grad.whole, *grads[1:]
        elif type(grad) is Unpacked:
            options, leading = options._replace(packing=grad.packing), (*leading, *grad.parts)
            grads, grad.taken = (grad.parts.k.view(*grad.shape[:-1], -1), *grads[1:]), True
        if not isinstance(local, MainGrads):
            return super().backward(options, (*leading, *saved), grads, needs, local)
        wants = wanted(1, len(options.in_features), needs)
        claims = [local.claim(n) if w.weight else (None, False) for n, w in enumerate(wants)]
        buffers, overwrite = zip(*claims, strict=True)
        plan = options._replace(overwrite=overwrite)
        results = [*super().backward(plan, (*leading, *buffers, *saved), grads, needs, None)]
        for index, want in enumerate(wants):
            results[HEAD + 2 * index] = local.receipt(index) if want.weight else None
        return results

    def in_place(self, options: LinearPlan) -> LinearPlan | None:
        reuses = len(options.in_features) > 1 and options.remakes < 2 and not options.slopes
        return _in_place(options) if reuses else None


linear_operator = _LinearOperator("linear", LinearPlan, forward, backward, outputs=3)
"""``(plan, *Inputs, *parameters, *Extras) -> (output, the norm's output, input)``."""
