"""AdamW with clipping, whose state is saved as safetensors."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from sapwood.contracts.learning import AdamStep

FILE = "optimizer.safetensors"


class Optimizer:
    def __init__(self, parameters: Mapping[str, Tensor], heads: Mapping[str, Tensor] | None = None) -> None:
        """`heads` have a learning rate of their own."""
        self._parameters = {**parameters, **(heads or {})}
        groups = [{"params": list(group.values())} for group in (parameters, heads) if group]
        self._adam = torch.optim.AdamW(groups, fused=True)

    def step(self, settings: AdamStep) -> float:
        """Returns the gradient's norm before clipping."""
        parameters = list(self._parameters.values())
        norm = float(torch.nn.utils.get_total_norm([it.grad for it in parameters if it.grad is not None]))
        if math.isfinite(norm):
            if settings.max_grad_norm and norm > settings.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, settings.max_grad_norm, torch.tensor(norm))
            for group, lr in zip(self._adam.param_groups, (settings.lr, settings.head_lr), strict=False):
                group.update(
                    lr=lr, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay
                )
            self._adam.step()
        self._adam.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        tensors = {
            f"{name}/{kind}": value.cpu().contiguous()
            for name, parameter in self._parameters.items()
            for kind, value in self._adam.state.get(parameter, {}).items()
        }
        save_file(tensors, folder / FILE)

    def load(self, folder: Path) -> None:
        self._adam.state.clear()
        for key, value in load_file(folder / FILE).items():
            name, _, kind = key.rpartition("/")
            parameter = self._parameters[name]
            self._adam.state[parameter][kind] = value.to(parameter.device, copy=True)
