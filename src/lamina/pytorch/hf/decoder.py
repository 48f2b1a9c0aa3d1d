"""The stack of layers in a converted model, which hands them a ``Batch`` instead of a mask."""

import dataclasses
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.generic import can_return_tuple

from lamina.common.errors import refuse_unbuilt
from lamina.pytorch.hf.batch import Batch
from lamina.pytorch.hf.layer import DecoderLayer

# Later releases of transformers say "cache" for "past_key_values".
_CACHE = dataclasses.fields(BaseModelOutputWithPast)[1].name


def rope_follows_length(rotary: Any) -> bool:
    """Whether these frequencies change once a sequence outgrows the trained length."""
    return "dynamic" in rotary.rope_type or rotary.rope_type == "longrope"


class Decoder:
    """Replaces ``forward`` in a model such as ``LlamaModel``, and keeps its arguments."""

    rotary_emb: Any

    def _init_weights(self: Any, module: torch.nn.Module) -> None:
        """What ``init_weights`` does to each module that has no values yet."""
        if not isinstance(module, DecoderLayer):
            super()._init_weights(module)  # type: ignore[misc]
            return
        for name, parameter in module.named_parameters():
            if parameter.dim() == 2:
                torch.nn.init.normal_(parameter, std=self.config.initializer_range)
            else:
                torch.nn.init.constant_(parameter, float(name.endswith("weight")))

    @can_return_tuple
    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """The last hidden state, the cache and, if they are asked for, all hidden states."""

        def option(name: str, default: Any = None) -> Any:
            return getattr(self.config, name, default) if kwargs.get(name) is None else kwargs[name]

        refuse_unbuilt(output_attentions=option("output_attentions"))
        refuse_unbuilt(**{"is_causal=False": option("is_causal") is False})
        some_layers = isinstance(option("output_hidden_states"), (list, tuple, set))
        refuse_unbuilt(**{"a list of layers as output_hidden_states": some_layers})
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.get("cache") if past_key_values is None else past_key_values
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            cache = None  # a recompute would append to it again
        elif cache is None and (self.config.use_cache if use_cache is None else use_cache):
            cache = transformers.DynamicCache(config=self.config)
        positions = position_ids
        if positions is None:
            seen = 0 if cache is None else cache.get_seq_length()
            positions = torch.arange(x.shape[1], device=x.device) + seen
        positions = positions.expand(x.shape[:2])
        if rope_follows_length(self.rotary_emb):
            self.rotary_emb(x, positions)  # updates the frequencies
        packing = None if position_ids is None else positions
        batch = Batch(self, positions, attention_mask, packing, cache)
        states: list[Tensor] | None = [] if option("output_hidden_states") else None
        for layer in self.layers[: self.config.num_hidden_layers]:
            if states is not None:
                states.append(x)
            x = layer(x, batch)
        x = self.norm(x)
        outputs: dict[str, Any] = {_CACHE: cache, "hidden_states": states and (*states, x)}
        return BaseModelOutputWithPast(last_hidden_state=x, **outputs)


class LlamaDecoder(Decoder, transformers.LlamaModel):
    """A converted ``LlamaModel``."""


class MistralDecoder(Decoder, transformers.MistralModel):
    """A converted ``MistralModel``."""


class Qwen2Decoder(Decoder, transformers.Qwen2Model):
    """A converted ``Qwen2Model``."""


class Qwen3Decoder(Decoder, transformers.Qwen3Model):
    """A converted ``Qwen3Model``."""


DECODERS: dict[type, type] = {
    transformers.LlamaModel: LlamaDecoder,
    transformers.MistralModel: MistralDecoder,
    transformers.Qwen2Model: Qwen2Decoder,
    transformers.Qwen3Model: Qwen3Decoder,
}
