"""One micro-batch on one rank: its forward and backward passes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.core.episodes import Trace
from sapwood.core.learning import Example
from sapwood.engine.attention.kv_cache import PrefixNode
from sapwood.engine.attention.pass_boundary import PassBoundary
from sapwood.engine.learner.pass_plan import PackedBatch
from sapwood.engine.learner.token_outputs import TokenOutputs
from sapwood.engine.memory import OutOfMemory
from sapwood.engine.model.activation_checkpointing import stored_layer_fraction
from sapwood.engine.model.adapter import LoraAdapter, spans_for_all_rows
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.forward_context import ExpertRouting, ForwardContext
from sapwood.engine.model.grammar_masks import replay_masks
from sapwood.engine.transfers import to_device

TokenOutputFn = Callable[[Tensor, PackedBatch, TokenOutputs], Tensor]
"""Computes the N sampled tokens' outputs [N, columns] from a packed batch's hidden states [T, H]."""


@dataclass(frozen=True)
class MicroBatchOptions:
    """The options that all micro-batches of one call share."""

    token_budget: int
    temperature: float
    num_top_logprobs: int = 0
    entropy: bool = False
    replay_routing: bool = False
    """Whether to replay the sampler's MoE routing: only for the policy."""
    balance: float = 0.0
    """The weight of the load-balancing loss: only for the policy's gradient."""
    activation_cache_root: PrefixNode | None = None
    """The root of the sampler's cached activations, if they were computed under these weights."""


@dataclass(frozen=True)
class PassOutput:
    """What a forward pass gives."""

    hidden: Tensor
    """[T, H]."""
    per_token: Tensor | None
    """[N, columns], if the pass predicts any sampled tokens."""
    balance_losses: Tensor | None
    """[endings]: the load-balancing loss of each branch that ends in the pass, if that is wanted."""


