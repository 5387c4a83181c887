"""Answers that are equal as mathematics, by math-verify."""

import logging
import re
import threading
from decimal import Decimal
from functools import lru_cache
from typing import Any

from sapwood.contracts.episodes import Episode, Task
from sapwood.data.shapes import ShapeError
from sapwood.manifest.rewards import Math
from sapwood.verifiers.replies import marked
from sapwood.verifiers.verifier import Verifier, answer_of, right_answers

_SECONDS = 5
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:(?:\{,\}|\\,|,\\!|[\u202f\u00a0])\d{3})+(?!\d)")
_WITH_UNIT = re.compile(r"\\?[$€£]?\s*(-?\d[\d,]*(?:\.\d+)?(?:/\d+)?)(?:\s+(?!pi\b)[^\W\d]{2,}[\w/^ ]*)?\.?")
_SCALE = re.compile(r"\b(hundred|thousand|million|billion|trillion)", re.IGNORECASE)


class MathVerifier(Verifier[Math]):
    def prepare(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would print whole replies
        _formula("1")

    def expected(self, task: Task) -> list[str]:
        """Each may be a whole worked solution."""
        given = answer_of(task, self.settings.answer_field, "solution")
        texts = (
            f"{Decimal(repr(it)):f}" if isinstance(it, float) else str(it).strip()
            for it in right_answers(given)
        )
        return [marked(it) or it for it in texts]

    async def grade(self, expected: list[str], reply: str, episode: Episode | None) -> float | None:
        from math_verify import verify

        if not (right := [parsed for it in expected for parsed in _formula(it)]):
            raise ShapeError(f"the task's answer cannot be read as mathematics: {expected!r:.80}")
        answer = marked(reply)
        if not (given := _parsed(reply) if answer is None else _formula(answer)):
            return None
        return bool(verify(right, given, timeout_seconds=_limit()))


@lru_cache(maxsize=1024)
def _formula(answer: str) -> list[Any]:
    answer = answer.strip("*` ")
    if (number := _WITH_UNIT.fullmatch(answer)) and not _SCALE.search(answer):
        answer = number[1]
    is_delimited = re.search(r"(?<!\\)\$.*(?<!\\)\$|\\\(|\\\[", answer, re.DOTALL)
    return _parsed(answer if is_delimited else f"\\boxed{{{answer}}}") if answer else []


def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    text = _GROUPED.sub(lambda it: re.sub(r"\D", "", it[0]), text.replace("\N{MINUS SIGN}", "-"))
    found: list[Any] = parse(text, parsing_timeout=_limit())
    return found


def _limit() -> Any:
    """Its time limit is a signal, which only the main thread can have."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
