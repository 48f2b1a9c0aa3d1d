"""The decoding step's linear layer against float64, at each kind of tile."""

import re

import pytest
import torch
import torch.nn.functional as F

from lamina.common.skinny_problem import SkinnyProblem
from lamina.pytorch.matmul.skinny import skinny_linear
from lamina.pytorch.quantization.storage import Operand
from tests.support import pretend
from tests.support.measure import error

GATES = {"silu": F.silu, "gelu": lambda x: F.gelu(x, approximate="tanh"), "relu": F.relu}
CASES = [  # rows, in, out, gate, whether the weight is in FP8, where its other pieces start
    (1, 2048, 24, "", False, (13, 18)),
    (1, 1101, 13, "gelu", False, ()),
    (1, 1101, 13, "silu", True, (13,)),
    (2, 7, 1, "", False, ()),
    (32, 1024, 70, "silu", False, (70,)),
    (64, 301, 33, "relu", True, ()),
    (150, 256, 48, "", True, (16, 32)),
    (100, 256, 48, "", False, (16, 32)),
    (5, 301, 45, "", True, (21, 33)),
    (17, 64, 2056, "silu", True, (2056,)),
    (3, 2571, 20, "", True, ()),
]


def operands(rows, k, n, gate, in_fp8, starts, device):
    height = n * (2 if gate else 1)
    shapes = (rows, k), (height, k), (k,), (height,), (rows, n)
    x, weight, *terms = (torch.randn(shape).bfloat16().to(device) for shape in shapes)
    pieces = []
    for number, piece in enumerate(weight.tensor_split(starts), 1):
        padded = F.pad(piece, (0, -k % 16, 0, -len(piece) % 16)).to(torch.float8_e4m3fn)
        scale = torch.full((1,), k**-0.5 / number, device=device)
        pieces.append(Operand(padded, scale) if in_fp8 else Operand(piece * k**-0.5))
    return SkinnyProblem(n, 0.5, gate, starts, float(gate == "gelu")), x, pieces, *terms


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.sampled
def test_against_float64(kernel_device, case):
    problem, x, pieces, gain, bias, addend = operands(*case, kernel_device)
    values = torch.cat(
        [
            piece.data[: len(rows)].double() * (1 if piece.scale is None else piece.scale)
            for piece, rows in zip(pieces, bias.tensor_split(problem.starts), strict=True)
        ]
    )
    normed = F.rms_norm(x.double(), gain.shape, gain.double() + problem.gamma_offset, problem.eps)
    expected = normed @ values[: len(bias), : len(gain)].T + bias
    if problem.gate:
        first, second = expected.chunk(2, 1)
        expected = GATES[problem.gate](first) * second
    # One rounding to bfloat16 costs up to 2**-8; several rows also round the norm's output.
    found = skinny_linear(x, problem, pieces, gain, bias.tensor_split(problem.starts), addend)
    assert error(found, expected + addend) < 2**-8


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_each_row_keeps_its_range_beside_an_fp8_weight(kernel_device, fp8):
    sizes = torch.tensor([1e-20, 1, 1e20, 0, 1], device=kernel_device)
    x = (torch.randn(5, 64, device=kernel_device) * sizes[:, None]).bfloat16()
    x[4, 7] = torch.nan
    weight = Operand(torch.randn(16, 64, device=kernel_device).to(fp8), sizes[1:2].clone())
    found, expected = (
        skinny_linear(x, SkinnyProblem(16), [weight]),
        x.double() @ weight.data.double().T,
    )
    assert all(error(found[row], expected[row]) < 2**-8 for row in range(3))
    assert not found[3].any() and found[4].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "in_fp8"), [(32, True), (200, True), (32, False)])
def test_a_split_sum_has_the_same_bits_on_every_run(rows, in_fp8):
    problem, x, weight, gain, *_ = operands(rows, 4096, 4096, "", in_fp8, (), "cuda")
    first, *others = [skinny_linear(x, problem, weight, gain) for _ in range(200)]
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.compiles
@pytest.mark.parametrize(("capability", "shared_kib"), [((8, 9), 99), ((9, 0), 227)], ids=str)
def test_the_largest_tiles_fit_shared_memory(monkeypatch, tmp_path, capability, shared_kib):
    binaries = pretend.compile_only(monkeypatch, capability, metadata_in=tmp_path)
    for rows, n, in_fp8 in (
        (32, 8, False),
        (32, 8, True),
        (64, 8, True),
        (128, 4104, False),
        (256, 4104, True),
    ):
        problem, x, weight, *_ = operands(rows, 2048, n, "", in_fp8, (), "cpu")
        skinny_linear(x, problem, weight)
    shared = [b.metadata.shared for b in binaries if b.name == "skinny_several_rows"]
    assert len(shared) == 5 and max(shared) <= shared_kib * 1024


@pytest.mark.compiles
@pytest.mark.parametrize(("rows", "in_fp8"), [(1, False), (1, True), (32, False), (32, True)])
@pytest.mark.slow
def test_pieces_are_read_in_vectors_as_wide_as_one_weights(monkeypatch, rows, in_fp8):
    binaries = pretend.compile_only(monkeypatch, (9, 0))
    for starts in ((), (64, 96)):
        problem, x, pieces, *_ = operands(rows, 4096, 128, "", in_fp8, starts, "cpu")
        skinny_linear(x, problem, pieces)
    binaries = [binary for binary in binaries if binary.name != "skinny_stage"]
    copies = [re.findall(r"cp\.async\.c[ag]\S*|ld\.global\.v\S*", b.asm["ptx"]) for b in binaries]
    assert copies[0] and sorted(copies[0]) == sorted(copies[1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [(1, 4096, 8500, "silu", True, (8500,)), (1, 1101, 4200, "", True, ())]
    + [(1, 14336, 4090, "", True, ())]
    + [(rows, 320, n, "silu", False, (n,)) for rows, n in ((48, 8500), (100, 4300))]
    + [(rows, 4096, n, "silu", True, (n,)) for rows, n in ((32, 14336), (64, 2048), (256, 2048))],
    ids=str,
)
def test_the_tiles_of_large_weights(case):
    test_against_float64(torch.device("cuda", 0), case)
