"""FP8 training of a real model follows float32 from its first step."""

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import DelayedScaling, Float8BlockScaling

transformers = pytest.importorskip("transformers")

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The lighthouse stood at the end of a long spit of shingle, and for most of the year nobody "
    "came to see it. Its keeper rose before dawn, trimmed the wick, and wrote the state of the "
    "wind and the sea in a book that nobody read. In winter the road was often under water, so he "
    "kept flour, oil and coal enough for six weeks. Ships that passed in the night knew nothing of "
    "him, except that the light turned once in every twenty seconds, as their charts said it "
    "would. When the lamp was at last made automatic, he moved to the village, where he found that "
    "he could not sleep without the sound of the clockwork. He took up the repair of watches, and "
    "was soon known along the whole coast for the patience of his work and the size of his bills."
)


@pytest.mark.slow
def test_small_gradients_of_a_real_model(device):
    from lamina.pytorch import hf

    try:
        tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT)["input_ids"]
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as reason:
        pytest.skip(f"cannot fetch the model: {reason}")
    batches = torch.tensor(tokens[:128], device=device).view(2, 1, 64)
    weights = [p for p in model.to(device).train().model.layers.parameters() if p.dim() == 2]

    def gradients(ids):
        loss = model(ids, labels=ids, num_items_in_batch=65536, use_cache=False).loss
        return torch.autograd.grad(loss, weights)

    def dot(first, second):
        return sum(float(a.flatten() @ b.flatten()) for a, b in zip(first, second, strict=True))

    exact = [gradients(ids) for ids in batches]
    hf.convert(model)
    delayed = DelayedScaling()  # the only recipe whose second step depends on its first
    for recipe, step in (delayed, 0), (delayed, 1), (None, 1), (Float8BlockScaling(), 0):
        with te.autocast(recipe=recipe):
            found, wanted = gradients(batches[step]), exact[step]
        cosine = dot(found, wanted) / (dot(found, found) * dot(wanted, wanted)) ** 0.5
        assert 0.9 < cosine < 0.9999, (recipe, step)
