"""``lamina bench decode``: one new token a sequence on a paged cache, under a CUDA graph."""

import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lamina.pytorch as te
from lamina.bench import timing
from lamina.bench.report import Row, geometric_mean, publish

WORKLOADS = ((64, 4096), (8, 8192), (1, 131072), (256, 512))
"""Batch and context."""
SHORT = (1, 640)
"""Bound by latency, not memory, so it stays out of the mean."""
_HEADS, _KV_HEADS, _SIZE, _PAGE = 32, 8, 128, 16


class Contest:
    """Layers whose caches hold random tokens in shuffled pages, and one step's q, k and v."""

    def __init__(self, batch: int, context: int, layers: int) -> None:
        self.cache = te.InferenceParams(
            batch, context, _KV_HEADS, _SIZE, torch.bfloat16, is_paged=True, page_size=_PAGE
        )
        random.Random(0).shuffle(self.cache.cache_manager._free)
        for new in (context - 1, 1):
            self.cache.pre_step(dict.fromkeys(range(batch), new))
        options: dict[str, Any] = {"qkv_format": "bshd", "attn_mask_type": "padding_causal"}
        self.modules = [
            te.DotProductAttention(_HEADS, _SIZE, _KV_HEADS, layer_number=number, **options)
            for number in range(1, layers + 1)
        ]
        for number in range(1, layers + 1):
            self.cache.allocate_memory(number)
            for pages in self.cache.cache_manager.cache[number]:
                pages.normal_()
        self.qkv = [
            torch.randn(batch, 1, heads, _SIZE, device="cuda", dtype=torch.bfloat16)
            for heads in (_HEADS, _KV_HEADS, _KV_HEADS)
        ]
        self.peer = _PagedCudnn(self.qkv[0], self.cache)

    def lamina(self) -> list[Tensor]:
        """Append and attend in every layer, through the public module."""
        return [module(*self.qkv, inference_params=self.cache) for module in self.modules]

    def cudnn(self) -> list[Tensor]:
        """Attend in every layer to the same pages, appending nothing."""
        return [self.peer(*pages) for pages in self.cache.cache_manager.cache.values()]


class _PagedCudnn:
    """cuDNN's paged attention, planned for exactly these shapes."""

    def __init__(self, q: Tensor, cache: te.InferenceParams) -> None:
        import cudnn

        self.cudnn, self.handle = cudnn, cudnn.create_handle()
        self.q, table = q.transpose(1, 2), cache.cache_manager.page_table[:, None, :, None]
        lengths = [cu.diff().view(-1, 1, 1, 1) for cu in (cache.cu_seqlens_q, cache.cu_seqlens_kv)]
        self.books = [table.contiguous(), table.clone(), *lengths]
        self.graph = cudnn.pygraph(
            io_data_type=cudnn.data_type.BFLOAT16,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=self.handle,
        )
        self.nodes = [
            self.graph.tensor_like(t) for t in self._inputs(*cache.cache_manager.cache[1])
        ]
        names = ("paged_attention_k_table", "paged_attention_v_table", "seq_len_q", "seq_len_kv")
        out, _ = self.graph.sdpa(
            *self.nodes[:3],
            **dict(zip(names, self.nodes[3:], strict=True)),
            generate_stats=False,
            attn_scale=_SIZE**-0.5,
            use_padding_mask=True,
            paged_attention_max_seq_len_kv=cache.max_sequence_length,
        )
        self.nodes.append(out.set_output(True).set_dim(self.q.shape).set_stride(self.q.stride()))
        self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self.workspace = q.new_empty(self.graph.get_workspace_size() + 1, dtype=torch.uint8)

    def _inputs(self, k: Tensor, v: Tensor) -> list[Tensor]:
        return [self.q, k.transpose(1, 2), v.transpose(1, 2), *self.books]

    def __call__(self, k: Tensor, v: Tensor) -> Tensor:
        out = torch.empty_like(self.q)
        tensors = dict(zip(self.nodes, [*self._inputs(k, v), out], strict=True))
        self.cudnn.set_stream(self.handle, torch.cuda.current_stream().cuda_stream)
        self.graph.execute(tensors, self.workspace, handle=self.handle)
        return out.flatten(1)[:, None]


def run(path: Path | None, seconds: float) -> None:
    """Time each workload, after checking that both sides agree on it."""
    contests = {
        shape: Contest(*shape, 32 if shape == SHORT else 1) for shape in (*WORKLOADS, SHORT)
    }
    graphs = {}
    for shape, contest in contests.items():
        ours, theirs = (torch.stack(step()).float() for step in (contest.lamina, contest.cudnn))
        if not (ours - theirs).norm() < 1e-2 * theirs.norm():
            raise RuntimeError(f"Lamina and cuDNN disagree at batch and context {shape}")
        graphs[shape] = {
            name: timing.graphed(getattr(contest, name), 4) for name in ("lamina", "cudnn")
        }
    rows: list[Row] = []
    for (batch, context), steps in graphs.items():
        calls = 4 * len(contests[batch, context].modules)
        times = {
            name: ms * 1e3 / calls for name, ms in timing.interleaved(steps, 3, seconds).items()
        }
        rows.append(
            {
                "batch": batch,
                "context": context,
                "Lamina, us": times["lamina"],
                "cuDNN, us": times["cudnn"],
                "Lamina, TB/s": 4 * batch * context * _KV_HEADS * _SIZE / times["lamina"] / 1e6,
                "vs cuDNN": times["cudnn"] / times["lamina"],
            }
        )
    mean = geometric_mean(row["vs cuDNN"] for row in rows[: len(WORKLOADS)])
    publish("Decoding, one layer", rows, path, {"geometric mean of the first four": mean})
