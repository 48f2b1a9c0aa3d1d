"""``lamina bench``: Lamina beside its peers, on the user's GPU."""

import fnmatch
from collections.abc import Collection
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

app = typer.Typer(no_args_is_help=True, help="Time Lamina beside its peers on this GPU.")

JsonPath = Annotated[
    Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures to this file.")
]
Seconds = Annotated[float, typer.Option(min=0.01, help="The length of a timed turn.")]


def require_folder(json: Path | None) -> None:
    """Stop at once if the benchmark could not store its figures, or only over something else."""
    if json is None:
        return
    if not json.parent.is_dir():
        raise typer.BadParameter(f"the folder {json.parent} does not exist", param_hint="--json")
    if json.is_file() and json.stat().st_size and json.suffix.lower() != ".json":
        raise typer.BadParameter(f"{json} exists, and is not a .json file", param_hint="--json")


def require_among(names: list[str] | None, known: Collection[str], option: str) -> None:
    """Stop at once if ``option`` has an unknown value."""
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"{unknown} is not among {list(known)}", param_hint=option)


def require_transformers() -> None:
    """Stop with advice if it is not installed."""
    if find_spec("transformers") is None:
        typer.echo("This benchmark needs transformers: pip install transformers", err=True)
        raise typer.Exit(1)


def require_gpu(json: Path | None) -> None:
    """Stop at once if the benchmark could not run, or could not store its figures."""
    require_folder(json)
    import torch

    if not torch.cuda.is_available():
        typer.echo("This benchmark needs a CUDA GPU, and PyTorch sees none.", err=True)
        raise typer.Exit(1)


@app.command()
def te(
    workload: Annotated[
        list[str] | None,
        typer.Option(help="A name, or a pattern such as 'layer-*'. Repeatable. Default: all."),
    ] = None,
    seconds: Seconds = 0.15,
    json: JsonPath = None,
) -> None:
    """Layers, attention and experts, beside Transformer Engine where it is installed."""
    from lamina.bench.te import run
    from lamina.bench.te_workloads import WORKLOADS

    patterns = workload or ["*"]
    if unknown := [p for p in patterns if not fnmatch.filter(WORKLOADS, p)]:
        raise typer.BadParameter(
            f"{unknown} matches none of {[*WORKLOADS]}", param_hint="--workload"
        )
    require_gpu(json)
    run(
        [name for name in WORKLOADS if any(fnmatch.fnmatch(name, p) for p in patterns)],
        seconds,
        json,
    )


@app.command()
def gemm(
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="int8, fp8, bf16 or fp16. Repeatable.", show_default="all but fp16"),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.001, help="The length of one turn.")] = 0.004,
    json: JsonPath = None,
) -> None:
    """Llama-3.1-8B's GEMMs as `lamina tune` left them, beside PyTorch's."""
    from lamina.planning.gemm.shapes import dtype_name

    try:
        dtypes = [dtype_name(name) for name in dtype or ("int8", "fp8", "bf16")]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--dtype") from None
    require_gpu(json)
    from lamina.bench.gemm import run

    run(dtypes, seconds, json)


@app.command()
def tune(json: JsonPath = None) -> None:
    """The tuner's own time and memory, on an int8 sweep of Llama-3.1-8B up to 32,768 tokens."""
    require_gpu(json)
    from lamina.bench.tune import run

    run(json)


@app.command()
def decode(
    json: JsonPath = None,
    seconds: Seconds = 0.2,
) -> None:
    """One decoding step on a paged KV cache, append included, beside cuDNN's attention alone."""
    require_gpu(json)
    from lamina.bench.decode import run

    run(json, seconds)


@app.command()
def attention(
    json: JsonPath = None,
    measure: Annotated[
        Literal["speed", "memory", "batches", "error"],
        typer.Option(
            help="Speed, memory up to 131,072 tokens, 1,000 random packed batches, "
            "or FP8 attention's error beside Transformer Engine's."
        ),
    ] = "speed",
    seconds: Seconds = 0.4,
) -> None:
    """Attention's back ends beside cuDNN and FlashAttention-2."""
    require_gpu(json)
    from lamina.bench import attention, attention_error

    if measure == "speed":
        attention.speed(json, seconds)
    else:
        others = {"memory": attention.memory, "batches": attention.batches}
        (others | {"error": attention_error.run})[measure](json)


