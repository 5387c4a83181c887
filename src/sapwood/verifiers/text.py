"""Rewards for a reply's letters: an exact answer, or a pattern."""

import re
import unicodedata
from typing import Any

from sapwood.contracts.episodes import Episode, Reward, Task
from sapwood.manifest.rewards import Exact, Regex
from sapwood.verifiers.replies import marked, reply_text
from sapwood.verifiers.verifier import Verifier, answer_of, right_answers

_LEAD = re.compile(r"\banswer(?: is\b:?|\W{0,2}:)(?:\*\*(?=\s))?\s*([^\n]*)", re.IGNORECASE)
_AROUND = "\"'`*_()[]!?,;:\u201c\u201d\u2018\u2019"
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


class ExactVerifier(Verifier[Exact]):
    def expected(self, task: Task) -> set[str]:
        answers = right_answers(answer_of(task, self.settings.answer_field, "golden_answers", "answers"))
        return {self._plain(marked(str(it)) or str(it)) for it in answers}

    async def grade(self, expected: set[str], reply: str, episode: Episode | None) -> float | None:
        if (answer := marked(reply)) is None:
            answer = reply if self._plain(reply) in expected else [reply, *_LEAD.findall(reply)][-1]
        answer = re.sub(r"^\\text(?:bf)?\{(.*)\}$", r"\1", answer.strip())
        return self._plain(answer) in expected if answer else None

    def _plain(self, text: str) -> str:
        """Signs and points within a word stay: -3, 3.5 and C++ are not 3, 35 and C."""
        if not self.settings.normalize:
            return text.strip()
        folded = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
        words = [word for it in folded.split() if (word := it.lstrip(_AROUND).rstrip(_AROUND + "."))]
        words = words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") else words
        return " ".join(it.replace(",", "") if _THOUSANDS.fullmatch(it) else it for it in words) or folded


class RegexVerifier(Verifier[Regex]):
    async def reward(self, task: Task, result: Any, episode: Episode | None = None) -> Reward:
        """Reasoning that the result holds is searched too, since a format may ask for it."""
        text = result if isinstance(result, str) else reply_text(result)
        return Reward(float(bool(re.search(self.settings.pattern, text))))
