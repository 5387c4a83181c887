"""One rank's walk over its merged token tree: the order of the passes, and the loss between them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood.core.learning import Accumulated, Example, LossFunction
from sapwood.engine.attention.pass_boundary import PassBoundary, StoredPass
from sapwood.engine.learner.micro_batch import MicroBatch, MicroBatchOptions, PassOutput
from sapwood.engine.learner.packing import Branch
from sapwood.engine.learner.pass_plan import PackedBatch, PassPlan, PlannedPass
from sapwood.engine.learner.token_outputs import TokenOutputs
from sapwood.engine.memory import is_out_of_memory
from sapwood.engine.model.grammar_masks import GrammarMasks
from sapwood.engine.offload import OffloadStore
from sapwood.engine.transfers import to_device


@dataclass(frozen=True)
class Objective:
    """What a walk computes beyond the sampled tokens' outputs."""

    loss: LossFunction | None = None
    gradient_scale: float | None = None
    """If it is set, the gradient of the loss times this is added to the parameters'."""


@dataclass(frozen=True)
class WalkResult:
    """A rank's report, whose metrics are sums over tokens, and without a loss each trace's scores."""

    report: Accumulated
    scores: dict[int, list[float]]


@dataclass(frozen=True)
class _OpenPass:
    """A pass that has run, and that its descendants or its own backward pass still need."""

    batch: MicroBatch
    stored: StoredPass


