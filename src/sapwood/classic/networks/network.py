"""An encoder, a trunk and a head, as the observation space and the manifest choose them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sapwood.classic.envs.observations import Observations
from sapwood.classic.networks.encoders import Inputs, encoder_for
from sapwood.classic.networks.layers import Linear, Lstm
from sapwood.classic.networks.trunks import Mlp, Simba
from sapwood.manifest import classic


class Network(nn.Module):
    def __init__(
        self,
        members: int,
        observations: Observations,
        settings: classic.Network,
        outputs: int,
        *,
        extra: int = 0,
        head: Callable[[int, int, int], nn.Module] = Linear,
    ) -> None:
        """`extra` is the width of what joins the features, as an action does. `head` takes Linear's sizes."""
        super().__init__()
        self.encoder = encoder_for(members, observations, settings)
        kind = Simba if settings.name == "simba" else Mlp
        self.trunk = kind(members, self.encoder.width + extra, settings.hidden or [], settings.activation)
        self.lstm = Lstm(members, self.trunk.width) if settings.name == "lstm" else None
        self.memory_size = 2 * self.trunk.width if self.lstm else 0
        self.head = head(members, self.trunk.width, outputs)

    def forward(self, seen: Inputs, extra: Tensor | None = None) -> Tensor:
        """extra: [members, batch, extra]. Returns [members, batch, outputs]. Only without an LSTM."""
        outputs: Tensor = self.head(self.features(seen, extra))
        return outputs

    def features(self, seen: Inputs, extra: Tensor | None = None) -> Tensor:
        """What the head is given."""
        encoded = self.encoder(seen)
        features: Tensor = self.trunk(encoded if extra is None else torch.cat([encoded, extra], -1))
        return features

    def unroll(
        self, seen: Inputs, memory: Tensor, acting: Tensor | None = None, ended: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs for one step or several, and the memory after them. Shapes are those of `Lstm`."""
        if self.lstm is None:
            return self(seen), memory
        features = self.features(seen)
        remembered, memory = self.lstm(features, memory, acting, ended)
        return self.head(features + remembered), memory


class Critics(nn.Module):
    """Several networks for each member that value an action, computed together as more members."""

    def __init__(
        self, members: int, observations: Observations, settings: classic.Network, actions: int, copies: int
    ) -> None:
        super().__init__()
        self.network = Network(members * copies, observations, settings, 1, extra=actions)
        self._copies = copies

    def forward(self, seen: Inputs, actions: Tensor) -> Tensor:
        """actions: [members, batch, width]. Returns [members, copies, batch]."""
        values: Tensor = self.network(repeated(seen, self._copies), copied(actions, self._copies))
        return values.view(len(actions), self._copies, -1)


def copied(x: Tensor, copies: int) -> Tensor:
    """From [members, ...] to [members * copies, ...]."""
    return x[:, None].expand(-1, copies, *x.shape[1:]).flatten(0, 1)


def repeated(seen: Inputs, copies: int) -> Inputs:
    return {key: copied(it, copies) for key, it in seen.items() if key != "mask"}
