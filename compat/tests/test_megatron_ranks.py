"""Megatron-Core on four ranks, which start once. It is driven by the pretraining example.

The oracle is the same model in plain PyTorch, on one rank and in float64. Without a GPU, CI leaves
out the cases that are marked slow.
"""

import math
import zlib
from functools import cache
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.distributed.fsdp.src.megatron_fsdp import fully_shard
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank
from typer.testing import CliRunner

import lamina.pytorch as te
import pretrain_megatron
from compat.tests import llama
from compat.tests.stand_ins import stand_in_for_cuda, stand_in_for_fsdp, stand_in_for_nccl
from lamina.bench import megatron_worker
from lamina.bench.megatron import WORKLOADS
from lamina.common.recipe import Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling
from lamina.pytorch.tensor import GroupedTensor
from pretrain_megatron import EXPERTS, LLAMA, VOCABULARY, Pretraining
from tests.parallel.world import World
from tests.support.measure import error

LENGTH, BATCH, RATE, EPSILON = 16, 8, 1e-2, 1e-3
SMALL = LLAMA | {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 64, "num_query_groups": 2}
FLOAT32 = {"bf16": False, "params_dtype": torch.float32, "pipeline_dtype": torch.float32}
# The balancing loss depends on which tokens share a microbatch.
MIXTURE = EXPERTS | {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.0}
TENSOR = {"tensor_model_parallel_size": 2}
SEQUENCE = TENSOR | {"sequence_parallel": True}
PIPELINE = {"pipeline_model_parallel_size": 2}
CONTEXT = {"context_parallel_size": 2}
EXPERT = {"expert_model_parallel_size": 2}
HIERARCHY = {"context_parallel_size": 4, "hierarchical_context_parallel_sizes": [2, 2]}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
SPLITS = {
    "data": {},
    "tensor pipeline": TENSOR | PIPELINE,
    "sequence context": SEQUENCE | CONTEXT,
    "gathered context, recompute": CONTEXT
    | RECOMPUTE
    | {"cp_comm_type": "all_gather", "recompute_num_layers": 1},
    "a2a+p2p": HIERARCHY | {"cp_comm_type": "a2a+p2p"},
    "expert sequence": MIXTURE | EXPERT | SEQUENCE,
    "expert pipeline context": MIXTURE | EXPERT | PIPELINE | CONTEXT | {"cp_comm_type": "a2a"},
    "an expert a rank": MIXTURE | {"expert_model_parallel_size": 4},
    "fused experts": MIXTURE | EXPERT | {"use_transformer_engine_op_fuser": True},
}


