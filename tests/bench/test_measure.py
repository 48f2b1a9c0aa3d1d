"""``./run measure`` finds every benchmark of the manual, and loses no results."""

import json

import pytest
from typer.testing import CliRunner

from docs.tools import measure
from lamina.cli import app, bench


def test_every_benchmarks_results_have_a_command():
    stored = {path.stem for path in (measure.DOCS / "results").glob("*.json")}
    assert stored - set(measure.commands()) == {"finetune", "pretrain"}  # the examples' curves


@pytest.mark.parametrize("name", measure.commands())
def test_the_manuals_commands_are_valid(name, tmp_path, monkeypatch):
    def stop(path):
        raise InterruptedError(path.name)

    monkeypatch.setattr(bench, "require_folder", stop)
    result = CliRunner().invoke(app, [*measure.commands()[name], "--json", str(tmp_path / "a")])
    assert repr(result.exception) == "InterruptedError('a')", result.output


def test_a_failed_benchmark_keeps_its_old_results_and_the_others_run(tmp_path, monkeypatch):
    def benchmark(arguments, path):
        path.write_text('{"rows": [1]}')
        return arguments[1] != "casts"

    monkeypatch.setattr(measure, "benchmark", benchmark)
    (tmp_path / "casts.json").write_text("old")
    options = ["--commit", "abc", "--into", str(tmp_path)]
    result = CliRunner().invoke(measure.app, ["casts", "decode", *options])
    assert result.exit_code == 1 and "Not measured: casts" in result.output
    assert (tmp_path / "casts.json").read_text() == "old"
    assert json.loads((tmp_path / "decode.json").read_text()) == {"rows": [1], "commit": "abc"}


@pytest.mark.parametrize("failing", [None, measure.MODELS[1]])
def test_all_models_share_a_file_or_none_is_stored(failing, tmp_path, monkeypatch):
    def benchmark(arguments, path):
        model = arguments[2]
        path.write_text(json.dumps({"title": model, "rows": [{"a": model}], "summary": model}))
        return model != failing

    monkeypatch.setattr(measure, "benchmark", benchmark)
    (stored := tmp_path / "perplexity.json").write_text("old")
    CliRunner().invoke(measure.app, ["perplexity", "--commit", "abc", "--into", str(tmp_path)])
    if failing:
        assert stored.read_text() == "old"
    else:
        record = json.loads(stored.read_text())
        assert record["rows"] == [{"model": model, "a": model} for model in measure.MODELS]
        assert record["summary"] == {model: model for model in measure.MODELS}


def test_an_unknown_name_is_refused_before_anything_runs():
    result = CliRunner().invoke(measure.app, ["te", "nothing"])
    assert result.exit_code == 2 and "nothing" in result.output
