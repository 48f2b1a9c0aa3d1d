"""``hf.generate`` against uncached passes through transformers' model."""

import copy
import random
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lamina.pytorch as te
from lamina.common.recipe import Float8BlockScaling, Float8CurrentScaling
from tests.hf.models import GENERATING

hf = pytest.importorskip("lamina.pytorch.hf")
from lamina.pytorch.hf import caches, generation, sampling, schedule, skinny, stepper  # noqa: E402


def draw_prompts(rng, count, longest=20):
    return [[rng.randrange(97) for _ in range(rng.randint(1, longest))] for _ in range(count)]


def oracle_for(ours):
    oracle = type(ours)(ours.config).to(ours.dtype).double().eval()  # rounds RoPE's frequencies
    oracle.load_state_dict(ours.state_dict())
    return oracle


def regret(oracle, prompts, outputs):
    """How far any chosen token's logit is below the best, in units of the logits' spread."""
    worst = 0.0
    for prompt, output in zip(prompts, outputs, strict=True):
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        gaps = logits.amax(1) - logits[range(len(output)), output]
        worst = max(worst, (gaps / logits.std(1)).max().item())
    return worst


def check_random_schedule(oracle, ours, seed, bound, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(schedule, "PROMPT_TOKENS", rng.choice([7, 16, 4096]))
    prompts, stops, size = draw_prompts(rng, 7), rng.sample(range(97), 6), rng.choice([3, 16, None])
    common = [rng.randrange(97) for _ in range(18)]
    prompts[2:2] = [[*common, 1, 2], [*common[:17], 3], prompts[1]]
    pages = size and rng.randint(1, 4) * -(-34 // size)
    limits = {"max_batch_size": rng.choice([3, 6]), "page_size": size, "total_num_pages": pages}
    outputs = hf.generate(ours, prompts, 14, stop_tokens=stops, **limits)
    assert regret(oracle, prompts, outputs) <= bound
    for output in outputs:
        assert not set(output[:-1]) & set(stops)
        assert len(output) == 14 or (len(output) < 14 and output[-1] in stops)


@pytest.mark.parametrize(("seed", "name"), [*enumerate(GENERATING)])
@pytest.mark.sampled
def test_random_schedules(build, name, seed, monkeypatch):
    ours = hf.convert(build(name))
    check_random_schedule(oracle_for(ours), ours, seed, 0, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "in_fp8", "bound"),
    [
        ("llama-biased", torch.float32, False, 1e-4),
        ("qwen2", torch.float16, False, 0.02),
        ("qwen3", torch.float16, True, 0.02),
        ("llama", torch.bfloat16, True, 0.15),
        ("gemma3", torch.float16, False, 0.02),
        ("phi", torch.float16, False, 0.02),
        ("gpt-oss", torch.float16, False, 0.02),
        ("deepseek-v3", torch.float16, False, 0.02),
    ],
    ids=str,
)
def test_random_schedules_under_graphs(build, name, dtype, in_fp8, bound, monkeypatch):
    with te.quantized_model_init(in_fp8):  # all experts, or a rounding could choose another
        ours = hf.convert(build(name, num_experts_per_tok=4).to("cuda", dtype))
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    for seed in range(3):
        check_random_schedule(oracle_for(ours), ours, seed, bound, monkeypatch)
    assert len(replays) > 20


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3"])
def test_each_replay_chooses_its_own_experts(build, name, monkeypatch):
    ours = hf.convert(build(name).to("cuda", torch.float16))
    prompts = draw_prompts(random.Random(0), 3)
    replayed = hf.generate(ours, prompts, 14)
    monkeypatch.setattr(generation, "is_graphable", lambda _: False)
    assert hf.generate(ours, prompts, 14) == replayed


@pytest.mark.gpu
def test_a_capture_frees_idle_memory_when_the_gpu_is_short(build, monkeypatch):
    ours = hf.convert(build().to("cuda", torch.bfloat16))
    expected = hf.generate(ours, [[5, 6]], 6)
    torch.empty(256 << 20, dtype=torch.uint8, device="cuda")  # as a training step leaves it
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 20, 1 << 30))
    emptied, empty = [], torch.cuda.empty_cache
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(empty()))
    assert hf.generate(ours, [[5, 6]], 6) == expected and len(emptied) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "in_fp8"), [("llama-biased", False), ("qwen2", True)])
