"""The folders of a run that trains in stages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sapwood.config.manifest import Manifest
from sapwood.runs import removals
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.files import append_row, json_lines, read_rows
from sapwood.runs.folder import RunFolder
from sapwood.runs.results import EVALS, METRICS, STAGES, Metrics, Result, Run
from sapwood.runs.saved_manifest import save_stages


class StageFolder(RunFolder):
    """A stage's run folder, inside the whole run's, whose result and logs it keeps up to date."""

    def __init__(
        self,
        parent: RunFolder,
        manifests: Sequence[Manifest],
        before: Sequence[Result],
        known_baseline: Evaluation | None,
    ) -> None:
        """`before` has the earlier stages' results, which may give this one's `known_baseline`."""
        super().__init__(parent.path / STAGES / str(len(before)))
        self.root, self.stage = parent.path, len(before)
        self._parent, self._manifests = parent, manifests
        self._before, self._known_baseline = tuple(before), known_baseline
        self._steps_before = sum(result.steps for result in before)

    def start(self, fingerprint: str) -> None:
        """Begin this stage, and with the first stage the whole run."""
        if not self._before:
            self._parent.start("")
        else:
            self._recall_naming()
        save_stages(self._manifests, self.root)
        self.path.mkdir(parents=True, exist_ok=True)
        super().start(fingerprint)
        merge_stage_logs(self.root)

    def rewind(self, step: int) -> None:
        """Cut this stage back to a step, and the whole run's logs with it."""
        self._recall_naming()
        save_stages(self._manifests, self.root)
        super().rewind(step)
        merge_stage_logs(self.root)

    def update(self, **changes: Any) -> None:
        """Change this stage's result, and derive the whole run's from those of its stages."""
        super().update(**changes)
        results, result = (*self._before, self.result), self.result
        is_last = len(results) == len(self._manifests) or self.skips_later_stages
        self._parent.update(
            status="running" if result.status == "completed" and not is_last else result.status,
            steps=self._steps_before + result.steps,
            baseline=results[0].baseline,
            final=result.final if is_last else None,
            drift=next(filter(None, (each.drift for each in reversed(results))), None),
            stop_reason=result.stop_reason if is_last else None,
            error=result.error,
            skipped_tasks=result.skipped_tasks,
            stages=results,
        )

    def log_step(self, step: int, metrics: Metrics) -> None:
        """Append a step's metrics to this stage's log and to the whole run's."""
        append_row(self.root / METRICS, _with_global_step(metrics, len(self._before), self._steps_before))
        super().log_step(step, metrics)

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        """Append an evaluation to this stage's log and to the whole run's."""
        row = {"step": step, **evaluation.model_dump()}
        append_row(self.root / EVALS, _with_global_step(row, len(self._before), self._steps_before))
        super().log_evaluation(step, evaluation)

    def evaluation_at(self, step: int) -> Evaluation | None:
        """Return a step's evaluation. The baseline may be the last evaluation of the stage before."""
        if step == 0 and self._known_baseline and not super().evaluation_at(0):
            self.log_evaluation(0, self._known_baseline)
        return super().evaluation_at(step)

    def _recall_naming(self) -> None:
        """Carry over the one field of the whole run's result that its stages do not give."""
        self._parent.result = Result(is_named_after_project=Run(self.root).result.is_named_after_project)


def merge_stage_logs(parent: Path) -> None:
    """Rewrite the whole run's logs from those of its stages."""
    for name in (METRICS, EVALS):
        rows, steps = [], 0
        for number, stage in enumerate(Run(parent).stages):
            rows += [_with_global_step(row, number, steps) for row in read_rows(stage.path / name)]
            steps += stage.result.steps
        removals.rewrite_log(parent / name, json_lines(rows))


def _with_global_step(row: dict[str, Any], stage: int, steps_before: int) -> dict[str, Any]:
    return {"stage": stage, **row, "step": steps_before + row["step"], "stage_step": row["step"]}
