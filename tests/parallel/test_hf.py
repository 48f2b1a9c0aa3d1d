"""Converted Hugging Face models under DDP and FSDP2 get the plain model's gradients."""

import copy
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from lamina.common.recipe import Float8CurrentScaling
from tests.hf.models import PADDING, assert_close, gradients, ids, make

pytest.importorskip("transformers")
hf = pytest.importorskip("lamina.pytorch.hf")
pytestmark = pytest.mark.slow


def batches():
    mask = torch.tensor(PADDING["right"])
    return [
        {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask.bool(), -100)}
        for tokens in ids(2, 3, 12)
    ]


def objective(output, reads_logits):
    return output.logits[0].square().mean() if reads_logits else output.loss


def expected(model, inputs, reads_logits=False):
    model = copy.deepcopy(model)
    for batch in inputs:
        (objective(model(**batch), reads_logits) / len(inputs)).backward()
    return gradients(model)


def shard(model, two, head=False, **options):
    mesh = DeviceMesh.from_group(two.group, "cpu")
    for module in (*model.model.layers, *[model.lm_head] * head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, **options)
    return model


def gathered(model):
    return {name: grad.full_tensor() for name, grad in gradients(model).items()}


@pytest.mark.parametrize("reads_logits", [False, True])
def test_ddp(two, reads_logits):
    plain, inputs = make("qwen3", tie_word_embeddings=True).train(), batches()
    wanted, ours = expected(plain, inputs, reads_logits), hf.convert(plain)
    wrapped = DistributedDataParallel(ours, find_unused_parameters=True)
    with mock.patch.object(hf.logits.Logits, "_finished", side_effect=AssertionError):
        output = wrapped(**inputs[two.rank])
    objective(output, reads_logits).backward()
    assert_close(gradients(ours), wanted, 2e-5)


@pytest.mark.parametrize(
    ("first", "reentrant", "head", "reads_logits"),
    [
        ("convert", None, False, False),
        ("convert", True, True, False),
        ("shard", False, False, False),
        ("shard", None, False, True),
    ],
)
def test_fsdp2(two, first, reentrant, head, reads_logits):
    model, inputs = make("qwen3").train(), batches()
    wanted = expected(model, inputs, reads_logits)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    hf.convert(shard(hf.convert(model) if first == "convert" else model, two, head))
    assert "skips padding" in hf.explain(model)
    objective(model(**inputs[two.rank]), reads_logits).backward()
    assert_close(gathered(model), wanted, 2e-5)


def test_fsdp2_in_fp8_with_experts(two):
    model, inputs = hf.convert(make("qwen3-moe").train(), Float8CurrentScaling()), batches()
    wanted = expected(copy.deepcopy(model).bfloat16(), inputs)
    model.model.rotary_emb.bfloat16()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    shard(model, two, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model(**inputs[two.rank]).loss.backward()
    assert_close(gathered(model), {name: grad.float() for name, grad in wanted.items()}, 1e-2)


def test_fsdp2_with_lora(two):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, inputs = peft.get_peft_model(make(), config).get_base_model().train(), batches()
    wanted = expected(model, inputs)
    shard(hf.convert(model), two)(**inputs[two.rank]).loss.backward()
    assert_close(gathered(model), wanted, 2e-5)
