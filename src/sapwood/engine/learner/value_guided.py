"""ILQL's learner: the policy and its value heads train together, and are published together."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sapwood.config.algorithms import ValueHeadSettings
from sapwood.core.learning import AdamStep
from sapwood.engine.learner.learner import BuiltinLearner
from sapwood.engine.learner.pass_plan import PackedBatch
from sapwood.engine.learner.token_outputs import TokenOutputs
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.value_heads import VALUE_HEADS_FILE, ValueHeads


class ValueGuidedLearner(BuiltinLearner):
    """A learner that also trains ILQL's value heads, and publishes them to guide sampling."""

    def __init__(
        self,
        backbone: Backbone,
        adapter: LoraAdapter | None,
        micro_batch_tokens: int,
        name: str,
        *,
        settings: ValueHeadSettings,
        seed: int,
        origin: Path,
    ) -> None:
        """`origin` is the folder of the initial weights. Training continues from any heads that are there."""
        super().__init__(backbone, adapter, micro_batch_tokens, name)
        self.heads, self._settings = ValueHeads(backbone.head, seed), settings
        self.parameters |= self.heads.trained
        self._optimizer.head_names |= self.heads.trained.keys()
        if (origin / VALUE_HEADS_FILE).exists():
            self.heads.load(origin)

    def _load(self, folder: Path) -> None:
        super()._load(folder)
        self.heads.load(folder)

    def _token_outputs(self, hidden: Tensor, packed: PackedBatch, outputs: TokenOutputs) -> Tensor:
        policy_outputs = super()._token_outputs(hidden, packed, outputs)
        return torch.cat(
            [policy_outputs, self.heads.forward(hidden, packed.logits_indices, packed.targets)], 1
        )

    def _step(self, adam: AdamStep, version: int) -> float:
        norm = super()._step(adam, version)
        if math.isfinite(norm):
            self.heads.polyak_update(self._settings.polyak)
        return norm

    def _publish(self, version: int) -> None:
        super()._publish(version)
        if beta := self._settings.beta:
            published = self.backbone.published
            published[self.name] = replace(published[self.name], guidance=self.heads.guidance(beta))

    def _save(self, folder: Path) -> None:
        super()._save(folder)
        if not self._ranks.rank:
            self.heads.save(folder)
