"""The whole-model benchmark, at a tiny size."""

import pytest

from lamina.bench import model, workers


@pytest.mark.slow
def test_a_contender_that_dies_is_reported_and_the_rest_go_on(monkeypatch, capsys):
    pytest.importorskip("transformers")
    ask = workers.Worker.ask

    def sabotaged(worker, *request):
        if worker.process.args[-1] == "liger":
            worker.process.kill()
        return ask(worker, *request)

    monkeypatch.setattr(workers.Worker, "ask", sabotaged)
    field = ["liger", "lamina-bf16"]
    dead, ours = model.measure(["padded"], field, 1, 0.01, field, tiny=True)
    assert "its process ended" in dead["failed"] and ours["tokens a second"] > 0
    assert "launches" in capsys.readouterr().out


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="a workload is 'gpt'"):
        model.measure(["gpt"])
    with pytest.raises(ValueError, match="torchao cannot be profiled"):
        model.measure(["lora"], profile=["torchao"])
