"""Transformer Engine's quantizers: settings that name a format, and make tensors in it."""

import copy
from enum import IntEnum
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from lamina.common.errors import check_choice, check_range
from lamina.common.formats import (
    FP4,
    MXFP8_BLOCKS,
    NVFP4_BLOCKS,
    ROW_BLOCKS,
    SQUARE_BLOCKS,
    QuantFormat,
    Usage,
)
from lamina.common.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.quantization import quantizer as internal
from lamina.pytorch.quantization.encoded import plain_values
from lamina.pytorch.quantization.encoding import Encoding, matrix_shape
from lamina.pytorch.quantization.float8 import FixedScaleQuantizer
from lamina.pytorch.quantization.registry import quantizer_for
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.device import DTYPE_NAMES, DeviceLike, resolve


class DType(IntEnum):
    """Transformer Engine's names for types."""

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


_FP8 = {DType.kFloat8E4M3: "float8_e4m3fn", DType.kFloat8E5M2: "float8_e5m2"}
NAMED = {FP4: DType.kFloat4E2M1} | {name: dtype for dtype, name in _FP8.items()}


def fp8_name(dtype: Any) -> str:
    """The name of an FP8 :class:`DType`, or of PyTorch's type for one."""
    dtype = NAMED.get(DTYPE_NAMES.get(dtype, ""), dtype)
    check_choice("fp8_dtype", dtype, tuple(_FP8))
    return _FP8[dtype]