@dataclass(frozen=True)
class MicroBatch:
    """The tokens that the model computes at once, and all that is needed to compute them."""

    backbone: Backbone
    adapter: LoraAdapter | None
    compute_outputs: TokenOutputFn
    examples: Mapping[int, Example]
    options: MicroBatchOptions
    packed: PackedBatch

    def forward(self, boundary: PassBoundary | None) -> PassOutput:
        """Run the model and the head."""
        backbone, packed, routing = self.backbone, self.packed, self._expert_routing()
        traces = [self.examples[part.trace_index].trace for part in packed.parts]
        images = dict.fromkeys(image for trace in traces for image in trace.images)
        cache, root = backbone.activation_cache, self.options.activation_cache_root
        reader = cache.reader(root, packed.tokens, packed.segments) if cache and root else None
        fraction = 1.0 if reader else stored_layer_fraction(packed.num_tokens, self.options.token_budget)
        fraction *= backbone.stored_fraction
        spans = spans_for_all_rows(self.adapter)
        context = ForwardContext(spans, [*images], routing, fraction, reader, boundary=boundary)
        hidden = backbone.hidden_states(packed.tokens, packed.segments, context)
        per_token = self.compute_outputs(hidden, packed, self._token_outputs) if packed.branches else None
        by_layer = [*routing.balance_losses.values()] if routing else []
        return PassOutput(hidden, per_token, torch.stack(by_layer).mean(0) if by_layer else None)

    def backward(self, output: PassOutput, gradient: Tensor | None, scale: float) -> dict[str, Tensor]:
        """Backpropagate the gradient [N, columns] of `output.per_token`, and return any metrics' sums.

        The gradients that descendants left enter on the way, so a pass without outputs starts from zeros.
        """
        if output.per_token is not None and gradient is not None:
            roots = [(output.per_token, gradient)]
        else:
            roots = [(output.hidden, torch.zeros_like(output.hidden))]
        metrics = {}
        if (balance_losses := output.balance_losses) is not None and balance_losses.requires_grad:
            counts, weights = to_device(self._ending_weights(), balance_losses.device)
            roots.append((balance_losses, weights * (scale * self.options.balance)))
            metrics["expert_balance"] = balance_losses.detach() @ counts
        if roots := [(tensor, start) for tensor, start in roots if tensor.requires_grad]:
            torch.autograd.backward([tensor for tensor, _ in roots], [start for _, start in roots])
        return metrics

    def out_of_memory_error(self, largest_pass: int) -> OutOfMemory:
        """Return the error for this pass, which says whether a smaller token budget would save much."""
        size, budget = len(self.packed.tokens), self.options.token_budget
        if not self.backbone.uses_tree_attention:
            stores_layers = stored_layer_fraction(size, budget) > 0
            return OutOfMemory(size, self.backbone.has_adaptive_checkpointing and stores_layers)
        # Smaller passes still hold the inherited keys, of which a few hundred weigh as much as a token here.
        can_shrink = largest_pass > max(size // 256, 1)
        return OutOfMemory(largest_pass if can_shrink else size, can_shrink)

    @cached_property
    def _token_outputs(self) -> TokenOutputs:
        backbone, options, traces = self.backbone, self.options, self._traces_to_replay()
        masks = replay_masks(backbone.files.template, traces, backbone.head.vocab_size)
        return TokenOutputs(traces, masks, options.temperature, options.num_top_logprobs, options.entropy)

    def _traces_to_replay(self) -> dict[int, Trace]:
        """Return the traces that have outputs here, with grammars only on the tokens that are predicted."""
        predicted: dict[int, list[int]] = {}
        for part in self.packed.branches:
            predicted.setdefault(part.trace_index, []).extend(part.sampled_indices.tolist())
        traces = {number: self.examples[number].trace for number in predicted}
        for number, trace in traces.items():
            if trace.constraints:
                nodes = {trace.sampled[index] for index in predicted[number]}
                constraints = (
                    replace(each, nodes=tuple(node if node in nodes else -1 for node in each.nodes))
                    for each in trace.constraints
                    if not nodes.isdisjoint(each.nodes)
                )
                traces[number] = replace(trace, constraints=tuple(constraints))
        return traces

    def _expert_routing(self) -> ExpertRouting | None:
        """Build the routing that replays the sampler's choices of experts, and measures their balance."""
        backbone, packed = self.backbone, self.packed
        if not (backbone.routers and self.options.replay_routing):
            return None
        replayed = sequence_weights = None
        routings = [self.examples[part.trace_index].trace.routing for part in packed.parts]
        if any(routings):
            choices = [np.full(backbone.routers.shape, -1, np.int16).tobytes()] * packed.num_tokens
            for part, rows, routing in zip(packed.parts, packed.rows, routings, strict=True):
                if routing:
                    for row, node in zip(rows.tolist(), part.nodes.tolist(), strict=True):
                        choices[row] = routing[node] or choices[row]
            joined = np.frombuffer(bytearray().join(choices), np.int16)
            replayed = to_device(joined.reshape(-1, *backbone.routers.shape), backbone.device)
        if self.options.balance:
            weights = np.zeros((len(packed.endings), len(packed.tokens)), np.float32)
            for branch_weights, (_, path) in zip(weights, packed.endings, strict=True):
                branch_weights[path] = 1 / len(path)
            sequence_weights = to_device(weights, backbone.device)
        return ExpertRouting(replayed, sequence_weights)

    def _ending_weights(self) -> NDArray[np.float32]:
        """Return [2, endings]: each branch's number of trained tokens, and the sum of their weights.

        A branch's load-balancing loss weighs as much as those tokens, so it is the same in any micro-batch.
        """
        sums = np.zeros((2, len(self.packed.endings)), np.float32)
        for column, (branch, _) in zip(sums.T, self.packed.endings, strict=True):
            example = self.examples[branch.trace_index]
            weights = np.broadcast_to(example.weight, len(example.trace.sampled))[branch.sampled_indices]
            column[:] = len(weights), weights.sum()
        return sums
