"""The built-in learner: one adapter, or the whole model, trained on merged token trees."""

import itertools
import logging
import math
import os
from asyncio import CancelledError
from collections import ChainMap, Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from sapwood.core.episodes import Trace
from sapwood.core.errors import RunError
from sapwood.core.images import are_valid_tokens
from sapwood.core.learning import Accumulated, AdamStep, Example, LossFunction
from sapwood.core.sampling import DEFAULT_ADAPTER
from sapwood.engine.attention import checked_flex
from sapwood.engine.compute_thread import on_compute_thread, time_slicer
from sapwood.engine.distributed.file_transfer import FolderJob, read_on_all_ranks, write_on_all_ranks
from sapwood.engine.distributed.ranks import Ranks
from sapwood.engine.learner.micro_batch import MicroBatch, MicroBatchOptions
from sapwood.engine.learner.optimizer import DistributedAdamW, GradientTransaction
from sapwood.engine.learner.packing import Branch, divide_among_ranks, split_at_length, split_into_branches
from sapwood.engine.learner.pass_plan import PackedBatch, PassPlan
from sapwood.engine.learner.saving import save_into
from sapwood.engine.learner.token_outputs import TokenOutputs
from sapwood.engine.learner.tree_walk import Objective, TreeWalk, WalkResult
from sapwood.engine.memory import OutOfMemory
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.model.adapter_files import load_adapter, save_adapter
from sapwood.engine.model.backbone import Backbone, PublishedWeights
from sapwood.engine.model.tree_support import longrope_switch
from sapwood.engine.model.weights import load_full_model, save_full_model

T = TypeVar("T")
log = logging.getLogger(__name__)
# float16 would round small gradients to 0, so the loss is scaled by a power of 2 that does not overflow.
_MAX_LOG2_SCALE, _MIN_LOG2_SCALE, _SCALE_BACKOFF, _SCALE_GROWTH = 16, -16, 3, 0.1
# Ranks wait for the slowest whenever they meet, and over several passes their work evens out.
_PASSES_BETWEEN_RANK_SYNCS = 8
# With the activation cache a pass holds only one layer's activations at a time, so it can take more tokens.
# If they turn out to be evicted, gradient checkpointing makes it fit.
_CACHED_PASS_FACTOR = 4


