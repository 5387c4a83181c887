"""From a manifest's settings to the built-in reward that they name."""

from collections.abc import Mapping
from typing import Any

from sapwood.data.tasks import TaskSet
from sapwood.manifest.rewards import Own, Term, terms_of
from sapwood.verifiers.code import CodeVerifier
from sapwood.verifiers.json_fit import JsonVerifier
from sapwood.verifiers.judge import JudgeVerifier
from sapwood.verifiers.maths import MathVerifier
from sapwood.verifiers.sql import SqlVerifier
from sapwood.verifiers.text import ExactVerifier, RegexVerifier
from sapwood.verifiers.verifier import Verifier

_KINDS: Mapping[str, type[Verifier[Any]]] = {
    "math": MathVerifier,
    "exact": ExactVerifier,
    "regex": RegexVerifier,
    "json_schema": JsonVerifier,
    "code": CodeVerifier,
    "sql": SqlVerifier,
    "judge": JudgeVerifier,
}


def verifier_of(term: Term) -> Verifier[Any]:
    return _KINDS[term.name](term)


def check_tasks(reward: Any, tasks: TaskSet) -> None:
    """Raises InputError at the first task that a built-in reward could not grade."""
    verifiers = [verifier_of(it) for it in terms_of(reward) if not isinstance(it, Own)]
    for index, task in enumerate(tasks) if verifiers else ():
        with tasks.naming(index):
            for verifier in verifiers:
                verifier.expected(task)
