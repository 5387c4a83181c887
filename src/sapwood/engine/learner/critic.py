"""PPO's critic: an adapter of its own and a value head, on the policy's base model."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from sapwood.engine.learner.learner import BuiltinLearner
from sapwood.engine.learner.pass_plan import PackedBatch
from sapwood.engine.learner.token_outputs import TokenOutputs
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.transfers import to_device

VALUE_HEAD_FILE = "value_head.safetensors"


class CriticLearner(BuiltinLearner):
    """A learner that computes, in place of a token's log-prob, the value of the state before that token."""

    def __init__(
        self, backbone: Backbone, adapter: LoraAdapter | None, micro_batch_tokens: int, name: str
    ) -> None:
        super().__init__(backbone, adapter, micro_batch_tokens, name)
        sizes = {"value_head.weight": backbone.head.weight.shape[1], "value_head.bias": 1}
        device = backbone.device
        self._head = {key: torch.zeros(n, device=device, requires_grad=True) for key, n in sizes.items()}
        self.parameters |= self._head

    @torch.no_grad()
    def load_weights(self, folder: Path) -> None:
        """Load the adapter and the value head, on this rank."""
        super().load_weights(folder)
        for key, saved in load_file(folder / VALUE_HEAD_FILE).items():
            self._head[key].copy_(saved)

    def _token_outputs(self, hidden: Tensor, packed: PackedBatch, outputs: TokenOutputs) -> Tensor:
        weight, bias = self._head.values()
        rows = to_device(packed.logits_indices, weight.device)
        return hidden[rows].float() @ weight[:, None] + bias

    def _save(self, folder: Path) -> None:
        super()._save(folder)
        if not self._ranks.rank:
            tensors = {key: tensor.detach().cpu() for key, tensor in self._head.items()}
            save_file(tensors, folder / VALUE_HEAD_FILE)
