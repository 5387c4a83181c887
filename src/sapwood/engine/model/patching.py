"""The one way to replace a module's `forward`, and the order in which the replacements wrap one another.

The engine runs transformers' own model. It replaces methods and never modules, so the parameters keep the
names that checkpoints, PEFT and FSDP know them by.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from torch import nn


class Patch(IntEnum):
    """The replacements of `forward`, from the innermost to the outermost.

    FSDP works by hooks, which run outside all of them.
    """

    RECURRENT = 0
    """On a hybrid's recurrent layers, which have no other patch."""
    FUSED_KERNEL = 1
    """On norms, MLPs, experts and decoder layers. It skips the earlier `forward`, so nothing is inside it."""
    LORA = 2
    """On linear layers and experts."""
    ROUTING_REPLAY = 3
    """On the block that holds a router, which in some models is the decoder layer itself."""
    WEIGHT_OFFLOAD = 4
    """On decoder layers."""
    CHECKPOINTING = 5
    """On decoder layers. A recomputed layer must fetch its weights and replay its routing again."""
    ACTIVATION_CACHE = 6
    """On decoder layers. A layer that is looked up must skip all the rest."""


def patch_forward(module: nn.Module, patch: Patch, forward: Callable[..., Any]) -> None:
    """Replace the module's `forward`, and refuse to do so out of order."""
    outermost: Patch = vars(module).get("sapwood_patch", patch)
    if outermost > patch:
        raise RuntimeError(f"{patch.name} cannot wrap {outermost.name} on a {type(module).__name__}.")
    vars(module).update(forward=forward, sapwood_patch=patch)
