"""What the learner computes at each sampled token, and how that becomes a loss function's input."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sapwood.core.episodes import Trace
from sapwood.core.learning import Example, LossInput, ValueHeadOutputs
from sapwood.engine.attention.layout import IntArray
from sapwood.engine.learner.packing import Branch
from sapwood.engine.learner.pass_plan import PackedBatch
from sapwood.engine.model.grammar_masks import GrammarMasks
from sapwood.engine.model.lm_head import LMHead
from sapwood.engine.transfers import to_device


@dataclass(frozen=True)
class TokenOutputs:
    """The columns to compute for each token: its log-prob, the sampler's top tokens' log-probs, the entropy.

    A learner with value heads puts their columns after these.
    """

    traces: Mapping[int, Trace]
    masks: GrammarMasks
    temperature: float
    num_top_logprobs: int = 0
    entropy: bool = False

    def compute(self, head: LMHead, hidden: Tensor, packed: PackedBatch) -> Tensor:
        """Compute [N, columns] from the hidden states [T, H] of a packed batch."""
        masks = [self.masks.mask_ids[each.trace_index][each.sampled_indices] for each in packed.branches]
        ids = np.vstack([*map(self.target_ids, packed.branches)])
        rows, mask_ids = packed.logits_indices, np.concatenate(masks)
        logprobs = head.logprobs(hidden, rows, ids, self.temperature, self.masks, mask_ids)
        if not self.entropy:
            return logprobs
        entropies = head.entropies(hidden, rows, self.temperature, self.masks, mask_ids)
        return torch.column_stack([logprobs, entropies])

    def target_ids(self, branch: Branch) -> IntArray:
        """Return [n, 1 + top]: each of the branch's tokens, and the sampler's likeliest tokens there."""
        if not self.num_top_logprobs:
            return branch.targets[:, None]
        tops = (self._padded(self.traces[branch.trace_index].tops[index]) for index in branch.sampled_indices)
        return np.column_stack([branch.targets, [[id for id, _ in top] for top in tops]])

    def to_loss_input(
        self, batch: Sequence[Branch], examples: Sequence[Example] | Mapping[int, Example], outputs: Tensor
    ) -> tuple[LossInput, Tensor]:
        """Turn outputs [N, columns] in the branches' order into a loss's input, and the tokens' weights."""

        def like_outputs(values: ArrayLike) -> Tensor:
            return to_device(np.array(values, np.float32), outputs.device).to(outputs.dtype)

        sizes = [len(branch.sampled_indices) for branch in batch]
        trace_indices = np.repeat([branch.trace_index for branch in batch], sizes)
        order = np.lexsort((np.concatenate([branch.sampled_indices for branch in batch]), trace_indices))
        distinct, episodes = np.unique(trace_indices[order], return_inverse=True)
        present = [examples[trace_index] for trace_index in distinct.tolist()]
        outputs = outputs.index_select(0, to_device(order, outputs.device))
        num_policy_columns = 1 + self.num_top_logprobs + (1 if self.entropy else 0)
        outputs, heads = outputs.tensor_split([num_policy_columns], dim=1)
        top_logprobs = sampler_top_logprobs = value_heads = None
        if self.num_top_logprobs:
            tops = [self._padded(top) for example in present for top in example.trace.tops]
            top_logprobs = outputs[:, 1 : 1 + self.num_top_logprobs]
            sampler_top_logprobs = like_outputs([[logprob for _, logprob in top] for top in tops])
        if heads.numel():  # V, the lesser target Q, the twin Qs, and their two log-probs for the CQL penalty
            value_heads = ValueHeadOutputs(heads[:, 0], heads[:, 1], heads[:, 2:4], heads[:, 4:])

        def column(values: Iterable[float | Sequence[float]]) -> Tensor:
            """Spread each example's value, or values, over its sampled tokens."""
            pairs = zip(values, present, strict=True)
            spread = [np.broadcast_to(value, len(example.trace.sampled)) for value, example in pairs]
            return like_outputs(np.concatenate(spread))

        inputs = LossInput(
            logprobs=outputs[:, 0],
            sampler_logprobs=column(example.trace.logprobs for example in present),
            advantages=column(example.advantage for example in present),
            episodes=to_device(episodes, outputs.device),
            columns={name: column(each.columns[name] for each in present) for name in present[0].columns},
            entropy=outputs[:, -1] if self.entropy else None,
            top_logprobs=top_logprobs,
            sampler_top_logprobs=sampler_top_logprobs,
            values=value_heads,
        )
        return inputs, column(example.weight for example in present)

    def _padded(self, top: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
        """Pad the top tokens with -inf, since a grammar may allow fewer than were asked for."""
        return [*top, *[(top[0][0], -math.inf)] * (self.num_top_logprobs - len(top))]
