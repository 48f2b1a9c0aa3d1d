"""A tensor-parallel Llama-3.1-8B layer with overlap on and off, on the GPUs of one machine."""

import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import lamina.pytorch as te
from lamina.bench import report, timing
from lamina.pytorch.comm.userbuffers import current_overlap

HIDDEN, SEQUENCES, CALLS = 4096, 4, 10


def run(ranks: int, tokens: int, json: Path | None) -> None:
    """Start one process for each rank. Ranks that must share a GPU use Gloo."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, tokens, Path(folder) / "store", json), ranks)


def _layer(overlap: bool) -> te.TransformerLayer:
    return te.TransformerLayer(
        HIDDEN,
        14336,
        32,
        num_gqa_groups=8,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tp_group=dist.group.WORLD,
        params_dtype=torch.bfloat16,
        sequence_parallel=True,
        set_parallel_mode=True,
        fuse_qkv_params=True,
        ub_tp_comm_overlap=overlap,
        bias=False,
        activation="swiglu",
        normalization="RMSNorm",
    )


def _rank(rank: int, ranks: int, tokens: int, store: Path, json: Path | None) -> None:
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(rank % gpus)
    backend = "nccl" if gpus >= ranks else "gloo"
    dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=ranks)
    te.initialize_ub([tokens, HIDDEN], ranks, bootstrap_backend="gloo")
    layers = {"off": _layer(False), "on": _layer(True)}
    angles = te.RotaryPositionEmbedding(128)(tokens // SEQUENCES)
    shape = (2, tokens // SEQUENCES // ranks, SEQUENCES, HIDDEN)
    x, grad = torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    def step(layer: te.TransformerLayer, fp8: bool) -> None:
        with te.autocast(enabled=fp8):
            y = layer(x.detach().requires_grad_(), rotary_pos_emb=angles)
        y.backward(grad)
        layer.zero_grad()

    rows = []
    for name, fp8 in (("bf16", False), ("fp8", True)):
        steps = {overlap: partial(step, layer, fp8) for overlap, layer in layers.items()}
        times = timing.interleaved(steps, count=CALLS)
        row = {"type": name, "overlap off ms": times["off"], "overlap on ms": times["on"]}
        rows.append(row | {"off / on": times["off"] / times["on"]})
    if rank == 0:
        summary = {"ranks": ranks, "GPUs": min(gpus, ranks), "tokens": tokens, "backend": backend}
        summary["symmetric memory"] = current_overlap(ranks).buffers is not None
        report.publish("One layer, forward and backward", rows, json, summary)
    te.destroy_ub()
    dist.destroy_process_group()
