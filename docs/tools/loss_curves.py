"""Write the losses behind the manual's pretraining chart: those of examples/train.py, by recipe."""

import json
from pathlib import Path

import torch
import typer

from byte_llama import Size
from train import PYTHON_MANUAL, RECIPES, Trainer


def main(path: Path, steps: int = 600) -> None:
    """Train under each recipe in turn, on the same batches. examples/ must be on the path."""
    on_gpu, rows = torch.cuda.is_available(), []
    size = Size.suiting(device := torch.device("cuda" if on_gpu else "cpu"))
    for recipe in RECIPES:
        trainer = Trainer(PYTHON_MANUAL, recipe, size, device)
        losses = torch.stack([trainer.step() for _ in range(steps)]).tolist()
        rows.append({"recipe": recipe, "losses": [round(loss, 4) for loss in losses]})
    run = {"text": f"Python's reference manual, {len(PYTHON_MANUAL)} bytes", **size._asdict()}
    gpu = torch.cuda.get_device_name() if on_gpu else "CPU"
    path.write_text(json.dumps({"gpu": gpu, "run": run | {"steps": steps}, "rows": rows}) + "\n")


if __name__ == "__main__":
    typer.run(main)