def cases(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def fp8(recipe, **more):
    return {"fp8": "e4m3" if recipe == "blockwise" else "hybrid", "fp8_recipe": recipe, **more}


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Calls a function on every rank. A failure leaves ranks waiting, so it ends them."""
    # The import starts CUDA where there is a GPU, and no rank could then be forked from it.
    device, preload = ("cuda", []) if torch.cuda.is_available() else ("cpu", [__name__])
    worlds = []

    def call(function, **arguments):
        if not worlds:
            worlds.append(World(4, tmp_path_factory.mktemp("world"), preload))
        if failure := worlds[0].run(function, device, arguments):
            worlds.pop().close()
            pytest.fail(failure, pytrace=False)

    yield call
    for world in worlds:
        world.close()


@cache
def stand_in():
    patch = pytest.MonkeyPatch()
    torch.compiler.set_stance("force_eager")  # its small fused functions would wait for Inductor
    if not torch.cuda.is_available():
        stand_in_for_cuda(patch)
    if dist.get_backend() == "gloo":
        stand_in_for_nccl(patch)


def start(settings, **adam):
    stand_in()
    parallel_state.destroy_model_parallel()
    adam = {"lr": RATE, "adam_eps": EPSILON, "weight_decay": 0.0, **adam}
    return Pretraining(TransformerConfig(**SMALL | settings), LENGTH, **adam)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY // 8, (BATCH, LENGTH + 1), generator=generator)


def pieces(state):
    """This rank's ``ShardedTensor``s."""
    for entry in nested_values(state):
        if isinstance(entry, ShardedTensorFactory):
            yield from nested_values(entry.build())
        elif isinstance(entry, ShardedTensor):
            yield entry


def place(piece):
    """Its index in the whole tensor, whose first axes may count layers and experts."""
    stacked, starts = piece.prepend_axis_num, piece.global_offset
    ranges = zip(starts[stacked:], piece.local_shape, strict=True)
    return *starts[:stacked], *(slice(start, start + size) for start, size in ranges)


def wholes(state):
    """Each tensor of a sharded state, put together from all ranks."""
    found = [
        (piece.key, piece.global_shape, place(piece), piece.data.detach().double().cpu().numpy())
        for piece in pieces(state)
    ]
    every, result = [None] * dist.get_world_size(), {}
    dist.all_gather_object(every, found)
    for key, shape, where, array in (piece for own in every for piece in own):
        values = torch.from_numpy(array)
        whole = result.setdefault(key, torch.full(shape, torch.nan, dtype=torch.float64))
        assert whole[where].isnan().all() or torch.equal(whole[where], values), f"replicas: {key}"
        whole[where] = values
    return result


@torch.no_grad()
def randomize(training):
    """Weights that follow from their names alone, and are thus the same under any split."""
    for piece in pieces(training.sharded_model()):
        generator = torch.Generator().manual_seed(zlib.crc32(piece.key.encode()))
        whole = torch.randn(piece.global_shape, generator=generator) / 8 + ("norm" in piece.key)
        piece.data.copy_(whole[place(piece)])
    training.optimizer.reload_model_params()


def follows_one_rank(ranks, split):
    training = start(FLOAT32 | SPLITS[split])
    randomize(training)
    weights = {key: t.requires_grad_() for key, t in wholes(training.sharded_model()).items()}
    adam = torch.optim.Adam(weights.values(), RATE, eps=EPSILON)
    for step in range(2):
        adam.zero_grad()
        expected = llama.loss(weights, batch(step), heads=4, groups=2)
        expected.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        adam.step()
        assert training.step(batch(step)) == pytest.approx(expected.item(), rel=1e-5), step
        if step == 0:  # Adam's first moment is a tenth of the gradient
            state = wholes(training.sharded_state()["optimizer"])
            for key, weight in weights.items():
                assert error(10 * state[f"optimizer.state.exp_avg.{key}"], weight.grad) < 1e-4, key
    for key, weight in wholes(training.sharded_model()).items():
        assert error(weight, weights[key]) < 1e-4, key


@pytest.mark.parametrize(
    "split",
    cases(SPLITS, "tensor pipeline", "a2a+p2p", "expert sequence", "expert pipeline context"),
)
def test_losses_and_gradients_are_those_of_one_rank(on_ranks, split):
    on_ranks(follows_one_rank, split=split)


def planned(training, microbatches, model, return_schedule_plan=False):
    windows = next(microbatches)
    call = model.build_schedule_plan if return_schedule_plan else model
    return call(windows[:, :-1], None, None, labels=windows[:, 1:]), training._loss


def overlaps_experts(ranks):
    """That schedule frees each part's input, and runs the weights' gradients later."""
    settings = MIXTURE | EXPERT | fp8("tensorwise", num_layers=1)
    overlap = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True}
    stand_in()
    with pytest.MonkeyPatch.context() as patch:
        stand_in_for_fsdp(patch)
        patch.setattr(torch.cuda, "Stream", lambda *_, **__: MagicMock())
        patch.setattr(Pretraining, "_forward", planned)
        expected, actual = (losses_of(settings | more, 2)[1] for more in ({}, overlap))
    assert actual[1] < actual[0] - 0.05 and error(actual, expected) < 3e-4


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on four CPU ranks")
def test_the_schedule_that_overlaps_experts(on_ranks):
    on_ranks(overlaps_experts)


