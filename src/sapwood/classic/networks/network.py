"""An encoder, a trunk and a head, as the observation space and the manifest choose them."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.classic.envs.observations import Observations
from sapwood.classic.envs.spaces import Array
from sapwood.classic.networks.encoders import Inputs, encoder_for
from sapwood.classic.networks.layers import Joint, Linear, Lstm
from sapwood.classic.networks.trunks import Mlp, Simba
from sapwood.manifest import classic

_IN_NUMPY: dict[str, Callable[[Array], Array]] = {"relu": lambda x: np.maximum(x, 0), "tanh": np.tanh}
# Beyond this many multiplications in a layer, torch's overhead is small, and numpy would start threads.
_MOST_IN_NUMPY = 2**18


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
        self.encoder = encoder_for(members, observations, settings, joined=bool(extra))
        kind = Simba if settings.name == "simba" else Mlp
        self.trunk = kind(members, self.encoder.width + extra, settings.hidden or [], settings.activation)
        self.lstm = Lstm(members, self.trunk.width) if settings.name == "lstm" else None
        self.memory_size = 2 * self.trunk.width if self.lstm else 0
        self.head = head(members, self.trunk.width, outputs)
        self.has_fixed_width = self.lstm is not None
        self._sees_only_a_vector = not (observations.images or settings.encoder)

    def joints(self) -> dict[str, Joint]:
        readers = getattr(self.head, "first", self.head).modules()
        return self.trunk.joints(
            [] if self.has_fixed_width else [(it.weight, 1) for it in readers if isinstance(it, Linear)]
        )

    def refresh(self) -> None:
        """After its shape or its activation has changed."""
        for name in ("_arrays", "_most_lanes"):
            vars(self).pop(name, None)

    @cached_property
    def _arrays(self) -> list[tuple[Array, Array]]:
        """The weights themselves, if they are plain layers on the CPU. Not before an optimizer has them."""
        trunk, head, names = self.trunk, self.head, self.trunk.activation.names
        if not (isinstance(trunk, Mlp) and isinstance(head, Linear) and head.weight.is_cpu):
            return []
        if trunk.grown or len(names) > 1 or names[0] not in _IN_NUMPY or not self._sees_only_a_vector:
            return []
        layers = [it for it in (*trunk.layers, head) if isinstance(it, Linear)]
        self._activate = _IN_NUMPY[names[0]]
        return [(it.weight.detach().numpy(), it.bias.detach().numpy()) for it in layers]

    @cached_property
    def _most_lanes(self) -> int:
        return min((_MOST_IN_NUMPY // max(weight[0].size, 1) for weight, _ in self._arrays), default=0)

    def is_quicker_in_numpy(self, lanes: int) -> bool:
        return lanes <= self._most_lanes

    def in_numpy(self, x: Array) -> Array:
        """`forward`, for vectors of [members, lanes, features]."""
        *hidden, (last, bias) = self._arrays
        for weight, shift in hidden:
            x = self._activate(x @ weight + shift)
        outputs: Array = x @ last + bias
        return outputs

    def forward(self, seen: Inputs, extra: Tensor | None = None) -> Tensor:
        """extra: [members, batch, extra]. Returns [members, batch, outputs]. Only without an LSTM."""
        outputs: Tensor = self.head.forward(self.features(seen, extra))
        return outputs

    def features(self, seen: Inputs, extra: Tensor | None = None) -> Tensor:
        """What the head is given."""
        encoded = self.encoder.forward(seen)
        return self.trunk.forward(encoded if extra is None else torch.cat([encoded, extra], -1))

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
        values = self.network.forward(repeated(seen, self._copies), copied(actions, self._copies))
        return values.view(len(actions), self._copies, -1)


def copied(x: Tensor, copies: int) -> Tensor:
    """From [members, ...] to [members * copies, ...]."""
    return x.expand(copies, *x.shape[1:]) if len(x) == 1 else x.repeat_interleave(copies, 0)


def repeated(seen: Inputs, copies: int) -> Inputs:
    return {key: copied(it, copies) for key, it in seen.items() if key != "mask"}
