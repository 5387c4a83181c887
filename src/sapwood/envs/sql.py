"""`sql`: the model tries queries on a database, and is graded on its last."""

import re

from sapwood.contracts.episodes import Step
from sapwood.envs.questions import Question
from sapwood.verifiers.replies import reply_text, tagged
from sapwood.verifiers.sql import is_query, query_in

_ASKS = re.compile(r"```\s*sql|<(answer|solution|sql)>", re.IGNORECASE)
_DONE = re.compile(r"\W*done\b", re.IGNORECASE)


class SqlQuestion(Question):
    brief = (
        "Answer the question with a SQLite query. Write a query in a ```sql block to see its result. "
        'When the result is the answer, reply "Done". Your last query is graded.'
    )
    _last = ""

    def posed(self, question: str) -> str:
        hint = f"\nHint: {it}" if (it := self.task.get("evidence")) else ""  # BIRD's
        return f"{self.expected.database.schema}\n\n{question}{hint}"

    def step(self, action: str) -> Step:
        self.turn += 1
        query = query_in(reply := reply_text(action))
        if self._last and not _ASKS.search(reply) and (_DONE.match(reply) or not is_query(query or "")):
            query = None  # closing words often quote a part of the query, or its result
        is_repeated = query == query_in(self._last)
        self._last = reply if query else self._last
        is_final = tagged(reply, "answer") is not None or tagged(reply, "solution") is not None
        if not query or is_final or is_repeated or self.turn == self.settings.turns:
            return self.graded(self._last)
        return Step(self.expected.database.query(query, self.settings.rows))