def splits_packed_sequences(ranks):
    training = start(FLOAT32 | CONTEXT)
    randomize(training)
    weights, group = wholes(training.sharded_model()), training.gpt.pg_collection.cp
    tokens, labels = batch(0)[:2, :LENGTH].to(ranks.device).split(1)
    cu = torch.tensor([0, 4, LENGTH], dtype=torch.int32, device=ranks.device)
    parts = zip(tokens.cpu().split([4, 12], 1), labels.cpu().split([4, 12], 1), strict=True)
    expected = torch.cat([llama.losses(weights, *part, heads=4, groups=2) for part in parts], 1)
    whole = {"tokens": tokens, "labels": labels, "loss_mask": expected.to(ranks.device)}
    own = get_batch_on_this_cp_rank(
        whole | {"cu_seqlens": cu[None], "cu_seqlens_padded": None}, False, group
    )
    packing = PackedSeqParams("thd", cu, cu, max_seqlen_q=12, max_seqlen_kv=12)
    actual = training.gpt(
        own["tokens"], None, None, labels=own["labels"], packed_seq_params=packing
    )
    assert actual.shape == (1, LENGTH // 2) and error(actual, own["loss_mask"]) < 1e-5


def test_packed_sequences_under_context_parallelism(on_ranks):
    on_ranks(splits_packed_sequences)


def losses_of(settings, steps=3, **adam):
    training = start(settings, **adam)
    return training, torch.tensor([training.step(batch(step)) for step in range(steps)])


def gathers_fp8(ranks, recipe, split):
    settings = SPLITS[split] | fp8(recipe)
    expected = losses_of(settings)[1]
    training, actual = losses_of(settings | {"fp8_param": True})
    stored = [p for p in training.gpt.parameters() if isinstance(p, te.QuantizedTensor)]
    assert stored and torch.uint8 in {buffer.param_dtype for buffer in training.model.buffers}
    assert actual[-1] < actual[0] - 0.2
    assert torch.equal(actual, expected), (actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "split"),
    [("tensorwise", "expert sequence"), ("blockwise", "data"), ("delayed", "sequence context")],
)
def test_weights_gathered_in_fp8_train_like_others(on_ranks, recipe, split):
    on_ranks(gathers_fp8, recipe=recipe, split=split)


SINGLE = {"moe_use_grouped_tensor": True, "moe_single_grouped_weight": True}
NEAREST = {"disable_stochastic_rounding": True}
MICROSCALED = {
    "mxfp8": fp8("mxfp8", fp8_param=True),
    "nvfp4": {"fp4": "e2m1", "fp4_param": True, "fp4_recipe_attrs": NEAREST},
}


def gathers_one_weight(ranks, recipe, folder):
    """Ranks' slices of the master weights cut experts, and blocks."""
    settings = MIXTURE | MICROSCALED[recipe] | {"num_layers": 1, "moe_use_grouped_tensor": True}
    plain = losses_of(settings | {"fp8_param": False, "fp4_param": False}, 2)[1]
    apart = losses_of(settings, 2)[1]
    training, actual = losses_of(settings | SINGLE, 2)
    assert type(training.gpt.decoder.layers[0].mlp.experts.linear_fc1.weight) is GroupedTensor
    assert actual[0] == plain[0] and error(actual, plain) < 1e-3 and error(actual, apart) < 1e-6
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(pretrain_megatron.LAYOUT, "distrib_optim_sharding_type", "dp_reshardable")
        training.save(folder)
        expected = training.step(batch(4))
        training = start(settings | SINGLE)
        training.load(folder)
    assert training.step(batch(4)) == expected


@pytest.mark.parametrize("recipe", cases(MICROSCALED, "mxfp8"))
def test_experts_in_one_microscaled_weight(on_ranks, recipe, tmp_path):
    on_ranks(gathers_one_weight, recipe=recipe, folder=tmp_path)


def joined(shard):
    """Megatron-FSDP's shards are uneven, and an empty one has no gradient."""
    parts = [None] * dist.get_world_size()
    own = [] if shard is None else shard.to_local().flatten().tolist()
    dist.all_gather_object(parts, own)
    return torch.tensor([value for part in parts for value in part])


def finishing_in_backward(layer, inputs):
    """As ``overlap_dispatch_backward_with_experts_wgrad`` does."""

    def finish(_):
        layer.backward_dw()
        layer.weight.post_wgrad_grad_acc_hook()

    x = inputs[0].view_as(inputs[0])
    x.register_hook(finish)
    return x


