"""Train the byte model on several ranks, on GPUs or CPUs:

    torchrun --standalone --nproc-per-node 4 examples/train_parallel.py --tensor 2 --context 2

Ranks form a grid of data x context x tensor. FSDP2 shards each tensor-parallel shard again, over
the other two.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.distributed as dist
import typer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lamina.pytorch as te
from byte_llama import ByteLlama, Size
from lamina.pytorch.distributed import shard_sequences
from train import PYTHON_MANUAL, RECIPES, fail

REPORT_EVERY = 10
app = typer.Typer(add_completion=False)


class ParallelTrainer:
    """One rank's part of the model and of each batch."""

    def __init__(
        self, size: Size, tensor: int, context: int, method: str, device: torch.device
    ) -> None:
        self.size, self.device, data = size, device, dist.get_world_size() // (tensor * context)
        self.grid = init_device_mesh(
            device.type, (data, context, tensor), mesh_dim_names=("data", "context", "tensor")
        )
        torch.manual_seed(0)
        te.initialize_ub(
            [size.batch // data * size.context // context, size.hidden],
            tensor,
            bootstrap_backend="gloo",
        )
        with torch.device("meta"):
            self.model: Any = ByteLlama(
                size,
                tp_group=self.grid.get_group("tensor"),
                set_parallel_mode=True,
                sequence_parallel=True,
                ub_tp_comm_overlap=True,
            )
        self._shard(method)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.25 / size.hidden, (0.9, 0.95))

    def _shard(self, method: str) -> None:
        shape = (-1, self.grid["tensor"].size())
        mesh = torch.distributed.DeviceMesh(
            self.device.type, self.grid.mesh.view(shape), mesh_dim_names=("fsdp", "tensor")
        )["fsdp"]
        for layer in self.model.layers:
            layer.set_context_parallel_group(self.grid.get_group("context"), None, None, method)
            fully_shard(layer, mesh=mesh)
        fully_shard(self.model, mesh=mesh).to_empty(device=self.device)
        for module in self.model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()

    def step(self, windows: torch.Tensor, recipe: Any) -> torch.Tensor:
        """Train on this rank's part of ``windows [batch, context + 1]``, and return its loss."""
        for name in ("data", "tensor"):  # sequence parallelism splits dimension 0, here the batch
            windows = windows.chunk(self.grid[name].size())[self.grid.get_local_rank(name)]
        shards, rank = self.grid["context"].size(), self.grid.get_local_rank("context")
        inputs, targets = (
            shard_sequences(part, shards, rank, dim=1) for part in (windows[:, :-1], windows[:, 1:])
        )
        with (
            torch.autocast(self.device.type, torch.bfloat16),
            te.autocast(enabled=recipe is not None, recipe=recipe),
        ):
            logits = self.model(inputs, shards)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        (loss / self.grid["tensor"].size()).backward()  # FSDP averages over the other ranks
        # These know nothing of the tensor group, and saw only this rank's tokens.
        for module in (self.model.embedding, self.model.norm, self.model.head):
            dist.all_reduce(module.weight.grad.to_local(), group=self.grid.get_group("tensor"))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def check_grid(size: Size, ranks: int, tensor: int, context: int, method: str) -> None:
    """Exit unless the ranks can share out the model and the batch."""
    needs = [
        (ranks, "the number of ranks", tensor * context),
        (size.kv_heads, "the number of key heads", tensor * (context if method == "a2a" else 1)),
        (size.batch, "the batch size", max(ranks // context, 1)),
        (size.context, "the sequence length", 2 * context),
    ]
    for value, name, divisor in needs:
        if value % divisor:
            fail(f"With these options {name}, {value}, would have to be a multiple of {divisor}.")


@app.command()
def main(
    text_file: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, show_default="Python's reference manual"),
    ] = None,
    tensor: Annotated[int, typer.Option(min=1, help="Ranks that share each layer.")] = 1,
    context: Annotated[int, typer.Option(min=1, help="Ranks that share each sequence.")] = 1,
    method: Annotated[
        Literal["p2p", "all_gather", "a2a"], typer.Option(help="How those exchange keys.")
    ] = "p2p",
    recipe: Annotated[
        Literal["bf16", "delayed", "current", "block"],
        typer.Option(help="No FP8, or the way in which FP8 is scaled."),
    ] = "delayed",
    steps: Annotated[int, typer.Option(min=1, help="The step at which to stop.")] = 100,
) -> None:
    """Train a small Llama-style model on TEXT_FILE. Ranks left over share out the batch."""
    if "LOCAL_RANK" not in os.environ:
        fail("Start this with torchrun --standalone --nproc-per-node N.")
    device, backend = torch.device("cpu"), "gloo"
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
        if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]):  # NCCL refuses ranks that share a GPU
            backend = "nccl"
    size = Size.suiting(device)
    check_grid(size, int(os.environ["WORLD_SIZE"]), tensor, context, method)
    text = text_file.read_bytes() if text_file else PYTHON_MANUAL
    if len(text) <= size.context:
        fail(f"{text_file} has {len(text)} bytes; training needs at least {size.context + 1}.")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, size.context + 1, 1)
    dist.init_process_group(backend)
    trainer = ParallelTrainer(size, tensor, context, method, device)
    batches = torch.Generator().manual_seed(0)  # every rank draws the same batch
    for step in range(1, steps + 1):
        picks = torch.randint(len(windows), (size.batch,), generator=batches)
        loss = trainer.step(windows[picks].to(device, torch.long), RECIPES[recipe])
        if step in (1, steps) or step % REPORT_EVERY == 0:
            dist.all_reduce(loss)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item() / dist.get_world_size():.3f}", flush=True)
    te.destroy_ub()
    dist.destroy_process_group()


if __name__ == "__main__":
    app()
