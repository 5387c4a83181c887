"""Routing replay and the load-balancing loss for mixtures of experts, whatever the router's formula.

Every family scores its experts in its own way, and then calls topk. That call is all that is replaced. On
replay, see Ma et al., 2025, https://arxiv.org/abs/2510.11370.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sapwood.engine.model.experts import is_fused_experts
from sapwood.engine.model.forward_context import ExpertRouting, ForwardContext, get_forward_context
from sapwood.engine.model.patching import Patch, patch_forward

_TOPK = (torch.topk, Tensor.topk)


class ExpertRouters:
    """A model's routers, patched so that their choices can be recorded and replayed."""

    def __init__(self, decoder: nn.Module) -> None:
        """Patch the forward method of each block that has experts."""
        self._experts: list[Any] = []
        self.shape = (0, 0)
        """Its layers, and the experts of a token in each, once `can_replay` has run."""
        for block in decoder.modules():
            for experts in filter(is_fused_experts, block.children()):
                num_experts = len(experts.get_parameter("down_proj"))
                forward = partial(_routed_forward, block.forward, len(self._experts), num_experts)
                patch_forward(block, Patch.ROUTING_REPLAY, forward)
                self._experts.append(experts)

    @property
    def has_experts(self) -> bool:
        """Whether the model is a mixture of experts."""
        return bool(self._experts)

    def can_replay(self, run: Callable[[ForwardContext], object]) -> bool:
        """Return whether the experts received exactly the recorded choices, in a pass that `run` makes."""
        received, routing = list[Tensor](), ExpertRouting()
        with ExitStack() as hooks:
            for expert in self._experts:
                hook = expert.register_forward_pre_hook(lambda _, args: received.extend(args[1:2]))
                hooks.enter_context(hook)
            if self._experts:
                run(ForwardContext(routing=routing))
        recorded = [*routing.chosen.values()]
        shapes = {choice.shape for choice in recorded}
        if not 0 < len(received) == len(recorded) == len(self._experts) or len(shapes) > 1:
            return False
        self.shape = len(recorded), recorded[0].shape[1]
        return all(map(torch.equal, received, recorded))


def stack_routing(routing: ExpertRouting) -> Tensor:
    """Return a pass's chosen experts as [T, layers, k]."""
    return torch.stack([*routing.chosen.values()], 1).short()


def routing_to_bytes(chosen: Tensor) -> tuple[bytes, ...]:
    """Encode chosen experts [T, layers, k] as one byte string for each token."""
    return tuple(row.tobytes() for row in chosen.cpu().numpy())


def _routed_forward(forward: Callable[..., Any], layer: int, count: int, *args: Any, **kwargs: Any) -> Any:
    if (routing := get_forward_context().routing) is None:
        return forward(*args, **kwargs)
    with _TopkInterceptor(routing, layer, count):
        return forward(*args, **kwargs)


class _TopkInterceptor(TorchFunctionMode):
    """Intercepts a router's topk, to record its choice or to replace it."""

    def __init__(self, routing: ExpertRouting, layer: int, count: int) -> None:
        self._routing, self._layer, self._num_experts = routing, layer, count
        self._logits: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is nn.functional.linear and result.shape[-1] == self._num_experts:
            self._logits = result.view(-1, self._num_experts)
        elif function in _TOPK and self._logits is not None and args[0].shape == self._logits.shape:
            chosen = self._chosen(result.indices, self._logits)
            return type(result)((args[0].gather(1, chosen), chosen))
        return result

    def _chosen(self, router_choice: Tensor, logits: Tensor) -> Tensor:
        """Return the experts [T, k] to use, given the router's own choice [T, k] and its logits [T, experts].

        A layer that is computed again leaves the first records.
        """
        routing, chosen = self._routing, router_choice
        if routing.replayed is not None:
            replayed = routing.replayed[:, self._layer]
            chosen = torch.where(replayed < 0, router_choice, replayed)
        routing.chosen.setdefault(self._layer, chosen)
        if routing.sequence_weights is not None:
            with torch.autocast(logits.device.type, enabled=False):
                probs = logits.float().softmax(-1)
                load = torch.zeros_like(probs).scatter_(1, chosen, 1.0)
                if boundary := get_forward_context().boundary:
                    both = torch.stack([probs, load], 1)
                    probs, load = boundary.link(("balance", self._layer), both).extend(both).unbind(1)
                products = (routing.sequence_weights @ probs) * (routing.sequence_weights @ load)
            routing.balance_losses.setdefault(self._layer, products.sum(-1) * self._num_experts)
        return chosen
