"""LoRA on a frozen model, with another adapter for each stretch of a batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sapwood.contracts.errors import InputError, suggest
from sapwood.contracts.seeds import derive_seed
from sapwood.engine.matmul import FrozenLinear
from sapwood.manifest.schema import Lora


@dataclass(frozen=True, eq=False)
class Adapter:
    rank: int
    alpha: float
    layers: Mapping[str, tuple[Tensor, Tensor]]
    """For each adapted layer, A [rank, in] and B [out, rank]."""
    head: str | None = None
    """Which of those layers is the output head, if one is."""

    def tensors(self) -> dict[str, Tensor]:
        """By their names in PEFT's files."""
        return {
            f"base_model.model.{name}.lora_{letter}.weight": tensor
            for name, pair in self.layers.items()
            for letter, tensor in zip("AB", pair, strict=True)
        }

    def snapshot(self, dtype: torch.dtype) -> "Adapter":
        """The head computes in float32, whatever the rest does."""
        layers = {}
        for name, pair in self.layers.items():
            a, b = (it.detach().to(it.dtype if name == self.head else dtype, copy=True) for it in pair)
            layers[name] = a, b
        return replace(self, layers=layers)


Route = tuple[slice, Adapter]
"""Rows of a flat batch, and the adapter that they go through."""
ALL_ROWS = slice(None)


class AdaptedLayers:
    """Takes over the forward method of a model's linear layers. Their names and weights stay as they are."""

    def __init__(self, model: PreTrainedModel, pack: bool) -> None:
        self._routes: Sequence[Route] = ()
        self._layers: dict[str, FrozenLinear] = {}
        self.transposed = False
        head = model.get_output_embeddings()
        self.head = next(name for name, module in model.named_modules() if module is head)
        self._weights: dict[str, Tensor] = {}
        for name, module in model.named_modules():
            if type(module) in (nn.Linear, Conv1D):
                self.transposed |= isinstance(module, Conv1D)
                self._weights[name] = module.weight.T if isinstance(module, Conv1D) else module.weight
                if module is not head:
                    self._layers[name] = FrozenLinear(self._weights[name], module.bias, pack)
                    module.forward = lambda inputs, name=name: self._forward(name, inputs)

    @property
    def names(self) -> list[str]:
        """Of the layers that can be adapted."""
        return [*self._weights]

    def new_adapter(self, settings: Lora, seed: int) -> Adapter:
        """Trainable float32 weights that change nothing yet."""
        layers = {}
        for name in self._targeted(settings.targets):
            weight = self._weights[name]
            outputs, inputs = weight.shape
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            a = (2 * torch.rand(settings.rank, inputs, generator=generator) - 1) / math.sqrt(inputs)
            b = torch.zeros(outputs, settings.rank)
            layers[name] = (a.to(weight.device).requires_grad_(), b.to(weight.device).requires_grad_())
        return Adapter(settings.rank, settings.alpha, layers, self.head if self.head in layers else None)

    @contextmanager
    def routed(self, routes: Sequence[Route]) -> Iterator[None]:
        self._routes = routes
        try:
            yield
        finally:
            self._routes = ()

    def _targeted(self, targets: Sequence[str] | None) -> list[str]:
        def matching(target: str) -> set[str]:
            if found := {name for name in self._weights if f".{name}".endswith(f".{target}")}:
                return found
            hint = suggest(target, sorted({name.rpartition(".")[2] for name in self._weights}))
            raise InputError(f'the model has no linear layer "{target}". {hint}', "model.lora.targets")

        chosen = set().union(*map(matching, targets)) if targets else self._layers
        return [name for name in self._weights if name in chosen]

    def _forward(self, name: str, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = self._layers[name](rows)
        for span, adapter in self._routes:
            if pair := adapter.layers.get(name):
                a, b = pair if pair[0].dtype == rows.dtype else (it.to(rows.dtype) for it in pair)
                source, target = (rows, outputs) if span is ALL_ROWS else (rows[span], outputs[span])
                target.addmm_(source @ a.T, b.T, alpha=adapter.alpha / adapter.rank)
        return outputs.view(*inputs.shape[:-1], -1)
