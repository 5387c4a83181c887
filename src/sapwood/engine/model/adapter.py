"""A LoRA adapter's weights (Hu et al., 2021, https://arxiv.org/abs/2106.09685)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class LoraAdapter:
    """The low-rank matrices of one LoRA adapter, held apart from the model so that many can share it."""

    rank: int
    alpha: float
    layers: Mapping[str, tuple[Tensor, Tensor]]
    """For each adapted layer, A [rank, in] and B [out, rank]. Experts have one more axis in front."""
    head: str | None = None
    """Which of those layers is the output head, if one is."""

    @property
    def scale(self) -> float:
        """The factor on the low-rank update, alpha / rank."""
        return self.alpha / self.rank

    @property
    def expert_layers(self) -> list[str]:
        """The names of the adapted tensors that belong to a mixture of experts."""
        return [name for name, (a, _) in self.layers.items() if a.ndim == 3]

    def tensors(self) -> dict[str, Tensor]:
        """Return the A and B matrices by their names in PEFT's files."""
        # PEFT wraps the experts' module once for each of its tensors, with the first innermost.
        owners = [name.rpartition(".")[0] for name in self.expert_layers]
        wrapped = {
            name: owner + ".base_layer" * owners[index + 1 :].count(owner)
            for index, (name, owner) in enumerate(zip(self.expert_layers, owners, strict=True))
        }
        return {
            f"base_model.model.{wrapped.get(name, name)}.lora_{letter}.weight": tensor
            for name, pair in self.layers.items()
            for letter, tensor in zip("AB", pair, strict=True)
        }

    def equals(self, other: "LoraAdapter") -> bool:
        """Return whether the other adapter has exactly the same weights."""
        if (self.alpha, self.layers.keys()) != (other.alpha, other.layers.keys()):
            return False
        pairs = (zip(pair, other.layers[name], strict=True) for name, pair in self.layers.items())
        return all(torch.equal(*both) for pair in pairs for both in pair)

    def snapshot(self, dtype: torch.dtype | None = None) -> "LoraAdapter":
        """Copy the weights, detached and in any `dtype`. The head's stay float32, in which it computes."""
        layers = {}
        for name, pair in self.layers.items():
            a, b = (x.detach().to(dtype=None if name == self.head else dtype, copy=True) for x in pair)
            layers[name] = a, b
        return replace(self, layers=layers)


AdapterSpan = tuple[slice, LoraAdapter]
"""Rows of a flat batch, and the adapter that they go through."""
ALL_ROWS = slice(None)


def spans_for_all_rows(adapter: LoraAdapter | None) -> list[AdapterSpan]:
    """Return the spans of a batch whose rows all use one adapter, or none."""
    return [(ALL_ROWS, adapter)] if adapter else []
