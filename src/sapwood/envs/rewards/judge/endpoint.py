"""The client of a judge's endpoint, which tells an outage from wrong settings and from a reply's fault."""

from collections.abc import Callable, Sequence
from typing import Any

import openai

from sapwood.config.rewards import JudgeRewardSettings
from sapwood.core.errors import InputError, Retry
from sapwood.core.openai_clients import async_endpoint_client
from sapwood.envs.rewards.judge.questions import Candidate, Grade, Question, pairwise, pointwise

Method = Callable[[Sequence[Candidate]], Question]
_ATTEMPTS, _RETRIES, _TIMEOUT_SECONDS = 3, 2, 300
_CONTROL = [Candidate({"prompt": "What is 2 + 2?"}, [], reply) for reply in "45"]
"""Harmless material. If the judge fails on this too, the policy's reply is not the cause."""


class JudgeEndpoint:
    """A judge model behind an OpenAI-compatible API."""

    def __init__(self, settings: JudgeRewardSettings) -> None:
        self._settings = settings
        url, variable = settings.base_url, settings.api_key_env
        self.client = async_endpoint_client(
            url, variable, "reward.api_key_env", max_retries=_RETRIES, timeout=_TIMEOUT_SECONDS
        )

    async def ask(self, method: Method, candidates: Sequence[Candidate]) -> list[Grade] | None:
        """Return a grade for each candidate, or None if the judge fails on these while it grades others."""
        for _ in range(_ATTEMPTS):
            try:
                return await self._request(method(candidates))
            except _NoScore as failure:
                if failure.is_rate_limit:
                    raise Retry(f"the judge is busy: {failure}") from None
                await self.check(method)
        return None

    async def check(self, method: Method) -> None:
        """Raise Retry if the judge is down, and InputError if it is up but gives no score."""
        for _ in range(_ATTEMPTS):
            try:
                await self._request(method(_CONTROL[:1] if method is pointwise else _CONTROL))
                return
            except _NoScore as failure:
                if failure.is_outage:
                    raise Retry(f"the judge is not available: {failure}") from None
                problem = str(failure)
        fix = "Check reward.model, reward.base_url and reward.api_key_env"
        if method is pairwise:
            fix += '. A model that reasons first, or that gives no log-probs, needs "method: listwise"'
        raise InputError(f'the judge "{self._settings.model}" gives no score: {problem}. {fix}.', "reward")

    async def _request(self, question: Question) -> list[Grade]:
        messages: Any = question.messages(self._settings.rubric)
        try:
            answer = await self.client.chat.completions.create(
                model=self._settings.model, messages=messages, **question.parameters
            )
        except openai.APIStatusError as error:
            status, message = error.status_code, error.message.replace(self.client.api_key, "(the key)")
            is_rate_limit = status == 429 and error.code != "insufficient_quota"
            is_outage = is_rate_limit or status in (408, 409) or status >= 500
            raise _NoScore(f"HTTP {status}, {message:.300}", is_outage, is_rate_limit) from None
        except openai.APIConnectionError as error:
            raise _NoScore(error.message.rstrip("."), is_outage=True) from None
        except ValueError:
            raise _NoScore("its response is not JSON") from None
        text = None
        try:
            text = answer.choices[0].message.content
            return question.read(answer.choices[0])
        except (AttributeError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError):
            raise _NoScore(f"it said {text!r:.200}, which has no {question.expected}") from None


class _NoScore(Exception):
    """One request to the judge gave no score."""

    def __init__(self, problem: str, is_outage: bool = False, is_rate_limit: bool = False) -> None:
        super().__init__(problem)
        self.is_outage, self.is_rate_limit = is_outage, is_rate_limit
