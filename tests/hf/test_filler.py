"""The rows that round a padded batch's tokens up change nothing."""

import pytest
import torch

from tests.hf.models import PADDING, compare_training, ids, make, pair

batch = pytest.importorskip("lamina.pytorch.hf.batch")


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["qwen3", "gpt-oss", "phi", "deepseek-v3", "modernbert"])
def test_against_the_plain_model(device, monkeypatch, family):
    monkeypatch.setitem(batch.ROW_MULTIPLES, "cpu", 32)
    unpad, sizes = batch.Batch.unpad, []
    monkeypatch.setattr(batch.Batch, "unpad", lambda *call: sizes.append(unpad(*call)) or sizes[-1])
    models = pair(make(family), device)
    for side in ("left", "right"):
        mask, tokens = torch.tensor(PADDING[side]), ids()
        inputs = {"input_ids": tokens, "labels": tokens.where(mask.bool(), -100)}
        compare_training(*models, mask.bool(), 2e-5, attention_mask=mask, **inputs)
    assert {x.shape[:2] for x in sizes} == {(1, batch.ROW_MULTIPLES[device.type])}
