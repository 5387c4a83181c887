"""The doctor's checks of evaluation: overfitting, and held-out tasks that are also trained on."""

import math
from collections.abc import Iterator
from statistics import NormalDist, fmean
from typing import Any

from sapwood.config.manifest import Manifest
from sapwood.runs.doctor.findings import Finding
from sapwood.runs.doctor.history import RunHistory
from sapwood.runs.doctor.significance import trend
from sapwood.runs.evaluations import score_evaluations
from sapwood.runs.results import TOLERATED_LEAK, Run

_LOSS_RISE = 0.1
_FIXES = {
    "reward": "Read the highest-reward episodes for reward hacking. Then fix `reward`, widen tasks.train, "
    "or set algorithm.kl.",
    "loss": "Lower train.epochs or train.steps, or widen tasks.train.",
}


def overfitting(history: RunHistory[Manifest]) -> Iterator[Finding]:
    """Find that training improves while the held-out result has become worse than its best."""
    scores = score_evaluations(history.evaluations.rows)
    *earlier, last = [row for row in history.evaluations.rows if row["step"] in scores] or [{}]
    key = "loss" if last.get("reward") is None else "reward"
    earlier = [row for row in earlier if row.get(key) is not None]
    if not earlier:
        return
    best = max(earlier, key=lambda row: scores[row["step"]])
    # The best of many is partly luck, so each comparison gets its share of alpha (Bonferroni).
    if not _is_worse(last, best, key, history.alpha / len(earlier)):
        return
    trained, sign = ("reward", 1) if history.manifest.has_rollouts("train") else ("loss", -1)
    since = history.all_steps.where(lambda row: best["step"] <= row["step"] <= last["step"])[trained]
    if trend(since, history.alpha) == sign:
        part = max(len(since) // 5, 1)
        yield Finding(
            "overfitting",
            "Training improves while the held-out result gets worse",
            f"From step {best['step']} to {last['step']} the training {trained} went from "
            f"{fmean(since[:part]):.3g} to {fmean(since[-part:]):.3g}, and the held-out {key} from "
            f"{best[key]:.3g} to {last[key]:.3g}.",
            f"{_FIXES[trained]} With eval.every, train.keep_best keeps the best checkpoint, and "
            "train.early_stopping ends the run.",
        )


def _is_worse(last: dict[str, Any], best: dict[str, Any], key: str, alpha: float) -> bool:
    """Test whether the last evaluation is significantly worse than the best.

    A loss is measured on the same rows without sampling, so only the size of its rise is in question.
    """
    if key == "loss":
        return bool(last[key] - best[key] > _LOSS_RISE * abs(best[key]))
    if not (last.get("interval") and best.get("interval")):
        return False
    quantile = NormalDist().inv_cdf
    widths = (row["interval"][1] - row["interval"][0] for row in (last, best))
    error = math.hypot(*widths) / (2 * quantile(0.975))
    return bool(best[key] - last[key] > quantile(1 - alpha) * error)


def shared_tasks(history: RunHistory[Manifest]) -> Iterator[Finding]:
    """Find held-out tasks that are also training tasks."""
    shared, count = Run(history.path).result.shared_tasks or (0, 0)
    if shared > TOLERATED_LEAK * count:
        yield Finding(
            "shared_tasks",
            "Held-out tasks are also training tasks",
            f"{shared:,} of the {count:,} tasks in tasks.eval are in tasks.train, and may be memorised.",
            "Remove them from tasks.train, or give tasks.eval others.",
        )
