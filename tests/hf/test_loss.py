"""The head and the loss as one operation, and the logits that are then computed only if read."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from tests.hf.models import PADDING, assert_close, gradients, ids, pair
from tests.support.measure import error

pytest.importorskip("transformers")
hf = pytest.importorskip("lamina.pytorch.hf")
from lamina.pytorch.hf.logits import Logits  # noqa: E402


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite", "phi", "mixtral", "cohere"])
def test_training_never_finishes_the_logits(build, name, monkeypatch):
    monkeypatch.setattr(Logits, "_finished", lambda _: pytest.fail("the logits were computed"))
    ours, tokens = hf.convert(build(name)).train(), ids()
    with torch.autocast("cpu", torch.bfloat16):
        output = ours(tokens, labels=tokens)
    widened = output.logits.float().detach().view_as(output.logits)  # as Accelerate and DDP do
    output.loss.backward()
    assert widened.shape == (3, 12, 97) and widened.dtype == torch.float32
    assert ours.lm_head.weight.grad.any()


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"num_items_in_batch": 7, "shift_labels": True},
        {"ignore_index": 5},
        {"logits_to_keep": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_arguments_of_the_loss(build, options):
    oracle, ours = pair(build())
    real, tokens = torch.tensor(PADDING["right"]).bool(), ids()
    labels = tokens.where(real & (torch.rand(3, 12) < 0.7), options.get("ignore_index", -100))
    if "shift_labels" in options:
        options, labels = options | {"shift_labels": labels}, tokens
    labels, found = labels[:, -options.get("logits_to_keep", 0) :], []
    for model in (ours, oracle):
        loss = model(tokens, attention_mask=real, labels=labels, **options).loss
        loss.backward()
        found.append({"loss": loss, **gradients(model)})
    assert_close(*found, 2e-5)


def test_logits_that_are_read_after_a_step_are_those_of_the_call(build):
    oracle, ours = pair(build("gemma2"))
    output = ours(tokens := ids(), labels=tokens)
    output.loss.backward()
    torch.optim.SGD(ours.parameters(), 1.0).step()
    assert error(output.logits, oracle(tokens).logits) < 2e-5


@pytest.mark.versions
def test_logits_behave_as_a_tensor(build, tmp_path):
    ours, tokens = hf.convert(build()), ids()
    expected = ours(tokens).logits.detach()

    def fresh():
        return ours(tokens, labels=tokens).logits

    torch.save(fresh().detach(), tmp_path / "logits")
    for values in (
        torch.tensor(fresh().tolist()),
        torch.from_numpy(fresh().detach().numpy()),
        torch.load(tmp_path / "logits", weights_only=True),
        copy.deepcopy(fresh().detach()),
        (fresh() / 4).cpu() * 4,
        torch.cat([fresh()]),
    ):
        assert torch.equal(values, expected)
    logits = fresh()
    half = logits * 0.5
    with torch.no_grad():
        logits[0] = 0
        logits += 1
    assert (logits[0] == 1).all() and torch.equal(logits[1] * 2, (expected[1] + 1) * 2)
    assert torch.equal(half, expected / 2) and "tensor(" in repr(fresh())


def test_a_loss_function_of_the_users_gets_the_logits(build):
    oracle, ours = pair(build())
    tokens = ids()
    for model in (oracle, ours):
        model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits.mT, labels)
        model(tokens, labels=tokens).loss.backward()
    assert_close(gradients(ours), gradients(oracle), 2e-5)


def test_the_copy_of_the_head_goes_with_the_output(build):
    ours = hf.convert(build())
    gc.disable()
    try:
        output = ours(ids(), labels=ids())
        kept, loss = weakref.ref(output.logits.source.tensors[1]), output.loss
        del output
        assert kept() is None and loss.requires_grad
    finally:
        gc.enable()


def test_a_head_that_was_resized_after_convert_is_fused(build):
    ours = hf.convert(build())
    ours.resize_token_embeddings(100, mean_resizing=False)
    assert ours(ids(), labels=ids()).logits.is_pending(100)
