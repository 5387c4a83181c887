"""Training a network whose weights lie in one flat tensor, so that an update is a handful of operations."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def weights_of(module: nn.Module) -> list[nn.Parameter]:
    """Without those of blocks that no member has grown yet."""
    return [it for it in module.parameters() if it.numel()]


def flattened(module: nn.Module, members: int) -> Tensor:
    """Makes every parameter a view of the tensor that it returns, [members, weights]."""
    parameters = weights_of(module)
    flat = torch.cat([it.detach().flatten(1) for it in parameters], 1)
    for it, own in zip(parameters, flat.split([it[0].numel() for it in parameters], 1), strict=True):
        it.data = own.view_as(it)
    return flat.view(members, -1)


class Adam(nn.Module):
    """With a learning rate and a clipped gradient for each member."""

    mean: Tensor
    square: Tensor
    steps: Tensor

    def __init__(self, network: nn.Module, members: int) -> None:
        super().__init__()
        self.networks, self.targets = [network], list["Target[Any]"]()
        """The trained one and those that trail it, in lists so as not to be taken for its own modules."""
        self.awake: Tensor | None = None
        """[members, 1], where only some take the next step."""
        self.flat, self._trained = flattened(network, members), weights_of(network)
        self.register_buffer("mean", torch.zeros_like(self.flat))
        self.register_buffer("square", torch.zeros_like(self.flat))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64, device="cpu"))
        self._count = self.steps.numpy()

    def step(self, losses: Tensor, lr: Tensor, max_norm: Tensor | None) -> Tensor:
        """losses: [members]. lr, max_norm: [members, 1]. Returns the gradients' norms before clipping."""
        parts = torch.autograd.grad(losses, self._trained, torch.ones_like(losses), materialize_grads=True)
        gradient = torch.cat([it.flatten(1) for it in parts], 1).view_as(self.flat)
        return self.apply_gradient(gradient, lr, max_norm)

    def apply_gradient(self, gradient: Tensor, lr: Tensor, max_norm: Tensor | None) -> Tensor:
        """gradient: [members, weights], which is written over."""
        norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        if max_norm is not None:
            gradient.mul_((max_norm / (norm + 1e-6)).clamp_(max=1))
        self._count[()] += 1
        steps = int(self._count[()])
        early_mean, early_root = 1 - _BETAS[0] ** steps, (1 - _BETAS[1] ** steps) ** 0.5
        if (awake := self.awake) is None:
            self.mean.lerp_(gradient, 1 - _BETAS[0])
            self.square.lerp_(gradient.mul_(gradient), 1 - _BETAS[1])
        else:
            self.mean.lerp_(gradient, awake * (1 - _BETAS[0]))
            self.square.lerp_(gradient.mul_(gradient), awake * (1 - _BETAS[1]))
            lr = lr * awake
        spread = torch.sqrt(self.square, out=gradient).add_(_EPSILON * early_root)
        self.flat.addcmul_(torch.div(self.mean, spread, out=spread), lr, value=-early_root / early_mean)
        return norm[:, 0]  # type: ignore[no-any-return]

    def shadows(self) -> dict[nn.Parameter, list[Tensor]]:
        """For each weight: its two moments, and then itself and its targets' copies. All are views."""
        rows, sizes = len(self._trained[0]), [it[0].numel() for it in self._trained]
        parts = zip(
            self._trained,
            *(it.view(rows, -1).split(sizes, 1) for it in (self.mean, self.square)),
            strict=True,
        )
        moments = {it: [mean.view_as(it), square.view_as(it)] for it, mean, square in parts}
        copies = zip(*(it.parameters() for it in self.networks), strict=True)
        return {it[0]: [*moments.get(it[0], [it[0].data] * 2), *(each.data for each in it)] for it in copies}

    def lay_out(self, shadows: Mapping[nn.Parameter, Sequence[Tensor]]) -> None:
        """Takes those over, in other shapes."""
        members = len(self.flat)
        for copies in zip(*(it.parameters() for it in self.networks), strict=True):
            for it, data in zip(copies, shadows[copies[0]][2:], strict=True):
                it.data = data
        self.flat, self._trained = flattened(self.networks[0], members), weights_of(self.networks[0])
        self.mean, self.square = (
            torch.cat([shadows[it][moment].flatten(1) for it in self._trained], 1).view(members, -1)
            for moment in (0, 1)
        )
        for target in self.targets:
            target.flat = flattened(target.network, members)


class Target(nn.Module, Generic[M]):
    """A copy of a network that trails it."""

    def __init__(self, network: M, optimizer: Adam) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.flat, self._ahead = flattened(self.network, len(optimizer.flat)), (optimizer,)
        optimizer.networks.append(self.network)
        optimizer.targets.append(self)

    def follow(self, tau: Tensor) -> None:
        """tau: [members, 1]."""
        [optimizer] = self._ahead
        self.flat.lerp_(optimizer.flat, tau if optimizer.awake is None else tau * optimizer.awake)
