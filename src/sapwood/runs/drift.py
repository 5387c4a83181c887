"""The record of a model's drift on general prompts, and the rule that calls it forgetting."""

import re
from collections.abc import Sequence
from pathlib import Path

from sapwood.runs.evaluations import Record, Text
from sapwood.runs.files import read_rows

DRIFT = "drift.jsonl"
STARTING_REPLIES = "starting_replies.json"
"""The starting model's replies to the general prompts, which is all that a run needs to keep of it."""
_LOST_SHARE, _LEAST_KL = 1 / 3, 0.25
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean run words together, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class DriftReply(Record):
    """A general prompt, with the beginnings of the starting model's reply and of the trained model's."""

    prompt: Text
    before: Text
    after: Text
    is_lost: bool
    """The starting model answered it, and the trained one does not."""


class Drift(Record):
    """How far a model has moved from the starting model on general prompts."""

    step: int
    kl: float
    """The KL divergence from the starting model, in nats for each token of that model's replies."""
    answered: int
    """The prompts that the starting model answered, but for any on which the trained one reasons on."""
    lost: int
    """Those of them that the trained model does not answer."""
    forgot: bool
    """Whether this counts as forgetting."""
    role: str | None = None
    """The role whose own adapter this is of, where that has drifted further than the shared one."""
    replies: tuple[DriftReply, ...] = ()

    def summary(self) -> str:
        """Describe the drift in one line."""
        kept = (
            f"still answers {self.answered - self.lost} of {self.answered} general prompts"
            if self.answered
            else ""
        )
        return ", ".join(filter(None, (f"KL {self.kl:.3f} a token", kept, self.role and f"as {self.role}")))


def is_forgetting(kl: float, prompts: int, answered: int, lost: int) -> bool:
    """Tell whether a model that could chat has lost much of that. The figures are in docs/benchmarks.md."""
    could_chat = answered > prompts / 2
    return could_chat and lost >= _LOST_SHARE * answered and kl >= _LEAST_KL


def has_answer(reply: str, answers: Sequence[str], before: str) -> bool:
    """Tell whether a reply has one of the answers, or without any, a third of the starting reply's words."""
    words = _words(reply)
    if answers:
        return any(f" {' '.join(_words(answer))} " in f" {' '.join(words)} " for answer in answers)
    expected = set(_words(before))
    return bool(expected) and len(expected.intersection(words)) >= len(expected) / 3


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def drift_at(run: Path, step: int) -> Drift | None:
    """Return the drift that a run, or a stage, measured at a step."""
    return next((Drift.model_validate(row) for row in read_rows(run / DRIFT) if row["step"] == step), None)
