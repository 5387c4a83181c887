"""The built-in sampler: requests join and leave a running batch between forward passes."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace

from sapwood.core.errors import InvalidRequestError
from sapwood.core.images import are_valid_tokens
from sapwood.core.learning import Learner
from sapwood.core.sampling import SampleRequest, Token
from sapwood.engine.compute_thread import COMPUTE_THREAD, on_compute_thread, time_slicer
from sapwood.engine.inference.model_runner import ModelRunner, StepOutput
from sapwood.engine.inference.prompt_logprobs import score_prompt_tokens
from sapwood.engine.inference.request_router import RequestRouter
from sapwood.engine.inference.sequence import RunningSequence
from sapwood.engine.model.backbone import Backbone

log = logging.getLogger(__name__)
# A pass costs much the same for one row as for ten. So an idle sampler waits while requests keep coming:
# each time for this share of its quickest pass, and at most this many times.
_WAIT_FRACTION, _MAX_WAITS = 0.25, 16
# Waking a stream's reader costs the host more than the rest of a token does. So about this many are woken
# in a pass, and in a larger batch each gets several tokens at a time.
_WAKES_PER_PASS = 32
_LAST_PASS_SECONDS = 10.0


class _Stream:
    """The tokens that a request's reader has yet to take, and a future that it waits on."""

    __slots__ = ("items", "waiter")

    def __init__(self) -> None:
        self.items: deque[Token | Exception] = deque()
        self.waiter: asyncio.Future[None] | None = None

    def wake(self) -> None:
        """Let the reader go on, if it is waiting."""
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class BuiltinSampler:
    """The `Sampler` of the built-in engine, which runs a loop of forward passes while it has requests."""

    def __init__(self, backbone: Backbone, cache_bytes: int, batch_tokens: int, keeps_cache: bool) -> None:
        """With `keeps_cache`, the KV cache has room beside the learner, and is not freed for it."""
        self._keeps_cache, self._has_cache = keeps_cache, False
        self._backbone, self._ranks = backbone, backbone.ranks
        self.model_runner = self._ranks.create(ModelRunner, backbone, cache_bytes, batch_tokens)
        self._run_step: Callable[[Sequence[RunningSequence], bool], list[StepOutput]] = self.model_runner.step
        if self._ranks.world_size > 1:
            self._run_step = RequestRouter(self.model_runner, self._ranks).step
        self.context = min(backbone.files.context, self.model_runner.decode_path.max_tokens)
        self._running: dict[RunningSequence, _Stream] = {}
        self._loop_task: asyncio.Task[None] | None = None

    async def stream(self, request: SampleRequest) -> AsyncGenerator[Token, None]:
        """Yield tokens as they are sampled. Closing the stream cancels the request."""
        self.check(request)
        remaining = self.context - len(request.prompt)
        sequence = RunningSequence(replace(request, max_tokens=min(request.max_tokens, remaining)))
        stream = self._running[sequence] = _Stream()
        if self._loop_task is None or self._loop_task.done():
            self._has_cache = True
            self._loop_task = time_slicer().start_sampling(self._engine_loop())
        try:
            while True:
                if not stream.items:
                    stream.waiter = asyncio.get_running_loop().create_future()
                    await stream.waiter
                token = stream.items.popleft()
                if isinstance(token, Exception):
                    raise token
                yield token
                if token.finish:
                    return
        finally:
            self._running.pop(sequence, None)

    async def score_prompt(self, request: SampleRequest) -> list[Token]:
        """Return each token of the prompt but the first, with its log-prob at temperature 1."""
        self.check(request)
        if len(request.prompt) < 2:
            return []
        return await time_slicer().run_learner_job(score_prompt_tokens, self._backbone, request)

    @property
    def decode_path(self) -> str:
        """How a forward pass is run, and why any faster way gave way."""
        return self.model_runner.decode_path.description

    async def update_weights(self, learner: Learner, version: int) -> None:
        """Sync a learner's weights. It shares this sampler's model, so nothing but an adapter is copied."""
        await learner.publish(version)

    def free_kv_cache(self) -> None:
        """Free the KV cache, unless a pass may be using it."""
        if self._loop_task is None or self._loop_task.done():
            self._has_cache = False
            COMPUTE_THREAD.submit(self._ranks.run_on_all, self.model_runner.free_kv_cache)

    def offer_kv_cache(self) -> None:
        """Free the KV cache as `free_kv_cache` does, unless there is room to keep it."""
        if not self._keeps_cache:
            self.free_kv_cache()

    async def make_room(self, has_run_out: bool = False) -> bool:
        """Free an idle cache if it takes turns with the learner, and return whether that freed any.

        On an accelerator they take turns unless both fit, and always once the learner has run out of memory.
        """
        takes_turns = has_run_out or not (self._keeps_cache or self._backbone.device.type == "cpu")
        if takes_turns and self._loop_task and not (self._running or self._loop_task.done()):
            await asyncio.wait([self._loop_task], timeout=_LAST_PASS_SECONDS)
        if not (takes_turns and self._has_cache and self._loop_task and self._loop_task.done()):
            return False
        if self._keeps_cache:
            log.warning("Memory ran out, so the KV cache is now freed while the learner works.")
        self._keeps_cache = False
        self.free_kv_cache()
        return True

    def check(self, request: SampleRequest) -> None:
        """Validate a request before it joins the batch, where it would make the others fail too."""
        vocab_size, length = self._backbone.vocab_size, len(request.prompt)
        if not 0 < length < self.context:
            raise InvalidRequestError(f"A prompt needs 1 to {self.context - 1} tokens, not {length}.")
        if request.images and not self._backbone.vision:
            raise InvalidRequestError("This model does not take images.", param="messages")
        if not are_valid_tokens(request.prompt, vocab_size, request.images):
            raise InvalidRequestError(
                f"The prompt has a token outside the model's vocabulary of {vocab_size}."
            )
        if request.max_tokens < 1 or not 0 <= request.temperature < math.inf:
            raise InvalidRequestError("max_tokens must be at least 1, and temperature at least 0.")
        has_bad_top_k = request.top_k is not None and request.top_k < 1
        if not 0 <= request.top_p <= 1 or request.top_logprobs < 0 or has_bad_top_k:
            raise InvalidRequestError(
                "top_p must be from 0 to 1, top_k at least 1, and top_logprobs at least 0."
            )
        if request.adapter not in self._backbone.published:
            raise InvalidRequestError(f"No weights were published as {request.adapter!r}.")

    async def _engine_loop(self) -> None:
        """Run forward passes and hand each token to its stream, until no request is left."""
        await self._wait_for_arrivals()
        adapters_to_retry: list[str | None] = []
        while running := list(self._running):
            if adapters_to_retry:
                running = [seq for seq in running if seq.request.adapter == adapters_to_retry[-1]]
            # On an accelerator, one pass's tokens are handed on while the device runs the next.
            overlap = self._backbone.device.type != "cpu" and not adapters_to_retry
            try:
                sampled = await on_compute_thread(self._run_step, running, overlap) if running else []
            except Exception as error:
                # One adapter's NaN spoils all who share its pass, so each is tried alone.
                if len(adapters := {sequence.request.adapter for sequence in running}) > 1:
                    adapters_to_retry = [*adapters]
                else:
                    self._deliver([(sequence, error) for sequence in running])
                continue
            if sampled or not running:
                del adapters_to_retry[-1:]
            self._deliver(sampled)

    async def _wait_for_arrivals(self) -> None:
        for _ in range(_MAX_WAITS):
            before = len(self._running)
            await asyncio.sleep(self.model_runner.fastest_step_seconds * _WAIT_FRACTION)
            if len(self._running) == before:
                return

    def _deliver(self, outputs: Sequence[tuple[RunningSequence, Token | Exception]]) -> None:
        """Hand tokens and errors to the streams of the requests that have not been cancelled."""
        tokens_per_wake = math.ceil(len(outputs) / _WAKES_PER_PASS)
        for sequence, item in outputs:
            if stream := self._running.get(sequence):
                stream.items.append(item)
                if isinstance(item, Exception) or item.finish:
                    del self._running[sequence]
                elif len(stream.items) < tokens_per_wake:
                    continue
                stream.wake()