class Quantizer:
    """The base of the quantizers. Calling one gives a :class:`QuantizedTensor`.

    The ``rowwise`` form has blocks along the last axis. The ``columnwise`` one has them along all
    the others, for the GEMMs of a backward pass.
    """

    with_amax_reduction = False
    amax_reduction_group: Any = None

    def __init__(self, *, rowwise: bool, columnwise: bool) -> None:
        self.rowwise_usage, self.columnwise_usage = bool(rowwise), bool(columnwise)

    @property
    def format(self) -> QuantFormat:
        """What the attributes now ask for."""
        raise NotImplementedError(
            f"{type(self).__name__} has no format; use one of Lamina's quantizers"
        )

    def __call__(self, tensor: Tensor) -> QuantizedTensor:
        """The same as ``quantize(tensor)``."""
        return self.quantize(tensor)

    @torch.compiler.disable
    def quantize(
        self, tensor: Tensor, *, out: Any = None, dtype: torch.dtype | None = None
    ) -> QuantizedTensor:
        """``tensor`` in this format, reporting ``dtype``. Its gradient passes straight through."""
        if out is not None:
            return self.update_quantized(tensor, out)
        _check_floating("tensor", tensor)
        return _StraightThrough.apply(tensor, self, dtype or tensor.dtype)

    @torch.compiler.disable
    def update_quantized(self, src: Tensor, dst: QuantizedTensor) -> QuantizedTensor:
        """Quantize ``src`` into the memory of ``dst``, which has its shape and this format."""
        _check_floating("src", src)
        if not isinstance(dst, QuantizedTensor) or dst._format != self.format:
            raise TypeError(f"dst is {dst!r}; it must be a tensor in this quantizer's format")
        return dst._overwrite(src, self)

    def make_empty(
        self,
        shape: Any,
        *,
        dtype: torch.dtype = torch.float32,
        device: DeviceLike = None,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        """A tensor of zeros in this format, for :meth:`update_quantized`."""
        zeros = torch.zeros(shape, dtype=dtype, device=resolve(device))
        usage = self._usage()._replace(format=self.format._replace(stochastic=False))
        encoding = Encoding.of(zeros, dtype, quantizer_for(usage))
        encoding.format = self.format
        empty = self._wrap(encoding, zeros.shape, dtype)
        empty.requires_grad = requires_grad
        return empty

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Choose the forms that later tensors get."""
        self.rowwise_usage = self.rowwise_usage if rowwise is None else bool(rowwise)
        self.columnwise_usage = self.columnwise_usage if columnwise is None else bool(columnwise)

    def calibrate(self, tensor: Tensor) -> None:
        """Record what later scales depend on. Only :class:`Float8Quantizer` has such state."""

    def copy(self) -> Self:
        """One with the same settings, which shares this one's tensors."""
        return copy.copy(self)

    def _get_compatible_recipe(self) -> type[Recipe]:
        """The recipe whose tensors have this format. Megatron-Core asks a ``GroupedTensor``'s."""
        if (fmt := self.format).microscaled:
            return NVFP4BlockScaling if fmt.dtype == FP4 else MXFP8BlockScaling
        return Float8BlockScaling if fmt.blocked else Float8CurrentScaling

    def format_in_recipe(self) -> QuantFormat:
        """The format, if that is all that a layer needs to know of this quantizer."""
        kind = type(self)
        if kind.quantize is not Quantizer.quantize or hasattr(kind, "quantize_impl"):
            raise NotImplementedError(
                f"qfactory gave a {kind.__name__}, which has its own way to quantize; "
                "layers can run only the formats of Lamina's quantizers"
            )
        if self.with_amax_reduction:
            raise NotImplementedError(
                "qfactory gave a quantizer with with_amax_reduction; leave that out, since layers "
                "reduce amax over the ranks that share a tensor"
            )
        return self.format

    def writer(self, usage: Usage, device: torch.device) -> internal.Quantizer:
        """What writes ``usage`` on ``device`` for this quantizer."""
        quantizer = quantizer_for(usage)
        if self.with_amax_reduction:
            group = self.amax_reduction_group or dist.group.WORLD
            quantizer.group = Group.of("amax_reduction_group", group)
        return quantizer

    def _usage(self) -> Usage:
        if not (self.rowwise_usage or self.columnwise_usage):
            raise ValueError("rowwise and columnwise are both off; a quantizer needs one of them")
        return Usage(None, self.format, self.rowwise_usage, self.columnwise_usage)

    def _wrap(self, encoding: Encoding, shape: Any, dtype: torch.dtype) -> QuantizedTensor:
        encoding.quantizer = self.copy()
        if encoding.data is not None and not encoding.bytes().is_contiguous():
            encoding.data = encoding.bytes().contiguous().view(encoding.data.dtype)
        return QuantizedTensor.around(encoding, shape, dtype)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, quantizer: Quantizer, dtype: torch.dtype) -> Tensor:
        writer = quantizer.writer(quantizer._usage(), tensor.device)
        encoding = Encoding.of(plain_values(tensor), tensor.dtype, writer)
        return quantizer._wrap(encoding, tensor.shape, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None, None


class Float8Quantizer(Quantizer):
    """FP8 under a given ``scale``. Each call raises ``amax`` to its tensor's largest magnitude.

    Both are float32 tensors of one element.
    """

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.scale, self.amax, self.dtype = scale, amax, NAMED[fp8_name(fp8_dtype)]
        self.writer(Usage(), getattr(scale, "device", torch.device("cpu")))

    @property
    def format(self) -> QuantFormat:
        return QuantFormat(fp8_name(self.dtype))

    def _get_compatible_recipe(self) -> type[Recipe]:
        return DelayedScaling

    def calibrate(self, tensor: Tensor) -> None:
        self.amax.copy_(torch.maximum(self.amax, internal.amax_of(tensor.detach())))

    def format_in_recipe(self) -> QuantFormat:
        raise NotImplementedError(
            "qfactory gave a Float8Quantizer, whose scale no layer would update; "
            "give a DelayedScalingRequest"
        )

    def writer(self, usage: Usage, device: torch.device) -> internal.Quantizer:
        for name, t in (("scale", self.scale), ("amax", self.amax)):
            if not (isinstance(t, Tensor) and t.numel() == 1 and t.dtype is torch.float32):
                raise TypeError(f"{name} is {t!r}; it must be a float32 tensor of one element")
            if t.device != device:
                raise ValueError(f"{name} is on {t.device}; it must be on {device}")
        return FixedScaleQuantizer(usage, self.scale.detach().view(1), self.amax.detach().view(1))


class Float8CurrentScalingQuantizer(Quantizer):
    """FP8 with one scale, from the tensor's own amax or from ``amax_epsilon`` if that is larger.

    With ``with_amax_reduction``, the ranks of ``amax_reduction_group`` call it together and get the
    same scale. It keeps no tensors, so it serves any ``device``.
    """

    def __init__(
        self,
        fp8_dtype: DType,
        device: DeviceLike = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        check_range("amax_epsilon", amax_epsilon, 0)
        self.dtype, self.device = NAMED[fp8_name(fp8_dtype)], device
        self.with_amax_reduction = with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon

    @property
    def format(self) -> QuantFormat:
        fmt = QuantFormat(fp8_name(self.dtype), power_of_two=bool(self.force_pow_2_scales))
        return fmt._replace(amax_floor=float(self.amax_epsilon))


class Float8BlockQuantizer(Quantizer):
    """FP8 with a scale for each 1x128 (``block_scaling_dim=1``) or 128x128 block."""

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool,
        columnwise: bool,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        check_range("amax_epsilon", amax_epsilon, 0)
        check_choice("block_scaling_dim", block_scaling_dim, (1, 2))
        self.dtype, self.block_scaling_dim = NAMED[fp8_name(fp8_dtype)], block_scaling_dim
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon

    @property
    def format(self) -> QuantFormat:
        block = ROW_BLOCKS if self.block_scaling_dim == 1 else SQUARE_BLOCKS
        power_of_two, floor = bool(self.force_pow_2_scales), float(self.amax_epsilon)
        return QuantFormat(fp8_name(self.dtype), block, power_of_two, floor)


class MXFP8Quantizer(Quantizer):
    """FP8 with a power of two for each 32 values, or each 32x32 ``with_2d_quantization``."""

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_2d_quantization: bool = False,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.with_2d_quantization = NAMED[fp8_name(fp8_dtype)], with_2d_quantization

    @property
    def format(self) -> QuantFormat:
        return QuantFormat(fp8_name(self.dtype), MXFP8_BLOCKS[bool(self.with_2d_quantization)])

    def get_scale_shape(self, shape: Any, columnwise: bool) -> tuple[int, ...]:
        """That of one form's scales, padding included, for a tensor of ``shape``."""
        step = -1 if columnwise else 1
        return self.format.scale_shape(*matrix_shape(shape)[::step])[::step]


class NVFP4Quantizer(Quantizer):
    """E2M1 with an E4M3 scale for each 16 values, or each 16x16 ``with_2d_quantization``.

    ``with_rht`` rotates the column-wise form, whose amax is then taken ``with_post_rht_amax``. The
    last four arguments are the like-named options of ``NVFP4BlockScaling``.
    """

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        with_random_sign_mask: bool = True,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
        nvfp4_4over6_err_mode: str = "MAE",
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        check_choice("fp4_dtype", fp4_dtype, (DType.kFloat4E2M1,))
        check_choice("nvfp4_e4m3_max", nvfp4_e4m3_max, (448, 256))
        check_choice("nvfp4_4over6_err_mode", nvfp4_4over6_err_mode, ("MAE", "MSE"))
        self.dtype, self.with_amax_reduction = DType.kFloat4E2M1, with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.with_rht, self.with_post_rht_amax = with_rht, with_post_rht_amax
        self.with_2d_quantization = with_2d_quantization
        self.stochastic_rounding = stochastic_rounding
        self.with_random_sign_mask, self.row_scaled_nvfp4 = with_random_sign_mask, row_scaled_nvfp4
        self.nvfp4_use_4over6, self.nvfp4_e4m3_max = nvfp4_use_4over6, nvfp4_e4m3_max
        self.nvfp4_4over6_err_mode = nvfp4_4over6_err_mode
        _ = self.format

    @property
    def format(self) -> QuantFormat:
        if self.with_rht and not (self.with_post_rht_amax and self.with_random_sign_mask):
            raise NotImplementedError(
                "with_rht needs with_post_rht_amax=True and with_random_sign_mask=True"
            )
        if self.row_scaled_nvfp4 and self.with_2d_quantization:
            raise ValueError("row_scaled_nvfp4 and with_2d_quantization exclude each other")
        return QuantFormat(
            FP4,
            NVFP4_BLOCKS[bool(self.with_2d_quantization)],
            rotated=bool(self.with_rht),
            stochastic=bool(self.stochastic_rounding),
            row_scaled=bool(self.row_scaled_nvfp4),
            four_over_six=self.nvfp4_4over6_err_mode if self.nvfp4_use_4over6 else "",
            largest_scale=float(self.nvfp4_e4m3_max),
        )


def public_quantizer(fmt: QuantFormat, rowwise: bool = True, columnwise: bool = False) -> Quantizer:
    """The quantizer of ``fmt`` that takes its scales from each tensor."""
    usage: Any = {"rowwise": rowwise, "columnwise": columnwise}
    dtype, square = NAMED[fmt.dtype], fmt.block[0] > 1
    if fmt.dtype == FP4:
        return NVFP4Quantizer(
            **usage,
            with_rht=fmt.rotated,
            with_post_rht_amax=fmt.rotated,
            with_2d_quantization=square,
            stochastic_rounding=fmt.stochastic,
            row_scaled_nvfp4=fmt.row_scaled,
            nvfp4_use_4over6=bool(fmt.four_over_six),
            nvfp4_e4m3_max=int(fmt.largest_scale),
            nvfp4_4over6_err_mode=fmt.four_over_six or "MAE",
        )
    if fmt.microscaled:
        return MXFP8Quantizer(dtype, **usage, with_2d_quantization=square)
    usage |= {"force_pow_2_scales": fmt.power_of_two, "amax_epsilon": fmt.amax_floor}
    if fmt.blocked:
        return Float8BlockQuantizer(dtype, **usage, block_scaling_dim=1 + square)
    return Float8CurrentScalingQuantizer(dtype, **usage)


def _check_floating(name: str, tensor: Any) -> None:
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1):
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(f"{name} is {found}; it must be a floating-point tensor of 16 bits or more")
