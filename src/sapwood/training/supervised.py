"""The loop for `sft`, `dpo` and `ilql`: encode a step's rows, and take a step on them."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sapwood.contracts.cancelling import uninterrupted
from sapwood.contracts.episodes import Split
from sapwood.contracts.learning import Accumulated, Example, Loss, Team
from sapwood.contracts.sampling import DEFAULT_ADAPTER
from sapwood.evolution.selection import Scores
from sapwood.manifest.algorithms import Algorithm, Dpo, Ilql
from sapwood.objectives.ilql import ilql_loss
from sapwood.objectives.supervised import dpo_loss, sft_loss
from sapwood.runs.progress import Display
from sapwood.runs.results import ALL_TOO_LONG, Evaluation, Metrics
from sapwood.training.games import Games
from sapwood.training.inputs import Inputs
from sapwood.training.journal import Journal
from sapwood.training.lessons import Lessons, demonstrations, preferences, rewarded
from sapwood.training.members import Member, Troupe
from sapwood.training.stepping import adam_at, take_step

_ROWS_MEASURED_AT_ONCE = 64


class Course:
    """A run's rows, as examples and their loss."""

    def __init__(self, inputs: Inputs, lessons: Lessons, team: Team) -> None:
        self.tasks = inputs.tasks
        self._algorithm, self._lessons, self._team = inputs.manifest.algorithm, lessons, team

    async def examples(self, split: Split, indices: Sequence[int]) -> list[Example]:
        lessons = await asyncio.to_thread(list, self._lessons.encode(self.tasks[split], indices))
        if isinstance(self._algorithm, Ilql):
            return rewarded(lessons)
        if not (lessons and isinstance(self._algorithm, Dpo)):
            return demonstrations(lessons)
        scores = await self._team.reference(DEFAULT_ADAPTER).score([lesson.trace for lesson in lessons])
        return preferences(lessons, scores)

    def loss(self, split: Split, algorithm: Algorithm | None = None) -> Loss:
        """`algorithm` is a member's own."""
        if isinstance(it := algorithm or self._algorithm, Dpo):
            return partial(dpo_loss, beta=it.beta, nll=it.nll if split == "train" else 0.0)
        return partial(ilql_loss, settings=it) if isinstance(it, Ilql) else sft_loss

    async def compare(self, members: Sequence[Member], step: int, seed: int, count: int) -> list[Scores]:
        """Minus the loss of each of some held-out rows. It is the run's own loss, whatever a member's is."""
        scores: list[list[float]] = [[] for _ in members]
        for index in self.tasks["eval"].draw(seed, 0, min(count, len(self.tasks["eval"]))):
            if examples := await self.examples("eval", [index]):
                for own, member in zip(scores, members, strict=True):
                    learner = member.team.learners[DEFAULT_ADAPTER]
                    own.append(-(await learner.measure(examples, self.loss("eval"))).loss)
        return [*scores]

    async def measure(self, team: Team | None = None) -> Evaluation:
        """The held-out loss, as a mean over all tokens, or over all pairs."""
        sums: Counter[str] = Counter()
        indices, rows, total = range(len(self.tasks["eval"])), 0, 0
        for start in indices[::_ROWS_MEASURED_AT_ONCE]:
            if examples := await self.examples("eval", indices[start : start + _ROWS_MEASURED_AT_ONCE]):
                found = (
                    await (team or self._team).learners[DEFAULT_ADAPTER].measure(examples, self.loss("eval"))
                )
                tokens = sum(len(it.trace.sampled) for it in examples)
                size = len(examples) if isinstance(self._algorithm, Dpo) else tokens
                sums.update({name: size * it for name, it in {"loss": found.loss, **found.metrics}.items()})
                rows, total = rows + len(examples), total + size
        means = {name: sums[name] / total for name in ("loss", "accuracy", "margin") if name in sums}
        return Evaluation.model_validate({"rows": rows, **means})


