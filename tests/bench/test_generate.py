"""``lamina bench generate`` with a tiny model on the CPU: each batch size has a fair peer."""

import json
from pathlib import Path
from typing import Any

import pytest
import torch

transformers = pytest.importorskip("transformers")
from lamina.bench import generate  # noqa: E402

TINY = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.mark.slow
def test_each_peer_keeps_its_graph_and_its_cache(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    addresses: list[set[tuple[int, ...]]] = []

    def backend(graph: Any, inputs: list[Any], **options: Any) -> Any:
        assert all(isinstance(x, torch.Tensor) for x in inputs), "a shape is dynamic"
        static = [hasattr(x, "_dynamo_static_input_type") for x in inputs]
        assert sum(static) >= 3 * TINY["num_hidden_layers"]  # keys, values and lengths
        addresses.append(seen := set())

        def run(*tensors: torch.Tensor) -> Any:
            seen.add(tuple(x.data_ptr() for x, fixed in zip(tensors, static, strict=True) if fixed))
            return graph(*tensors)

        return run

    settings = {"SHAPE": TINY, "DEVICE": "cpu", "PROMPT": 16, "SHORT": 2, "LONG": 6}
    for name, value in settings.items():
        monkeypatch.setattr(generate, name, value)
    monkeypatch.setattr(generate.COMPILE, "backend", backend)
    monkeypatch.setattr(generate.COMPILE, "_compile_all_devices", True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    torch.compiler.reset()
    field = generate.contenders()
    before: Any = field[generate.PEER, 32](6)
    generate.measure(field, 2, tmp_path / "generate.json")
    after: Any = field[generate.PEER, 32](6)

    assert before.shape == (32, 22) and torch.equal(before, after)
    assert [len(seen) for seen in addresses] == [1, 1]
    record = json.loads((tmp_path / "generate.json").read_text())
    assert record["summary"]["graphs compiled while timing"] == 0
    steps = {(row["model"], row["batch"]): row["ms a step"] for row in record["rows"]}
    assert len(steps) == 6
    for row in record["rows"]:
        assert row["vs compiled"] == steps[generate.PEER, row["batch"]] / row["ms a step"]
