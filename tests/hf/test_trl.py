"""A converted model under TRL's trainers ends where the plain one does."""

import copy

import pytest

from tests.hf.models import assert_close, ids

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")
accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("lamina.pytorch.hf")
pytestmark = [pytest.mark.slow, pytest.mark.versions]


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def test_supervised_fine_tuning(build, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")  # TRL then sends no telemetry
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(97)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )
    rows = [row[: 5 + n].tolist() for n, row in enumerate(ids(8, 12))]
    data, start = datasets.Dataset.from_dict({"input_ids": rows}), build("qwen3")
    plain, ours = copy.deepcopy(start), hf.convert(copy.deepcopy(start))
    for model in (plain, ours):
        arguments = trl.SFTConfig(
            str(tmp_path),
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.5,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    assert not plain.lm_head.weight.equal(start.lm_head.weight)
    assert_close(ours.state_dict(), plain.state_dict(), 1e-5)
