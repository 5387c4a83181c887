"""Collecting rollouts: a group of episodes for each task, in training and in evaluation."""

import asyncio
import logging
import random
from collections import Counter, deque
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, starmap
from typing import TypeVar

from sapwood.config.manifest import Manifest
from sapwood.core.episodes import Rollout, Split
from sapwood.core.learning import LearnerGroup
from sapwood.core.sampling import Sampler
from sapwood.core.seeds import derive_seed
from sapwood.data.tasks import TaskSet
from sapwood.gateway.settings import ChatSettings
from sapwood.pbt.selection import EpisodeScores
from sapwood.rollout.agents.trl_rewards import TrainerState
from sapwood.rollout.failure_monitor import FailureMonitor
from sapwood.rollout.runner import EpisodeRequest, RolloutRunner
from sapwood.runs.progress import ProgressDisplay
from sapwood.training.batches import make_batch
from sapwood.training.evaluation import HeldOutGroups, failure_floor
from sapwood.training.inputs import RunInputs
from sapwood.training.population import Member, Population
from sapwood.training.returns import Group
from sapwood.training.run_state import RunState

T = TypeVar("T")
log = logging.getLogger(__name__)
_CONCURRENCY_TOO_LOW = (
    "train.max_staleness would let %d episodes run at once, and rollout.concurrency lets %d. "
    "Raise it if they mostly wait for tools."
)


class RolloutCollector:
    """Runs groups of episodes on a run's tasks, with reproducible seeds, and watches their failure rate."""

    def __init__(
        self,
        inputs: RunInputs,
        runner: RolloutRunner,
        adapters: Mapping[str, str | None] | None,
        display: ProgressDisplay,
        sampler: Sampler | None = None,
    ) -> None:
        self.sampler = sampler
        """What the episodes sample from, unless that is another endpoint."""
        self.failure_monitor = FailureMonitor(inputs.manifest.rollout.max_failure_rate)
        self.can_evaluate = "eval" in inputs.tasks
        self._manifest, self._tasks, self._held_out = inputs.manifest, inputs.tasks, inputs.held_out
        self._runner, self._adapters, self._display = runner, adapters, display
        self._progress_key: tuple[Split, int] | None = None
        """The split and step whose episodes the progress display counts."""
        self._finished_early: Counter[int] = Counter()

    def show_progress(self, step: int, episodes: int) -> None:
        """Make the progress display count this step's episodes, some of which may have ended already."""
        self._progress_key = ("train", step)
        self._display.activity("rolling out", episodes)
        for _ in range(self._finished_early.pop(step, 0)):
            self._display.episode_finished()

    async def collect_training(self, step: int, member: Member) -> list[Group]:
        """Roll out one group on each of a step's tasks, which follow from the step's number."""
        count = self._manifest.train.tasks_per_step
        indices = self._tasks["train"].sample_indices(self._manifest.seed, (step - 1) * count, count)
        return await self._training_groups(step, member, indices, collected=0)

    async def collect_more(self, step: int, member: Member, collected: int, count: int) -> list[Group]:
        """Roll out `count` more groups after a step's first `collected`.

        Their tasks are drawn at random, so that later steps keep theirs.
        """
        rng = random.Random(derive_seed(self._manifest.seed, "resample", step, collected))
        indices = rng.choices(range(len(self._tasks["train"])), k=count)
        return await self._training_groups(step, member, indices, collected)

    async def collect_evaluation(self, step: int, learner_group: LearnerGroup | None = None) -> HeldOutGroups:
        """Roll out `eval.samples` episodes on each task of each held-out set."""
        samples, count = self._manifest.eval.samples, sum(map(len, self._held_out.values()))
        self._progress_key = ("eval", step)
        self._display.activity("evaluating", count * samples)
        # Every evaluation has the same seeds, so that a change in its result is the policy's.
        chat = self._eval_chat_settings(learner_group)
        return {
            name: await self._run_groups("eval", step, range(len(tasks)), samples, chat, salt=0, tasks=tasks)
            for name, tasks in self._held_out.items()
        }

    async def score_members(
        self, members: Sequence[Member], step: int, seed: int, count: int, lowest_reward: float | None = None
    ) -> list[EpisodeScores]:
        """Return each population member's rewards on the same `count` tasks.

        These are the training tasks that come next, so that the held-out ones select nothing.
        """
        manifest = self._manifest
        split: Split = "train" if manifest.has_rollouts("train") else "eval"
        start = step * manifest.train.tasks_per_step if split == "train" else 0
        indices = self._tasks[split].sample_indices(manifest.seed if split == "train" else seed, start, count)
        self._progress_key = (split, step)
        self._display.activity("comparing", count * len(members))
        member_groups = await gather_or_cancel(
            self._run_groups(split, step, indices, 1, self._eval_chat_settings(member.learner_group), seed)
            for member in members
        )
        rewards = [[rollout.reward for [rollout] in groups] for groups in member_groups]
        floor = failure_floor(manifest.rollout.failure_reward, [lowest_reward, *chain(*rewards)])
        # Even an unpenalized failure gets the floor here, or a member could win by dropping its worst.
        return [[floor if reward is None else reward for reward in scores] for scores in rewards]

    async def _training_groups(
        self, step: int, member: Member, indices: Sequence[int], collected: int
    ) -> list[Group]:
        algorithm = member.manifest.rl_algorithm
        chat = replace(
            self._eval_chat_settings(member.learner_group),
            temperature=member.manifest.sampling.temperature,
            top_logprobs=algorithm.sampler_top_logprobs,
            routing=member.manifest.model.experts.replay,
            cache_activations=True,
        )
        return await self._run_groups("train", step, indices, algorithm.group_size, chat, step, collected)

    def _eval_chat_settings(self, learner_group: LearnerGroup | None) -> ChatSettings:
        """Return the chat settings of evaluation, from which those of training are derived."""
        manifest, sampling = self._manifest, self._manifest.sampling
        temperature = manifest.eval.temperature
        return ChatSettings.from_manifest(
            manifest,
            temperature=sampling.temperature if temperature is None else temperature,
            adapters=self._adapters,
            adapter_name_map=learner_group.adapter_name_map if learner_group else {},
        )

    async def _run_groups(
        self,
        split: Split,
        step: int,
        indices: Sequence[int],
        group_size: int,
        base_chat: ChatSettings,
        salt: int,
        collected: int = 0,
        tasks: TaskSet | None = None,
    ) -> list[Group]:
        """Run a group of `group_size` episodes on each task, of `tasks` or else of the split.

        `salt`, and the number of groups `collected` before, go into the seeds.
        """
        tasks, train = tasks or self._tasks[split], self._manifest.train
        ended = step - 1 if split == "train" else step
        epoch = ended * train.tasks_per_step / len(self._tasks["train"]) if "train" in self._tasks else 0.0

        async def run_episode(request: EpisodeRequest) -> Rollout:
            rollout = await self._runner.run_member(request)
            if self._progress_key == (split, step):
                self._display.episode_finished()
            else:
                self._finished_early[step] += 1
            return rollout

        async def run_group(position: int, index: int) -> Group:
            task, requests = tasks[index], []  # loaded once for a whole group, since a row may be large
            for sample_index in range(group_size):
                seed = derive_seed(base_chat.seed, split, salt, collected + position, index, sample_index)
                chat = replace(base_chat, seed=seed)
                requests.append(EpisodeRequest(task, index, sample_index, split, step, chat))
            group = await gather_or_cancel(map(run_episode, requests))
            state = TrainerState(ended, train.steps, epoch)
            scored = await self._runner.score_group(requests[0], group, state)
            return [replace(rollout, task=task) for rollout in scored] if split == "eval" else scored

        groups = await gather_or_cancel(starmap(run_group, enumerate(indices)))
        # In task order: failures finish first, and would otherwise look more common than they are.
        for group in groups:
            self.failure_monitor.observe(group, tasks.location_of(group[0].task_index))
        return groups


