"""The built-in learner: one adapter, or the whole model, trained on merged token trees."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sapwood.contracts.episodes import Trace
from sapwood.contracts.images import are_known
from sapwood.contracts.learning import Accumulated, AdamStep, Example, Loss, LossOutput
from sapwood.contracts.sampling import DEFAULT_ADAPTER
from sapwood.engine.adapter import Adapter, whole
from sapwood.engine.adapter_files import load_adapter, save_adapter
from sapwood.engine.backbone import Backbone, Published, compute
from sapwood.engine.masks import replay
from sapwood.engine.optimizer import Optimizer
from sapwood.engine.packing import Branch, Pack, branches_of, cut, pack
from sapwood.engine.passes import Pass
from sapwood.engine.readings import Reading
from sapwood.engine.sharing import share

_Job = Callable[[Sequence[Branch], Sequence[Example], Loss, Reading], Accumulated]


class BuiltinLearner:
    def __init__(
        self,
        backbone: Backbone,
        adapter: Adapter | None,
        micro_batch_tokens: int,
        name: str = DEFAULT_ADAPTER,
    ) -> None:
        """Without an adapter, it trains the model's own weights."""
        self.adapter = adapter
        self.parameters: dict[str, Tensor] = (
            adapter.tensors()
            if adapter
            else {name: it for name, it in backbone.model.named_parameters() if it.requires_grad}
        )
        self._backbone = backbone
        self._budget = micro_batch_tokens
        self._name = name
        self._version = 0
        self._optimizer = Optimizer(self.parameters)

    async def score(self, traces: Sequence[Trace], temperature: float = 1.0) -> list[list[float]]:
        scores = [np.empty(len(trace.sampled)) for trace in traces]
        for batch in await compute(self._micro_batches, traces):
            reading = await compute(self._reading, batch, traces, temperature)
            found = (await share().learn(self._scored, self._packs(batch), reading))[:, 0].cpu()
            for branch, values in zip(batch, found.split([len(it.terms) for it in batch]), strict=True):
                scores[branch.trace][branch.terms] = values.numpy()
        return [values.tolist() for values in scores]

    async def accumulate(
        self, examples: Sequence[Example], loss: Loss, temperature: float = 1.0, *, entropy: bool = False
    ) -> Accumulated:
        return await self._summed(self._backward, examples, loss, temperature, entropy)

    async def measure(self, examples: Sequence[Example], loss: Loss) -> Accumulated:
        return await self._summed(self._forward, examples, loss, 1.0, False)

    async def _summed(
        self, job: _Job, examples: Sequence[Example], loss: Loss, temperature: float, entropy: bool
    ) -> Accumulated:
        sums: Counter[str] = Counter()
        total, computed = 0.0, 0
        traces = [example.trace for example in examples]
        top = max((len(it) for trace in traces for it in trace.tops), default=0)
        # A job for each micro-batch, so that sampling can go on between them.
        for batch in await compute(self._micro_batches, traces):
            reading = replace(
                await compute(self._reading, batch, traces, temperature), top=top, entropy=entropy
            )
            done = await share().learn(job, batch, examples, loss, reading)
            sums.update(done.metrics)
            total, computed = total + done.loss, computed + done.tokens_computed
        count = sum(len(example.trace.sampled) for example in examples)
        return Accumulated(total, {name: value / count for name, value in sums.items()}, computed)

    async def step(self, adam: AdamStep) -> float:
        return await compute(self._step, adam)

    async def publish(self, version: int) -> None:
        self._version = version
        await compute(self._publish, version)

    async def save(self, folder: Path) -> None:
        await compute(self._save, folder)

    async def load(self, folder: Path) -> None:
        await compute(self.load_weights, folder)
        await compute(self._optimizer.load, folder)

    def load_weights(self, folder: Path) -> None:
        if self.adapter:
            load_adapter(self.adapter, folder)
        else:
            # transformers renames and splits some weights when it saves, so let it read them too.
            model = self._backbone.model
            model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())

    def _micro_batches(self, traces: Sequence[Trace]) -> list[list[Branch]]:
        """Whole episodes in each, in an order that does not depend on when they finished."""
        vocabulary = self._backbone.vocabulary
        if not all(are_known(it.tokens, vocabulary, it.images) for it in traces):
            raise ValueError(f"A trace has a token outside the model's vocabulary of {vocabulary}.")
        episodes = [branches_of(trace, number) for number, trace in enumerate(traces)]
        if self._backbone.is_tree:
            return list(cut(episodes, self._budget))
        return [episode for episode in episodes if episode]

    def _packs(self, batch: Sequence[Branch]) -> list[Pack]:
        """The forward passes of a micro-batch: one, unless an episode's branches are too large together."""
        alone = [[branch] for branch in batch]
        return [pack(part) for part in (cut(alone, self._budget) if self._backbone.is_tree else alone)]

    def _reading(self, batch: Sequence[Branch], traces: Sequence[Trace], temperature: float) -> Reading:
        present = {branch.trace: traces[branch.trace] for branch in batch}
        return Reading(
            present, replay(self._backbone.files.template, present, self._backbone.head.size), temperature
        )

    def _hidden(self, part: Pack, reading: Reading) -> Tensor:
        images = dict.fromkeys(it for branch in part.branches for it in reading.traces[branch.trace].images)
        work = Pass(whole(self.adapter), [*images], kept=min(self._budget / len(part.tokens), 1))
        return self._backbone.hidden(part.tokens, part.chains, work)

    def _read(self, part: Pack, reading: Reading) -> Tensor:
        return reading.of(self._backbone.head.under(self.adapter), self._hidden(part, reading), part)

    @torch.no_grad()
    def _scored(self, parts: Sequence[Pack], reading: Reading) -> Tensor:
        return torch.cat([self._read(part, reading) for part in parts])

    def _forward(
        self, batch: Sequence[Branch], examples: Sequence[Example], loss: Loss, reading: Reading
    ) -> Accumulated:
        parts = self._packs(batch)
        inputs, weights = reading.for_loss(batch, examples, self._scored(parts, reading))
        return _report(loss(inputs), weights, parts)

    def _backward(
        self, batch: Sequence[Branch], examples: Sequence[Example], loss: Loss, reading: Reading
    ) -> Accumulated:
        parts = self._packs(batch)
        is_split = len(parts) > 1
        # A loss may need all of an episode at once. If that does not fit, take the loss's slope from a
        # pass without gradients, and carry it back through one part at a time.
        read = self._scored(parts, reading).requires_grad_() if is_split else self._read(parts[0], reading)
        inputs, weights = reading.for_loss(batch, examples, read)
        output = loss(inputs)
        (output.losses * weights).sum().backward()
        if is_split:
            assert read.grad is not None
            for part, slope in zip(parts, read.grad.split([len(it.rows) for it in parts]), strict=True):
                self._read(part, reading).backward(slope)
        return _report(output, weights, parts)

    def _step(self, adam: AdamStep) -> float:
        norm = self._optimizer.step(adam)
        if not self.adapter and math.isfinite(norm) and self._name in self._backbone.published:
            # The sampler has these very weights, so its cache is already old.
            self._publish(self._version + 1)
        return norm

    def _publish(self, version: int) -> None:
        snapshot = self.adapter.snapshot(self._backbone.model.dtype) if self.adapter else None
        self._backbone.published[self._name] = Published(version, snapshot)

    def _save(self, folder: Path) -> None:
        backbone = self._backbone
        if self.adapter and backbone.layers:
            save_adapter(self.adapter, folder, backbone.files.settings.name, backbone.layers.transposed)
        else:
            backbone.model.save_pretrained(folder)
            backbone.files.save(folder)
        self._optimizer.save(folder)


@torch.no_grad()
def _report(output: LossOutput, weights: Tensor, parts: Sequence[Pack]) -> Accumulated:
    """Its metrics are sums over tokens."""
    sums = {name: float(values.sum()) for name, values in output.metrics.items()}
    return Accumulated(float((output.losses * weights).sum()), sums, sum(len(part.tokens) for part in parts))
