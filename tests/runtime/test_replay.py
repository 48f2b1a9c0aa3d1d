"""What a launch list records, and what it leaves to run as written."""

import random

import pytest
import torch

from lamina.pytorch.runtime import replay
from tests.support import addresses
from tests.support.training import assert_same

pytestmark = pytest.mark.versions


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    addresses.replay_on_the_cpu(monkeypatch)
    monkeypatch.setattr(replay, "PLAIN_CALLS", 2)


def added(*terms):
    out = replay.allocate(tuple(terms[0].shape), terms[0].stride(), terms[0].dtype)
    addresses.by_address(lambda target, *seen: target.copy_(sum(seen)), (out, *terms))
    return out


def runs_of(body, expected, arguments=lambda: [torch.randn(3, 4)]):
    """How often ``body`` runs in six calls, each of which must give what ``expected`` does."""
    calls = []

    def counted(options, tensors):
        calls.append(1)
        return body(*tensors)

    for _ in range(6):
        tensors = arguments()
        results = replay.replayed(counted, None, tensors)
        assert_same(list(results), list(expected(*tensors)))
        assert not any(result._is_view() for result in results)
    return len(calls)


@pytest.mark.parametrize(
    ("then", "recorded"),
    [
        (lambda out: [out.t()], True),
        (lambda out: [out.view(2, 6), out], True),
        (lambda out: out.split([1, 2]), True),
        (lambda out: [out.t().contiguous()], False),
        (lambda out: [out[[0, 2]]], False),
        (lambda out: [out.add_(1)], False),
        (lambda out: [out.zero_()], False),
        (lambda out: [out] if out.tolist() else [], False),
        (lambda out: [out] if out.storage_offset() == 0 else [], False),
        (lambda out: [torch.ones(2)], False),
        (lambda out: [replay.cancel() or out], False),
    ],
)
def test_only_launches_and_views_are_recorded(then, recorded):
    assert runs_of(lambda x: then(added(x, x)), lambda x: then(2 * x)) == (3 if recorded else 6)


def test_a_call_that_allocates_much_is_not_recorded(monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", 47)
    assert runs_of(lambda x: [added(x, x)], lambda x: [2 * x]) == 6
    assert runs_of(lambda x: [replay.allow(2) or added(x, x)], lambda x: [2 * x]) == 3


def test_a_tensor_given_twice_may_later_be_two():
    pairs = iter([[x, x] for x in torch.randn(4, 3, 4)] + [[*torch.randn(2, 3, 4)]] * 2)

    def arguments():
        a, b = next(pairs)
        first = a.clone()
        return [first, first if b is a else b.clone()]

    assert runs_of(lambda a, b: [added(a, b), b], lambda a, b: [a + b, b], arguments) == 3


@pytest.mark.parametrize("seed", range(8))
def test_scratch_memory_is_reused_only_once_it_is_dead(seed):
    draw = random.Random(seed)
    program = [(draw.randint(0, n), draw.randint(max(0, n - 2), n)) for n in range(12)]

    def run(add, x):
        values = [x]
        for left, right in program:
            values.append(add(values[left], values[right]))
        return values[-1:]

    assert runs_of(lambda x: run(added, x), lambda x: run(torch.add, x)) == 3


def test_forgotten_calls_run_again():
    calls = []

    def body(options, tensors):
        calls.append(1)
        return [added(*tensors)]

    for step in range(6):
        if step == 5:
            replay.forget()
        replay.replayed(body, None, [torch.ones(2)])
    assert len(calls) == 4
