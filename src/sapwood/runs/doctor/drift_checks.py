"""The doctor's check for catastrophic forgetting."""

import json
from collections.abc import Iterator

from sapwood.config.manifest import Manifest
from sapwood.runs.doctor.findings import Finding
from sapwood.runs.doctor.history import RunHistory
from sapwood.runs.results import Run

_EXAMPLES, _QUOTED_CHARACTERS, _REPLAY = 3, 80, 4


def forgetting(history: RunHistory[Manifest]) -> Iterator[Finding]:
    """Find that the model no longer answers general prompts that the starting model did."""
    drift = Run(history.path).result.drift
    if not (drift and drift.forgot):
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
