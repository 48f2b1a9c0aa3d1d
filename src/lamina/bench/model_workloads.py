"""What ``lamina bench model`` trains, and who competes. Nothing here imports a framework."""

from typing import Any, NamedTuple

LAMINA = ("lamina-bf16", "lamina-fp8")
BACK_ENDS = ("grouped_mm", "eager", "batched_mm", "deepgemm", "sonicmoe")
"""transformers' implementations of experts. The last two download their kernels."""
CONTENDERS = (
    *("transformers", "liger", "compiled", "torchao", *LAMINA, "lamina-delayed", "lamina-blocks"),
    *(f"transformers-{name}" for name in BACK_ENDS),
)
"""``compiled`` has each layer under ``torch.compile``, and Liger's loss; ``torchao`` adds FP8."""


class Workload(NamedTuple):
    """A model with random weights, and a batch. ``peers`` compete unless others are named."""

    config: dict[str, Any]
    lengths: tuple[int, ...]
    """The batch is padded to the longest."""
    peers: tuple[str, ...]
    lora_rank: int = 0

    def tiny(self) -> "Workload":
        """The same at a size that only shows whether it runs."""
        config = {name: _TINY.get(name, value) for name, value in self.config.items()}
        return self._replace(config=config, lengths=tuple(n // 128 for n in self.lengths[:2]))


_COLUMNS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
_LLAMA, _QWEN, _EXPERTS = (
    dict(zip(_COLUMNS, row, strict=True))
    for row in [
        ("llama", 2048, 8192, 16, 64, 32, 8, 128256, True),
        ("qwen3", 2560, 9728, 36, 128, 32, 8, 151936, True),
        ("qwen3_moe", 2048, 6144, 4, 128, 32, 4, 151936, False),  # Qwen3-30B-A3B has 48 layers
    ]
)
_EXPERTS |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_EXPERTS |= {"norm_topk_prob": True}
_TINY = dict(zip(_COLUMNS[1:8], (64, 64, 2, 16, 4, 2, 128), strict=True))
_TINY |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DENSE_PEERS = ("transformers", "liger", "torchao")

WORKLOADS = {
    "llama-1b": Workload(_LLAMA, (2048,) * 8, _DENSE_PEERS),
    "qwen3-4b": Workload(_QWEN, (4096,) * 2, _DENSE_PEERS),
    "lora": Workload(_LLAMA, (2048,) * 8, ("liger",), lora_rank=16),
    "padded": Workload(_LLAMA, (2048, 1531, 1290, 1017, 901, 633, 519, 253), ("liger",)),
    "experts": Workload(_EXPERTS, (2048,) * 8, tuple(f"transformers-{n}" for n in BACK_ENDS[:3])),
}
