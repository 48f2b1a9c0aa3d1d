"""The head stays fused with the loss where FSDP2 has hooks on it, as under Accelerate."""

from unittest import mock

import pytest
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from tests.hf.models import assert_close, make
from tests.parallel.test_hf import batches, expected, gathered, hf, objective

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("tied", "reshards", "converts_first", "reads_logits"),
    [
        (True, False, True, False),
        (False, True, False, False),
        (False, True, True, True),
    ],
)
def test_a_group_of_the_norm_and_the_head(two, tied, reshards, converts_first, reads_logits):
    model, inputs = make("gemma2", tie_word_embeddings=tied).train(), batches()
    wanted, mesh = expected(model, inputs, reads_logits), DeviceMesh.from_group(two.group, "cpu")
    model = hf.convert(model) if converts_first else model
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    tail = [model.model.norm, *[model.model.embed_tokens] * tied, model.lm_head]
    fully_shard(tail, mesh=mesh, reshard_after_forward=reshards)
    report = hf.explain(hf.convert(fully_shard(model, mesh=mesh)))
    assert "lm_head: fused with the loss" in report and "calls" not in report
    for _ in range(2):
        with mock.patch.object(hf.logits.Logits, "_finished", side_effect=AssertionError):
            output = model(**inputs[two.rank])
        assert isinstance(output.logits, hf.logits.Logits)
        (objective(output, reads_logits) / 2).backward()
    assert_close(gathered(model), wanted, 2e-5)
