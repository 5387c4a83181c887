"""Playing groups of episodes on tasks. Training and evaluation differ only in what they do with them."""

import asyncio
import random
from collections import Counter
from collections.abc import Mapping, Sequence

from sapwood.contracts.episodes import Rollout, Split
from sapwood.contracts.seeds import derive_seed
from sapwood.gateway.chat import ChatSettings
from sapwood.rollout.health import Health
from sapwood.rollout.runner import Assignment, Runner
from sapwood.runs.progress import Display
from sapwood.training.inputs import Inputs

Group = Sequence[Rollout]


class Games:
    def __init__(
        self, inputs: Inputs, runner: Runner, adapters: Mapping[str, str | None] | None, display: Display
    ) -> None:
        self.health = Health(inputs.manifest.rollout.max_failure_rate)
        self.can_evaluate = "eval" in inputs.tasks
        self._manifest, self._tasks = inputs.manifest, inputs.tasks
        self._runner = runner
        self._adapters = adapters
        self._display = display
        self._shown: tuple[Split, int] | None = None
        self._finished_early: Counter[int] = Counter()

    def show(self, step: int) -> None:
        """Makes the display count this step's episodes, some of which may have ended already."""
        self._shown = ("train", step)
        self._display.activity("playing", self._manifest.train.tasks_per_step * self._manifest.rl.group_size)
        for _ in range(self._finished_early.pop(step, 0)):
            self._display.episode_finished()

    async def for_training(self, step: int) -> list[Group]:
        manifest = self._manifest
        count = manifest.train.tasks_per_step
        drawn = self._tasks["train"].draw(manifest.seed, (step - 1) * count, count)
        return await self._play("train", step, drawn, manifest.rl.group_size, manifest.sampling.temperature)

    async def more_for_training(self, step: int, played: int, count: int) -> list[Group]:
        """Groups after a step's first `played`, on tasks drawn at random so that later steps keep theirs."""
        manifest = self._manifest
        chance = random.Random(derive_seed(manifest.seed, "resample", step, played))
        drawn = chance.choices(range(len(self._tasks["train"])), k=count)
        return await self._play(
            "train", step, drawn, manifest.rl.group_size, manifest.sampling.temperature, played
        )

    async def for_evaluation(self, step: int) -> list[Group]:
        settings, count = self._manifest.eval, len(self._tasks["eval"])
        temperature = (
            self._manifest.sampling.temperature if settings.temperature is None else settings.temperature
        )
        self._shown = ("eval", step)
        self._display.activity("evaluating", count * settings.samples)
        return await self._play("eval", step, range(count), settings.samples, temperature)

    async def _play(
        self, split: Split, step: int, indices: Sequence[int], size: int, temperature: float, played: int = 0
    ) -> list[Group]:
        manifest, tasks = self._manifest, self._tasks[split]
        top = manifest.rl.top_logprobs if split == "train" and manifest.rl.score_centering else 0

        async def play(place: int, member: int) -> Rollout:
            index = indices[place]
            chat = ChatSettings(
                # Every evaluation has the same seeds, so that a change in its result is the policy's.
                seed=derive_seed(
                    manifest.seed, split, step if split == "train" else 0, played + place, index, member
                ),
                max_tokens=manifest.sampling.max_tokens,
                temperature=temperature,
                stop=tuple(manifest.sampling.stop),
                max_turns=manifest.rollout.max_turns,
                adapters=self._adapters,
                history=manifest.rollout.history,
                top_logprobs=top,
            )
            rollout = await self._runner.play(Assignment(tasks[index], index, member, split, step, chat))
            if self._shown == (split, step):
                self._display.episode_finished()
            else:
                self._finished_early[step] += 1
            return rollout

        try:
            async with asyncio.TaskGroup() as running:
                started = [
                    [running.create_task(play(place, member)) for member in range(size)]
                    for place in range(len(indices))
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        groups: list[Group] = [[episode.result() for episode in group] for group in started]
        # In task order: failures finish first, and would otherwise look more common than they are.
        for group in groups:
            self.health.observe(group, tasks.where(group[0].task_index))
        return groups
