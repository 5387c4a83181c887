"""Training a network whose weights lie in one flat tensor, so that an update is a handful of operations."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def flattened(module: nn.Module, members: int) -> Tensor:
    """Makes every parameter a view of the tensor that it returns, [members, weights]."""
    parameters = list(module.parameters())
    flat = torch.cat([it.detach().flatten(1) for it in parameters], 1)
    for it, own in zip(parameters, flat.split([it[0].numel() for it in parameters], 1), strict=True):
        it.data = own.view_as(it)
    return flat.view(members, -1)


class Adam(nn.Module):
    """With a learning rate and a clipped gradient for each member. The network must not be moved after."""

    mean: Tensor
    square: Tensor
    steps: Tensor

    def __init__(self, network: nn.Module, members: int) -> None:
        super().__init__()
        self.flat = flattened(network, members)
        self._trained = list(network.parameters())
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
        self.mean.lerp_(gradient, 1 - _BETAS[0])
        self.square.lerp_(gradient.mul_(gradient), 1 - _BETAS[1])
        spread = torch.sqrt(self.square, out=gradient).add_(_EPSILON * early_root)
        self.flat.addcmul_(torch.div(self.mean, spread, out=spread), lr, value=-early_root / early_mean)
        return norm[:, 0]  # type: ignore[no-any-return]


class Target(nn.Module, Generic[M]):
    """A copy of a network that trails it."""

    def __init__(self, network: M, optimizer: Adam) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self._ahead = optimizer.flat
        self._flat = flattened(self.network, len(optimizer.flat))

    def follow(self, tau: Tensor) -> None:
        """tau: [members, 1]."""
        self._flat.lerp_(self._ahead, tau)
