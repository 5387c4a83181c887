"""The built-in sampler: requests join and leave a running batch between forward passes."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.contracts.errors import LOWER_LR, InputError, Refused, RunError
from sapwood.contracts.images import are_known
from sapwood.contracts.sampling import SampleRequest, Token
from sapwood.engine.backbone import Backbone, Published, compute
from sapwood.engine.choosing import Draw, choose_tokens
from sapwood.engine.decoding import Caught, Decoder, Generation, PlainDecoder, TreeDecoder
from sapwood.engine.loading import free_memory
from sapwood.engine.masks import Follower
from sapwood.engine.sharing import share
from sapwood.manifest.schema import SamplerSettings

log = logging.getLogger(__name__)
# A pass costs much the same for one row as for ten. So an idle sampler waits while requests keep coming:
# each time for this share of its quickest pass, and at most this many times.
_QUIET_SHARE, _MOST_WAITS = 0.25, 16


class BuiltinSampler:
    def __init__(self, backbone: Backbone, settings: SamplerSettings) -> None:
        self.context = backbone.files.context
        self._backbone = backbone
        self._settings = settings
        self._capacity = self._fit_cache() if backbone.is_tree else 0
        self.decoder = self._new_decoder()
        self._running: dict[Generation, asyncio.Queue[Token | Exception]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._quickest_pass = 0.1

    async def stream(self, request: SampleRequest) -> AsyncGenerator[Token, None]:
        self.check(request)
        room = self.context - len(request.prompt)
        generation = Generation(replace(request, max_tokens=min(request.max_tokens, room)))
        queue = self._running[generation] = asyncio.Queue()
        if self._driver is None or self._driver.done():
            self._driver = share().sample(self._drive())
        try:
            while True:
                token = await queue.get()
                if isinstance(token, Exception):
                    raise token
                yield token
                if token.finish:
                    return
        finally:
            self._running.pop(generation, None)

    def rest(self) -> None:
        """Frees the cache, unless a pass may be using it."""
        if self._driver is None or self._driver.done():
            self.decoder = self._new_decoder()

    def _fit_cache(self) -> int:
        gigabytes, each = self._settings.cache_gb, self._backbone.cache_bytes_per_token
        capacity = int(gigabytes * 2**30 if gigabytes else free_memory(self._backbone.device) / 4) // each
        if capacity < 2:
            raise InputError(f"too small: each token takes {each:,} bytes.", "sampler.cache_gb")
        if capacity < self.context:
            log.warning(
                "The KV cache holds %d tokens, which limits the context (sampler.cache_gb).", capacity
            )
            self.context = capacity
        return capacity

    def _new_decoder(self) -> Decoder:
        if self._backbone.is_tree:
            return TreeDecoder(self._backbone, self._capacity, self._settings.batch_tokens)
        return PlainDecoder(self._backbone)

    def check(self, request: SampleRequest) -> None:
        """A bad request must fail here, alone: in the batch it would take the others with it."""
        vocabulary = self._backbone.vocabulary
        if not 0 < len(request.prompt) < self.context:
            raise Refused(f"A prompt needs 1 to {self.context - 1} tokens, not {len(request.prompt)}.")
        if request.images and not self._backbone.vision:
            raise Refused("This model does not take images.", param="messages")
        if not are_known(request.prompt, vocabulary, request.images):
            raise Refused(f"The prompt has a token outside the model's vocabulary of {vocabulary}.")
        if request.max_tokens < 1 or not 0 <= request.temperature < math.inf:
            raise Refused("max_tokens must be at least 1, and temperature at least 0.")
        if (
            not 0 <= request.top_p <= 1
            or request.top_logprobs < 0
            or (request.top_k is not None and request.top_k < 1)
        ):
            raise Refused("top_p must be from 0 to 1, top_k at least 1, and top_logprobs at least 0.")
        if request.adapter not in self._backbone.published:
            raise Refused(f"No weights were published as {request.adapter!r}.")

    async def _drive(self) -> None:
        for _ in range(_MOST_WAITS):
            before = len(self._running)
            await asyncio.sleep(self._quickest_pass * _QUIET_SHARE)
            if len(self._running) == before:
                break
        suspects: list[str | None] = []
        while running := list(self._running):
            if suspects:
                running = [it for it in running if it.request.adapter == suspects[-1]]
            try:
                sampled = await compute(self._pass, running) if running else []
            except Exception as error:
                self.decoder = self._new_decoder()  # its tree lists tokens that were never computed
                # One adapter's NaN spoils all who share its pass, so each is tried alone.
                if len(adapters := {it.request.adapter for it in running}) > 1:
                    suspects = [*adapters]
                    continue
                for generation in self._running.keys() & running:
                    self._running.pop(generation).put_nowait(error)
                continue
            if sampled or not running:
                del suspects[-1:]
            for generation, token in sampled:
                if (queue := self._running.get(generation)) is None:
                    continue
                if isinstance(token, Refused):
                    self._running.pop(generation).put_nowait(token)
                else:
                    generation.tokens.append(token.id)
                    finish = generation.request.finish(
                        generation.tokens, self._backbone.files.template.decode
                    )
                    queue.put_nowait(replace(token, finish=finish))
                    if finish:
                        del self._running[generation]

    @torch.inference_mode()
    def _pass(self, running: Sequence[Generation]) -> list[tuple[Generation, Token | Refused]]:
        started, computed = time.perf_counter(), self.decoder.tokens_computed
        caught, hidden = self.decoder.advance(running)
        most = self._backbone.head.chunk_rows
        alike: dict[tuple[float, Published | None], list[Caught]] = defaultdict(list)
        for entry in sorted(caught, key=lambda entry: entry.row):
            request = entry.generation.request
            weights = self._backbone.published[request.adapter]
            has_own_head = weights.guide or (weights.adapter and weights.adapter.head)
            alike[request.temperature, weights if has_own_head else None].append(entry)
        sampled: list[tuple[Generation, Token | Refused]] = []
        for (temperature, own), entries in alike.items():
            for start in range(0, len(entries), most):
                sampled += self._choose(entries[start : start + most], hidden, temperature, own)
        if self.decoder.tokens_computed > computed:
            self._quickest_pass = min(self._quickest_pass, time.perf_counter() - started)
        return sampled

    def _choose(
        self, entries: Sequence[Caught], hidden: Tensor, temperature: float, own: Published | None
    ) -> Iterator[tuple[Generation, Token | Refused]]:
        distinct: dict[int, int] = {}
        draws = {}
        for entry in entries:
            generation = entry.generation
            try:
                allowed = self._allowed(generation)
            except Refused as refusal:
                yield generation, refusal
            else:
                row = distinct.setdefault(entry.row, len(distinct))
                draws[generation] = Draw(generation.request, row, generation.noise, entry.version, allowed)
        if draws:
            states = hidden[list(distinct)]
            logits = self._backbone.head.under(own.adapter if own else None).logits(states)
            if own and own.guide:
                logits += own.guide.shift(states)
            tokens = choose_tokens(logits, list(draws.values()), temperature)
            if not all(math.isfinite(token.logprob) for token in tokens):
                raise RunError(f"The model's outputs are not finite. {LOWER_LR}, or float32.")
            routings = {it.generation: it.routing for it in entries if it.routing}
            for generation, token in zip(draws, tokens, strict=True):
                yield (
                    generation,
                    replace(token, routing=routings[generation]) if routings.get(generation) else token,
                )

    def _allowed(self, generation: Generation) -> NDArray[np.bool_] | None:
        request, backbone = generation.request, self._backbone
        if request.grammar is None:
            return None
        if generation.follower is None:
            generation.follower = Follower(backbone.files.template, request.grammar, backbone.head.size)
        allowed = generation.follower.allowed(generation.tokens, len(request.prompt), len(generation.tokens))
        if not allowed.any():
            raise Refused("The grammar allows none of the model's tokens here.")
        return allowed
