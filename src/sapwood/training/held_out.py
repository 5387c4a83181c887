"""What a run says of its held-out sets when it starts."""

import logging
from collections.abc import Sequence

from sapwood.config.backends import ExternalTrainerSettings
from sapwood.config.loading import RUN_MANIFEST, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.config.tasks import held_out_key
from sapwood.data.shares import GROUP_BY_HINT
from sapwood.runs.results import LIVE_TRAFFIC, TOLERATED_LEAK, Run
from sapwood.training.inputs import RunInputs

log = logging.getLogger(__name__)


def announce_held_out(stages: Sequence[RunInputs]) -> None:
    """Say what each share holds out, which held-out tasks are trained on, or that nothing is held out."""
    sets = ((name, tasks.share) for stage in stages for name, tasks in stage.held_out.items())
    shares = ((name, share.summary, share.is_coarse) for name, share in sets if share)
    for name, summary, is_coarse in dict.fromkeys(shares):
        line = f"Holding out, as {name}, {summary}" if name else f"Holding out {summary}"
        if is_coarse:
            log.warning("%s %s", line, GROUP_BY_HINT)
        else:
            log.info("%s", line)
    leaks = {(name, *shared): None for stage in stages for name, shared in stage.shared_tasks.items()}
    for name, shared, count in leaks:
        if shared > TOLERATED_LEAK * count:
            message = "%d of the %d tasks in tasks.%s are also trained on, so their scores will be too high."
            log.warning(message, shared, count, held_out_key(name))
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


def warn_if_share_was_trained_on(manifest: Manifest, run: Run) -> None:
    """Warn if a run is evaluated on a share of its own training tasks that it did not hold out."""
    now, then = manifest.tasks, load_manifest(run.path / RUN_MANIFEST).tasks
    is_own_source = (
        now.eval_from == then.eval_from
        and isinstance(now.train, type(then.train))
        and now.train == then.train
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
