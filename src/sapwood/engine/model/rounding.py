"""How far two right computations of a model may differ in half precision.

Rounding errors grow from layer to layer, and send tokens to other experts. How much depends on the weights.
So a start-up check measures it, by running the plain path again on embeddings that are off by their last bit.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# Unrelated outputs differ by about 1.4.
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.1, 0.8


@contextmanager
def perturbed_embeddings(decoder: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Change the decoder's embeddings by about one rounding to `dtype`."""

    def perturb(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
        signs = torch.arange(embeddings.shape[-1], device=embeddings.device) % 2 * 2 - 1
        return embeddings + embeddings * signs * torch.finfo(dtype).eps

    with ExitStack() as hooks:
        for module in decoder.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(perturb))
        yield


def rounding_tolerance(perturbed_error: float) -> float:
    """Return the relative error that a check allows, given the one that `perturbed_embeddings` caused."""
    return min(max(_MIN_TOLERANCE, 2 * perturbed_error), _MAX_TOLERANCE)
