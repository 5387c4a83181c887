"""Measuring a policy. Each episode has a seed of its own, which is the same in every evaluation."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from sapwood.classic.envs.ticks import Arena, Move
from sapwood.classic.play import env_seed
from sapwood.classic.scores import Score, Scores
from sapwood.classic.squad import Squad
from sapwood.contracts.seeds import derive_seed
from sapwood.manifest.classic import ClassicEval
from sapwood.runs.intervals import student
from sapwood.runs.results import Evaluation

log = logging.getLogger(__name__)
Watcher = Callable[[Mapping[str, Move]], None]


def play_episodes(
    squad: Squad, arena: Arena, settings: ClassicEval, seed: int, watcher: Watcher | None = None
) -> list[list[Score]]:
    """Each member's scores. Every episode is played out, so that short ones are not favoured."""
    width, cut_off = arena.count // squad.members, 0
    found: list[list[Score]] = [[] for _ in range(squad.members)]
    with torch.random.fork_rng():
        torch.manual_seed(derive_seed(seed, "eval"))
        for first in range(0, settings.episodes, width):
            seeds = [env_seed(seed, "eval", first + copy) for copy in range(width)]
            frame = arena.reset(seeds * squad.members, once=True)
            players, scores = squad.players(settings.deterministic), Scores(frame)
            waited_for = np.tile(np.arange(width) + first < settings.episodes, squad.members)
            for _ in range(settings.max_steps):
                before = frame.ticks
                actions = {name: player.act(before[name]) for name, player in players.items()}
                frame = arena.step(actions)
                scores.add(frame)
                if watcher:
                    watcher({name: Move(before[name], it, frame.ticks[name]) for name, it in actions.items()})
                if not (waited_for := waited_for & ~frame.over).any():
                    break
            for copy in np.flatnonzero(waited_for).tolist():
                scores.finish(copy)
                cut_off += 1
            for score in sorted(scores.finished, key=lambda score: score.copy):
                member, copy = divmod(score.copy, width)
                found[member] += [replace(score, copy=first + copy)] * (first + copy < settings.episodes)
    if cut_off:
        log.warning(
            "%d episodes were cut off by eval.max_steps, after %d steps.", cut_off, settings.max_steps
        )
    return found


def summarise(scores: list[Score]) -> Evaluation:
    rewards, teams = [it.reward for it in scores], sorted({name for it in scores for name in it.teams})
    roles = {name: fmean(it.teams[name] for it in scores if name in it.teams) for name in teams}
    return Evaluation(
        reward=fmean(rewards),
        interval=student(rewards),
        episodes=len(scores),
        roles=roles if roles.keys() - teams[:1] else {},
    )
