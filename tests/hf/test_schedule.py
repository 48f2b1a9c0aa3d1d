"""Continuous batching on real caches, with a model that answers a hash of the keys that it sees."""

import random
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("lamina.pytorch.hf")
from lamina.pytorch.hf import caches, generation, sampling, schedule, stepper

VOCABULARY = 23


def answer(views):
    return hash(tuple(map(tuple, views))) % VOCABULARY


def visible(tokens, window):
    return tokens if window < 0 else tokens[-window - 1 :]


class Hashing:
    """Stands in for a pass."""

    def __init__(self, windows, made):
        self.windows, self.caches, self.lengths = windows, made, made[0]

    def logits(self, model, ids, packed, rows):
        new, views = ids.flatten().float()[:, None, None] + 1, []
        lengths = self.lengths.cu_seqlens_kv.diff().tolist()
        for layer, (window, cache) in enumerate(zip(self.windows, self.caches, strict=True), 1):
            cache.step(layer, new, new, "thd")
            stored = (cache.convert_paged_to_nonpaged(layer)[0].flatten(1).long() - 1).tolist()
            views.append(
                [visible(row[:n], window) for row, n in zip(stored, lengths, strict=False)]
            )
        tokens = [answer(row) for row in zip(*views, strict=True)] + [0] * len(ids)
        tokens = torch.tensor(tokens[: len(rows) if packed else len(ids)])
        return torch.eye(VOCABULARY)[tokens[None] if packed else tokens[:, None]]


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled
def test_every_answer_is_that_of_its_prompt_alone(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(schedule, "PROMPT_TOKENS", rng.choice([3, 16, 50, 4096]))
    windows = rng.choice([[-1], [-1, 5], [0], [3], [20, 7], [17]])
    requests = []
    for _ in range(rng.randint(1, 25)):
        start = rng.choice([[], *[request.prompt for request in requests]])
        start = start[: rng.choice([len(start), rng.randint(0, len(start))])]
        rest = [rng.randrange(2) for _ in range(rng.choice([0, 1, 3, 30]))]
        requests.append(schedule.Request((start + rest)[:70] or [1], rng.choice([1, 2, 5, 20])))
    size, answers = rng.choice([1, 3, 4, 16, None]), rng.choice([1, 1, 3])
    pages = size and int(max(r.pages(size) for r in requests) * rng.choice([1, 1.3, 3, 99]))
    limits = caches.Limits(rng.choice([1, 2, 5, 40]), size, pages)
    model = SimpleNamespace(device=torch.device("cpu"))
    layout = [caches.Stored(None if w < 0 else w, 1, 1, 1, torch.float32) for w in windows]
    made, room = caches.make_caches(model, layout, requests, answers, limits)
    requests = [request for request in requests for _ in range(answers)]
    stops, outputs = rng.sample(range(VOCABULARY), rng.choice([0, 3])), [[] for _ in requests]
    rules = sampling.Rules(sampling.Sampling(0, 1, 0), 1, 0, stops, ())
    chooser = sampling.Chooser(rules, dict(enumerate(requests)), room.batch, model.device)
    steps = stepper.Stepper(model, Hashing(windows, made), chooser, graphable=False)
    for name, token in generation._serve(queue := schedule.Schedule(requests, room), steps):
        outputs[name].append(token)
        if token in stops:
            queue.stop(name)
    for (prompt, new_tokens), output in zip(requests, outputs, strict=True):
        expected = []
        while len(expected) < new_tokens and not set(expected[-1:]) & set(stops):
            expected.append(answer([visible(prompt + expected, w) for w in windows]))
        assert output == expected
