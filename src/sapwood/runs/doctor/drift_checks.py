"""The doctor's check for catastrophic forgetting."""

import json
from collections.abc import Iterator

from sapwood.config.manifest import Manifest
from sapwood.runs.doctor.findings import Finding
from sapwood.runs.doctor.history import RunHistory
from sapwood.runs.drift import drift_at
from sapwood.runs.results import Run, best_checkpoint

_EXAMPLES, _QUOTED_CHARACTERS, _REPLAY = 3, 80, 4


def forgetting(history: RunHistory[Manifest]) -> Iterator[Finding]:
    """Find that the checkpoint that the run stands for, or else the latest, has lost its general answers."""
    if not (latest := Run(history.path).result.drift):
        return
    best = best_checkpoint(history.path)
    of_best = drift_at(history.path, best.step) if best else None
    drift = of_best if of_best and of_best.forgot else latest
    if not drift.forgot:
        return
    subject = f"the adapter of {drift.role}" if drift.role else "it"
    lines = [
        f"After step {drift.step} {subject} has lost {drift.lost} of the {drift.answered} answers that the "
        f"starting model gave to general prompts (KL {drift.kl:.2f} a token)."
    ]
    for reply in [reply for reply in drift.replies if reply.is_lost][:_EXAMPLES]:
        lines += [
            _quote(reply.prompt),
            f"  before: {_quote(reply.before)}",
            f"  now:    {_quote(reply.after)}",
        ]
    if of_best and not of_best.forgot:
        lines.append(f"The run stands for step {of_best.step}, which had not forgotten: {of_best.summary()}.")
    if not latest.forgot:
        lines.append(
            f"The run stands for that step, but step {latest.step} has recovered: {latest.summary()}."
        )
    if replay := history.manifest.drift.replay if history.manifest.drift else 0:
        fix = f"Train again with drift.replay={2 * replay} in place of {replay}, or a lower algorithm.lr."
    else:
        fix = (
            f"Train again with drift.replay={_REPLAY} (in a manifest, `drift: {{replay: {_REPLAY}}}`), which "
            "mixes general prompts into each step. If the model is only for this task, nothing need change."
        )
    yield Finding("forgetting", "The model has forgotten how to chat", "\n".join(lines), fix)


def _quote(text: str) -> str:
    return json.dumps(text.strip()[:_QUOTED_CHARACTERS], ensure_ascii=False)
