"""The layers between a network's features and its head."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from sapwood.classic.networks.layers import ACTIVATIONS, LayerNorm, Linear


class Mlp(nn.Module):
    def __init__(self, members: int, inputs: int, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Linear(members, *sizes) for sizes in pairwise([inputs, *widths]))
        self.width = [inputs, *widths][-1]
        self._activate = ACTIVATIONS[activation]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self._activate(layer.forward(x))
        return x


class Simba(nn.Module):
    """Lee et al. 2024: a linear path from input to output, beside normalised blocks four times as wide."""

    def __init__(self, members: int, inputs: int, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        self.width = width = widths[0]
        self.first = Linear(members, inputs, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                LayerNorm(members, width),
                Mlp(members, width, [4 * width], activation),
                Linear(members, 4 * width, width),
            )
            for _ in widths
        )
        self.last = LayerNorm(members, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        features: Tensor = self.last(x)
        return features
