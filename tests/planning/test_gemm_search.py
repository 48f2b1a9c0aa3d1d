"""Search, storage and lookup, with a made-up timer in place of a GPU."""

import itertools
import json
import random
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lamina.cli import app
from lamina.common.gemm_problem import DEFAULT, TORCH, LtConfig, LtSpace, Side, SplitKConfig
from lamina.planning.gemm import store
from lamina.planning.gemm.shapes import Shape
from lamina.planning.gemm.store import Lookup, Platform, Result, TableError
from lamina.planning.gemm.tuner import search, sweep

GPU = Platform("H100", 130100)
FAST, SLOW, OWN = LtConfig(1, split_k=-1), LtConfig(2), SplitKConfig(16, 32, 512, 2, 4, 4)


class MadeUp:
    """``cost`` gives each choice's true time. Every measurement takes a millisecond."""

    def __init__(self, cost, wrong=(), noise=0.0, seed=0):
        self.cost, self.wrong, self.noise, self.rng = cost, wrong, noise, random.Random(seed)
        self.log = []

    def candidates(self):
        return [FAST]

    def spaces(self):
        return []

    def time(self, choice, seconds):
        self.log.append(choice)
        cost = self.cost(choice)
        return cost and cost * self.rng.gauss(1, self.noise)

    def is_correct(self, choice):
        return choice not in self.wrong

    def clock(self):
        return len(self.log) / 1000


def test_the_fastest_wins_and_slow_ones_are_timed_once():
    costs = {DEFAULT: 10, TORCH: 12, FAST: 8, SLOW: 30, OWN: None}
    timer = MadeUp(costs.get)
    assert search(timer, costs, [], 1) == Result(FAST, 8, 10, 12)
    assert timer.log.count(SLOW) == timer.log.count(OWN) == 1


def test_a_refused_default_leaves_the_search_to_the_others():
    costs = {DEFAULT: None, TORCH: 12, FAST: 8}
    assert search(MadeUp(costs.get), costs, [], 1) == Result(FAST, 8, None, 12)
    assert search(MadeUp({}.get), costs, [], 1) is None


def test_a_wrong_result_never_wins():
    costs = {DEFAULT: 10, FAST: 1, OWN: 8}
    assert search(MadeUp(costs.get, wrong=[FAST]), costs, [], 1).choice == OWN
    assert search(MadeUp(costs.get, wrong=costs), costs, [], 1) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_default_stays_unless_the_gain_is_beyond_noise(seed):
    costs = {DEFAULT: 10} | {LtConfig(number): 10 for number in range(200)}
    assert search(MadeUp(costs.get, noise=0.008, seed=seed), costs, [], 1).choice == DEFAULT
    costs[OWN] = 9.3
    assert search(MadeUp(costs.get, noise=0.008, seed=seed), costs, [], 1).choice == OWN


def test_enumeration_climbs_to_the_best_within_its_budget():
    def cost(config):
        assert (config.split_k > 1) == (config.reduction > 0)
        if config.custom % 2:
            return None
        return (
            100 * config.algorithm + abs(config.tile - 17) + abs(config.split_k - 4) + config.custom
        )

    options = [range(30), [1, 2, 4, 8], [2], [0, 1], range(8), range(5), [0], range(10)]
    spaces, timer = [LtSpace([number], *options) for number in (1, 2)], MadeUp(cost)
    best = search(timer, [LtConfig(1)], spaces, 0.8, timer.clock).choice
    assert (best.algorithm, best.tile, best.split_k, best.custom) == (1, 17, 4, 0)
    assert len(set(timer.log)) <= 802
    assert sum(config.algorithm == 2 for config in timer.log) < 20


def test_enumeration_ends_when_nothing_is_left():
    timer = MadeUp(lambda config: 5 - config.tile)
    space = LtSpace([1], range(4), [1], *[[0]] * 6)
    assert search(timer, [], [space], 1e9, timer.clock).choice == LtConfig(1, tile=3)


def test_a_killed_sweep_resumes(table):
    shapes, tuned, reports = [Shape(m, 64, 64, "int8") for m in (1, 2, 3, 4)], [], {}

    def set_up(problem):
        tuned.append(problem.m)
        if tuned == [1, 2, 3]:
            raise KeyboardInterrupt
        return MadeUp({DEFAULT: 10, FAST: problem.m}.get)

    with pytest.raises(KeyboardInterrupt):
        sweep(shapes, table, GPU, set_up, 0, reports.__setitem__)
    sweep(shapes, table, GPU, set_up, 0, reports.__setitem__)
    assert tuned == [1, 2, 3, 3, 4]
    assert store.read(table) == store.read(Path(shutil.copy(table, f"{table}2"))) == {GPU: reports}
    assert [result.time for result in reports.values()] == [1, 2, 3, 4]


def fill(table, tokens):
    """Store a result for each token count, and return what the table should then hold."""
    results = {Shape(m, 2, 3, "fp8"): Result(OWN, m, 2.0) for m in tokens}
    for item in results.items():
        store.add(table, GPU, *item)
    return {GPU: results}


