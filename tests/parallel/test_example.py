"""The parallel training example, and the samples of ``docs/parallelism.md``."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

import train_parallel
from byte_llama import Size
from tests.parallel.world import LOOPBACK
from tests.test_docs import run

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_it_learns_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    result = subprocess.run(
        [*launcher, *address, ROOT / "examples/train_parallel.py", "--tensor=2", "--steps=4"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < first - 0.5


def test_the_manuals_samples_run(two):
    destroy = dist.destroy_process_group
    with pytest.MonkeyPatch.context() as patch:  # these ranks have their group, and keep it
        patch.setattr(dist, "init_process_group", lambda backend: None)
        patch.setattr(dist, "destroy_process_group", lambda group=None: group and destroy(group))
        patch.setattr(torch.cuda, "is_available", lambda: False)
        run("parallelism.md")


@pytest.mark.slow
def test_weights_that_ranks_share_stay_equal(four):
    size = Size(layers=1, hidden=32, ffn=32, heads=2, kv_heads=2, context=16, batch=4)
    trainer = train_parallel.ParallelTrainer(size, 2, 2, "p2p", four.device)
    windows = torch.randint(256, (4, 17), generator=torch.Generator().manual_seed(0))
    losses = [four.summed(trainer.step(windows, None)) for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    for name, parameter in trainer.model.named_parameters():
        own = parameter.to_local()
        shared = torch.equal(four.summed(own, trainer.grid.get_group("tensor")), 2 * own)
        assert shared != getattr(parameter, "tensor_model_parallel", False), name


@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (None, "", "torchrun"),
        ("3", "--tensor 2", "the number of ranks, 3"),
        ("4", "--tensor 4", "key heads"),
        ("3", "--context 3", "sequence length"),
    ],
)
def test_a_grid_that_does_not_fit(monkeypatch, ranks, arguments, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    environment = {"LOCAL_RANK": ranks and "0", "WORLD_SIZE": ranks}
    result = CliRunner().invoke(train_parallel.app, arguments, env=environment)
    assert result.exit_code == 1 and message in result.output
    assert not dist.is_initialized()