class BuiltinLearner:
    """The `Learner` of the built-in engine.

    It divides episodes among the ranks, which compute them in micro-batches, and retries with smaller ones if
    memory runs out.
    """

    def __init__(
        self,
        backbone: Backbone,
        adapter: LoraAdapter | None,
        micro_batch_tokens: int,
        name: str = DEFAULT_ADAPTER,
    ) -> None:
        """Train the adapter, or without one the model's own weights. Every rank needs such a learner."""
        backbone.reshard()
        trainable = {key: weight for key, weight in backbone.model.named_parameters() if weight.requires_grad}
        parameters = adapter.tensors() if adapter else trainable
        offloads = "optimizer" in backbone.files.settings.offload
        self._optimizer = DistributedAdamW(parameters, backbone.ranks, offloads)
        self.adapter, self.parameters = adapter, self._optimizer.parameters
        self.backbone, self._ranks = backbone, backbone.ranks
        self._transaction = GradientTransaction(self.parameters.values())
        self._budget, self.name, self._version = micro_batch_tokens, name, 0
        self._log2_loss_scale: float = _MAX_LOG2_SCALE
        self._walks: dict[int, TreeWalk] = {}
        self._walk_keys = itertools.count()
        self.num_weight_updates = 0
        """Counts loads and optimizer steps, even skipped ones. While it is the same, so are the weights."""

    async def score(self, traces: Sequence[Trace], temperature: float = 1.0) -> list[list[float]]:
        """Compute the log-probs of each trace's sampled tokens, without gradients."""
        run = partial(self._walk, [Example(trace) for trace in traces], Objective(), temperature)
        scores = ChainMap(*(result.scores for result in await self._with_retries(run)))
        return [scores.get(number, []) for number in range(len(traces))]

    async def accumulate(
        self,
        examples: Sequence[Example],
        loss: LossFunction,
        temperature: float = 1.0,
        *,
        entropy: bool = False,
    ) -> Accumulated:
        """Run forward and backward, and add the loss's gradient to the one that has accumulated."""

        async def forward_backward(scale: float | None) -> Accumulated | None:
            """Try once. With a loss scale, a gradient that is not finite is dropped, and None returned."""
            await self._on_all_ranks(self._begin_gradient)
            try:
                results = await self._walk(examples, Objective(loss, scale or 1.0), temperature, entropy)
            except Exception:
                await self._on_all_ranks(self._rollback_gradient)
                raise
            is_kept = await self._on_all_ranks(self._commit_gradient, scale)
            return _sum_reports(results, examples) if is_kept else None

        return await self._with_retries(partial(self._with_loss_scaling, forward_backward))

    async def measure(self, examples: Sequence[Example], loss: LossFunction) -> Accumulated:
        """Compute what `accumulate` would report, without gradients."""
        run = partial(self._walk, examples, Objective(loss), 1.0)
        return _sum_reports(await self._with_retries(run), examples)

    async def step(self, adam: AdamStep) -> float:
        """Take an optimizer step, clear the gradient and return its norm. One not finite is not applied."""
        await self._claim_device()
        self.num_weight_updates += 1
        return await self._on_all_ranks(self._run_resharded, self._step, adam, self._version)

    async def publish(self, version: int) -> None:
        """Snapshot the present weights for sampling, under this version number."""
        self._version = version
        await self._on_all_ranks(self._publish, version)

    async def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights and the optimizer's state to a new folder, or over an earlier save."""

        def write(ranks: Ranks, job: FolderJob, place: Path) -> None:
            save_into(place, partial(write_on_all_ranks, ranks, job), is_adapter=self.adapter is not None)

        await self._with_folder(write, self._save, Path(folder).expanduser())

    async def save_weights(self, folder: Path) -> None:
        """Write the weights alone, without the optimizer's state."""
        await self._with_folder(write_on_all_ranks, self._save_weights, folder)

    async def load(self, folder: str | os.PathLike[str]) -> None:
        """Restore what `save` wrote."""
        await self._with_folder(read_on_all_ranks, self._load, Path(folder).expanduser())
        self.num_weight_updates += 1

    async def init_weights_from(self, folder: Path) -> None:
        """Load the weights alone, on every rank."""
        await self._with_folder(read_on_all_ranks, self.load_weights, folder)

    def load_weights(self, folder: Path) -> None:
        """Load the weights alone, on this rank. Call it on the compute thread."""
        if self.adapter:
            load_adapter(self.adapter, folder)
        else:
            load_full_model(self.backbone.model, folder)

    async def _on_all_ranks(self, job: Callable[..., T], *arguments: Any) -> T:
        return await on_compute_thread(lambda: self._ranks.run_on_all(job, *arguments))

    async def _with_folder(self, transfer: Callable[..., None], job: FolderJob, folder: Path) -> None:
        await self._claim_device()
        await on_compute_thread(transfer, self._ranks, partial(self._run_resharded, job), folder.absolute())

    async def _claim_device(self) -> None:
        if self.backbone.external_sampler:
            await self.backbone.external_sampler.release_device()
        if sampler := self.backbone.cache_owner():
            await sampler.make_room()

    def _run_resharded(self, job: Callable[..., T], *arguments: Any) -> T:
        self.backbone.reshard()
        return job(*arguments)

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Retry with smaller micro-batches while that would help, and with another kernel if one failed."""
        await self._claim_device()
        while True:
            try:
                return await attempt()
            except checked_flex.FlexGaveWay:
                if self._ranks.failure:
                    raise
            except OutOfMemory as error:
                sampler = None if self._ranks.failure else self.backbone.cache_owner()
                if sampler and await sampler.make_room(has_run_out=True):
                    continue
                if self._ranks.failure or not error.can_shrink or self._budget == 1:
                    raise
                self._budget = max(min(self._budget, error.tokens) // 2, 1)
                log.warning("Memory ran out, so micro-batches now have %d tokens.", self._budget)

    async def _with_loss_scaling(
        self, attempt: Callable[[float | None], Awaitable[Accumulated | None]]
    ) -> Accumulated:
        """Run forward and backward, with dynamic loss scaling in float16. The last resort is no scale."""
        if self.backbone.dtype == torch.float16:
            current = self._log2_loss_scale
            for power in range(int(current), _MIN_LOG2_SCALE, -_SCALE_BACKOFF):
                if report := await attempt(2.0**power):
                    if power == int(current):
                        self._log2_loss_scale = min(current + _SCALE_GROWTH, _MAX_LOG2_SCALE)
                    else:  # one spike lowers the scale only a little
                        self._log2_loss_scale = max(power, current - _SCALE_BACKOFF, _MIN_LOG2_SCALE + 1)
                    return report
        report = await attempt(None)
        assert report
        return report

    async def _walk(
        self, examples: Sequence[Example], objective: Objective, temperature: float, entropy: bool = False
    ) -> list[WalkResult]:
        """Have each rank walk the tree of its share of the examples. Sampling can go on between passes."""
        cache, is_policy = self.backbone.activation_cache, self.name in self.backbone.published
        balances = is_policy and objective.gradient_scale is not None
        options = MicroBatchOptions(
            self._budget,
            temperature,
            _num_top_logprobs(examples) if objective.loss else 0,
            entropy,
            replay_routing=is_policy,
            balance=self.backbone.files.settings.experts.balance if balances else 0.0,
            activation_cache_root=await on_compute_thread(cache.root_of, self.adapter) if cache else None,
        )
        key, jobs = next(self._walk_keys), []
        for share in await on_compute_thread(self._divide, [example.trace for example in examples]):
            own_examples = {branch.trace_index: examples[branch.trace_index] for branch in share}
            jobs.append(partial(self._begin_walk, key, share, own_examples, options, objective))
        advance = [partial(self._advance_walk, key)] * len(jobs)
        try:
            await on_compute_thread(self._ranks.run_each, jobs)
            while not all(await time_slicer().run_learner_job(self._ranks.run_each, advance)):
                pass
        except (Exception, CancelledError):
            with suppress(RunError):  # the ranks may be lost
                await self._on_all_ranks(self._drop_walk, key)
            raise
        return await on_compute_thread(self._ranks.run_each, [partial(self._end_walk, key)] * len(jobs))

    def _divide(self, traces: Sequence[Trace]) -> list[list[Branch]]:
        vocab_size = self.backbone.vocab_size
        if not all(are_valid_tokens(trace.tokens, vocab_size, trace.images) for trace in traces):
            raise ValueError(f"A trace has a token outside the model's vocabulary of {vocab_size}.")
        episodes = [split_into_branches(trace, number) for number, trace in enumerate(traces)]
        if switch := longrope_switch(self.backbone.files.config):
            episodes = [split_at_length(episode, switch) for episode in episodes]
        return divide_among_ranks(episodes, self._ranks.world_size, self.backbone.uses_tree_attention)

    def _begin_walk(
        self,
        key: int,
        branches: Sequence[Branch],
        examples: Mapping[int, Example],
        options: MicroBatchOptions,
        objective: Objective,
    ) -> None:
        budget = options.token_budget
        if options.activation_cache_root and self.backbone.has_adaptive_checkpointing:
            budget *= _CACHED_PASS_FACTOR
        plan = PassPlan(branches, budget if self.backbone.uses_tree_attention else None)
        make_batch = partial(MicroBatch, self.backbone, self.adapter, self._token_outputs, examples, options)
        self._walks[key] = TreeWalk(plan, make_batch, examples, options, objective)

    def _advance_walk(self, key: int) -> bool:
        """Run the next passes, and return whether that was all. A rank without any lends its shards."""
        with self.backbone.fsdp_lockstep():
            try:
                self._walks[key].advance(1 if self._ranks.world_size == 1 else _PASSES_BETWEEN_RANK_SYNCS)
            except Exception as error:
                checked_flex.give_way_after(error)
                raise
        return self._walks[key].is_done

    def _end_walk(self, key: int) -> WalkResult:
        return self._walks.pop(key).result()

    def _drop_walk(self, key: int) -> None:
        self._walks.pop(key, None)

    def _token_outputs(self, hidden: Tensor, packed: PackedBatch, outputs: TokenOutputs) -> Tensor:
        return outputs.compute(self.backbone.head.with_adapter(self.adapter), hidden, packed)

    def _begin_gradient(self) -> None:
        self._transaction.begin()

    def _rollback_gradient(self) -> None:
        self._transaction.rollback()

    def _commit_gradient(self, scale: float | None) -> bool:
        """Keep the new gradient and return True, unless it is scaled and has overflowed on some rank."""
        if scale and self._ranks.all_reduce_max([not self._transaction.is_finite()])[0]:
            self._transaction.rollback()
            return False
        self._transaction.commit(scale or 1.0)
        return True

    def _step(self, adam: AdamStep, version: int) -> float:
        norm = self._optimizer.step(adam)
        if not self.adapter and math.isfinite(norm) and self.name in self.backbone.published:
            # The sampler has these very weights, so its cache is already old.
            self._publish(version + 1)
        return norm

    def _publish(self, version: int) -> None:
        snapshot = self.adapter.snapshot(self.backbone.dtype) if self.adapter else None
        self.backbone.published[self.name] = PublishedWeights(version, snapshot)

    def _load(self, folder: Path) -> None:
        self.load_weights(folder)
        self._optimizer.load(folder)

    def _save(self, folder: Path) -> None:
        self._save_weights(folder)
        self._optimizer.save(folder)

    def _save_weights(self, folder: Path) -> None:
        backbone, is_first = self.backbone, not self._ranks.rank
        if not self.adapter:
            save_full_model(backbone.model, backbone.files, folder, is_first)
        elif backbone.lora_layers and is_first:
            base = backbone.files.settings
            save_adapter(self.adapter, folder, base.name, backbone.lora_layers.transposed, base.revision)


def _num_top_logprobs(examples: Sequence[Example]) -> int:
    """Return how many of the likeliest tokens the sampler recorded at a position, at most."""
    return max((len(top) for example in examples for top in example.trace.tops), default=0)


def _sum_reports(results: Sequence[WalkResult], examples: Sequence[Example]) -> Accumulated:
    """Add up the ranks' reports, and turn their metrics' sums into means over tokens."""
    reports = [result.report for result in results]
    sums: Counter[str] = Counter()
    for report in reports:
        sums.update(report.metrics)
    count = sum(len(example.trace.sampled) for example in examples)
    means = {name: value / count for name, value in sums.items()}
    loss = sum((report.loss for report in reports), 0.0)
    return Accumulated(loss, means, sum(report.tokens_computed for report in reports))
