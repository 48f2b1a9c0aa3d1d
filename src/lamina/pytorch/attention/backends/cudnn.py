"""The ``cudnn`` back end.

A plan takes about a second to build. Dense input whose lengths are multiples of 128 gets a plan of
its own. All else runs as a packed batch, whose plan serves a whole bucket of batch sizes and token
counts, and which reads no padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.common.attention_problem import AttentionProblem, Sizes, lse_shape, row_strides
from lamina.kernels.spec import Buffer, power_of_two
from lamina.planning.cudnn_faults import known_faults, runs_packed
from lamina.pytorch.attention.backends.protocol import Attended, AttentionInputs, Gradients
from lamina.pytorch.runtime.device import capabilities
from lamina.pytorch.runtime.launch import new_buffer
from lamina.pytorch.runtime.replay import allocate, launched
from lamina.vendor import cudnn_attention, cudnn_library
from lamina.vendor.cudnn_attention import Geometry, Strides

FEATURES = frozenset({"thd", "padding", "window", "bottom_right", "unequal_head_sizes"})
_PLANNED = {"dtype", "heads", "kv_heads", "qk_size", "v_size", "scale"}
_PLANNED |= {"left", "right", "bottom_right"}
_LARGEST_GRID = 65535
_KEY_OPERANDS = (1, 2, 7, 8)


def unavailable(device: torch.device) -> str:
    """Why cuDNN cannot run on ``device``; empty if it can."""
    if capabilities(device).capability < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return cudnn_library.obstacle()


def declines(problem: AttentionProblem, sizes: Sizes, device: torch.device) -> list[str]:
    """Limits that Lamina knows of, and failing those, cuDNN's own answer."""
    version = cudnn_library.frontend().backend_version()
    reasons = known_faults(version, capabilities(device).capability[0], problem, sizes)
    if problem.dtype not in ("float16", "bfloat16"):
        reasons.append(f"it needs float16 or bfloat16, not {problem.dtype}")
    if any(size % 16 or size > 256 for size in (problem.qk_size, problem.v_size)):
        reasons.append("it needs head sizes that are multiples of 16, up to 256")
    if _extents(problem, sizes)[0] > _LARGEST_GRID:
        reasons.append(f"a batch of {sizes.batch} is too large for its grid")
    if reasons:
        return reasons
    strides = _contiguous_strides(problem, sizes)
    with torch.cuda.device(device):
        for count in (5, 9) if problem.needs_grad else (5,):
            if reason := cudnn_attention.refusal(
                _geometry(problem, sizes, device, strides[:count])
            ):
                return [reason]
    return []


def forward(problem: AttentionProblem, inputs: AttentionInputs) -> Attended:
    """Attend."""
    q, sizes = inputs.q, inputs.sizes(problem)
    shape = (*q.shape[:-1], problem.v_size)
    lse = new_buffer(Buffer(lse_shape(problem, sizes), "float32"), q.device)
    if not runs_packed(problem, sizes):
        out = new_buffer(Buffer(shape, problem.dtype), q.device)
        _run_dense(problem, sizes, (*inputs[:3], out, lse))
        return Attended(out, lse)
    (out,), (packed_out,) = _zeroed(problem, q, [shape])
    stats = lse.new_full((*packed_out.shape[:2], 1), -torch.inf)
    _run_packed(problem, inputs, [*(_pack(problem, t) for t in inputs[:3]), packed_out, stats])
    _unpack([packed_out], [out])
    by_token = lse.transpose(-1, -2)
    by_token.copy_(stats.view(by_token.shape))
    return Attended(out, lse)


