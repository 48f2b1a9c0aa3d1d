"""Run attention on the fastest back end that takes it."""

from functools import partial
from typing import Any

from jax import Array

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.jax import bridge
from lamina.jax.primitives import attention_fp8, attention_reference
from lamina.jax.primitives.attention_inputs import AttentionInputs
from lamina.jax.primitives.trial import is_tried
from lamina.planning import fp8_attention
from lamina.planning.attention_choice import choose

_BACK_ENDS = ("hopper", "triton", "reference")


def attend(
    direction: str, problem: AttentionProblem, inputs: AttentionInputs, *saved: Array
) -> Any:
    """``forward`` or ``backward`` of :mod:`~lamina.jax.primitives.attention_reference`.

    In FP8 they are those of :mod:`~lamina.jax.primitives.attention_fp8`.
    """
    if direction == "backward" and problem.fp8 == "forward":
        inputs, lse = attention_fp8.centred(problem, inputs, saved[1])
        problem, saved = problem._replace(fp8=""), (saved[0], lse, saved[2])
    sizes, names = inputs.sizes(problem), ("fp8", *_BACK_ENDS) if problem.fp8 else _BACK_ENDS
    name = choose(problem, sizes, names, partial(_objections, problem, sizes, inputs))
    plain = attention_fp8 if name == "fp8" else attention_reference
    reference = partial(getattr(plain, direction), problem)
    if name == "reference" or bridge.gpu() is None:
        return reference(inputs, *saved)
    from lamina.jax.primitives import attention_kernels  # imports Triton

    kernels = partial(getattr(attention_kernels, direction), name, problem, sizes)
    return bridge.either(kernels, reference, inputs, *saved)


def _objections(
    problem: AttentionProblem, sizes: Sizes, inputs: AttentionInputs, name: str
) -> list[str]:
    if name == "reference":
        return []
    facts = bridge.gpu()
    if name == "fp8":
        reasons = _unsupported(problem, fp8_attention.FEATURES)
        reasons = reasons or fp8_attention.lacks(problem, sizes, emulated=facts is None)
        if reasons or (facts is None and all(sizes)):
            return reasons
    if facts is None or not bridge.takes(inputs):
        return ["it needs a CUDA GPU, and arrays that are neither empty nor float64"]
    if name == "triton":
        return []
    if facts.capability != (9, 0) or facts.platform != "cuda":
        return ["it needs a GPU of compute capability 9.0"]
    from lamina.jax.primitives.attention_check import self_check
    from lamina.jax.primitives.attention_kernels import gluon_calls

    try:
        calls = gluon_calls(name)
    except (ImportError, AttributeError) as error:  # Gluon is experimental, and moves its names
        return [f"it could not be imported: {error}"]
    if name == "fp8":
        reasons = fp8_attention.loses(problem, sizes)
        specimen = fp8_attention.specimen(problem, problem.q_format)
    else:
        reasons = _unsupported(problem, calls.FEATURES) or calls.declines(problem, sizes)
        specimen = calls.specimen(problem)
    return reasons if reasons or is_tried() else self_check(name, specimen)


def _unsupported(problem: AttentionProblem, features: frozenset[str]) -> list[str]:
    lacking = sorted(set(problem.features()) - features)
    return [f"it does not support {', '.join(lacking)}"] if lacking else []
