"""``lamina bench perplexity`` on a small random model, against transformers in float64."""

import json

import pytest
import torch
from typer.testing import CliRunner

from lamina.cli import app
from tests.hf.models import make

transformers = pytest.importorskip("transformers")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The model is in ``m``, and the words of ``text`` are its token ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(n): n for n in range(97)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("m")
    make().save_pretrained("m")
    (tmp_path / "text").write_text(" ".join(str(n % 97) for n in range(200)))
    (tmp_path / "empty").write_text("")
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    return lambda line: CliRunner().invoke(app, ["bench", "perplexity", *line.split()])


def test_every_token_is_scored_once(run, tmp_path):
    result = run("m text --tokens 50 --context 20 --json out")
    assert result.exit_code == 0, result.output
    record = json.loads((tmp_path / "out").read_text())
    oracle, total = transformers.AutoModelForCausalLM.from_pretrained("m").double(), 0
    for start, stop in ((0, 20), (20, 40), (40, 50)):
        ids = torch.arange(start, stop)
        total -= oracle(ids[None]).logits[0].log_softmax(1)[ids - start, ids + 1].sum()
    row = record["rows"][-1]
    assert row["tokens"] == 50 and record["summary"]["layers in FP8"] == 2
    assert row["perplexity"] == pytest.approx((total / 50).exp().item(), rel=1e-5)
    assert row["rise, %"] == pytest.approx(100 * (row["with FP8"] / row["perplexity"] - 1))
    assert 0 < abs(row["rise, %"]) < 10


def test_a_model_that_refuses_the_cache_is_scored_without_it(run, tmp_path, monkeypatch):
    from lamina.pytorch.hf import key_offsets

    monkeypatch.setattr(key_offsets, "_has_biases", lambda _: True)
    monkeypatch.setattr(key_offsets, "_MOST_NOISE", 0.0)
    result = run("m text --tokens 50 --context 20 --json out")
    assert result.exit_code == 0, result.output
    record = json.loads((tmp_path / "out").read_text())
    assert set(record["rows"][-1]) == {"text", "tokens", "perplexity"}
    assert "2 of 2 layers are too large" in record["summary"]["refused"]
    assert record["summary"]["layers in FP8"] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m absent", "cannot read absent"),
        ("m binary", "cannot read binary"),
        ("m empty", "fewer than 3 tokens"),
        ("m text", "this model takes 128"),
        ("m --json text binary", "text exists"),
    ],
)
def test_bad_input_is_named(run, line, message):
    result = run(line)
    assert result.exit_code == 2 and message in result.output


def test_damaged_weights_are_named(run, tmp_path):
    (tmp_path / "m/model.safetensors").write_bytes(b"half a download")
    result = run("m text")
    assert result.exit_code == 2 and "weights of m are damaged" in result.output
