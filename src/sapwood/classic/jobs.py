"""Whole classic jobs: training in a run folder, and evaluating."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean

from sapwood.classic.assembly import evaluation_arena, open_course, open_squad
from sapwood.classic.envs.ticks import Arena
from sapwood.classic.evaluation import play_episodes, summarise
from sapwood.classic.play import Course
from sapwood.classic.squad import Squad
from sapwood.contracts.errors import RunError
from sapwood.contracts.seeds import derive_seed
from sapwood.manifest.classic import ClassicManifest
from sapwood.manifest.loading import RUN_MANIFEST
from sapwood.runs.files import read_record, write_record
from sapwood.runs.folder import LOG, RunFolder
from sapwood.runs.progress import Display
from sapwood.runs.results import Evaluation, Metrics
from sapwood.runs.saved_manifest import check_classic_resumable, save_classic

POSITION = "position.json"
log = logging.getLogger(__name__)


def evaluate(manifest: ClassicManifest, checkpoint: Path | None) -> Evaluation:
    with (
        closing(evaluation_arena(manifest)) as arena,
        open_squad(manifest, arena.teams, derive_seed(manifest.seed, 0), checkpoint, resume=False) as squad,
    ):
        return summarise(play_episodes(squad, arena, manifest.eval, manifest.seed)[0])


def train(
    manifest: ClassicManifest, folder: RunFolder, resume: bool, display: Display, stopping: Callable[[], bool]
) -> None:
    """Once `stopping` says so, it saves and returns."""
    if resume and not (resume := (folder.path / RUN_MANIFEST).exists()):
        log.info("There is no run in %s to resume, so it starts from the beginning.", folder.path)
    if resume:
        check_classic_resumable(manifest, folder.path)
    checkpoint = folder.checkpoints.latest() if resume else None
    saved, step = (checkpoint.path, checkpoint.step) if checkpoint else (None, 0)
    done = read_record(saved / POSITION)["done"] if saved else 0
    seed = derive_seed(manifest.seed, done)
    with ExitStack() as stack:
        arena = stack.enter_context(closing(evaluation_arena(manifest)))
        squad = stack.enter_context(open_squad(manifest, arena.teams, seed, saved, resume=True))
        course = stack.enter_context(closing(open_course(manifest, squad, seed, saved)))
        # The folder is touched only now that nothing in the input can still turn out to be wrong.
        if resume:
            folder.rewind(step)
            log.info("Resuming %s after %s %s.", folder.path, f"{done:,}", manifest.unit.replace("_", " "))
        else:
            folder.start("")
            log.info("Training in %s.", folder.path)
        save_classic(manifest, folder.path)
        display.copy_to(folder.path / LOG)
        try:
            is_done = _Loop(manifest, squad, course, arena, folder, display, step, done).run(stopping)
        except KeyboardInterrupt:
            folder.update(status="interrupted")
            raise
        except Exception as error:
            folder.update(status="failed", error=str(error) or repr(error))
            raise
        folder.update(status="completed" if is_done else "interrupted")
        if not is_done:
            log.warning("Stopped. Go on with: sapwood train %s --resume", folder.path)


class _Loop:
    """A step is a row of the metrics. `done` counts what the run's length is given in."""

    def __init__(
        self,
        manifest: ClassicManifest,
        squad: Squad,
        course: Course,
        arena: Arena,
        folder: RunFolder,
        display: Display,
        step: int,
        done: int,
    ) -> None:
        self._manifest, self._squad, self._course, self._arena = manifest, squad, course, arena
        self._folder, self._display = folder, display
        self._step, self._done, self._total = step, done, manifest.length

    def run(self, stopping: Callable[[], bool]) -> bool:
        """Returns whether it came to the end."""
        train, total, evaluate_every = self._manifest.train, self._total, self._manifest.eval.every
        log_every = train.log_every or math.ceil(total / 50)
        save_every = train.checkpoint_every or 5 * math.ceil(total / 50)
        periods = [it for it in (log_every, save_every, evaluate_every) if it]
        self._display.activity("training")
        if not self._step:
            self._evaluate("baseline")
        while (before := self._done) < total and not stopping():
            self._advance(min(total, *((before // it + 1) * it for it in periods)), stopping, log_every)
            if self._done >= total or stopping() or self._done // save_every > before // save_every:
                self._save()
            if (
                evaluate_every
                and before // evaluate_every < self._done // evaluate_every
                and self._done < total
            ):
                self._evaluate(None)
        if self._done >= total:
            self._evaluate("final")
        elif self._step and not ((latest := self._folder.checkpoints.latest()) and latest.step == self._step):
            self._save()
        return self._done >= total

    def _advance(self, goal: int, stopping: Callable[[], bool], log_every: int) -> None:
        agents, started, before = self._squad.agents, time.perf_counter(), self._done
        while self._done < goal and not stopping():
            for agent in agents.values():
                agent.progress = self._done / self._total
            self._done += self._course.step()
        seconds, self._step = time.perf_counter() - started, self._step + 1
        metrics: Metrics = {"step": self._step, self._manifest.unit: self._done, "seconds": seconds}
        metrics |= {"steps_per_second": (self._done - before) / seconds, **self._course.report()}
        metrics |= {"loss": None, "grad_norm": None, **self._learning()}
        self._folder.log_step(self._step, metrics)
        steps = self._step + max(math.ceil(self._total / log_every) - self._done // log_every, 0) * (
            self._done < self._total
        )
        self._display.step_finished(self._step, steps, metrics)

    def _learning(self) -> Metrics:
        """Means over teams, and each team's own if there are several."""
        reports = {name: agent.report() for name, agent in self._squad.agents.items()}
        own = {
            (name, key): float(it.mean()) for name, report in reports.items() for key, it in report.items()
        }
        if not all(map(math.isfinite, own.values())):
            raise RunError("Training has diverged: the loss is not finite. Try a lower algorithm.lr.")
        metrics: Metrics = {key: fmean(own[it] for it in own if it[1] == key) for _, key in own}
        return metrics | {f"roles/{name}/{key}": it for (name, key), it in own.items() if len(reports) > 1}

    def _save(self) -> None:
        if not all(it.isfinite().all() for it in self._squad.state().values()):
            raise RunError("Training has diverged: a weight is not finite. Try a lower algorithm.lr.")
        checkpoint = self._folder.checkpoints.begin(self._step)
        self._squad.save(checkpoint.path)
        self._course.save(checkpoint.path)
        write_record(checkpoint.path / POSITION, {"done": self._done})
        self._folder.checkpoints.commit(checkpoint, self._manifest.train.keep_checkpoints)

    def _evaluate(self, key: str | None) -> None:
        manifest = self._manifest
        self._display.activity("evaluating")
        evaluation = summarise(play_episodes(self._squad, self._arena, manifest.eval, manifest.seed)[0])
        self._folder.log_evaluation(self._step, evaluation)
        self._folder.update(**{key: evaluation} if key else {})
        when = f"after {self._done:,} {manifest.unit.replace('_', ' ')}" if self._step else "before training"
        log.info("Evaluation %s: %s", when, evaluation.summary())
        self._display.activity("training")