@app.command()
def model(
    workload: Annotated[
        list[str] | None, typer.Option(help="May be repeated. Default: all.")
    ] = None,
    contender: Annotated[
        list[str] | None, typer.Option(help="May be repeated. Default: each workload's own.")
    ] = None,
    profile: Annotated[list[str] | None, typer.Option(help="List a contender's kernels.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The timed turns of each contender.")] = 2,
    json: JsonPath = None,
) -> None:
    """A whole training step of a Hugging Face model, beside Liger, torchao and transformers."""
    from lamina.bench.model import run
    from lamina.bench.model_workloads import WORKLOADS

    require_gpu(json)
    try:
        run(workload or list(WORKLOADS), contender or (), rounds, profile=profile or (), json=json)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


@app.command()
def megatron(
    workload: Annotated[
        list[str] | None, typer.Option(help="dense or experts; may be repeated. Default: both.")
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            help="Also bf16 or blockwise. Repeatable.", show_default="tensorwise, delayed"
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The turns of each library.")] = 3,
    seconds: Seconds = 0.4,
    json: JsonPath = None,
) -> None:
    """A whole Megatron-Core step, beside Transformer Engine if it is installed; 30 GB for each."""
    require_gpu(json)
    if find_spec("megatron") is None:
        typer.echo(
            "This benchmark needs Megatron-Core: pip install 'megatron-core>=0.21'", err=True
        )
        raise typer.Exit(1)
    from lamina.bench.megatron import WORKLOADS, run

    try:
        recipes = recipe or ["tensorwise", "delayed"]
        run(workload or list(WORKLOADS), recipes, rounds, seconds, json)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


@app.command()
def small(
    case: Annotated[list[str] | None, typer.Option(help="May be repeated. Default: all.")] = None,
    seconds: Seconds = 0.1,
    json: JsonPath = None,
) -> None:
    """Layers of 512 tokens, which the host holds up, beside eager PyTorch."""
    from lamina.bench.small import CASES, run

    require_among(case, CASES, "--case")
    require_gpu(json)
    run(case or list(CASES), json, seconds)


@app.command()
def layer(
    workload: Annotated[
        list[str] | None, typer.Option(help="llama, gpt or small; may be repeated. Default: all.")
    ] = None,
    measure: Annotated[
        Literal["speed", "compiled", "scaling", "start"],
        typer.Option(help="Speed; or Lamina alone: compiled, at other sizes, or its first step."),
    ] = "speed",
    seconds: Seconds = 0.4,
    json: JsonPath = None,
) -> None:
    """One Transformer layer, forward and backward, beside PyTorch and torchao."""
    workloads = workload or ["llama", "gpt", "small"]
    if unknown := set(workloads) - {"llama", "gpt", "small"}:
        raise typer.BadParameter(f"{unknown} is not llama, gpt or small", param_hint="--workload")
    require_gpu(json)
    if measure != "speed":
        from lamina.bench import layer_studies

        if measure == "start":
            layer_studies.start(workloads, json)
        else:
            getattr(layer_studies, measure)(workloads, seconds, json)
        return
    if set(workloads) != {"small"} and find_spec("torchao") is None:
        typer.echo("The FP8 peer is missing: pip install torchao", err=True)
        raise typer.Exit(1)
    from lamina.bench.layer import run

    run(workloads, seconds, json)


@app.command()
def experts(
    json: JsonPath = None,
    seconds: Seconds = 0.4,
) -> None:
    """GroupedLinear and cross entropy, forward and backward, beside PyTorch. Takes 40 GB."""
    require_gpu(json)
    from lamina.bench.experts import run

    run(seconds, json)


@app.command()
def generate(
    rounds: Annotated[int, typer.Option(min=1, help="How often each model is timed.")] = 3,
    json: JsonPath = None,
) -> None:
    """A Llama-3-8B shape with random weights, beside compiled transformers. Takes 35 GB."""
    require_gpu(json)
    require_transformers()
    from lamina.bench.generate import contenders, measure

    measure(contenders(), rounds, json)


@app.command()
def serve(
    rounds: Annotated[int, typer.Option(min=1, help="How often each server is timed.")] = 3,
    json: JsonPath = None,
) -> None:
    """256 prompts of mixed lengths on a Llama-3.2-1B shape, beside transformers' generate_batch."""
    require_gpu(json)
    require_transformers()
    from lamina.bench.serve import contenders, measure

    field = contenders()
    for generate in field.values():
        generate()
    measure(field, rounds, json)


@app.command()
def perplexity(
    model: Annotated[str, typer.Argument(help="A model's name on the Hub, or its folder.")],
    texts: Annotated[list[Path], typer.Argument(help="Text files in UTF-8.")],
    tokens: Annotated[int, typer.Option(min=2, help="How many of each file are scored.")] = 4096,
    context: Annotated[int, typer.Option(min=2, help="The tokens of one sequence.")] = 1024,
    json: JsonPath = None,
) -> None:
    """A real model's perplexity with and without the FP8 KV cache. Also runs on a CPU."""
    require_folder(json)
    require_transformers()
    read, unique = {}, len({path.name for path in texts}) == len(texts)
    for path in texts:
        try:
            read[path.name if unique else str(path)] = path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise typer.BadParameter(f"cannot read {path}: {error}", param_hint="TEXTS") from None
    from safetensors import SafetensorError

    from lamina.bench.perplexity import run

    try:
        run(model, read, tokens, context, json)
    except SafetensorError as error:
        raise typer.BadParameter(f"the weights of {model} are damaged: {error}") from None
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None


@app.command()
def jax(
    json: JsonPath = None,
    seconds: Seconds = 0.4,
) -> None:
    """Attention, layers and experts in JAX, beside cuDNN, Flax, PyTorch and ragged_dot."""
    require_gpu(json)
    if find_spec("flax") is None or import_module("jax").default_backend() != "gpu":
        typer.echo("This benchmark needs Flax, and JAX with CUDA: see docs/jax.md.", err=True)
        raise typer.Exit(1)
    from lamina.bench.jax import run

    run(seconds, json)


@app.command()
def overlap(
    ranks: Annotated[
        int | None,
        typer.Option(help="1, 2, 4 or 8. With 1, a GPU plays one of 8.", show_default="the GPUs"),
    ] = None,
    tokens: Annotated[int, typer.Option(min=32, help="A multiple of 32.")] = 16384,
    seconds: Annotated[float, typer.Option(min=0.001, help="A turn's length on one GPU.")] = 0.4,
    trace: Annotated[
        Path | None, typer.Option(dir_okay=False, help="With one rank, save the profiler's trace.")
    ] = None,
    json: JsonPath = None,
) -> None:
    """Tensor parallelism with its communication hidden behind the GEMMs, and without."""
    if ranks not in (None, 1, 2, 4, 8):
        raise typer.BadParameter(f"{ranks} is not 1, 2, 4 or 8", param_hint="--ranks")
    if tokens % 32:
        raise typer.BadParameter(f"{tokens} is not a multiple of 32", param_hint="--tokens")
    if trace is not None and not trace.parent.is_dir():
        raise typer.BadParameter(f"the folder {trace.parent} does not exist", param_hint="--trace")
    require_gpu(json)
    import torch

    from lamina.bench import overlap, overlap_ranks

    ranks = ranks or max(count for count in (1, 2, 4, 8) if count <= torch.cuda.device_count())
    if ranks == 1:
        overlap.run(tokens, seconds, json, trace)
    elif trace is not None:
        raise typer.BadParameter("a trace needs --ranks 1", param_hint="--trace")
    else:
        overlap_ranks.run(ranks, tokens, json)


@app.command()
def optimizer(
    json: JsonPath = None,
    seconds: Seconds = 0.2,
) -> None:
    """FusedAdam's step and gradient clipping, beside Transformer Engine if it is installed."""
    require_gpu(json)
    from lamina.bench.optimizer import run

    run(seconds, json)


@app.command()
def offload(
    workload: Annotated[
        list[str] | None, typer.Option(help="May be repeated. Default: all.")
    ] = None,
    json: JsonPath = None,
) -> None:
    """16 layers with some of their activations on the host. Takes 60 GB there and on the GPU."""
    from lamina.bench.offload import WORKLOADS, run

    require_among(workload, WORKLOADS, "--workload")
    require_gpu(json)
    run(workload or list(WORKLOADS), json)


@app.command()
def casts(
    json: JsonPath = None,
    seconds: Seconds = 0.1,
) -> None:
    """The FP8, MXFP8 and NVFP4 casts, as a share of the memory's bandwidth."""
    require_gpu(json)
    from lamina.bench.casts import run

    run(seconds, json)
