"""Taking a step whenever enough rewards are pending, and going back to a checkpoint."""

import asyncio
import json
import logging
import time
from contextlib import suppress
from pathlib import Path

from sapwood.contracts.cancelling import uninterrupted
from sapwood.contracts.errors import InputError
from sapwood.contracts.learning import Accumulated, AdamStep, Loss, Team
from sapwood.diagnosis.watching import Watch
from sapwood.gateway.exchange import Rejected
from sapwood.live.ledger import Ledger
from sapwood.manifest.schema import Manifest
from sapwood.runs.checkpoints import Checkpoint
from sapwood.runs.files import FORMAT, read_record
from sapwood.runs.folder import RunFolder
from sapwood.training.batches import Batch, make_batch
from sapwood.training.journal import Journal
from sapwood.training.metrics import Update
from sapwood.training.stepping import adam_at, take_rounds
from sapwood.training.updates import Planned, plan, summed_up

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
_COUNT = "rewards.json"
log = logging.getLogger(__name__)


def rewards_used(checkpoint: Path) -> int:
    return int(read_record(checkpoint / _COUNT)["used"])


class Trainer:
    """The sampler has its own copy of each adapter, so only publishing can affect a request."""

    def __init__(
        self, manifest: Manifest, folder: RunFolder, team: Team, ledger: Ledger, loss: Loss | None
    ) -> None:
        self.checkpoints = folder.checkpoints
        self.version = folder.result.steps
        """The step whose weights are being served."""
        self.error: str | None = None
        """Why the last update failed, until one succeeds."""
        self._manifest, self._folder, self._team = manifest, folder, team
        self._ledger, self._loss = ledger, loss
        self._journal = Journal(manifest, folder, team, self.version)
        self._watch = Watch(manifest, folder)
        self._turn = asyncio.Lock()
        self._is_sound = True
        """False while a learner may hold part of a gradient, or part of a step."""

    async def start(self) -> None:
        await self._save()
        await self._ledger.release(self._ledger.used)
        await self._publish(self.version)

    async def run(self) -> None:
        """Until it is cancelled. A batch that fails stays pending, and is tried again."""
        pause = FIRST_PAUSE
        try:
            while True:
                started = time.perf_counter()
                await self._ledger.wait_for(self._manifest.train.tasks_per_step)
                try:
                    async with self._turn:
                        await self._learn(started)
                    self.error, pause = None, FIRST_PAUSE
                    await asyncio.to_thread(self._watch.look, self.version)
                except Exception as error:
                    self.error = str(error) or repr(error)
                    log.error("An update failed, and is tried again in %g s: %s", pause, self.error)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, LONGEST_PAUSE)
        finally:
            async with self._turn:
                await self._try_to_save()

    async def roll_back(self, step: int, discard_pending: bool) -> None:
        """It is a step of its own, so that versions only rise and the latest checkpoint is the one in use."""
        received = self._ledger.total
        async with self._turn:
            started, journal, kept = time.perf_counter(), self._journal, self.checkpoints.kept()
            if (checkpoint := next((it for it in kept if it.step == step), None)) is None:
                message = f"There is no checkpoint of step {step}. Those kept are {[it.step for it in kept]}."
                raise Rejected(404, message, "checkpoint_not_found")
            checkpoint.verify()
            used = max(received if discard_pending else 0, self._ledger.used)
            await self._load(checkpoint)
            self._folder.rewind(journal.step)
            new, discarded = journal.step + 1, used - self._ledger.used
            row = {"step": new, "seconds": time.perf_counter() - started, "reward": None}
            journal.log_metrics(new, {**row, "rolled_back_to": step, "discarded_rewards": discarded})
            journal.weights_are_ahead = True  # if saving fails, the rollback has not happened
            await self._write_checkpoint(used)
            self._ledger.used, self.error = used, None
            journal.weights_are_ahead, self._is_sound = False, True
            await self._publish(new)
            log.info("step %d  rolled back to step %d", new, step)
            await self._ledger.release(used)

    async def _learn(self, waited_from: float) -> None:
        if not self._is_sound:
            await uninterrupted(self._recover())
        manifest, started = self._manifest, time.perf_counter()
        if self._ledger.pending < manifest.train.tasks_per_step:  # a rollback has discarded them
            return
        self._is_sound = False
        groups = [[rollout] for rollout in await self._ledger.upcoming(manifest.train.tasks_per_step)]
        batch = make_batch(groups, manifest, self._team.trained_as)
        rounds = await plan(batch, self._team, manifest, self._loss)
        first = [await planned.accumulate() for updates in rounds[:1] for planned in updates]
        await uninterrupted(self._apply(batch, rounds, first, started - waited_from, started))
        if self._journal.step - self.checkpoints.kept()[-1].step >= manifest.train.checkpoint_every:
            await uninterrupted(self._try_to_save())

    async def _apply(
        self,
        batch: Batch,
        rounds: list[list[Planned]],
        first: list[Accumulated],
        waited: float,
        started: float,
    ) -> None:
        """The weights, the log and the count of rewards move together."""
        manifest, journal, step = self._manifest, self._journal, self._journal.step + 1
        taken = await take_rounds(rounds, first, manifest, step, journal)
        update = Update(*summed_up(taken), adam_at(manifest, step).lr, waited, time.perf_counter() - started)
        await asyncio.to_thread(journal.log_batch, step, batch)
        journal.log_metrics(step, metrics := journal.describe(step, batch, update))
        self._ledger.used += len(batch.groups)
        self._is_sound = True
        await self._publish(step)
        note = "  (no update: the rewards tell no reply from another)" if batch.skipped else ""
        log.info("step %d  reward %.3f  %.1f s%s", step, metrics["reward"], update.learn_seconds, note)

    async def _recover(self) -> None:
        """As after a crash, but first the last whole step is saved, if the weights are still that step's."""
        await self._try_to_save()
        checkpoint = self.checkpoints.latest()
        if checkpoint is None:
            raise InputError(f"{self._folder.path} has lost its checkpoints.")
        await self._load(checkpoint)
        self._folder.rewind(checkpoint.step)
        self._ledger.rewind(rewards_used(checkpoint.path))
        self._journal = Journal(self._manifest, self._folder, self._team, checkpoint.step)
        self._is_sound = True
        await self._publish(checkpoint.step)

    async def _load(self, checkpoint: Checkpoint) -> None:
        self._is_sound, self._journal.weights_are_ahead = False, True
        for learner in self._team.learners.values():
            await learner.step(AdamStep(lr=0))  # clears the gradient
        await self._team.load(checkpoint.path)

    async def _publish(self, version: int) -> None:
        for learner in self._team.learners.values():
            await learner.publish(version)
        self.version = version

    async def _try_to_save(self) -> None:
        try:
            await self._save()
        except Exception as error:
            log.error("Step %d could not be saved, so its rewards are kept: %s", self._journal.step, error)
            with suppress(OSError):
                self.checkpoints.discard_unfinished()  # it may hold the last of the disk

    async def _save(self) -> None:
        journal = self._journal
        if not journal.weights_are_ahead and all(it.step < journal.step for it in self.checkpoints.kept()):
            await self._write_checkpoint(self._ledger.used)
            await self._ledger.release(self._ledger.used)

    async def _write_checkpoint(self, used: int) -> None:
        checkpoint = self.checkpoints.begin(self._journal.step)
        await self._team.save(checkpoint.path)
        (checkpoint.path / _COUNT).write_text(json.dumps({"format": FORMAT, "used": used}))
        await asyncio.to_thread(self.checkpoints.commit, checkpoint, self._manifest.train.keep_checkpoints)