class TreeWalk:
    """Runs the planned passes over a rank's episodes, a few at a time.

    A pass runs once, with gradients, if nothing continues from it and its episodes' outputs are then all
    known. Any other first runs without gradients, and again with them when its descendants are done and the
    loss has seen its episodes whole.
    """

    def __init__(
        self,
        plan: PassPlan,
        make_batch: Callable[[PackedBatch], MicroBatch],
        examples: Mapping[int, Example],
        options: MicroBatchOptions,
        objective: Objective,
    ) -> None:
        self._plan, self._make_batch, self._examples, self._objective = plan, make_batch, examples, objective
        no_masks = GrammarMasks((), 0, {})
        self._columns = TokenOutputs({}, no_masks, 1.0, options.num_top_logprobs, options.entropy)
        self._episodes = defaultdict[int, list[Branch]](list)
        for branch in plan.branches:
            self._episodes[branch.trace_index].append(branch)
        sizes = [len(examples[number].trace.sampled) for number in self._episodes]
        self._offsets = dict(zip(self._episodes, np.cumsum([0, *sizes]).tolist(), strict=False))
        self._num_sampled = sum(sizes)
        self._num_unknown = dict(zip(self._episodes, sizes, strict=True))
        """For each episode, how many of its sampled tokens no pass has reached."""
        self._outputs = self._gradients = torch.empty(0)
        """[sampled tokens, columns], from the first pass that has outputs."""
        self._loss: Tensor | None = None
        self._metrics: dict[str, Tensor] = {}
        self._num_started = self._tokens_computed = self._largest_pass = 0
        self._open: dict[PlannedPass, _OpenPass] = {}
        self._closed: set[PlannedPass] = set()
        self._current: MicroBatch | None = None

    @property
    def is_done(self) -> bool:
        """Whether every pass has run for the last time."""
        return len(self._closed) == len(self._plan.passes)

    def advance(self, num_passes: int) -> None:
        """Run this many passes, or all that are left."""
        try:
            for _ in range(num_passes):
                if not self.is_done:
                    self._run_next_pass()
            return
        except Exception as error:
            if not (self._current and is_out_of_memory(error)):
                raise
        # Raised out here, since the first error's traceback holds the pass's tensors.
        raise self._current.out_of_memory_error(self._largest_pass)

    def result(self) -> WalkResult:
        """Return what the finished walk found. This is the one time that it waits for the device."""
        if self._loss is None:
            values, scores = self._outputs[:, 0].tolist() if self._episodes else [], {}
            for number, start in self._offsets.items():
                scores[number] = values[start : start + len(self._examples[number].trace.sampled)]
            return WalkResult(Accumulated(0.0, {}, self._tokens_computed), scores)
        loss, *sums = torch.stack([self._loss, *self._metrics.values()]).tolist()
        metrics = dict(zip(self._metrics, sums, strict=True))
        return WalkResult(Accumulated(loss, metrics, self._tokens_computed), {})

    def _run_next_pass(self) -> None:
        if self._objective.gradient_scale is None:
            self._start(self._plan.passes[self._num_started])
            while planned := self._closable():
                self._close(planned)
        elif planned := self._closable():
            batch, gradients = self._open[planned].batch, self._close(planned).gradients()
            with torch.enable_grad():
                self._backward(batch, self._forward(batch, None, gradients))
        else:
            self._start(self._plan.passes[self._num_started])

    def _closable(self) -> PlannedPass | None:
        """Return the latest open pass whose descendants are done, and whose episodes have had their loss."""
        ready = (planned for planned in reversed(self._open) if planned.children <= self._closed)
        return next(
            (planned for planned in ready if self._has_whole_episodes(self._open[planned].batch)), None
        )

    def _has_whole_episodes(self, batch: MicroBatch) -> bool:
        if self._objective.gradient_scale is None:  # then no pass waits for the loss
            return True
        return not any(self._num_unknown[part.trace_index] for part in batch.packed.branches)

    def _close(self, planned: PlannedPass) -> StoredPass:
        self._closed.add(planned)
        return self._open.pop(planned).stored

    def _start(self, planned: PlannedPass) -> None:
        """Run a pass for the first time, and the loss of the episodes that it completes."""
        batch = self._make_batch(packed := self._plan.pack(planned))
        self._open[planned] = _OpenPass(batch, StoredPass(self._offload_store(batch)))
        self._num_started += 1
        self._tokens_computed += packed.num_tokens
        self._largest_pass = max(self._largest_pass, packed.num_tokens)
        for part in packed.branches:
            self._num_unknown[part.trace_index] -= len(part.targets)
        trains = self._objective.gradient_scale is not None
        runs_once = trains and not planned.children and self._has_whole_episodes(batch)
        with torch.set_grad_enabled(runs_once):
            output = self._forward(batch, self._open[planned].stored if planned.children else None, {})
        if (per_token := output.per_token) is not None:
            if not len(self._outputs):
                self._outputs = per_token.new_empty(self._num_sampled, per_token.shape[1])
                self._gradients = torch.empty_like(self._outputs) if trains else self._gradients
            self._outputs.index_copy_(0, self._places(packed.branches), per_token.detach())
        numbers = dict.fromkeys(part.trace_index for part in packed.branches)
        whole = [
            each for number in numbers if not self._num_unknown[number] for each in self._episodes[number]
        ]
        if whole and self._objective.loss:
            with torch.set_grad_enabled(trains):
                self._apply_loss(self._objective.loss, whole)
        if runs_once:
            self._close(planned)
            self._backward(batch, output)

    def _offload_store(self, batch: MicroBatch) -> OffloadStore | None:
        """Return where to offload the pass's keys, if anywhere. It shares its ancestors' place."""
        if inherited := batch.packed.inherited:
            return self._open[inherited[0][0]].stored.offload_store
        return OffloadStore() if "activations" in batch.backbone.files.settings.offload else None

    def _forward(
        self, batch: MicroBatch, store: StoredPass | None, gradients: Mapping[Hashable, Tensor]
    ) -> PassOutput:
        self._current, packed = batch, batch.packed
        if not (packed.inherited or len(packed.exits)):
            return batch.forward(None)
        inherited, entry_states = (
            [(self._open[planned].stored, rows) for planned, rows in sources]
            for sources in (packed.inherited, packed.entry_exits)
        )
        return batch.forward(
            PassBoundary(inherited, packed.entries, entry_states, packed.exits, store, gradients)
        )

    def _backward(self, batch: MicroBatch, output: PassOutput) -> None:
        parts = batch.packed.branches
        gradient = self._gradients.index_select(0, self._places(parts)) if parts else None
        self._add_metrics(batch.backward(output, gradient, self._objective.gradient_scale or 1.0))

    def _apply_loss(self, loss: LossFunction, branches: Sequence[Branch]) -> None:
        """Compute the loss of whole episodes, and any gradient with respect to their tokens' outputs."""
        places, scale = self._places(branches), self._objective.gradient_scale
        per_token = self._outputs.index_select(0, places).requires_grad_(scale is not None)
        inputs, weights = self._columns.to_loss_input(branches, self._examples, per_token)
        output = loss(inputs)
        total = (output.losses * weights).sum()
        if scale is not None:
            self._gradients.index_copy_(0, places, *torch.autograd.grad(total * scale, per_token))
        self._loss = total.detach().float() + (0 if self._loss is None else self._loss)
        self._add_metrics(output.metrics)

    def _add_metrics(self, metrics: Mapping[str, Tensor]) -> None:
        for name, values in metrics.items():
            self._metrics[name] = values.detach().sum().float() + self._metrics.get(name, 0)

    def _places(self, branches: Sequence[Branch]) -> Tensor:
        """Return the rows of `_outputs` that belong to the branches' assigned tokens."""
        places = [self._offsets[branch.trace_index] + branch.sampled_indices for branch in branches]
        return to_device(np.concatenate(places), self._outputs.device)
