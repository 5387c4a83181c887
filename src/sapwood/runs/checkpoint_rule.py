"""The one rule that says which checkpoint a run stands for, and the sentence that explains the choice."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sapwood.core.errors import InputError
from sapwood.runs.checkpoints import MARKER, Checkpoints
from sapwood.runs.evaluations import score_evaluations
from sapwood.runs.files import read_record, read_rows
from sapwood.runs.results import EVALS, STAGES, Run, is_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChosenCheckpoint:
    """The checkpoint that a command uses, and how it stands among those of its run."""

    path: Path
    step: int
    name: str
    """Such as "step 40", or "step 40 of stage 1"."""
    reason: str
    """Such as "step 40, the latest and the best of 5 evaluated (held-out reward 0.910)"."""
    is_doubtful: bool
    """It was not evaluated, or it scored below the weights that its training began with."""

    @property
    def run(self) -> Run:
        """The run, or the stage, that holds the checkpoint."""
        return Run(self.path.parent.parent)

    def announce(self) -> None:
        """Log the choice, as a warning if it is doubtful."""
        log.log(logging.WARNING if self.is_doubtful else logging.INFO, "Using %s.", self.reason)


def choose_checkpoint(
    source: str | os.PathLike[str], *, latest: bool = False, label: str = ""
) -> ChosenCheckpoint:
    """Choose the checkpoint that a run stands for: the best on its held-out tasks, or else the latest.

    A run in stages stands for its latest stage that has a checkpoint. A checkpoint stands for itself.

    Args:
        source: The folder of a run, or of one of its checkpoints.
        latest: Whether to take a run's latest checkpoint, whatever it scored.
        label: What errors call the source, if the user knows it by another name than its path.
    """
    path = Path(source).expanduser().absolute()  # an agent may change the working folder before weights load
    if is_checkpoint(path):
        return describe_checkpoint(path)
    if not is_run(path):
        raise InputError(f"{label or source} is not a run folder, nor one of a run's checkpoints.")
    run = Run(path)
    if checkpoint := run.checkpoint if latest else run.best:
        return describe_checkpoint(checkpoint)
    raise InputError(f"{label or source} has no checkpoint yet.")


def is_checkpoint(path: Path) -> bool:
    """Tell whether a folder is a checkpoint that lies in its run, or a link to one."""
    return (path / MARKER).exists() and is_run(path.resolve().parent.parent)


def describe_checkpoint(path: Path, *, suggest: bool = True) -> ChosenCheckpoint:
    """Say how one of a run's checkpoints stands: its held-out score, and which are better or later.

    Without `suggest`, the sentence leaves out `--latest`, for a command that does not take it.
    """
    path = path if is_run(path.parent.parent) else path.resolve()
    run, step = path.parent.parent, _step_of(path)
    rows = {row["step"]: row for row in read_rows(run / EVALS)}
    checkpoints = Checkpoints(run)
    scores = checkpoints.scores = score_evaluations([*rows.values()])
    last = max((kept.step for kept in checkpoints.kept()), default=step)
    best = next((ranked.step for ranked in checkpoints.best()), None)

    def score(of: int) -> str:
        measure = "reward" if scores[of][0] else "loss"
        failed = rows[of].get("failed_episodes")
        return f"held-out {measure} {rows[of][measure]:.3f}" + (f", {failed} failed" if failed else "")

    trained = [scores[other] for other in scores if other]
    title = f"the best of {len(trained)} evaluated" if len(trained) > 1 else "the only one evaluated"
    if best is not None and any(other > scores[best] for other in trained):
        title = "the best that is still kept"
    is_stage = run.parent.name == STAGES and is_run(run.parent.parent)
    name = f"step {step} of stage {run.name}" if is_stage else f"step {step}"
    titles = " and ".join(words for words, of in (("the latest", last), (title, best)) if of == step)
    standing = f" ({score(step)})" if step in scores else ", which was not evaluated"
    clauses = [", ".join(filter(None, [name, titles])) + standing]
    if is_worse := step in scores and 0 in scores and scores[step][:2] < scores[0][:2]:
        start = "the stage before" if is_stage and run.name != "0" else "the untrained model"
        clauses.append(f"it scored below {start} ({score(0)})")
    if best is not None and best != step:
        clauses.append(f"step {best} is {title} ({score(best)})")
    elif best == step != last:
        outcome = f"scored worse ({score(last)})" if last in scores else "was not evaluated"
        clauses.append(f"step {last} is later but {outcome}{': --latest' if suggest else ''}")
    return ChosenCheckpoint(path, step, name, "; ".join(clauses), is_worse or step not in scores)


def _step_of(checkpoint: Path) -> int:
    if not (name := re.fullmatch(r"step-([0-9]+)", checkpoint.name)):  # a copy under another name
        return int(read_record(checkpoint / MARKER).get("step", 0))
    return int(name[1])


def checkpoint_keys(chosen: ChosenCheckpoint | None) -> dict[str, str]:
    """Return the keys that name a checkpoint in a command's JSON, or none for weights that are no run's."""
    return {"checkpoint": str(chosen.path), "checkpoint_reason": chosen.reason} if chosen else {}
