"""Telling the user about failed episodes, and stopping a run in which nearly all fail."""

import logging
from collections import Counter, deque

from sapwood.contracts.episodes import Failure, Rollout
from sapwood.contracts.errors import RunError

log = logging.getLogger(__name__)
WINDOW, FEWEST_TO_JUDGE = 100, 16
_TREATMENT = {
    "policy": "It counts against the policy",
    "plumbing": "It has run out of attempts and is left out",
    "grader": "It is left out",
}


class Health:
    def __init__(self, max_failure_rate: float) -> None:
        self._limit = max_failure_rate
        self._recent: deque[tuple[Failure, str] | None] = deque(maxlen=WINDOW)
        self._mentioned: set[tuple[str, ...]] = set()

    def observe(self, rollout: Rollout, where: str) -> None:
        """Logs the first failure of each kind. `where` names the episode's task."""
        failure = rollout.failure
        self._recent.append((failure, where) if failure else None)
        if failure and len(self._mentioned) < 20 and _kind(failure) not in self._mentioned:
            self._mentioned.add(_kind(failure))
            treatment = f"{_TREATMENT[failure.fault]}; more like it are counted, but not shown."
            log.warning("%s\n%s", _describe(failure, where), treatment)

    def check(self, *, at_end: bool = False) -> None:
        failed = [entry for entry in self._recent if entry]
        enough = at_end or len(self._recent) >= FEWEST_TO_JUDGE
        if enough and len(failed) > self._limit * len(self._recent):
            [(commonest, _)] = Counter(_kind(failure) for failure, _ in failed).most_common(1)
            example = next(entry for entry in failed if _kind(entry[0]) == commonest)
            raise RunError(
                f"{len(failed)} of the last {len(self._recent)} episodes failed, "
                f"which is above rollout.max_failure_rate.\n{_describe(*example)}"
            )


def _kind(failure: Failure) -> tuple[str, ...]:
    return failure.fault, failure.phase, failure.message.partition(":")[0][:20]


def _describe(failure: Failure, where: str) -> str:
    detail = f"\n{failure.traceback.rstrip()}" if failure.traceback else f" {failure.message}."
    return f"The {failure.phase} failed on {where}:{detail}"
