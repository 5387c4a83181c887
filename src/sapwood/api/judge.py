"""Measuring a manifest's judge on labelled episodes."""

import asyncio
from collections.abc import Sequence
from functools import partial

from sapwood.config.manifest import Manifest
from sapwood.config.rewards import JudgeRewardSettings, reward_terms
from sapwood.core.errors import InputError, Retry, RunError
from sapwood.core.retry import TransientError, retry_with_backoff
from sapwood.core.seeds import derive_seed
from sapwood.envs.rewards.judge.agreement import JudgeReport, measure
from sapwood.envs.rewards.judge.labelled import Labelled, choose_groups
from sapwood.envs.rewards.judge.verifier import METHODS, Judgement, JudgeVerifier
from sapwood.runs.progress import ProgressDisplay
from sapwood.training.collector import gather_or_cancel

_GROUPS_AT_ONCE = 8


def find_judge(manifest: Manifest, method: str | None) -> JudgeRewardSettings:
    """Return the settings of a manifest's one judge, with another method if one is given."""
    judges = [term for term in reward_terms(manifest.reward) if isinstance(term, JudgeRewardSettings)]
    if len(judges) != 1:
        fix = (
            "Name a manifest with one, such as reward: {name: judge, model: ..., base_url: ..., rubric: ...}"
        )
        raise InputError(f"it has {len(judges) or 'no'} judges. {fix}.", "reward")
    return judges[0].model_copy(update={"method": method or judges[0].method})


async def measure_judge(
    manifest: Manifest,
    settings: JudgeRewardSettings,
    episodes: Sequence[Labelled],
    limit: int,
    display: ProgressDisplay,
) -> JudgeReport:
    """Have a judge grade up to `limit` groups as it would in training, and compare it with their labels."""
    groups, within_tasks = choose_groups(episodes, limit, manifest.seed)
    if not groups:
        raise InputError(f"no two of the {len(episodes):,} labelled episodes have different labels.")
    verifier, slots = JudgeVerifier(settings), asyncio.Semaphore(_GROUPS_AT_ONCE)

    async def attempt(number: int) -> Judgement:
        candidates = [episode.candidate for episode in groups[number]]
        try:
            return await verifier.judge(candidates, derive_seed(manifest.seed, number))
        except Retry as outage:
            raise TransientError(str(outage)) from None

    async def judge(number: int) -> Judgement:
        async with slots:
            judgement = await retry_with_backoff(partial(attempt, number), manifest.rollout.patience)
        for _ in groups[number]:
            display.episode_finished()
        return judgement

    display.activity("judging", sum(map(len, groups)))
    async with verifier.endpoint.client:
        try:
            await verifier.endpoint.check(METHODS[settings.method])
            return measure(groups, await gather_or_cancel(map(judge, range(len(groups)))), within_tasks)
        except Retry as outage:
            raise RunError(f"{outage}.") from None
