"""The one copy of the model that samplers and learners share, and the one thread that computes with it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from sapwood.contracts.errors import InputError
from sapwood.engine.attention import TreePass
from sapwood.engine.head import Head
from sapwood.engine.layout import Chain, Layout
from sapwood.engine.loading import ModelFiles, free_memory
from sapwood.engine.lora import ALL_ROWS, AdaptedLayers, Adapter, Route
from sapwood.engine.tree_fit import Misfit, check_head, switch_to_tree
from sapwood.engine.value_heads import Guide
from sapwood.engine.weights import load_weights

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)
# One thread for the process. Jobs need no locks, and a second thread would bring a second team of
# OpenMP threads to spin against the first.
_COMPUTE = ThreadPoolExecutor(max_workers=1, thread_name_prefix="sapwood-compute")


async def compute(job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs a job on the compute thread, after those before it, and leaves the event loop free."""
    return await asyncio.wrap_future(_COMPUTE.submit(job, *args, **kwargs))


@dataclass(frozen=True, eq=False)
class Published:
    """Weights to sample from. Without an adapter, they are the model's own."""

    version: int
    adapter: Adapter | None = None
    guide: Guide | None = None


class Backbone:
    def __init__(self, files: ModelFiles) -> None:
        self.files, self.device = files, files.device
        self.model = load_weights(files)
        self.vocabulary: int = self.model.get_input_embeddings().weight.size(0)  # type: ignore[operator]
        self.published: dict[str | None, Published] = {}
        size = sum(parameter.nbytes for parameter in self.model.parameters())
        pack = free_memory(self.device) > 4 * size
        self.head = Head(self.model, pack)
        self.layers = None
        if files.settings.lora:
            self.layers = AdaptedLayers(self.model, pack)
            self.published[None] = Published(0)
        expected = check_head(self.model, self.head)
        self.cache_bytes_per_token = 0
        self.is_tree, reason = False, "model.attention asks for it"
        if files.settings.attention != "plain":
            try:
                self.cache_bytes_per_token = switch_to_tree(self.model, self.head, files.context, expected)
                self.is_tree = True
            except Misfit as misfit:
                reason = str(misfit)
                if files.settings.attention == "tree":
                    raise InputError(f"the tree path does not fit: {reason}.", "model.attention") from None
        path = "the tree path" if self.is_tree else f"the plain path, one sequence at a time ({reason})"
        dtype = str(self.model.dtype).removeprefix("torch.")
        log.info("Loaded %s on %s in %s. It takes %s.", files.settings.name, self.device, dtype, path)

    def hidden(self, tokens: Sequence[int], chains: Sequence[Chain], adapter: Adapter | None) -> Tensor:
        """The last hidden states [T, H] of a tree, with no cache. On the plain path it has one chain."""
        if self.is_tree:
            return self.tree_hidden(tokens, TreePass(Layout(chains, self.device)), whole(adapter))
        hidden: Tensor = self.plain_output(tokens, adapter, use_cache=False).last_hidden_state
        return hidden[0]

    def tree_hidden(self, tokens: Sequence[int], tree_pass: TreePass, routes: Sequence[Route]) -> Tensor:
        """The last hidden states [T, H] of a flat batch."""
        positions = tree_pass.layout.positions[None]
        output = self._forward(tokens, routes, position_ids=positions, tree_pass=tree_pass, use_cache=False)
        return output.last_hidden_state[0]  # type: ignore[no-any-return]

    def plain_output(self, tokens: Sequence[int], adapter: Adapter | None, **options: Any) -> Any:
        """transformers' own output for one sequence."""
        return self._forward(tokens, whole(adapter), **options)

    def _forward(self, tokens: Sequence[int], routes: Sequence[Route], **options: Any) -> Any:
        ids = torch.tensor([tokens], device=self.device)
        if self.layers is None:
            return self.model.base_model(input_ids=ids, **options)
        with self.layers.routed(routes):
            return self.model.base_model(input_ids=ids, **options)


def whole(adapter: Adapter | None) -> list[Route]:
    """The routes of a batch that has one adapter, or none."""
    return [(ALL_ROWS, adapter)] if adapter else []
