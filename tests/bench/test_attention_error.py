"""The benchmark of FP8 attention's error, with the CPU's emulation."""

import json

from lamina.bench import attention_error
from tests.attention.test_fp8 import BOUNDS


def test_it_reports_the_errors_that_the_rounding_predicts(monkeypatch, tmp_path):
    for name, value in {"LENGTH": 96, "SEEDS": 1, "_STEPS": 1}.items():
        monkeypatch.setattr(attention_error, name, value)
    monkeypatch.setattr(attention_error, "libraries", lambda: ["lamina"])
    attention_error.run(path := tmp_path / "error.json")
    rows = {row.pop("input"): row for row in json.loads(path.read_text())["rows"]}
    for found, name in zip(rows["normal"].values(), ("out", "dq", "dk", "dv"), strict=True):
        assert 2 < found < 100 * BOUNDS[name]
    assert len({row["dK"] for row in rows.values()}) == len(attention_error.INPUTS)