def shards_with_its_own_fsdp(ranks, recipe, fused=False, double=False, meta=False, delayed=False):
    """The oracle is the same layers with plain weights, which each call casts."""
    stand_in()
    mesh = dist.init_device_mesh("cpu", (4, 1), mesh_dim_names=("dp", "tp"))
    options = {"device_mesh": mesh, "dp_shard_dim": "dp", "tp_dim": "tp", "device": ranks.device}
    options |= {"fsdp_unit_modules": [te.Linear], "fsdp_double_buffer": double}
    options |= {"init_model_with_meta_device": meta}
    x, found = torch.randn(4, 8, 128).bfloat16()[ranks.rank].requires_grad_(), ([], [])
    for stored in (False, True):
        torch.manual_seed(0)
        with te.quantized_model_init(stored, recipe, preserve_high_precision_init_val=True):
            kind = {"params_dtype": x.dtype, "fuse_wgrad_accumulation": fused and stored}
            kind |= {"device": "meta"} if meta else {"delay_wgrad_compute": delayed and stored}
            model = torch.nn.Sequential(*(te.Linear(128, 128, **kind) for _ in range(4)))
        for layer in model if delayed and stored else ():
            layer.register_forward_pre_hook(finishing_in_backward)
        with pytest.MonkeyPatch.context() as patch:
            stand_in_for_fsdp(patch)
            model, sgd = fully_shard(model, torch.optim.SGD(model.parameters(), 1.0), **options)
            for _ in range(2):
                with te.autocast(recipe=recipe):
                    y, x.grad = model(x), None
                (y.float() - 1).square().mean().backward()
                sgd.step()
                grads = [joined(p.grad) for p in model.parameters() if p.dim() == 2]
                found[stored].append((y, x.grad, torch.cat(grads)))
                sgd.zero_grad()
    (first, second), (expected, later) = found[True], found[False]
    assert torch.equal(first[0], expected[0]) and torch.equal(first[1], expected[1])
    # The ranks' gradients are summed in bfloat16, in an order that follows from the buckets.
    assert error(first[2], expected[2]) < 2**-7 and error(second[0], later[0]) < 0.02
    assert error(second[0], first[0]) > 0.5
    assert error(second[1], later[1]) < 0.1 < error(second[1], first[1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on four CPU ranks")
@pytest.mark.parametrize(
    ("recipe", "option"),
    [
        (Float8CurrentScaling, "fused"),
        (Float8BlockScaling, "meta"),
        (Float8CurrentScaling, "double"),
        (MXFP8BlockScaling, "meta"),
        (MXFP8BlockScaling, "fused"),
        (Float8CurrentScaling, "delayed"),
    ],
)
def test_megatron_fsdp_gathers_fp8(on_ranks, recipe, option):
    on_ranks(shards_with_its_own_fsdp, recipe=recipe(), **{option: True})


def refuses_mxfp8(ranks, meta):
    with pytest.raises(NotImplementedError, match="Megatron-FSDP with weights stored in square"):
        shards_with_its_own_fsdp(ranks, MXFP8BlockScaling(enable_2d_quantization=True), meta=meta)


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on four CPU ranks")
@pytest.mark.parametrize("meta", [False, True])
def test_megatron_fsdp_refuses_square_mxfp8_blocks(on_ranks, meta):
    on_ranks(refuses_mxfp8, meta=meta)


AWARE = {"use_precision_aware_optimizer": True}
NARROW = AWARE | {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}


def is_precision_aware(ranks):
    expected = losses_of(TENSOR)[1]
    assert error(losses_of(TENSOR, **AWARE)[1], expected) < 2e-4
    small = {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.float16}
    training, actual = losses_of(TENSOR, **AWARE, **small, main_params_dtype=torch.float16)
    states = next(iter(training.optimizer.optimizer.state.values()))
    assert states["exp_avg_sq"].dtype == torch.float16 and error(actual, expected) < 5e-3
    with pytest.raises(NotImplementedError, match="scales of float16 moments"):
        start(fp8("tensorwise"), **AWARE, exp_avg_sq_dtype=torch.float16)


@pytest.mark.slow
def test_the_precision_aware_optimizer(on_ranks):
    on_ranks(is_precision_aware)


RESUMES = {
    "bf16, narrow states": (TENSOR | PIPELINE, CONTEXT, NARROW),
    "moments in FP8": (
        fp8("tensorwise") | TENSOR,
        fp8("tensorwise") | TENSOR | PIPELINE,
        AWARE | {"exp_avg_dtype": torch.uint8},
    ),
    "delayed experts": (
        MIXTURE | fp8("delayed") | EXPERT | SEQUENCE,
        MIXTURE | fp8("delayed") | {"expert_model_parallel_size": 4},
        {},
    ),
    "experts in FP8": (
        MIXTURE | fp8("tensorwise", fp8_param=True) | EXPERT,
        MIXTURE | fp8("tensorwise") | EXPERT | SEQUENCE,
        {},
    ),
    "delayed weights in FP8": (
        fp8("delayed", fp8_param=True) | TENSOR,
        fp8("delayed", fp8_param=True) | PIPELINE,
        {},
    ),
    "blocks in FP8": (fp8("blockwise", fp8_param=True), fp8("blockwise") | TENSOR, {}),
}


def resumes(ranks, case, folder):
    first, other, adam = RESUMES[case]
    training = losses_of(first, 2, **adam)[0]
    training.save(folder)
    saved = wholes(training.sharded_state())
    expected = [training.step(batch(step)) for step in (4, 5)]
    final = wholes(training.sharded_state())

    training = start(first, **adam)
    training.load(folder)
    assert [training.step(batch(step)) for step in (4, 5)] == expected
    for key, tensor in wholes(training.sharded_state()).items():
        assert torch.equal(tensor, final[key]), key

    training = start(other, **adam)
    training.load(folder)
    for key, tensor in wholes(training.sharded_state()).items():
        recast = other.get("fp8_param") and not key.startswith("optimizer")
        assert error(tensor, saved[key]) <= (0.04 if recast else 0), key
    assert [training.step(batch(step)) for step in (4, 5)] == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("case", cases(RESUMES, "experts in FP8"))
def test_checkpoints_resume_exactly_and_load_under_another_split(on_ranks, case, tmp_path):
    on_ranks(resumes, case=case, folder=tmp_path)


def runs_the_example(ranks, folder):
    stand_in()
    with pytest.MonkeyPatch.context() as patch:  # these ranks have their group, and keep it
        patch.setattr(dist, "init_process_group", lambda backend: None)
        destroy = dist.destroy_process_group
        patch.setattr(dist, "destroy_process_group", lambda group=None: group and destroy(group))
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        for name, value in (("LLAMA", SMALL), ("LENGTH", LENGTH), ("BATCH", BATCH)):
            patch.setattr(pretrain_megatron, name, value)
        world = {
            "LOCAL_RANK": str(ranks.device.index or 0),
            "LOCAL_WORLD_SIZE": "1",
            "WORLD_SIZE": "4",
        }
        outputs = []
        for options in ("--steps 2 --tensor 2", "--steps 4 --context 2 --expert-ranks 2"):
            parallel_state.destroy_model_parallel()
            arguments = f"--experts 4 --checkpoint {folder} {options}"
            result = CliRunner().invoke(
                pretrain_megatron.app, arguments, env=world, catch_exceptions=False
            )
            outputs += [line.split() for line in result.stdout.splitlines() if "loss" in line]
    if ranks.rank == 0:
        assert [words[1] for words in outputs] == ["1:", "2:", "3:", "4:"]
        assert float(outputs[2][-1]) < float(outputs[0][-1]) - 0.05


def test_the_example_resumes_under_another_split(on_ranks, tmp_path):
    on_ranks(runs_the_example, folder=tmp_path)


def steps_the_benchmark(ranks):
    stand_in()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel()
    tiny = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 8, "kv_channels": 8}
    tiny |= {"num_moe_experts": 8, "moe_ffn_hidden_size": 16}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(megatron_worker, "VOCABULARY", 64)
        patch.setattr(megatron_worker, "MICROBATCHES", 1)
        step = megatron_worker.prepare(WORKLOADS["experts"] | tiny, "tensorwise", LENGTH)
        assert step().item() == pytest.approx(math.log(64), abs=0.1)


@pytest.mark.slow
def test_the_benchmarks_step(on_ranks):
    on_ranks(steps_the_benchmark)
