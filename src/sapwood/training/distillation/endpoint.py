"""Scoring tokens at an OpenAI-compatible endpoint, with the Completions API's `echo` and `logprobs`.

Prompts are token ids, and log-probs are matched to them by position. Nothing else in a response can be relied
on: SGLang's `text_offset` is always -1, and every server spells a part of a character in its own way.
"""

import asyncio
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import openai
from pydantic import BaseModel, ValidationError

from sapwood.config.teacher import TeacherEndpointSettings
from sapwood.core.episodes import Trace
from sapwood.core.errors import InputError, Retry
from sapwood.core.learning import path_to
from sapwood.core.outages import classify_error
from sapwood.core.redaction import redact
from sapwood.core.retry import TransientError, retry_with_backoff
from sapwood.gateway.vocabulary import Vocabulary
from sapwood.training.teacher import TEACHER_KEY

log = logging.getLogger(__name__)
_PROBE = "the 27 unhurried zookeepers counted 1894 quails. ok?"
_MIN_LOGPROB = -100.0
"""Servers write minus infinity as -9999, and one such advantage would drown a step's others."""
_BAD_PROMPT = (400, 413, 422)
_WAY_OUT = (
    "A teacher's endpoint must answer /completions with `echo` and `logprobs`, as vLLM, SGLang and `sapwood "
    "serve` do. Any other model can teach by example: keep its episodes with `sapwood eval --out DIR "
    "model.name=NAME model.base_url=URL`, and train on them with `algorithm=sft tasks.train=DIR`."
)


class _Logprobs(BaseModel):
    """The `logprobs` of a completion. The first token has none, or a meaningless one."""

    tokens: list[str]
    token_logprobs: list[float | None]
    token_ids: list[int] | None = None


class _NotScored(Exception):
    """The endpoint is up, and gave no log-probs for a prompt."""

    def __init__(self, problem: str, status: int | None = None) -> None:
        super().__init__(problem)
        self.status = status


@dataclass(frozen=True)
class _Dialect:
    """How an endpoint takes a prompt."""

    takes_ids: bool
    added_tokens: int
    """How many tokens, such as BOS, it puts before the prompt."""


