"""``convert``."""

from typing import Any, TypeVar

import torch
from torch import nn
from transformers.activations import ACT2FN

from lamina.common.errors import check_choice
from lamina.pytorch.hf.decoder import DECODERS, Decoder
from lamina.pytorch.hf.keys import PIECES
from lamina.pytorch.hf.layer import ACTIVATIONS, DecoderLayer
from lamina.pytorch.module.quantized_weights import WeightHolder

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model) -> Model:
    """Swap the decoder layers of a Llama, Mistral, Qwen2 or Qwen3 causal LM for Lamina's.

    The model changes in place, a layer at a time, and is returned. Under ``quantized_model_init``
    the new layers hold their weights in FP8. A model that is refused stays as it was.
    """
    decoder: Any = getattr(model, "model", None)
    if isinstance(decoder, Decoder):
        return model
    if type(decoder) not in DECODERS or not hasattr(model, "lm_head"):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a LlamaForCausalLM, "
            "MistralForCausalLM, Qwen2ForCausalLM or Qwen3ForCausalLM"
        )
    config, rope_scale = decoder.config, decoder.rotary_emb.attention_scaling
    check_choice("config.hidden_act", config.hidden_act, ACTIVATIONS)
    for index in range(len(decoder.layers)):
        _check_layer(decoder, index)
    layers = [DecoderLayer(source, config, rope_scale) for source in decoder.layers]
    for index, layer in enumerate(layers):
        _check_parameters(layer, decoder.layers[index], f"model.layers.{index}.")
    for index, layer in enumerate(layers):
        decoder.layers[index] = _fill(layer, decoder.layers[index])
    decoder.__class__ = DECODERS[type(decoder)]
    for owner in (model, decoder):  # what FSDP wraps, under the Trainer
        owner._no_split_modules = {DecoderLayer.__name__}
    return model


def _check_layer(decoder: Any, index: int) -> None:
    """Raise if a layer does anything that its replacement would leave out."""
    for name, module in decoder.layers[index].named_modules(prefix=f"model.layers.{index}"):
        own = type(module).__module__ == type(decoder).__module__ or type(module) is nn.Linear
        if name.endswith("act_fn"):
            own = type(module) is type(ACT2FN[decoder.config.hidden_act])
        if not own:
            raise TypeError(
                f"{name} is a {type(module).__module__}.{type(module).__name__}; convert needs "
                "the model's own layers, without adapters or quantization"
            )
        if "forward" in vars(module):
            raise ValueError(
                f"{name} has a wrapped forward, as a device_map over several devices gives it; "
                "convert needs the plain model on one device"
            )
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
        # transformers leaves hooks of its own behind, which only collect hidden states.
        if any("output_capturing" not in str(getattr(hook, "__module__", "")) for hook in hooks):
            raise ValueError(f"{name} has a hook, which would be lost; add hooks after convert")


def _check_parameters(layer: DecoderLayer, source: nn.Module, prefix: str) -> None:
    theirs = dict(source.named_parameters())
    first = theirs["self_attn.q_proj.weight"]
    for name, parameter in layer.named_parameters():
        pieces = {prefix + key: theirs.pop(key, None) for key in PIECES[name]}
        for key, piece in pieces.items():
            if type(piece) is not nn.Parameter:
                raise TypeError(f"{key} is a {type(piece).__name__}; it must be a plain Parameter")
            if (piece.dtype, piece.device) != (first.dtype, first.device):
                raise ValueError(
                    f"{key} is {piece.dtype} on {piece.device}; "
                    f"it must be {first.dtype} on {first.device}, like its layer's q_proj"
                )
        found: list[Any] = list(pieces.values())
        if len({piece.requires_grad for piece in found}) > 1:
            raise ValueError(f"{', '.join(pieces)} become one parameter; freeze all or none")
        if sum(piece.numel() for piece in found) != parameter.numel():
            raise ValueError(
                f"the sizes of {', '.join(pieces)} are not those of the model's config"
            )
    if theirs:
        raise ValueError(f"{prefix}{next(iter(theirs))} has no place in Lamina's layer")


def _fill(layer: DecoderLayer, source: Any) -> DecoderLayer:
    """Take over the parameters that need no stacking, and stack the others."""
    for name, _ in list(layer.named_parameters()):
        pieces = [source.get_parameter(key) for key in PIECES[name]]
        parameter = pieces[0]
        if len(pieces) > 1:
            stacked = torch.cat([piece.detach() for piece in pieces])
            parameter = nn.Parameter(stacked, parameter.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, parameter)
    for module in layer.modules():
        if isinstance(module, WeightHolder):
            module._hold({}, first_values=True)
    # transformers takes LayerNormLinear for a norm, and would fill its weight with ones.
    for module in layer.modules():
        vars(module)["_is_hf_initialized"] = module is not layer or _is_initialized(source)
    if source.gradient_checkpointing:
        layer.gradient_checkpointing = True
        layer._gradient_checkpointing_func = source._gradient_checkpointing_func
    return layer.train(source.training)


def _is_initialized(source: nn.Module) -> bool:
    """Whether ``init_weights`` would leave one of Hugging Face's layers alone."""
    weights = source.parameters()
    marked = all(getattr(weight, "_is_hf_initialized", False) for weight in weights)
    return marked or getattr(source, "_is_hf_initialized", False)
