"""Train a small Llama-style model on a text file with JAX, Flax and Optax, in FP8.

``python examples/train_jax.py --help`` lists the options. The model reads bytes, so the file's
language and encoding do not matter.
"""

import math
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
import typer
from flax import linen as nn
from jax import Array

import lamina.jax as te
from lamina.common.recipe import DelayedScaling, Float8CurrentScaling

RECIPES = {"bf16": None, "delayed": DelayedScaling(), "current": Float8CurrentScaling()}
VOCABULARY, WARM_UP_STEPS, REPORT_EVERY, SAMPLE_BYTES = 256, 50, 20, 300

app = typer.Typer(add_completion=False)


class ByteLlama(nn.Module):
    """RMSNorm, RoPE, grouped-query attention and SwiGLU, in bfloat16 on float32 weights."""

    layers: int
    hidden: int
    heads: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        """Logits ``[batch, length, 256]`` of the byte after each of ``tokens [batch, length]``."""
        x = nn.Embed(VOCABULARY, self.hidden, jnp.bfloat16, embedding_init=jax.random.normal)(
            tokens
        )
        for _ in range(self.layers):
            x = te.flax.TransformerLayer(
                self.hidden,
                3 * self.hidden,
                self.heads,
                num_gqa_groups=2,
                layernorm_type="rmsnorm",
                hidden_dropout=0.0,
                attention_dropout=0.0,
                mlp_activations=("silu", "linear"),
                enable_relative_embedding=False,
                enable_rotary_pos_emb=True,
                scale_attn_logits=True,
                scaled_query_init=False,
            )(x)
        # Flax's own Dense ignores te.autocast, which keeps the logits out of FP8.
        head = nn.Dense(VOCABULARY, use_bias=False)
        return head(te.flax.LayerNorm(layernorm_type="rmsnorm")(x))


def train(model: ByteLlama, text: Array, batch: int, context: int, steps: int) -> Any:
    """The model's variables after ``steps`` steps on ``batch`` windows of ``context`` bytes."""

    def learning_rate(step: Any) -> Array:
        warmth = (step + 1) / WARM_UP_STEPS
        return 0.5 / model.hidden * jnp.minimum(warmth, warmth**-0.5)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate, b2=0.95))

    def loss_of(variables: Any, windows: Array) -> Array:
        logits = model.apply(variables, windows[:, :-1])
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]))

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(variables: Any, moments: Any, text: Array, number: int) -> tuple[Any, Any, Array]:
        starts = jax.random.randint(jax.random.key(number), (batch, 1), 0, len(text) - context)
        windows = text[starts + jnp.arange(context + 1)].astype(int)
        loss, gradients = jax.value_and_grad(loss_of)(variables, windows)
        updates, moments = optimizer.update(gradients["params"], moments, variables["params"])
        # Under delayed scaling the FP8 collection's "gradient" is its next value.
        params = optax.apply_updates(variables["params"], updates)
        return te.update_collections({**gradients, "params": params}, variables), moments, loss

    variables = nn.unbox(jax.jit(model.init)(jax.random.key(0), jnp.zeros((batch, context), int)))
    moments, since, reported = jax.jit(optimizer.init)(variables["params"]), time.perf_counter(), 0
    for number in range(1, steps + 1):
        variables, moments, loss = step(variables, moments, text, number)
        if number % REPORT_EVERY == 0 or number == steps:
            if not math.isfinite(loss):  # the host waits for the device only here
                typer.echo(f"The loss is {loss} at step {number}.", err=True)
                raise typer.Exit(1)
            rate = (number - reported) * batch * context / (time.perf_counter() - since)
            print(f"step {number}  loss {loss:.3f}  {rate:,.0f} tokens/s", flush=True)
            since, reported = time.perf_counter(), number
    return variables


def sample(model: ByteLlama, variables: Any, prompt: Array) -> str:
    """How the model continues ``prompt``, seeing as many bytes at a time."""

    def extend(window: Array, key: Array) -> tuple[Array, Array]:
        logits: Any = model.apply(variables, window[None])
        token = jax.random.categorical(key, logits[0, -1] / 0.7)
        return jnp.append(window[1:], token), token

    keys = jax.random.split(jax.random.key(0), SAMPLE_BYTES)
    written = bytes(jax.lax.scan(extend, prompt.astype(int), keys)[1].tolist())
    # A young model may write any byte, a terminal's control codes included.
    return "".join(c for c in written.decode(errors="replace") if c.isprintable() or c in "\n\t")


@app.command()
def main(
    text_file: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, show_default="Python's reference manual"),
    ] = None,
    recipe: Annotated[
        Literal["bf16", "delayed", "current"],
        typer.Option(help="No FP8, or the way in which FP8 is scaled."),
    ] = "current",
    steps: Annotated[int, typer.Option(min=1, help="How many batches to train on.")] = 500,
) -> None:
    """Train a small Llama-style model on TEXT_FILE, then print a sample of what it writes."""
    model, batch, context = ByteLlama(layers=2, hidden=128, heads=4), 8, 64
    if jax.default_backend() == "gpu":
        model, batch, context = ByteLlama(layers=4, hidden=512, heads=8), 16, 256
    raw = text_file.read_bytes() if text_file else "\n".join(topics.values()).encode()
    if len(raw) <= context:
        raise typer.BadParameter(f"{text_file} has {len(raw)} bytes; it needs {context + 1}")
    print(f"Training on {len(raw):,} bytes ({jax.default_backend()}, {recipe}).")
    text = jnp.frombuffer(raw, jnp.uint8)
    with te.autocast(enabled=RECIPES[recipe] is not None, recipe=RECIPES[recipe]):
        variables = train(model, text, batch, context, steps)
    print(f"\n{sample(model, variables, text[:context])}")


if __name__ == "__main__":
    app()