def test_the_decoding_kernel(build, kernel_device, name, in_fp8, monkeypatch):
    with te.quantized_model_init(in_fp8):
        ours = hf.convert(build(name, num_hidden_layers=1).to(kernel_device, torch.float16))
    rows, linear = Counter(), skinny.skinny_linear

    def counted(x, *rest):
        rows.update([] if x.is_meta else [len(x)])  # a dry run is no call
        return linear(x, *rest)

    monkeypatch.setattr(skinny, "skinny_linear", counted)
    prompts = [[5, 6, 7], [8]]
    outputs = hf.generate(ours, prompts, [2, 3])
    monkeypatch.undo()
    assert rows == {4: 4, 2: 6, 1: 5} and regret(oracle_for(ours), prompts, outputs) < 0.02


@pytest.mark.gpu
def test_a_step_never_makes_the_host_wait(build, monkeypatch):
    ours, run = hf.convert(build().to("cuda", torch.bfloat16)), stepper.Stepper.run
    arguments = ours, draw_prompts(random.Random(0), 5), 10
    options = {"max_batch_size": 3, "temperature": 0.8, "top_p": 0.9, "stop_tokens": range(9)}
    torch.manual_seed(1)
    expected = hf.generate(*arguments, **options)

    def watched(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(stepper.Stepper, "run", watched)
    torch.manual_seed(1)
    assert hf.generate(*arguments, **options) == expected


@pytest.mark.parametrize(
    "recipe", [Float8CurrentScaling(), Float8BlockScaling()], ids=["current", "block"]
)
def test_inside_fp8_autocast(build, device, recipe):
    with te.quantized_model_init(recipe=recipe):
        ours = hf.convert(build().to(device, torch.bfloat16))
    prompts = draw_prompts(random.Random(0), 3)
    with te.autocast(recipe=recipe):
        outputs = hf.generate(ours, prompts, 6)
    assert ours.model.layers[0].mlp._lamina.first.state.scales.has_quantized
    assert regret(oracle_for(ours), prompts, outputs) < 1  # chance would give 4


def test_the_training_recipe_does_not_apply(build, device):
    ours, prompts = hf.convert(build().to(device)), draw_prompts(random.Random(0), 2)
    expected = hf.generate(ours, prompts, 3)
    hf.convert(ours, recipe=Float8CurrentScaling())
    assert hf.generate(ours, prompts, 3) == expected
    assert not ours.model.layers[0].mlp._lamina.first.state.scales.has_quantized


@pytest.mark.parametrize(("temperature", "top_p"), [(0.7, 1.0), (1.3, 0.6), (1.0, 0.0), (1e-40, 1)])
@pytest.mark.sampled
def test_sampling_follows_the_distribution(build, device, temperature, top_p):
    ours = hf.convert(build(num_hidden_layers=1).to(device))
    # With no layer's output and equal embeddings, every step has the same logits.
    with torch.no_grad():
        ours.model.embed_tokens.weight.copy_(torch.randn(72))
        ours.model.layers[0].self_attn.o_proj.weight.zero_()
        logits = ours(torch.zeros(1, 1, dtype=torch.long, device=device)).logits.double()
    chances, order = (logits.flatten() / temperature).softmax(0).sort(descending=True)
    kept = next((n for n in range(1, 97) if chances[:n].sum() >= top_p), 97)
    expected = dict(
        zip(order.tolist(), (chances[:kept] / chances[:kept].sum()).tolist(), strict=False)
    )
    outputs = hf.generate(ours, [[1]] * 40, 50, temperature=temperature, top_p=top_p)
    counts = Counter(token for output in outputs for token in output)
    assert counts.keys() <= expected.keys()
    assert all(abs(counts[t] - 2000 * p) < 4 * (2000 * p) ** 0.5 + 2 for t, p in expected.items())


def test_the_first_of_the_likeliest_tokens_is_chosen(device):
    logits = torch.randint(50, (5, 384), device=device).bfloat16()
    first = [row.index(max(row)) for row in logits.tolist()]
    assert sampling.choose(logits, 0, 1).tolist() == first


def test_defaults_and_edges(build):
    ours = hf.convert(build(attention_dropout=0.5))
    (free,) = hf.generate(ours, [[5, 6]], 8)
    assert hf.generate(copy.deepcopy(ours).train(), torch.tensor([[5, 6]]), 8) == [free]
    with torch.inference_mode():
        assert hf.generate(ours.train(), [(5, 6)], 1) == [free[:1]]
    assert all(module.training for module in ours.modules())
    ours.generation_config.eos_token_id = free[3]
    assert hf.generate(ours, [[5, 6]], 8) == [free[: free.index(free[3]) + 1]]
    assert hf.generate(ours, [[5, 6]], 8, stop_tokens=()) == [free]
    assert hf.generate(ours, [], 8) == [] and hf.generate(ours, [[1], [2]], 0) == [[], []]


@pytest.fixture
def counts(monkeypatch):
    """A list that gets the number of tokens of each step that reads prompts."""
    read, prefill = [], stepper.Stepper._prefill
    monkeypatch.setattr(
        stepper.Stepper,
        "_prefill",
        lambda self, step: read.append(len(step.prompt_tokens)) or prefill(self, step),
    )
    return read


def test_samples_several_answers_from_one_prefill(build, device, counts):
    ours = hf.convert(build("gemma3").to(device))
    prompts = [[*range(30)], [*range(40, 45)]]
    greedy = hf.generate(ours, prompts, 6)
    assert (
        hf.generate(ours, prompts, 6, num_return_sequences=4) == [greedy[0]] * 4 + [greedy[1]] * 4
    )
    assert counts == [35, 35, 6]  # each further answer reads only the last token again
    answers = hf.generate(ours, prompts, 6, num_return_sequences=4, temperature=1.0)
    assert len(set(map(tuple, answers))) == 8


def test_a_common_start_is_read_and_stored_once(build, counts):
    ours = hf.convert(build())
    prompts = [[*range(64), 70 + n, n] for n in range(4)]
    outputs = hf.generate(ours, prompts, 5, total_num_pages=8)  # each alone takes five
    assert counts == [66, 6] and regret(oracle_for(ours), prompts, outputs) == 0


def test_streams_tokens_and_admits_prompts_as_others_finish(build):
    ours, seen = hf.convert(build()), []
    prompts, budgets = [[1, 2], [3], [4], [5, 6, 7]], [8, 2, 0, 3]
    options = {"max_batch_size": 2, "on_token": lambda *pair: seen.append(pair)}
    outputs = hf.generate(ours, prompts, budgets, **options)
    assert [len(output) for output in outputs] == budgets
    assert [[token for n, token in seen if n == index] for index in range(4)] == outputs
    assert [index for index, _ in seen[-2:]] == [0, 0]  # the last prompt did not wait for it


def test_an_fp8_cache(build, device):
    ours, prompts = hf.convert(build("gemma2").to(device)), draw_prompts(random.Random(0), 4)
    outputs = hf.generate(ours, prompts, 8, cache_dtype=torch.float8_e4m3fn)
    assert regret(oracle_for(ours), prompts, outputs) < 0.5  # chance would give 4


def test_the_cache_is_freed_at_once(build, monkeypatch):
    made, run = set(), stepper.Stepper.run
    monkeypatch.setattr(
        stepper.Stepper, "run", lambda s, step: made.add(weakref.ref(s._caches[0])) or run(s, step)
    )
    hf.generate(hf.convert(build("phi")), [[1, 2]], 2)
    assert [cache() for cache in made] == [None]


@pytest.mark.parametrize(
    ("free", "batch", "pages"),
    [(None, 64, 64), (1e6, 48, 48), (5e7, 64, 64), (5.4e7, 138, 138), (1e9, 256, 256)],
)
def test_the_default_batch_grows_only_into_spare_memory(build, free, batch, pages, monkeypatch):
    """A page takes 16 KB here, and a large batch's steps are allowed 41 MB."""
    monkeypatch.setattr(caches, "_free_bytes", lambda _: free)
    requests, limits = [schedule.Request([1], 2)] * 300, caches.Limits(None, 16, None)
    decoder = hf.convert(build()).model
    _, room = caches.make_caches(decoder, caches.known_layout(decoder), requests, 1, limits)
    assert (room.batch, room.pages) == (batch, pages)


def test_a_compiled_model_runs_eagerly(build):
    ours = hf.convert(build())
    expected = hf.generate(ours, [[5, 6]], 3)
    options = {"backend": lambda *_: pytest.fail("it was compiled")}
    ours.model.layers[0].compile(**options)
    assert hf.generate(torch.compile(ours, **options), [[5, 6]], 3) == expected


def test_calls_that_overlap_leave_the_compiler_on(build):
    """The first to start is the first to end."""
    ours, graphs = hf.convert(build()), []
    started, ended, later = threading.Event(), threading.Event(), []

    def wait(*_):
        started.set()
        assert ended.wait(60)

    def start(*_):
        later.append(pool.submit(hf.generate, ours, [[5, 6]], 1, on_token=wait))
        assert started.wait(60)

    with ThreadPoolExecutor(1) as pool:
        first = hf.generate(ours, [[5, 6]], 1, on_token=start)
        ended.set()
    assert later[0].result() == first
    torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
    assert graphs


def test_alternates_with_training_and_survives_a_failed_callback(build, device):
    ours, prompts = hf.convert(build("mistral").to(device)).train(), [[5, 6, 7], [8]]
    with pytest.raises(ZeroDivisionError):
        hf.generate(ours, prompts, 8, on_token=lambda *_: 1 / 0)
    assert torch.is_grad_enabled() and all(module.training for module in ours.modules())
    first, tokens = hf.generate(ours, prompts, 8), torch.tensor([[5, 6, 7, 9, 9]], device=device)
    ours(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(ours.parameters(), 0.1).step()
    second = hf.generate(ours, prompts, 8)
    assert second != first and regret(oracle_for(ours), prompts, second) < 1e-4


def test_queues_for_a_pool_that_holds_one_sequence(build):
    ours, prompts = hf.convert(build()), [[1] * 5, [2] * 3, [3] * 5]
    assert hf.generate(ours, prompts, 4, page_size=4, total_num_pages=2) == hf.generate(
        ours, prompts, 4
    )


BAD = [
    ({"prompts": [[1], [2] * 30], "total_num_pages": 2}, r"prompts\[1\].* total_num_pages=2 by 1"),
    ({"prompts": [[1] * 125]}, r"prompts\[0\].* max_sequence_length=128 by 1"),
    ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
    ({"prompts": [1, 2]}, r"prompts\[0\] is 1; it must be a list"),
    ({"prompts": ["Hello"]}, r"prompts\[0\] is 'Hello'"),
    ({"prompts": "Hello"}, "prompts is 'Hello'"),
    ({"prompts": [[1, 97]]}, r"prompts\[0\]\[1\] is 97"),
    ({"prompts": [[-1]]}, r"prompts\[0\]\[0\] is -1"),
    ({"prompts": [[1.0]]}, r"prompts\[0\]\[0\] is 1.0"),
    ({"max_new_tokens": -1}, "max_new_tokens is -1"),
    ({"temperature": float("nan")}, "temperature is nan"),
    ({"top_p": 1.5}, "top_p is 1.5"),
    ({"top_k": -1}, "top_k is -1"),
    ({"repetition_penalty": 0}, "repetition_penalty is 0"),
    ({"min_new_tokens": 1.5}, "min_new_tokens is 1.5"),
    ({"should_stop": "</s>"}, "should_stop is '</s>'"),
    ({"prompts": {"input_ids": [[1]], "pixel_values": [0]}}, "prompts has .*pixel_values"),
    ({"prompts": {"input_ids": [[1, 2]], "attention_mask": [[1]]}}, "the shape of its input_ids"),
    ({"prompts": {"input_ids": [[1]], "attention_mask": [[0]]}}, r"prompts\[0\] is empty"),
    ({"stop_tokens": "</s>"}, "stop_tokens is '</s>'"),
    ({"max_batch_size": 0}, "max_batch_size is 0"),
    ({"max_new_tokens": [1, 2]}, "max_new_tokens has 2 entries"),
    ({"max_new_tokens": [-1]}, r"max_new_tokens\[0\] is -1"),
    ({"num_return_sequences": 0}, "num_return_sequences is 0"),
    ({"on_token": 3}, "on_token is 3"),
    ({"cache_dtype": torch.int8}, "cache_dtype is torch.int8"),
    ({"page_size": 0}, "page_size is 0"),
    ({"page_size": None, "total_num_pages": 4}, "total_num_pages is 4"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD)
def test_bad_input_is_refused_before_any_step(build, arguments, message, monkeypatch):
    ours = hf.convert(build())
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda *_: pytest.fail("the model ran"))
    with pytest.raises((TypeError, ValueError), match=message):
        hf.generate(ours, **{"prompts": [[1]], "max_new_tokens": 4, **arguments})


def test_needs_a_converted_model(build):
    with pytest.raises(TypeError, match=r"LlamaForCausalLM.*hf\.convert"):
        hf.generate(build(), [[1]], 4)


def test_runs_the_forward_of_a_subclass(build):
    model = build()

    class Renamed(type(model)):
        pass

    class Inverted(Renamed):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = -output.logits
            return output

    assert hf.explain(hf.convert(Renamed(model.config))).endswith("the paged cache")
    inverted = Inverted(model.config).eval()
    expected = inverted.generate(torch.tensor([[1, 2]]), max_new_tokens=4)[:, 2:].tolist()
    assert hf.generate(hf.convert(inverted), [[1, 2]], 4) == expected
    assert hf.explain(inverted).endswith("forward of Inverted is not that of transformers")


def test_refuses_an_encoder(build):
    with pytest.raises(TypeError, match=r"no logits for the next token.*use model\.generate"):
        hf.generate(hf.convert(build("modernbert")), [[1]], 2)
