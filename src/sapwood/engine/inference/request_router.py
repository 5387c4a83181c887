"""Routing requests among ranks: each goes where its prefix is cached, unless that rank is too busy."""

from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from itertools import count
from weakref import WeakKeyDictionary, finalize

from sapwood.core.sampling import Token
from sapwood.engine.distributed.ranks import Ranks
from sapwood.engine.inference.model_runner import ModelRunner, SequenceUpdate, StepOutput
from sapwood.engine.inference.sequence import RunningSequence

_PROMPTS_REMEMBERED = 1024
_MAX_LOAD_IMBALANCE = 16
"""How many requests a rank may have beyond the idlest one's, and still get another for its cache's sake."""


class RequestRouter:
    """Assigns each sequence to a rank, and runs a sampling step on all ranks at once."""

    def __init__(self, model_runner: ModelRunner, ranks: Ranks) -> None:
        self._model_runner, self._ranks, self._numbers = model_runner, ranks, count()
        self._assignments: WeakKeyDictionary[RunningSequence, tuple[int, int]] = WeakKeyDictionary()
        """Each sequence's rank and number."""
        self._recent: deque[tuple[tuple[int, ...], int]] = deque(maxlen=_PROMPTS_REMEMBERED)
        self._ended: list[int] = []

    def step(self, running: Sequence[RunningSequence], overlap: bool = False) -> list[StepOutput]:
        """Run `ModelRunner.step` on every rank, and extend the sequences with what comes back."""
        loads = Counter(self._assignments[seq][0] for seq in running if seq in self._assignments)
        updates: list[list[SequenceUpdate]] = [[] for _ in range(self._ranks.world_size)]
        for sequence in running:
            request, start = sequence.request, None
            if sequence not in self._assignments:
                rank, number = self._choose_rank(request.prompt, loads), next(self._numbers)
                self._assignments[sequence] = rank, number
                finalize(sequence, self._ended.append, number)
                loads[rank] += 1
                start = request, sequence.tokens[len(request.prompt) :]
            rank, number = self._assignments[sequence]
            updates[rank].append((number, start))
        ended = [self._ended.pop() for _ in range(len(self._ended))]
        jobs = [partial(self._model_runner.step_replicas, entries, ended, overlap) for entries in updates]
        by_number = {self._assignments[sequence][1]: sequence for sequence in running}
        try:
            results = self._ranks.run_each(jobs)
        except Exception:
            self._assignments.clear()  # the other ranks' copies have tokens that never arrived
            raise
        outputs = [(by_number[number], token) for entries in results for number, token in entries]
        for sequence, token in outputs:
            if isinstance(token, Token):
                sequence.tokens.append(token.id)
        return outputs

    def _choose_rank(self, prompt: tuple[int, ...], loads: Counter[int]) -> int:
        """Return the rank that last had a prefix of this prompt, or else the one with the fewest requests."""
        rank = min(range(self._ranks.world_size), key=loads.__getitem__)
        for earlier, earlier_rank in self._recent:
            # Comparing one token first spares copying most prompts.
            if prompt[len(earlier) - 1 : len(earlier)] == earlier[-1:] and prompt[: len(earlier)] == earlier:
                rank = earlier_rank if loads[earlier_rank] < loads[rank] + _MAX_LOAD_IMBALANCE else rank
                break
        self._recent.appendleft((prompt, rank))
        return rank
