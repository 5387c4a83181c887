"""One rank's part of the sampler: a forward pass, and a sampled token for each sequence that is ready."""

import logging
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sapwood.core.errors import LOWER_LR_HINT, InvalidRequestError, RunError
from sapwood.core.sampling import SampleRequest, Token
from sapwood.engine.inference.cuda_graphs import padded_size
from sapwood.engine.inference.decode_path import choose_decode_path
from sapwood.engine.inference.scheduler import Scheduler, TreeScheduler
from sapwood.engine.inference.sequence import ForwardOutput, ReadySequence, RunningSequence
from sapwood.engine.inference.sequential import SequentialScheduler
from sapwood.engine.inference.token_sampling import SamplingInput, sample_tokens, top_logprobs
from sapwood.engine.memory import is_out_of_memory, release_cached_memory
from sapwood.engine.model.backbone import Backbone, PublishedWeights
from sapwood.engine.model.grammar_masks import GrammarState
from sapwood.engine.transfers import to_device, to_host

log = logging.getLogger(__name__)
SequenceUpdate = tuple[int, tuple[SampleRequest, list[int]] | None]
"""A sequence's number and, the first time, its request and the reply so far."""
StepOutput = tuple[RunningSequence, Token | InvalidRequestError]
"""A sequence with its next token, or with the error that ends it alone."""


@dataclass(frozen=True)
class _Launched:
    """A pass that the device may still be running."""

    output: ForwardOutput
    samples: list[tuple[list[ReadySequence], list[Tensor]]]
    """For each call of the LM head, its sequences and what `sample_tokens` returned."""


