"""A run's held-out sets as a whole: what it says of them, and that no stage trains on another's share."""

import logging
from collections.abc import Sequence

from sapwood.config.backends import ExternalTrainerSettings
from sapwood.config.loading import RUN_MANIFEST, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.core.errors import InputError
from sapwood.data.duplicates import task_key
from sapwood.data.shares import GROUP_BY_HINT
from sapwood.data.tasks import TaskSet
from sapwood.runs.results import LIVE_TRAFFIC, Run
from sapwood.training.inputs import RunInputs

log = logging.getLogger(__name__)


def announce_held_out(stages: Sequence[RunInputs]) -> None:
    """Say what each share holds out, or that nothing is held out and how to change that."""
    sets = ((name, tasks.share) for stage in stages for name, tasks in stage.held_out.items())
    shares = ((name, share.summary, share.is_coarse) for name, share in sets if share)
    for name, summary, is_coarse in dict.fromkeys(shares):
        line = f"Holding out, as {name}, {summary}" if name else f"Holding out {summary}"
        if is_coarse:
            log.warning("%s %s", line, GROUP_BY_HINT)
        else:
            log.info("%s", line)
    last = stages[-1]
    is_external = "train" in last.tasks and isinstance(last.manifest.backend, ExternalTrainerSettings)
    if not any(stage.held_out for stage in stages):
        log.warning("Nothing is held out, so nothing will show that the model got better. %s", _remedy(last))
    elif last.other_sets and is_external:
        message = "%s evaluates only the first held-out set. `sapwood eval` takes all of them."
        log.warning(message, last.manifest.backend.name)


def _remedy(inputs: RunInputs) -> str:
    manifest = inputs.manifest
    if isinstance(manifest.tasks.train, int):
        return "To evaluate on 100 more tasks, add tasks.eval=100."
    reward = " and a reward" if manifest.has_rollouts("eval") and not manifest.has_reward else ""
    return f"To hold out a fifth of the tasks, add tasks.eval=0.2{reward}."


def check_stages_keep_shares(stages: Sequence[RunInputs]) -> None:
    """Raise InputError if a stage with a smaller share, or none, trains on what a later stage holds out."""
    for number, stage in enumerate(stages):
        for later_number, later in enumerate(stages[number + 1 :], number + 1):
            if (
                share := later.manifest.tasks.held_out_share
            ) <= stage.manifest.tasks.held_out_share or "train" not in stage.tasks:
                continue
            shares = (tasks for tasks in later.held_out.values() if tasks.share)
            held_out = {key for tasks in shares for key in _keys(tasks)}
            if leaked := sum(key in held_out for key in _keys(stage.tasks["train"])):
                raise InputError(
                    f"stage {later_number} holds out {leaked:,} of the rows that this stage trains on. "
                    f"Hold out the same share here, {share:g}, or set tasks.eval outside `stages`.",
                    f"stages.{number}.tasks.eval",
                )


def _keys(tasks: TaskSet) -> list[str]:
    return [task_key(tasks.identity(index)).text for index in range(len(tasks))]


def warn_if_share_was_trained_on(manifest: Manifest, run: Run) -> None:
    """Warn if a run is evaluated on a share of its own training tasks that it did not hold out."""
    now, then = manifest.tasks, load_manifest(run.path / RUN_MANIFEST).tasks
    is_own_source = (
        now.eval_from is None and isinstance(now.train, type(then.train)) and now.train == then.train
    )
    is_other_share = now.held_out_share > then.held_out_share or now.group_fields != then.group_fields
    if (
        now.held_out_share
        and is_own_source
        and is_other_share
        and run.result.tasks_fingerprint != LIVE_TRAFFIC
    ):
        message = "%s did not hold out this share, so it was trained on tasks that are now evaluated."
        log.warning(message, run.path)