async def gather_or_cancel(jobs: Iterable[Coroutine[None, None, T]]) -> list[T]:
    """Run coroutines concurrently. The first error cancels the others, and is raised unwrapped."""
    try:
        async with asyncio.TaskGroup() as running:
            started = [running.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [task.result() for task in started]


class RolloutQueue:
    """Starts each step's rollouts up to `train.max_staleness` steps early, and hands them out in order.

    Synchronous training is a queue of one.
    """

    def __init__(
        self, manifest: Manifest, collector: RolloutCollector, population: Population, state: RunState
    ) -> None:
        self._train, self._collector = manifest.train, collector
        self._population, self._state = population, state
        self._running: deque[asyncio.Task[list[list[Group]]]] = deque()
        at_once = (self._train.max_staleness + 1) * self._episodes_per_step()
        if self._train.max_staleness and at_once > manifest.rollout.concurrency:
            log.info(_CONCURRENCY_TOO_LOW, at_once, manifest.rollout.concurrency)

    @property
    def is_idle(self) -> bool:
        """Whether no later step's rollouts are running."""
        return not self._running

    async def rollout(self, step: int) -> list[list[Group]]:
        """Return a step's groups for each member of the population. Steps must be asked for in order.

        Staleness is bounded by when a step's episodes may start, so slow ones are never dropped.
        """
        # No rollout starts beyond the next PBT step, at which its member may be replaced.
        last = min(step + self._train.max_staleness, max(self._population.next_pbt_step, step))
        for coming in range(step + len(self._running), last + 1):
            self._running.append(asyncio.create_task(self._collect_all(coming, list(self._population))))
        self._collector.show_progress(step, self._episodes_per_step())
        return await self._running.popleft()

    async def aclose(self) -> None:
        """Cancel the rollouts that are still running."""
        for step in self._running:
            step.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _episodes_per_step(self) -> int:
        return self._train.tasks_per_step * sum(
            member.manifest.rl_algorithm.group_size for member in self._population
        )

    async def _collect_all(self, step: int, members: list[Member]) -> list[list[Group]]:
        return await gather_or_cancel(self._collect(step, member) for member in members)

    async def _collect(self, step: int, member: Member) -> list[Group]:
        """Roll out a member's groups, and with dynamic sampling more in place of zero-variance ones."""
        manifest = member.manifest
        groups = await self._collector.collect_training(step, member)
        for _ in range(manifest.rl_algorithm.resample_rounds):
            batch = make_batch(
                groups, manifest, member.learner_group.learner_for_role, self._state.lowest_reward
            )
            missing = manifest.train.tasks_per_step - (len(groups) - batch.flat_groups)
            if missing <= 0:
                break
            groups += await self._collector.collect_more(step, member, len(groups), missing)
        return groups
