"""RoPE fused with the append to a KV cache."""

from torch import Tensor

from lamina.common.append_problem import AppendProblem
from lamina.kernels.kv_cache import Operand, append_spec
from lamina.pytorch.primitives.fused.sink import rows_of
from lamina.pytorch.primitives.twins.kv_cache import AppendInputs
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch


def append_tokens(problem: AppendProblem, inputs: AppendInputs) -> Tensor | None:
    """See :func:`lamina.pytorch.primitives.twins.append_tokens`."""
    k, v = rows_of(inputs.k), rows_of(inputs.v)
    q = None if inputs.q is None else rows_of(inputs.q)
    spec = append_spec(
        problem,
        (_operand(k, inputs.k_angles), _operand(v, None), _operand(q, inputs.q_angles)),
        inputs.k_cache.shape[:2],
        inputs.page_table.shape,
        DTYPE_NAMES[k.dtype],
        capabilities(k.device).capability,
    )
    return launch(spec, k, v, *inputs[2:7], q, inputs.q_angles, inputs.k_angles)[0]


def _operand(heads: Tensor | None, angles: Tensor | None) -> Operand:
    if heads is None:
        return Operand((0, 0, 0, 0), (0, 0, 0, 0), (0, 0))
    return Operand(heads.shape, heads.stride(), (0, 0) if angles is None else angles.shape)