class SupervisedLoop:
    def __init__(
        self,
        inputs: Inputs,
        course: Course,
        games: Games | None,
        troupe: Troupe,
        journal: Journal,
        display: Display,
    ) -> None:
        """With `games`, held-out tasks are played. Without, their loss is measured."""
        self._manifest, self._course, self._games = inputs.manifest, course, games
        self._troupe, self._journal, self._display = troupe, journal, display

    async def run(self) -> None:
        """Goes on from the journal's step to the last."""
        manifest, journal, course = self._manifest, self._journal, self._course
        count = manifest.train.tasks_per_step
        await self._evaluate_if_due()
        for step in range(journal.step + 1, manifest.train.steps + 1):
            self._display.activity("learning")
            started = time.perf_counter()
            drawn = course.tasks["train"].draw(manifest.seed, (step - 1) * count, count)
            examples = await course.examples("train", drawn)
            gradients = [await self._gradient(it, examples) for it in self._troupe.members]
            await uninterrupted(self._apply(step, examples, gradients, started))
            await uninterrupted(journal.save_checkpoint_if_due())
            await self._evaluate_if_due()

    async def _gradient(self, member: Member, examples: Sequence[Example]) -> Accumulated | None:
        loss = self._course.loss("train", member.manifest.algorithm)
        return await member.team.learners[DEFAULT_ADAPTER].accumulate(examples, loss) if examples else None

    async def _apply(
        self, step: int, examples: Sequence[Example], gradients: Sequence[Accumulated | None], started: float
    ) -> None:
        train, members = self._manifest.train, self._troupe.members
        learnt = [await self._step(step, *it) for it in zip(members, gradients, strict=True)]
        metrics: Metrics = {
            "step": step,
            "seconds": time.perf_counter() - started,
            **self._troupe.merged(learnt),
            "epoch": step * train.tasks_per_step / len(self._course.tasks["train"]),
            "rows": len(examples),
            "long_rows": train.tasks_per_step - len(examples),
            "tokens": sum(len(it.trace.tokens) for it in examples),
            "tokens_trained": sum(len(it.trace.sampled) for it in examples),
            "tokens_computed": sum(it.tokens_computed for it in gradients if it),
        }
        self._journal.log_metrics(step, metrics)
        self._display.step_finished(step, train.steps, metrics)
        with self._journal.unfinished():
            await self._troupe.evolve_if_due(step, self._compare)

    async def _step(self, step: int, member: Member, gradient: Accumulated | None) -> Metrics:
        adam = adam_at(member.manifest, step)
        if isinstance(it := member.manifest.algorithm, Ilql):
            adam = replace(adam, head_lr=adam_at(member.manifest, step, it.head_lr).lr)
        if not gradient:
            return {"loss": None, "skipped": ALL_TOO_LONG, "lr": adam.lr}
        norm = await take_step(member.team.learners[DEFAULT_ADAPTER], adam, step, self._journal)
        return {"loss": gradient.loss, **gradient.metrics, "grad_norm": norm, "lr": adam.lr}

    async def _compare(self, members: Sequence[Member], step: int, seed: int, count: int) -> list[Scores]:
        for member in members if self._games else ():
            await member.publish(step)
        return await (self._games or self._course).compare(members, step, seed, count)

    async def _evaluate_if_due(self) -> None:
        if "eval" in self._course.tasks and self._journal.needs_evaluation():
            await self._evaluate()
        await self._journal.take_stock()

    async def _evaluate(self) -> None:
        journal, leader = self._journal, self._troupe.members[self._troupe.leader]
        if self._games:
            await leader.publish(journal.step)
            groups = await self._games.for_evaluation(journal.step, leader.team)
            journal.log_evaluation_episodes(groups)
            journal.log_evaluation(groups)
        else:
            self._display.activity("evaluating")
            journal.keep_evaluation(await self._course.measure(leader.team))
