"""One contender of ``lamina bench model``, in a process of its own, since Liger patches classes.

Every request builds a model and frees it, so a contender that waits holds no memory.
"""

import gc
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import IO, Any

import torch
import transformers

from lamina.bench.model_workloads import WORKLOADS, Workload
from lamina.bench.workers import serve
from lamina.common import recipe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RECIPES = {
    "lamina-bf16": None,
    "lamina-fp8": recipe.Float8CurrentScaling(),
    "lamina-delayed": recipe.DelayedScaling(),
    "lamina-blocks": recipe.Float8BlockScaling(),
}
Step = Callable[[], torch.Tensor]


def _equip(model: Any, contender: str) -> None:
    if contender in RECIPES:
        import_module("lamina.pytorch.hf").convert(model, recipe=RECIPES[contender])
    elif contender.startswith("transformers-"):
        model.set_experts_implementation(contender.removeprefix("transformers-"))
    elif contender != "transformers":
        off = {} if contender == "liger" else dict.fromkeys(("rope", "rms_norm", "swiglu"), False)
        import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model, **off)
        if contender == "torchao":
            import_module("torchao.float8").convert_to_float8_training(model.model.layers)
        for layer in model.model.layers if off else ():
            layer.compile(dynamic=False)  # else a second workload would get slower, general kernels


def _prepare(workload: Workload, contender: str) -> Step:
    """A training step. Every contender starts from the same weights and tokens."""
    torch.manual_seed(0)
    options: dict[str, Any] = {"max_position_embeddings": 8192, "use_cache": False}
    config = transformers.AutoConfig.for_model(**workload.config, **options)
    with DEVICE:
        lengths = torch.tensor(workload.lengths)
        real = torch.arange(max(workload.lengths)) < lengths[:, None]
        tokens = torch.randint(config.vocab_size, real.shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    _equip(model, contender)
    if workload.lora_rank:
        peft = import_module("peft")
        lora = peft.LoraConfig(
            r=workload.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, lora)
    inputs = {"input_ids": tokens, "labels": tokens.where(real, -100)}
    if not real.all():
        inputs["attention_mask"] = real.long()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step() -> torch.Tensor:
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _warm(workload: Workload, contender: str, seconds: float) -> dict[str, Any]:
    """Two layers compile all that the whole model needs, and leave room for the others."""
    workload = workload._replace(config={**workload.config, "num_hidden_layers": 2})
    if contender.startswith("transformers"):  # nothing to compile, and large logits
        workload = workload.tiny()
    step = _prepare(workload, contender)
    return {"loss": [step().item() for _ in range(2)][-1]}


def _seconds(step: Step, calls: int) -> tuple[float, float]:
    """The time of one call, and the last loss. The device must be idle."""
    start = time.perf_counter()
    loss = [step() for _ in range(calls)][-1].item()  # waits for the optimizer too
    return (time.perf_counter() - start) / calls, loss


def _time(workload: Workload, contender: str, seconds: float) -> dict[str, Any]:
    """The untimed steps fill the allocator's cache, and let the clocks settle under load."""
    step = _prepare(workload, contender)
    _seconds(step, 2)
    once, loss = _seconds(step, 1)
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    once, _ = _seconds(step, max(2, round(seconds / once)))
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0
    return {"ms": 1e3 * once, "peak": peak / 2**30, "loss": loss}


def _profile(workload: Workload, contender: str, seconds: float) -> dict[str, Any]:
    """One step's kernels by their total time; on a CPU, its operators."""
    step, on_gpu = _prepare(workload, contender), DEVICE.type == "cuda"
    _seconds(step, 3)
    activity = getattr(torch.profiler.ProfilerActivity, DEVICE.type.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        _seconds(step, 1)
    column = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    kernels = [(getattr(e, column) / 1e3, e.count, e.key) for e in profile.key_averages()]
    return {"kernels": sorted((kernel for kernel in kernels if kernel[0]), reverse=True)}


def _answer(action: str, name: str) -> dict[str, Any]:
    tiny, seconds, contender = sys.argv[1:]
    workload = WORKLOADS[name].tiny() if int(tiny) else WORKLOADS[name]
    try:
        act = {"warm": _warm, "time": _time, "profile": _profile}[action]
        return act(workload, contender, float(seconds))
    except (ModuleNotFoundError, torch.OutOfMemoryError) as error:
        return {"error": str(error).split(". ")[0]}


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main(replies: IO[str]) -> None:
    """The arguments are 1 for tiny models, the seconds of a turn, and the contender."""
    serve(_answer, replies, _free)
