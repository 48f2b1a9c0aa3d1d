"""One library's side of ``lamina bench megatron``: whichever ``transformer_engine`` leads to.

It holds one model at a time, and times its step on request.
"""

import gc
from collections.abc import Callable
from time import perf_counter
from typing import IO, Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from lamina.bench.megatron import LENGTH, MICROBATCHES, RECIPES, VOCABULARY, WORKLOADS
from lamina.bench.workers import serve

Step = Callable[[], torch.Tensor]
_SETTLING = 2.0
"""The seconds of untimed steps, in which Lamina records and captures the calls that repeat."""
_LLAMA = {
    "normalization": "RMSNorm",
    "activation_func": torch.nn.functional.silu,
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "apply_rope_fusion": True,
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "te",
    "finalize_model_grads_func": finalize_model_grads,
}


def start() -> None:
    """Make this process a world of one rank."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)


def prepare(settings: dict[str, Any], recipe: str, length: int = LENGTH) -> Step:
    """A training step with the distributed optimizer, from fixed seeds."""
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(**_LLAMA | settings | RECIPES[recipe])
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    gpt = GPTModel(
        config,
        spec,
        VOCABULARY,
        length,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=True,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    ).cuda()
    # As gradient_accumulation_fusion does, which needs Apex for the output layer.
    for module in gpt.decoder.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
    buffers = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True
    )
    model = DistributedDataParallel(config, buffers, Float16Module(config, gpt))
    adam = OptimizerConfig(
        lr=1e-5, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(adam, [model], use_gloo_process_groups=False)
    batches = torch.randint(VOCABULARY, (MICROBATCHES, 2, 1, length)).cuda()

    def forward(batches: Any, model: Any) -> tuple[Any, Any]:
        tokens, labels = next(batches)
        losses = model(tokens, None, None, labels=labels)
        return losses, lambda losses: (losses.mean(), losses.detach().mean())

    def step() -> torch.Tensor:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=[model],
            num_microbatches=MICROBATCHES,
            seq_length=length,
            micro_batch_size=1,
        )
        optimizer.step()
        return torch.stack(losses).mean()

    return step


class Contender:
    """The methods are the requests."""

    step: Step
    workload = ""

    def build(self, workload: str, recipe: str) -> dict[str, float]:
        """Replace the model, and give the loss of its third step and the peak from then on."""
        vars(self).pop("step", None)
        if workload != self.workload:  # else its compiled functions would become general and slower
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        self.workload, self.step = workload, prepare(WORKLOADS[workload], recipe)
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            loss = self.step().item()
        self.time(_SETTLING)
        return {"peak GiB": torch.cuda.max_memory_allocated() / 2**30, "loss": loss}

    def time(self, seconds: float) -> dict[str, float]:
        """The mean time of the steps that begin within ``seconds``."""
        begun, losses = perf_counter(), [self.step()]
        while perf_counter() - begun < seconds:
            losses.append(self.step())
        losses[-1].item()  # waits for the optimizer too
        return {"ms": 1e3 * (perf_counter() - begun) / len(losses)}


def main(replies: IO[str]) -> None:
    """Serve requests until the input ends."""
    start()
    contender = Contender()
    serve(lambda action, *arguments: getattr(contender, action)(*arguments), replies)
