"""A model that FSDP2 has sharded, held whole for a call of ``generate``."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lamina.pytorch.hf.override import is_sharded
from lamina.pytorch.quantization.fsdp import groups_of


@contextmanager
def gathered(model: Any) -> Iterator[None]:
    """One gather on entry, and no collective after it, since ranks take different numbers of steps.

    FSDP2's hooks go on casting each module's inputs and outputs.
    """
    with ExitStack() as undo:
        # The outermost comes first, and so becomes the root even if its forward never runs.
        for module in filter(is_sharded, model.modules()):
            if not hasattr(module, "unshard"):
                continue
            state = module._get_fsdp_state()
            state._lazy_init()
            undo.callback(module.reshard)
            module.reshard()  # what an earlier pass has left whole may be out of date
            with torch.inference_mode(False):  # training will use the same parameters
                module.unshard()
            for group in groups_of(state):
                group.pre_forward = lambda module, args, kwargs, *_: (args, kwargs)
                group.post_forward = lambda module, input, output: output
                for name in ("pre_forward", "post_forward"):
                    undo.callback(vars(group).pop, name, None)
        yield
