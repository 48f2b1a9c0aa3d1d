"""``hf.generate`` between steps of training under FSDP2, where each rank has its own prompts."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.hf.models import ids, make

pytest.importorskip("transformers")
hf = pytest.importorskip("lamina.pytorch.hf")
pytestmark = [pytest.mark.slow, pytest.mark.versions]

PROMPTS = [[[5, 6]], [[1, 2, 3], [4]]]


def shard(model, two, **options):
    mesh = DeviceMesh.from_group(two.group, two.device.type)
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


@pytest.mark.parametrize(("name", "adapted"), [("llama", True), ("cohere", False)])
def test_ranks_take_different_numbers_of_steps(two, name, adapted):
    plain, tokens, prompts = make(name), ids(), PROMPTS[two.rank]
    if adapted:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules="all-linear", lora_alpha=32)
        plain = peft.get_peft_model(plain, config)
    ours, found = shard(hf.convert(copy.deepcopy(plain)), two), []
    optimizers = {model: torch.optim.SGD(model.parameters(), 1.0) for model in (plain, ours)}
    for count in (3 + 2 * two.rank, 5, 4 * two.rank):
        with torch.inference_mode():
            found.append(hf.generate(ours, prompts, count))
        rows = [plain.generate(input_ids=torch.tensor([p]), max_new_tokens=5)[0] for p in prompts]
        assert found[-1] == [row[-5:][:count].tolist() for row in rows]
        for model, optimizer in optimizers.items():
            model(tokens, labels=tokens).loss.backward()
            with torch.no_grad():
                model(tokens)  # this leaves the root's old parameters whole
            optimizer.step()
            optimizer.zero_grad()
    assert found[0][0] != found[1][0][: len(found[0][0])]


def test_the_cache_has_the_type_that_the_layers_compute_in(two):
    model, prompts = hf.convert(make("mixtral")), PROMPTS[two.rank]
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.bfloat16()
    shard(model, two, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(ZeroDivisionError):
        hf.generate(model, prompts, 3, on_token=lambda *_: 1 / 0)
    assert hf.generate(model, prompts, 4) == hf.generate(narrow, prompts, 4)
    assert all(p.dtype == torch.float32 and hasattr(p, "device_mesh") for p in model.parameters())
