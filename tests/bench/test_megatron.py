"""Which library each process of ``lamina bench megatron`` gets, and in what order they work."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from lamina.bench import megatron, report


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """The installed library's file, the published rows, and the time that each turn reported."""
    found = SimpleNamespace(installed=tmp_path / "__init__.py", rows=[], turns=[])
    found.installed.write_text('__version__ = "2.20.2"')

    def started(module, first):
        def ask(action, *arguments):
            if action == "build":
                return {"error": "no room"} if "experts" in arguments else {"loss": 1.0}
            found.turns.append(2 if first else 3)
            return {"ms": found.turns[-1]}

        return nullcontext(SimpleNamespace(ask=ask))

    monkeypatch.setattr(megatron, "find_spec", lambda _: SimpleNamespace(origin=found.installed))
    monkeypatch.setattr(megatron, "started", started)
    monkeypatch.setattr(report, "publish", lambda title, rows, path: found.rows.extend(rows))
    return found


def test_the_libraries_take_turns(bench):
    megatron.run(["dense"], ["delayed"])
    assert bench.turns == [2, 3, 3, 2, 2, 3]
    assert [(row["ms"], row["TE loss"], row["speed-up"]) for row in bench.rows] == [(2, 1.0, 1.5)]


def test_only_nvidias_library_is_a_peer(bench):
    bench.installed.write_text('__version__ = "2.20.0+lamina"')
    megatron.run(["dense"], ["delayed"])
    assert bench.rows == [{"workload": "dense", "recipe": "delayed", "ms": 2, "loss": 1.0}]


def test_failures_name_themselves(bench):
    with pytest.raises(ValueError, match="a recipe"):
        megatron.run(["dense"], ["current"])
    with pytest.raises(RuntimeError, match="build experts bf16 failed: no room"):
        megatron.run(["experts"], ["bf16"])
