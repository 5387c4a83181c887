"""The comparison of two evaluations for the dashboard, with where each side's episodes are stored."""

from typing import NamedTuple

from sapwood.core.errors import InputError
from sapwood.runs.comparison import compare_scores
from sapwood.runs.dashboard.episode_search import EpisodeAddress, episodes_by_stage
from sapwood.runs.dashboard.sources import Source
from sapwood.runs.metrics import Row
from sapwood.runs.results import Run
from sapwood.runs.task_scores import NotEvaluatedError, TaskScores, kept_scores, run_scores

# A task's fields come with its episodes, once it is chosen.
_WITHOUT_TASKS = {side: {"__all__": {"task"}} for side in ("better", "worse")}


class Side(NamedTuple):
    """One side of a comparison."""

    source: Source
    step: int
    eval_set: str | None


def compare_sources(a: Side, b: Side) -> Row:
    """Compare two evaluations. If that cannot be done, the result has only a `problem`."""
    try:
        scores_a, scores_b = _scores(*a), _scores(*b)
        comparison = compare_scores(scores_a, scores_b).model_dump(exclude=_WITHOUT_TASKS)
    except NotEvaluatedError as error:
        return {"problem": f"{error} Evaluate it again with `sapwood eval RUN --out DIR`, and choose that."}
    except InputError as error:
        return {"problem": str(error)}
    comparison["a"]["start"] = _first_address(a.source, scores_a)
    comparison["b"]["start"] = _first_address(b.source, scores_b)
    return comparison


def _scores(source: Source, step: int, held_out: str | None) -> TaskScores:
    if source.kind == "run":
        return run_scores(Run(source.path), step, source.name).only(held_out)
    return kept_scores(source.path, source.name).only(held_out)


def _first_address(source: Source, scores: TaskScores) -> str:
    """Return the address of the first episode in the scores' file."""
    folders = [stage.run for stage in episodes_by_stage(source.path)]
    step = int(scores.episodes.stem.removeprefix("eval-"))
    return str(EpisodeAddress(folders.index(scores.episodes.parent.parent), "eval", step, 0))