def backward(
    problem: AttentionProblem, inputs: AttentionInputs, out: Tensor, lse: Tensor, dout: Tensor
) -> Gradients:
    """The gradients of q, k and v."""
    q, sizes = inputs.q, inputs.sizes(problem)
    if not runs_packed(problem, sizes):
        grads = [new_buffer(Buffer(tuple(t.shape), problem.dtype), q.device) for t in inputs[:3]]
        _run_dense(problem, sizes, (*inputs[:3], out, lse, dout, *grads))
        return Gradients(*grads)
    grads, packed_grads = _zeroed(problem, q, [t.shape for t in (q, inputs.k, inputs.v)])
    # cuDNN subtracts the lse of the rows that share a tile with a sequence's last.
    stats = lse.new_empty((lse.numel() // problem.heads, problem.heads, 1))
    by_token = lse.transpose(-1, -2)
    torch.nan_to_num(by_token, torch.nan, torch.inf, 0.0, out=stats.view(by_token.shape))
    # It also finds a gradient's rows by its input's offsets, so the two need the same strides.
    q, k, v, out, dout = (_pack(problem, t).contiguous() for t in (*inputs[:3], out, dout))
    _run_packed(problem, inputs, [q, k, v, out, stats, dout, *packed_grads])
    _unpack(packed_grads, grads)
    return Gradients(*grads)


def _extents(problem: AttentionProblem, sizes: Sizes) -> tuple[int, int, int]:
    """The batch size and the row counts that a plan is built for."""
    if not runs_packed(problem, sizes):
        return sizes
    slots = 1 if problem.q_format == "thd" else sizes.batch
    batch = 32
    while batch < sizes.batch:
        batch *= 4
    q_rows, kv_rows = (power_of_two(max(slots * rows, 2048)) for rows in sizes[1:])
    return batch, q_rows, kv_rows


def _geometry(
    problem: AttentionProblem, sizes: Sizes, device: torch.device, strides: Sequence[Strides]
) -> Geometry:
    # Fields that cuDNN never sees are left out, so that they do not multiply the plans.
    essence = AttentionProblem(**{name: getattr(problem, name) for name in _PLANNED})
    extents = _extents(problem, sizes)
    packed = extents[1:] if runs_packed(problem, sizes) else None
    return Geometry(device.index, essence, *extents, packed, tuple(strides))


def _contiguous_strides(problem: AttentionProblem, sizes: Sizes) -> list[Strides]:
    shapes = cudnn_attention.operand_shapes(problem, sizes.q_rows, sizes.kv_rows)
    strides = [(0, heads * size, size) for heads, _, size in shapes]
    if not runs_packed(problem, sizes):
        strides[4] = (problem.heads * sizes.q_rows, 1, sizes.q_rows)
    return strides


def _run_dense(problem: AttentionProblem, sizes: Sizes, operands: Sequence[Tensor]) -> None:
    strides = [row_strides(problem.q_format, t.stride()) for t in operands]
    strides[4] = (problem.heads * sizes.q_rows, 1, sizes.q_rows)
    execute(_geometry(problem, sizes, operands[0].device, strides), operands)


def _run_packed(problem: AttentionProblem, inputs: AttentionInputs, operands: list[Tensor]) -> None:
    sizes = inputs.sizes(problem)
    strides = [row_strides("thd", t.stride()) for t in operands]
    geometry = _geometry(problem, sizes, inputs.q.device, strides)
    starts, lengths = zip(*_live_spans(problem, inputs, sizes, geometry.batch), strict=True)
    steps = [(place in _KEY_OPERANDS, t.stride(0)) for place, t in enumerate(operands)]
    offsets = {(side, step): starts[side] * step for side, step in set(steps)}
    execute(geometry, [*operands, *(offsets[key] for key in steps), *lengths])


def execute(geometry: Geometry, tensors: Sequence[Tensor]) -> None:
    """Run the plan for ``geometry`` on the current stream, with a workspace from PyTorch."""
    if torch._C._cuda_getDevice() != geometry.device:
        with torch.cuda.device(geometry.device):
            return execute(geometry, tensors)
    plan, device = cudnn_attention.plan(geometry), geometry.device
    stream, capturing = torch._C._cuda_getCurrentRawStream, torch._C._cuda_isCurrentStreamCapturing

    def launcher(pointers: list[int]) -> None:
        plan.run(pointers[:-1], pointers[-1], stream(device), capturing())

    tensors = *tensors, allocate((plan.workspace_bytes + 1,), (1,), torch.uint8)
    launcher([t.data_ptr() for t in tensors])
    launched(launcher, tensors)


def _live_spans(
    problem: AttentionProblem, inputs: AttentionInputs, sizes: Sizes, batch: int
) -> list[tuple[Tensor, Tensor]]:
    """Starts ``[batch + 1]`` and lengths ``[batch]`` of the queries and the keys.

    cuDNN gives NaN for a query that sees no key, so such queries are left out.
    """
    q_starts, q_lengths = _spans(inputs.cu_q, inputs.starts_q, sizes.q_rows, sizes, inputs.q)
    same_offsets = inputs.cu_q is inputs.cu_kv and inputs.starts_q is inputs.starts_kv
    if same_offsets and sizes.q_rows == sizes.kv_rows:  # Every query sees itself.
        return [_filled(q_starts, q_lengths, batch)] * 2
    kv_starts, kv_lengths = _spans(inputs.cu_kv, inputs.starts_kv, sizes.kv_rows, sizes, inputs.q)
    if problem.bottom_right and problem.right >= 0:
        seeing = torch.minimum(q_lengths, kv_lengths + problem.right)
        q_starts[:-1] += q_lengths - seeing
        q_lengths = seeing
    elif not problem.bottom_right and problem.left >= 0:
        q_lengths = torch.minimum(q_lengths, kv_lengths + problem.left)
    live = torch.minimum(q_lengths, kv_lengths) > 0
    return [
        _filled(q_starts, q_lengths * live, batch),
        _filled(kv_starts, kv_lengths * live, batch),
    ]


def _filled(starts: Tensor, lengths: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Add empty sequences up to the plan's batch size."""
    spare = batch - len(lengths)
    return torch.cat((starts, starts[-1:].expand(spare))), pad(lengths.int(), (0, spare))


def _spans(
    cu: Tensor | None, starts: Tensor | None, rows: int, sizes: Sizes, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Int64 starts and lengths that ascend and stay inside the tensor, whatever was given."""
    if starts is None:
        starts = torch.arange(0, (sizes.batch + 1) * rows, rows, device=like.device)
    else:
        starts = pad(starts[:-1].long().clamp(0, rows), (0, 1), value=rows).cummax(0).values
    room = starts.diff()
    return starts, room if cu is None else torch.minimum(cu.diff().clamp(min=0), room)


def _pack(problem: AttentionProblem, tensor: Tensor) -> Tensor:
    """``tensor`` as ``[t, h, d]``, one sequence after another; a view where that is possible."""
    if problem.q_format == "thd":
        return tensor
    return (tensor.transpose(0, 1) if problem.q_format == "sbhd" else tensor).flatten(0, 1)


def _zeroed(
    problem: AttentionProblem, like: Tensor, shapes: Sequence[Sequence[int]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Results of zeros, and their packed forms for cuDNN to write the real rows of."""
    results = [like.new_zeros(shape) for shape in shapes]
    return results, [_pack(problem, result) for result in results]


def _unpack(packed: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for rows, result in zip(packed, results, strict=True):
        if rows.data_ptr() != result.data_ptr():
            result.copy_(rows.unflatten(0, (result.shape[1], -1)).transpose(0, 1))
