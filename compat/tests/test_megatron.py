"""Megatron-Core's GPT model with its Transformer Engine layer spec."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import optimizer, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import (
    _allreduce_non_tensor_model_parallel_grads,
)
from megatron.core.extensions import transformer_engine as extensions
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig, cuda_graphs
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch.distributed.tensor import Shard
from transformer_engine.pytorch.distributed import (
    gather_along_first_dim,
    reduce_scatter_along_first_dim,
)

import lamina.pytorch as te
from compat.tests.stand_ins import stand_in_for_cuda
from lamina.common.recipe import DelayedScaling, MXFP8BlockScaling
from lamina.pytorch.optimizers import FusedAdam
from lamina.pytorch.router import fused_moe_aux_loss
from tests.parallel.sharding import cut
from tests.parallel.world import World
from tests.support.measure import error

VOCABULARY, LENGTH, STEPS = 64, 16, 8
EXPERTS = {
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
    "moe_token_dispatcher_type": "alltoall",
}


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    on_gpu = torch.cuda.is_available()
    # Its own small fused functions would otherwise each wait for Inductor.
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        if not on_gpu:
            stand_in_for_cuda(patch)
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        yield
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def gpt(device, local=False, op_fuser=False, **options):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings = {
        "num_layers": 2,
        "hidden_size": 32,
        "ffn_hidden_size": 64,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "activation_func": F.silu,
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "normalization": "RMSNorm",
    }
    config = TransformerConfig(**settings | options)
    layers = {"num_experts": config.num_moe_experts, "moe_grouped_gemm": config.moe_grouped_gemm}
    if local:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**layers, normalization="RMSNorm")
    else:
        build = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec
        spec = build(**layers, use_te_op_fuser=op_fuser, qk_layernorm=config.qk_layernorm)
    return GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope").to(device)


def train(model, device, steps=STEPS):
    tokens = torch.randint(VOCABULARY, (4, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    tokens, positions = tokens.to(device), torch.arange(LENGTH, device=device).expand(4, -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    adam, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(steps):
        model.set_is_first_microbatch()
        loss = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]).mean()
        loss.backward()
        adam.step()
        adam.zero_grad()
        losses.append(loss.item())
    assert steps < STEPS or losses[-1] < 0.75 * losses[0]
    return torch.tensor(losses)


def assert_same_state(*models):
    for ours, theirs in zip(*(model.state_dict().values() for model in models), strict=True):
        assert ours is theirs or torch.equal(ours, theirs)


def local_name(name):
    """The local spec has separate norms, and a module for each expert."""
    name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
    name = name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
    if ".experts." not in name:
        return name
    return name[:-1].replace(".experts.", f".experts.local_experts.{name[-1]}.")


def test_it_finds_what_lamina_has_and_nothing_else():
    assert extensions.HAVE_TE and issubclass(extensions.TEGroupedLinear, te.GroupedLinear)
    assert extensions.fused_permute is te.moe_permute and extensions.Fp8Padding is te.Fp8Padding
    assert optimizer.Adam is FusedAdam and extensions.get_cpu_offload_context is not None
    assert extensions.fused_moe_aux_loss is fused_moe_aux_loss
    assert extensions.SplitAlongDim is None


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("experts", [{}, EXPERTS], ids=["dense", "experts"])
def test_the_te_spec_follows_the_local_one(device, experts, dtype, tolerance):
    options = {"params_dtype": dtype, "bf16": dtype is torch.bfloat16}
    fusions = {
        "apply_rope_fusion": True,
        "cross_entropy_loss_fusion": True,
        "cross_entropy_fusion_impl": "te",
    }
    model = gpt(device, **options, **experts, **fusions).to(dtype)
    unfused = experts | {"moe_grouped_gemm": False, "moe_permute_fusion": False}
    unfused["moe_router_fusion"] = False
    reference = gpt(device, local=True, **options, **unfused).to(dtype)
    weights = {local_name(name): weight for name, weight in model.named_parameters()}
    assert set(weights) == dict(reference.named_parameters()).keys()
    reference.load_state_dict(weights, strict=False)
    assert error(train(model, device), train(reference, device)) < tolerance


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise", "mxfp8"])
@pytest.mark.parametrize("experts", [{}, EXPERTS], ids=["dense", "experts"])
def test_it_trains_in_fp8_and_reloads(device, experts, recipe):
    options = {"params_dtype": torch.bfloat16, "bf16": True, **experts}
    fp8 = {"fp8": "e4m3" if recipe == "blockwise" else "hybrid", "fp8_recipe": recipe}
    model = gpt(device, **options, **fp8).bfloat16()
    train(model, device)
    layers = [m for m in model.modules() if hasattr(m, "fp8_meta")]
    assert len(layers) == 8 and all(layer.fp8 for layer in layers)
    restored = gpt(device, **options, **fp8).bfloat16()
    restored.load_state_dict(model.state_dict())
    assert_same_state(restored, model)


def test_packed_sequences_do_not_see_each_other(device):
    model = gpt(device, apply_rope_fusion=True)
    tokens = torch.randint(VOCABULARY, (1, LENGTH), device=device)
    offsets = torch.tensor([0, 5, LENGTH], dtype=torch.int32, device=device)
    lengths = {"max_seqlen_q": 11, "max_seqlen_kv": 11}
    packing = PackedSeqParams("thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets, **lengths)
    apart = torch.cat([model(part, None, None) for part in tokens.split([5, 11], 1)], 1)
    assert error(model(tokens, None, None, packed_seq_params=packing), apart) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_delayed_weight_gradients_reach_its_gradient_buffers(device, dtype, tolerance):
    options = {"params_dtype": dtype, "bf16": dtype is torch.bfloat16, **EXPERTS}
    model, plain = (gpt(device, **options).to(dtype) for _ in range(2))
    plain.load_state_dict(model.state_dict())
    layers = [module for module in model.modules() if hasattr(module, "fp8_meta")]
    for layer in layers:  # through the config, these need Apex and several ranks
        layer.fuse_wgrad_accumulation = layer.delay_wgrad_compute = True
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    wrapped.zero_grad_buffer()
    tokens = torch.randint(VOCABULARY, (2, LENGTH), device=device)
    for each in (wrapped, plain):
        each(tokens, None, None, labels=tokens).mean().backward()
    for layer in layers:
        te.Linear.backward_dw(layer)  # its subclasses would ask the config
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert ours.grad is None and error(ours.main_grad, theirs.grad) < tolerance


@pytest.mark.parametrize("recipe", [None, "delayed", "tensorwise"])
def test_sharded_checkpoints_keep_each_experts_scales(device, recipe):
    fp8 = {"fp8": "hybrid", "fp8_recipe": recipe} if recipe else {}
    model, restored = (gpt(device, **EXPERTS, **fp8) for _ in range(2))
    train(model, device, steps=2)
    shards = model.sharded_state_dict(metadata={"dp_cp_group": dist.group.WORLD})
    restored.load_state_dict({key: shard.data for key, shard in shards.items()}, strict=False)
    assert_same_state(restored, model)
    if recipe == "delayed":
        experts = model.decoder.layers[0].mlp.experts.linear_fc2
        one = te.Linear(4, 4)
        one.set_extra_state(shards["decoder.layers.0.mlp.experts.linear_fc2._extra_state2"].data)
        for part, own in (("scaling_fwd", slice(6, 9)), ("scaling_bwd", slice(4, 6))):
            assert one.fp8_meta[part].scale.tolist() == experts.fp8_meta[part].scale[own].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"op_fuser": True},
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
        {"recompute_granularity": "selective", "recompute_modules": ["layernorm", "core_attn"]},
    ],
    ids=["op_fuser", "full_recompute", "selective_recompute"],
)
def test_an_option_leaves_the_losses_as_they_are(device, options):
    plain, model = gpt(device), gpt(device, **options)
    model.load_state_dict(plain.state_dict())
    assert error(train(model, device, 3), train(plain, device, 3)) < 1e-4


FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
NESTED = {"recompute_granularity": "selective", "recompute_modules": ["moe", "moe_act"]}


@pytest.mark.parametrize(
    ("recipe", "recompute", "frozen"),
    [("delayed", FULL, False), ("tensorwise", NESTED, False), ("tensorwise", NESTED, True)],
)
def test_recompute_in_fp8_counts_each_token_once(device, recipe, recompute, frozen):
    options = EXPERTS | {"fp8": "hybrid", "fp8_recipe": recipe, "num_layers": 1}
    options |= {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    options |= {"moe_aux_loss_coeff": 0.1, "hidden_dropout": 0.1, "attention_dropout": 0.1}
    found = []
    for more in ({}, recompute):
        torch.manual_seed(0)
        model = gpt(device, **options, **more)
        if frozen:  # no input of the recomputed part needs a gradient
            model.requires_grad_(False).decoder.layers[0].mlp.requires_grad_()
        moe_utils.clear_aux_losses_tracker()
        losses, router = train(model, device, 3), model.decoder.layers[0].mlp.router
        logged = moe_utils.get_moe_layer_wise_logging_tracker()["load_balancing_loss"]["values"]
        found.append([losses, router.local_tokens_per_expert, logged.clone()])
    assert found[1][1].sum() == 3 * 4 * LENGTH * 2
    torch.testing.assert_close(*found)


def test_a_nested_recompute_that_would_read_freed_memory_is_refused(device, monkeypatch):
    model = gpt(device, **EXPERTS, **NESTED, fp8="hybrid", fp8_recipe="tensorwise", num_layers=1)
    monkeypatch.setattr("transformer_engine.pytorch.distributed.is_graph_capturing", lambda: True)
    with pytest.raises(NotImplementedError, match='leave "moe_act" out'):
        train(model, device, 1)


@pytest.mark.parametrize("recipe", [{}, {"fp8": "hybrid", "fp8_recipe": "delayed"}])
def test_a_recomputed_mlp_may_return_its_bias(device, recipe):
    options = recipe | {"add_bias_linear": True, "num_layers": 1, "hidden_dropout": 0.1}
    found = []
    for more in ({}, {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}):
        torch.manual_seed(0)
        model = gpt(device, **options, **more)
        bias = model.decoder.layers[0].mlp.linear_fc2.bias
        # Backward would otherwise never end.
        model.register_forward_hook(lambda *_, bias=bias: None if bias.is_leaf else pytest.fail())
        found.append([train(model, device, 3), bias])
    torch.testing.assert_close(*found)


def test_a_weight_that_the_layer_would_have_to_gather_is_refused():
    class Sharded(te.Linear):
        __module__ = extensions.__name__

        def __init__(self):
            super().__init__(16, 16)
            self.weight.is_distributed_weight = True

    with pytest.raises(NotImplementedError, match="distributed_weight"):
        Sharded()


NEWEST = pytest.mark.skipif(
    not hasattr(TransformerConfig, "attention_cp_layout"), reason="needs Megatron-Core 0.21"
)


@NEWEST
@pytest.mark.parametrize("op_fuser", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_cp_layout", "contiguous"),
        ("batch_invariant_mode", True),
        ("moe_paged_stash", True),
        ("moe_virtual_expert_load_balance", True),
    ],
)
def test_an_option_that_is_not_built_names_itself(device, name, value, op_fuser):
    """The config would take the last two only with dispatchers that need several GPUs."""
    model = gpt(device, **EXPERTS, op_fuser=op_fuser, use_transformer_engine_op_fuser=op_fuser)
    setattr(model.config, name, value)
    experts = model.decoder.layers[0].mlp.submodules.experts
    with pytest.raises(NotImplementedError, match=f"{name}={value!r}"):
        if name.startswith("moe"):
            experts(4, model.config, pg_collection=model.pg_collection)
        else:
            GPTModel(model.config, model.transformer_layer_spec, VOCABULARY, LENGTH)


@NEWEST
def test_the_ncclep_dispatcher_names_itself(device):
    config = gpt(device, **EXPERTS).config
    with pytest.raises(ImportError, match="ncclep"):
        token_dispatcher._NCCLEPManager(dist.group.WORLD, 4, 2, 4, config)


@NEWEST
def test_the_experimental_fsdp_refuses_mxfp8(device):
    from megatron.core.distributed.fsdp.src.megatron_fsdp import experimental as fsdp

    with te.quantized_model_init(True, MXFP8BlockScaling(), preserve_high_precision_init_val=True):
        layer = te.Linear(128, 128, bias=False, params_dtype=torch.bfloat16, device=device)
    mesh, shards = dist.init_device_mesh(device.type, (1,)), [Shard(0)]
    with (
        pytest.raises(NotImplementedError, match="experimental FSDP"),
        fsdp.fully_shard_context(fsdp.FsdpContext(torch.device("cuda", 0))),
    ):
        fsdp.fully_shard(layer, mesh, fsdp.Placements([0], shards, shards, shards))


def test_its_inference_layer_gives_the_training_layers_output(device):
    layers = pytest.importorskip("megatron.core.tensor_parallel.inference_layers")
    config = gpt(device).config
    flags = dict.fromkeys(("gather_output", "bias", "skip_bias_add", "is_expert"), False)
    layer = layers.InferenceLayerNormColumnParallelLinear(
        32, 48, config=config, init_method=config.init_method, **flags
    )
    # Megatron-Core 0.16 asks for symmetric GPU memory even on one rank, which gathers nothing.
    layer._maybe_allocate_symmetric_buffer = lambda x: {"handle": None}
    x = torch.randn(5, 2, 32, device=device)
    expected, _ = layers.TELayerNormColumnParallelLinear.forward(layer, x)
    assert error(layer.eval()(x)[0], expected) < 1e-5


def each_sum_is_taken_once(ranks):
    """Runs on two ranks. A missing sum or a second one is an error of about a half."""
    stand_in_for_cuda(pytest.MonkeyPatch())
    torch.compiler.set_stance("force_eager")
    options = {"qk_layernorm": True, "add_bias_linear": True, "normalization": "LayerNorm"}
    tokens = torch.randint(VOCABULARY, (2, LENGTH))
    parallel_state.initialize_model_parallel()
    whole = gpt("cpu", **options)
    whole(tokens, None, None, labels=tokens).mean().backward()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(2)
    buffers = parallel_state.get_global_memory_buffer()
    buffers.get_tensor = lambda shape, dtype, *_: torch.empty(shape, dtype=dtype)
    for sequence, op_fuser in ((False, False), (True, False), (True, True)):
        split = {"tensor_model_parallel_size": 2, "sequence_parallel": sequence}
        model = gpt("cpu", op_fuser=op_fuser, **split, **options)
        pairs = [
            (name.replace("fc1.", "fc1_"), parameter, whole.get_parameter(name))
            for name, parameter in model.named_parameters()
        ]
        for name, ours, theirs in pairs:
            ours.data.copy_(cut(name, theirs, ours, ranks.rank, gated=True))
        wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        wrapped.zero_grad_buffer()
        wrapped(tokens, None, None, labels=tokens).mean().backward()
        _allreduce_non_tensor_model_parallel_grads([wrapped], model.config)
        for name, ours, theirs in pairs:
            expected = cut(name, theirs.grad, ours, ranks.rank, gated=True)
            assert error(ours.main_grad, expected) < 1e-4, (name, sequence, op_fuser)


def rows_are_gathered_and_scattered(ranks):
    parts = torch.arange(24.0).view(2, 4, 3)
    whole, pending = gather_along_first_dim(parts[ranks.rank], dist.group.WORLD, async_op=True)
    pending.wait()
    assert torch.equal(whole, parts.flatten(0, 1))
    own, pending = reduce_scatter_along_first_dim(parts[ranks.rank], tp_group=dist.group.WORLD)
    assert pending is None and torch.equal(own, parts.sum(0).chunk(2)[ranks.rank])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on two CPU ranks")
def test_two_ranks(tmp_path):
    world = World(2, tmp_path)
    try:
        failure = world.run(rows_are_gathered_and_scattered, "cpu", {})
        failure = failure or world.run(each_sum_is_taken_once, "cpu", {})
    finally:
        world.close()
    if failure:
        pytest.fail(failure, pytrace=False)


def test_its_own_graphs_refuse_to_replay_frozen_delayed_scales():
    runner = SimpleNamespace(fwd_graph=True, status=cuda_graphs._GraphStatus.FWD_READY)
    runner.fwd_graph_input_surface, runner.fp8_enabled = (), True
    runner.base_module = te.Linear(16, 16)
    with te.autocast(recipe=DelayedScaling()), pytest.raises(NotImplementedError, match="own CUDA"):
        cuda_graphs._CudagraphReplayNode.apply(runner, True)