class EndpointScorer:
    """The log-probs of a model behind an endpoint, at temperature 1 and under no grammar."""

    def __init__(
        self,
        client: openai.AsyncOpenAI,
        settings: TeacherEndpointSettings,
        vocabulary: Vocabulary,
        patience: float,
    ) -> None:
        """`vocabulary` is the teacher's. An outage is waited out for `patience` seconds, and raises Retry."""
        self._client, self._settings, self._vocabulary = client, settings, vocabulary
        self._patience, self._slots = patience, asyncio.Semaphore(settings.concurrency)
        self._dialect, self._is_down = _Dialect(True, 0), False
        self.problems: list[str] = []
        """Why any sequences of the last call of `score` have no log-probs."""

    @property
    def takes_ids(self) -> bool:
        """Whether the endpoint reads token ids. Otherwise it reads text, and tokenizes that itself."""
        return self._dialect.takes_ids

    async def connect(self) -> None:
        """Check that the endpoint scores text with this tokenizer, and find out how it takes a prompt."""
        ids = self._vocabulary.tokenizer.encode(_PROBE, add_special_tokens=False)
        try:
            echoed = await self._echo(_PROBE)
        except _NotScored as error:
            raise self._refusal(error) from None
        if len(echoed.tokens) < 3 or None in echoed.token_logprobs[1:]:
            raise self._refusal(_NotScored("its response has no log-probs for the prompt"))
        if (added := self._find(ids, echoed)) is None:
            own = [self._vocabulary.decode([id]) for id in ids]
            raise InputError(
                f"the endpoint splits a text into {echoed.tokens[:12]}, and this tokenizer into {own[:12]}. "
                "Name the tokenizer of the model that it serves.",
                f"{TEACHER_KEY}.tokenizer",
            )
        self._dialect = _Dialect(False, added)
        try:
            added = self._find(ids, await self._echo(ids))
        except _NotScored:  # Together's API takes only text
            return
        if added is not None:
            self._dialect = _Dialect(True, added)

    async def score(self, traces: Sequence[Trace]) -> list[list[float]]:
        """Return the log-probs of each trace's sampled tokens, with NaN for any that got none."""
        self.problems = []
        requests: dict[tuple[int, ...], asyncio.Task[list[float]]] = {}
        sources: list[dict[int, tuple[asyncio.Task[list[float]], int]]] = []
        for trace in traces:
            sources.append({})
            for path in _covering_paths(trace):
                if (ids := tuple(trace.tokens[node] for node in path)) not in requests:
                    requests[ids] = asyncio.create_task(self._score_or_skip(ids))
                # Shorter paths are written last, as the longer are likelier to overflow the context.
                sources[-1] |= {node: (requests[ids], position) for position, node in enumerate(path)}
        try:
            await asyncio.gather(*requests.values())
        finally:
            for request in requests.values():
                request.cancel()
            await asyncio.gather(*requests.values(), return_exceptions=True)
        return [
            [request.result()[position] for request, position in (source[node] for node in trace.sampled)]
            for trace, source in zip(traces, sources, strict=True)
        ]

    async def _score_or_skip(self, ids: tuple[int, ...]) -> list[float]:
        bos, score = self._vocabulary.bos_ids, self._score_ids if self.takes_ids else self._score_as_text
        # An endpoint that adds BOS must not be sent the template's too.
        skipped = len(bos) if self._dialect.added_tokens and ids[: len(bos)] == bos else 0
        try:
            async with self._slots:
                return [math.nan] * skipped + await score(list(ids[skipped:]))
        except _NotScored as error:
            if error.status and error.status not in _BAD_PROMPT:
                raise self._refusal(error) from None
            self.problems.append(str(error))
            return [math.nan] * len(ids)

    async def _score_ids(self, ids: list[int]) -> list[float]:
        return _logprobs_of(ids, await self._echo(ids), self._dialect.added_tokens)

    async def _score_as_text(self, ids: list[int]) -> list[float]:
        """Send the tokens' text, and keep the log-probs of those that the endpoint makes of it again."""
        vocabulary, added = self._vocabulary, self._dialect.added_tokens
        text = vocabulary.decode(ids)
        sent = vocabulary.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        controls = set(vocabulary.control_ids.values())
        if [id for id in sent if id in controls] != [id for id in ids if id in controls]:
            raise _NotScored("it takes only text, and would read a message's text as a control token")
        found, logprobs = _logprobs_of(sent, await self._echo(text), added), [math.nan] * len(ids)
        if sent == ids:
            return found
        for start, sent_start, size in SequenceMatcher(None, ids, sent).get_matching_blocks():
            logprobs[start : start + size] = found[sent_start : sent_start + size]
        return logprobs

    def _find(self, ids: Sequence[int], echoed: _Logprobs) -> int | None:
        """Return how many tokens come before the probe's in its echo, or None if it has other tokens."""

        def is_same(id: int, token: str) -> bool:
            # Servers differ in how they write a space. vLLM can be set to write ids.
            spellings = (token, self._vocabulary.decode([id]))
            return token == f"token_id:{id}" or len({re.sub(r"[^!-~]", "", each) for each in spellings}) == 1

        starts = range(min(len(echoed.tokens) - len(ids), 2) + 1)
        return next((start for start in starts if all(map(is_same, ids, echoed.tokens[start:]))), None)

    async def _echo(self, prompt: str | Sequence[int]) -> _Logprobs:
        # SGLang refuses a `max_tokens` of 0, and with `logprobs: 0` it skips the prompt.
        body = {"model": self._settings.name, "prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}
        try:
            response = await retry_with_backoff(lambda: self._post(body | {"temperature": 1}), self._patience)
        except Retry as error:
            raise Retry(f"the teacher's endpoint is not available: {error}") from None
        try:
            # Together returns the prompt apart from the choices.
            return _Logprobs.model_validate((response.get("prompt") or response["choices"])[0]["logprobs"])
        except (AttributeError, LookupError, TypeError, ValidationError):
            raise _NotScored("its response has no log-probs for the prompt") from None

    async def _post(self, body: dict[str, Any]) -> Any:
        try:
            response = await self._client.post("/completions", body=body, cast_to=object)
        except openai.APIError as error:
            status = getattr(error, "status_code", None)
            problem = f"{redact(error.message).rstrip('.'):.300}"
            is_outage = classify_error(error) == "network" and error.code != "insufficient_quota"
            if not is_outage or (
                status == 500 and body["prompt"] == _PROBE and await self._completes_without_echo()
            ):
                raise _NotScored(problem, status) from None
            if self._patience and not self._is_down:
                message = "Waiting for the teacher's endpoint, for up to %g s (rollout.patience): %s."
                log.warning(message, self._patience, problem)
            self._is_down = True
            raise TransientError(problem) from None
        except ValueError:
            raise _NotScored("its response is not JSON") from None
        self._is_down = False
        return response

    async def _completes_without_echo(self) -> bool:
        """Tell whether the endpoint is up. Some answer what they do not support with a server error."""
        body = {"model": self._settings.name, "prompt": _PROBE, "max_tokens": 1}
        try:
            await self._client.post("/completions", body=body, cast_to=object)
        except (openai.APIError, ValueError):
            return False
        return True

    def _refusal(self, error: _NotScored) -> InputError:
        if error.status in (401, 403):
            fix = "Name the environment variable that holds its key."
            return InputError(f"the endpoint refuses the key: {error}. {fix}", f"{TEACHER_KEY}.api_key_env")
        check = "Check the name, and that base_url ends in /v1. " if error.status == 404 else ""
        problem = f'the endpoint does not score text as "{self._settings.name}": {error}.'
        return InputError(f"{problem} {check}{_WAY_OUT}", TEACHER_KEY)


def _logprobs_of(ids: Sequence[int], echoed: _Logprobs, added: int) -> list[float]:
    """Take a prompt's log-probs from its echo, which may end in the one token that was generated."""
    end = added + len(ids)
    has_other_ids = echoed.token_ids is not None and echoed.token_ids[added:end] != list(ids)
    if len(echoed.token_logprobs) - end not in (0, 1) or has_other_ids:
        raise _NotScored(f"it scored other tokens than the {len(ids)} that it was sent")
    logprobs = echoed.token_logprobs[added:end]
    return [math.nan if logprob is None else max(logprob, _MIN_LOGPROB) for logprob in logprobs]


def _covering_paths(trace: Trace) -> list[list[int]]:
    """List the fewest paths from a root that pass through every sampled node, with the longest first."""
    paths: list[list[int]] = []
    covered: set[int] = set()
    for node in reversed(trace.sampled):
        if node not in covered:
            paths.append(path_to(trace, node))
            covered.update(paths[-1])
    return sorted(paths, key=len, reverse=True)