class ModelRunner:
    """Runs the scheduler's forward passes, samples from their hidden states, and extends the sequences."""

    def __init__(self, backbone: Backbone, cache_bytes: int, batch_tokens: int) -> None:
        self._backbone, self._batch_tokens = backbone, batch_tokens
        self._replicas: dict[int, RunningSequence] = {}
        self._scheduler: Scheduler | None = None
        self._launched: _Launched | None = None
        self.fastest_step_seconds = 0.1
        self.decode_path = choose_decode_path(backbone, cache_bytes)
        self.free_kv_cache()

    @property
    def scheduler(self) -> Scheduler:
        """The scheduler, which is made when it is needed, since its table of slots may take 500 MB."""
        if self._scheduler is None:
            if new_executor := self.decode_path.new_executor:
                self._scheduler = TreeScheduler(self._backbone, new_executor(), self._batch_tokens)
            else:
                self._scheduler = SequentialScheduler(self._backbone)
        return self._scheduler

    def free_kv_cache(self) -> None:
        """Free the KV cache and any CUDA graphs that point into it, by dropping the scheduler."""
        self._launched = self._scheduler = None
        release_cached_memory(self._backbone.device)

    def step_replicas(
        self, running: Sequence[SequenceUpdate], ended: Sequence[int], overlap: bool
    ) -> list[tuple[int, Token | InvalidRequestError]]:
        """Run one step for sequences that rank 0 holds, and of which this rank keeps copies."""
        for number in ended:
            self._replicas.pop(number, None)
        self._replicas |= {number: RunningSequence(*start) for number, start in running if start}
        numbers = {self._replicas[number]: number for number, _ in running}
        outputs = self.step([*numbers], overlap)
        return [(numbers[sequence], token) for sequence, token in outputs if sequence in numbers]

    def step(self, running: Sequence[RunningSequence], overlap: bool = False) -> list[StepOutput]:
        """Run one forward pass, and return the sequences' new tokens.

        With `overlap`, it returns as soon as the pass is launched, with the tokens of the pass before. The
        caller can then hand those on while the device runs.
        """
        try:
            outputs = self._step(running, overlap)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which would keep the old cache alive
            self.free_kv_cache()  # its tree may list tokens that were never computed
            for sequence in running:
                sequence.roll_back()
            # The cache takes most of what was free at start-up, of which a reward's model may since have
            # taken some. Under FSDP, the other ranks are still in the pass.
            may_retry = is_out_of_memory(error) and not self._backbone.is_sharded
            if not (may_retry and (smaller := self.decode_path.smaller())):
                raise
            log.warning("Memory ran out while sampling, so the KV cache is now a quarter smaller.")
            self.decode_path = smaller
            return []
        for sequence, _ in outputs:
            sequence.num_returned = len(sequence.tokens) - sequence.num_forced
        return outputs

    @torch.inference_mode()
    def _step(self, running: Sequence[RunningSequence], overlap: bool) -> list[StepOutput]:
        started, computed = time.perf_counter(), self.scheduler.tokens_computed
        outputs = self._collect()
        outputs += self._follow_grammars(running)
        self._launch([sequence for sequence in running if not sequence.has_ended])
        if not overlap:
            outputs += self._collect()
        if self.scheduler.tokens_computed > computed:
            self.fastest_step_seconds = min(self.fastest_step_seconds, time.perf_counter() - started)
        return outputs

    def _follow_grammars(self, running: Sequence[RunningSequence]) -> list[StepOutput]:
        """Bring each sequence's grammar up to date, and return the errors of those that cannot go on."""
        backbone, template = self._backbone, self._backbone.files.template
        start = partial(GrammarState, template, size=backbone.head.vocab_size)
        errors: list[StepOutput] = []
        for sequence in running:
            if sequence.request.grammar is not None and sequence.allowed is None and not sequence.has_ended:
                try:
                    # Some models' own caches take only one token at a time.
                    sequence.follow_grammar(start, template.decode, skips=backbone.uses_tree_attention)
                except InvalidRequestError as error:
                    sequence.has_ended = True
                    errors.append((sequence, error))
        return errors

    def _launch(self, running: Sequence[RunningSequence]) -> None:
        """Queue a forward pass and its sampling on the device."""
        backbone = self._backbone
        with backbone.fsdp_lockstep(for_sampling=True):
            if not running:
                return
            output = self.scheduler.step(running)
        # Sequences share a call of the LM head if they have the same temperature and the same head.
        own_heads = {
            name: weights
            for name, weights in backbone.published.items()
            if weights.guidance or (weights.adapter and weights.adapter.head)
        }
        by_head: dict[tuple[float, PublishedWeights | None], list[ReadySequence]] = defaultdict(list)
        for entry in output.ready:
            request = entry.sequence.request
            by_head[request.temperature, own_heads.get(request.adapter)].append(entry)
        chunk_rows, samples = backbone.head.chunk_rows, []
        for (temperature, weights), entries in by_head.items():
            if len(entries) > chunk_rows:
                entries.sort(key=lambda entry: entry.row)
            for start in range(0, len(entries), chunk_rows):
                chunk = entries[start : start + chunk_rows]
                samples.append((chunk, self._sample(chunk, output.hidden, temperature, weights)))
        self._launched = _Launched(output, samples)

    def _sample(
        self,
        entries: list[ReadySequence],
        hidden: Tensor,
        temperature: float,
        weights: PublishedWeights | None,
    ) -> list[Tensor]:
        """Sample each ready sequence's next token from its row of hidden states [rows, H]."""
        rows = np.array([entry.row for entry in entries])
        places = np.arange(len(rows))
        if not self.decode_path.has_fixed_shapes:
            rows, places = np.unique(rows, return_inverse=True)
        inputs = [
            SamplingInput(each.request, place, len(each.tokens) - len(each.request.prompt), each.allowed)
            for (each, _, _), place in zip(entries, places.tolist(), strict=True)
        ]
        if self.decode_path.has_fixed_shapes:
            size = padded_size(len(rows))
            rows, inputs = np.resize(rows, size), inputs + inputs[:1] * (size - len(rows))
        states = hidden.index_select(0, to_device(rows, hidden.device))
        logits = self._backbone.head.with_adapter(weights.adapter if weights else None).logits(states)
        if weights and weights.guidance:
            logits += weights.guidance.logit_bias(states)
        return sample_tokens(logits, inputs, temperature)

    def _collect(self) -> list[StepOutput]:
        """Wait for the launched pass, if there is one, and append its tokens to their sequences."""
        launched, self._launched = self._launched, None
        if launched is None:
            return []
        routing = launched.output.routing
        tensors = [tensor for _, sampled in launched.samples for tensor in sampled]
        arrays = iter(to_host(tensors if routing is None else [routing, *tensors]))
        routings = {}
        if routing is not None:
            rows = map(np.ndarray.tobytes, next(arrays))
            for sequence, _, _ in launched.output.ready:
                routings[sequence] = tuple(islice(rows, sequence.num_unreported_routing))
        decode = self._backbone.files.template.decode
        outputs: list[StepOutput] = []
        for entries, sampled in launched.samples:
            ids, logprobs, *top = islice(arrays, len(sampled))
            if not math.isfinite(logprobs.sum()):
                raise RunError(f"The model's outputs are not finite. {LOWER_LR_HINT}, or float32.")
            drawn = zip(entries, ids.tolist(), logprobs.tolist(), strict=False)  # the rest is padding
            for place, ((sequence, _, version), id, logprob) in enumerate(drawn):
                request, tokens, chosen = sequence.request, sequence.tokens, routings.get(sequence, ())
                if sequence.num_forced:
                    outputs += _forced_tokens(sequence, version, chosen)
                    sequence.num_forced, chosen = 0, chosen[-1:]
                tokens.append(id)
                finish = request.finish_reason(tokens, decode)
                sequence.has_ended, sequence.allowed = finish is not None, None
                likeliest = top_logprobs(top[0][place], top[1][place], request.top_logprobs) if top else ()
                outputs.append((sequence, Token(id, logprob, version, finish, likeliest, chosen)))
        return outputs


def _forced_tokens(
    sequence: RunningSequence, version: int, routing: tuple[bytes, ...]
) -> Iterator[StepOutput]:
    """Yield the tokens that a grammar forced, each with the routing of the tokens just before it."""
    forced, start = sequence.tokens[-sequence.num_forced :], 0
    for end, id in enumerate(forced, len(routing) - len(forced)):
        top = ((id, 0.0),) if sequence.request.top_logprobs else ()
        yield sequence, Token(id, 0.0, version, top=top, routing=routing[start:end])
        start = end
