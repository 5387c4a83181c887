"""Time in which the model has nothing to do."""

from collections.abc import Iterator

from sapwood.diagnosis.evidence import exceeds, mostly
from sapwood.diagnosis.findings import Finding
from sapwood.diagnosis.history import STEPS, History
from sapwood.manifest.schema import Manifest

_LEAST_SECONDS = 1.0
"""Of a step. Less is the overhead of any run, however small its model."""


def waiting_on_tools(history: History[Manifest]) -> Iterator[Finding]:
    """Sums count too, since a few slow steps can lose most of the time. The slowest may be an accident."""
    manifest, now = history.manifest, history.whole.last(3 * STEPS)
    steps = sorted(now.columns("idle_seconds", "seconds"))
    if len(steps) < 2:
        return
    idle, seconds = (sum(it) / len(it) for it in zip(*steps[:-1], strict=True))
    is_usual = mostly([own > total / 2 for own, total in steps], history.doubt)
    if idle < _LEAST_SECONDS or not (is_usual or exceeds(idle / seconds, len(steps), 0.5, history.doubt)):
        return
    staleness, limit = manifest.train.max_staleness, manifest.rollout.concurrency
    wanted = (staleness + 1) * round(max(now["episodes"]))
    fixes = [f"Raise train.max_staleness from {staleness}, so that later steps play meanwhile."]
    if wanted > limit:
        fixes.insert(0, f"Raise rollout.concurrency from {limit} to {wanted}.")
    yield Finding(
        "waiting_on_tools",
        "Time is lost waiting on tools",
        f"In {now} the learner waited for {idle:.1f} s of each {seconds:.1f} s step ({idle / seconds:.0%}) "
        "on episodes that were all in their tools, environment or grader.",
        " ".join([*fixes, "If a few episodes hang, lower rollout.timeout."]),
    )
