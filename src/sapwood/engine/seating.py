"""Sampling on all ranks at once. A request goes where its prompt's beginning is cached, if there is room."""

from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from itertools import count
from weakref import WeakKeyDictionary, finalize

from sapwood.contracts.errors import Refused
from sapwood.contracts.sampling import Token
from sapwood.engine.decoding import Generation
from sapwood.engine.ranks import Ranks
from sapwood.engine.stepper import News, Stepper

_PROMPTS_REMEMBERED = 1024
_SLACK = 16
"""How many requests a rank may have beyond the idlest one's, and still get another for its cache's sake."""


class Seating:
    def __init__(self, stepper: Stepper, ranks: Ranks) -> None:
        self._stepper, self._ranks, self._numbers = stepper, ranks, count()
        self._seats: WeakKeyDictionary[Generation, tuple[int, int]] = WeakKeyDictionary()
        """Its rank and its number."""
        self._recent: deque[tuple[tuple[int, ...], int]] = deque(maxlen=_PROMPTS_REMEMBERED)
        self._ended: list[int] = []

    def run(self, running: Sequence[Generation]) -> list[tuple[Generation, Token | Refused]]:
        loads = Counter(self._seats[it][0] for it in running if it in self._seats)
        news: list[list[News]] = [[] for _ in range(self._ranks.count)]
        for it in running:
            if is_new := it not in self._seats:
                self._seats[it] = rank, number = self._place(it.request.prompt, loads), next(self._numbers)
                finalize(it, self._ended.append, number)
                loads[rank] += 1
            rank, number = self._seats[it]
            news[rank].append((number, it.request if is_new else None, len(it.tokens), it.tokens[-1]))
        ended = [self._ended.pop() for _ in range(len(self._ended))]
        found = self._ranks.each([partial(self._stepper.run_copies, own, ended) for own in news])
        by_number = {self._seats[it][1]: it for it in running}
        return [(by_number[number], token) for own in found for number, token in own]

    def _place(self, prompt: tuple[int, ...], loads: Counter[int]) -> int:
        rank = min(range(self._ranks.count), key=loads.__getitem__)
        for earlier, seat in self._recent:
            if prompt[len(earlier) - 1 : len(earlier)] == earlier[-1:] and prompt[: len(earlier)] == earlier:
                rank = seat if loads[seat] < loads[rank] + _SLACK else rank
                break
        self._recent.appendleft((prompt, rank))
        return rank