def test_storing_results_takes_linear_work(table, monkeypatch):
    calls = []
    for name in ("_encode", "_decode"):
        real = getattr(store, name)
        monkeypatch.setattr(store, name, lambda *a, real=real: calls.append(1) or real(*a))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    stored = fill(table, range(1, 301))
    assert len(calls) < 10 * 300
    assert store.read(table) == stored


def test_a_line_that_a_killed_writer_left_unfinished_costs_nothing_else(table):
    stored, journal = fill(table, [1, 2, 3, 4, 5]), Path(f"{table}.journal")
    journal.write_bytes(journal.read_bytes() + b'{"gpu": "H1')
    assert store.read(table) == stored
    stored[GPU] |= fill(table, [6])[GPU]
    assert store.read(table) == stored


def test_deleting_the_file_starts_afresh(table):
    fill(table, [1, 2])
    table.unlink()
    assert store.read(table) == {}
    assert fill(table, [7]) == store.read(table)


def test_a_damaged_journal_is_named_and_left_as_it_is(table):
    fill(table, [1])
    (journal := Path(f"{table}.journal")).write_text("[1]\n")
    for attempt in (store.read, store.merge_journal, lambda path: fill(path, [2])):
        with pytest.raises(TableError, match="journal is damaged"):
            attempt(table)
    assert journal.read_text() == "[1]\n"


def test_a_table_that_eac9c4c_wrote_loads_whole_and_can_grow(table):
    shutil.copy(Path(__file__).parents[1] / "fixtures/eac9c4c/gemm.json", table)
    expected = {
        Platform("NVIDIA H100 80GB HBM3", 130100): {
            Shape(32, 4096, 6144, "int8"): (SplitKConfig(32, 32, 512, 2, 4, 4), 12.5, 13.5, 14.25),
            Shape(512, 4096, 6144, "fp8"): (LtConfig(66, 23, -1, 2, 1, 3, 36, 0, 5), 21, 24.5, 22),
            Shape(512, 4096, 6144, "fp8", "dgrad"): (DEFAULT, 26, 26, None),
            Shape(2048, 14336, 4096, "bf16", "wgrad"): (TORCH, 317, 342, 317),
        },
        Platform("NVIDIA A100-SXM4-80GB", 120900): {
            Shape(1, 1000, 1030, "fp16"): (LtConfig(6, 15), 9.75, None, None)
        },
    }
    assert store.read(table) == expected
    expected |= fill(table, [1])
    store.merge_journal(table)
    assert store.read(table) == expected


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_write_that_dies_leaves_the_old_table(table, monkeypatch, count):
    before = fill(table, range(10, 10 + count))
    monkeypatch.setattr("os.fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        store.add(table, GPU, Shape(2, 2, 3, "fp8"), Result(TORCH, 1.5))
    assert store.read(table) == before


def test_writers_at_once_lose_nothing(table):
    jobs = list(itertools.product((GPU, Platform("A100", 120900)), range(1, 16)))
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda j: store.add(table, j[0], Shape(j[1], 8, 8, "bf16"), Result(FAST, 1)),
                jobs,
            )
        )
    stored = store.read(table)
    assert {(platform, shape.m) for platform in stored for shape in stored[platform]} == set(jobs)


def test_a_lookup_takes_the_smallest_tuned_m_that_is_enough():
    for dtype, direction in itertools.product(("bf16", "fp8"), ("forward", "dgrad", "wgrad")):
        shape = Shape(0, 256, 512, dtype, direction)
        lookup = Lookup({shape._replace(m=m): Result(FAST, m) for m in (128, 32, 64)})
        found = [lookup.find(shape._replace(m=m).problem()) for m in (1, 32, 33, 128, 129)]
        assert [entry and entry[1].time for entry in found] == [32, 32, 64, 128, None]


def test_a_lookup_ignores_other_sizes_types_and_layouts():
    shape = Shape(32, 256, 512, "bf16")
    lookup, problem = Lookup({shape: Result(FAST, 1)}), shape.problem()
    assert lookup.find(problem._replace(bias=True)) == (shape, Result(FAST, 1))
    others = [Side("float16"), Side("bfloat16", transposed=True), Side("bfloat16", pitch=257)]
    for change in [{"k": 128}, {"n": 256}, {"out": "float32"}, *({"a": side} for side in others)]:
        assert lookup.find(problem._replace(**change)) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "",
        lambda text: "[]",
        lambda text: json.dumps({**json.loads(text), "version": 2}),
        lambda text: json.dumps({**json.loads(text), "platforms": [3]}),
        lambda text: text.replace('"m": 1', '"m": "1"'),
        lambda text: text.replace('"tile": 0', '"tile": 0.5'),
        lambda text: text.replace("cublaslt", "magic"),
    ],
)
def test_a_damaged_or_newer_table_warns_once_and_is_never_overwritten(table, damage):
    store.add(table, GPU, Shape(1, 2, 3, "int8"), Result(FAST, 1))
    table.write_text(text := damage(table.read_text()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert store.load(table) == store.load(table) == {}
    assert len(caught) == 1
    with pytest.raises(TableError):
        store.add(table, GPU, Shape(2, 2, 3, "int8"), Result(FAST, 1))
    result = CliRunner().invoke(app, ["tune", "--k", "8", "--n", "8"])
    assert result.exit_code == 1 and str(table) in result.output
    assert table.read_text() == text
