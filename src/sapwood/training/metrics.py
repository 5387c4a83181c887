"""The figures that describe a step: in all, and for each role."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sapwood.contracts.learning import Accumulated
from sapwood.runs.results import Metrics
from sapwood.training.batches import Batch
from sapwood.training.evaluation import summarise


@dataclass(frozen=True)
class Update:
    gradients: Mapping[str, Accumulated]
    norms: Mapping[str, float]
    """Both are for each learner that took a step."""
    lr: float
    rollout_seconds: float
    learn_seconds: float


def describe(step: int, batch: Batch, update: Update, failure_reward: float | None) -> Metrics:
    summary = summarise(batch.groups, failure_reward)
    rollouts = [rollout for group in batch.groups for rollout in group]
    traces = [trace for rollout in rollouts for trace in rollout.traces.values()]
    trained = [trace for it in rollouts for role, trace in it.traces.items() if role in batch.learners]
    faults = [rollout.failure.fault for rollout in rollouts if rollout.failure]
    signals = [{role: any(it.values()) for role, it in roles.items()} for roles in batch.advantages]
    metrics: Metrics = {
        "step": step,
        "seconds": update.rollout_seconds + update.learn_seconds,
        "reward": summary.reward,
        **{f"reward/{name}": value for name, value in summary.parts.items()},
        "episodes": summary.episodes,
        "failed_episodes": summary.failed_episodes,
        **{f"failed/{fault}": faults.count(fault) for fault in ("policy", "plumbing", "grader")},
        "retries": sum(len(rollout.retried) for rollout in rollouts),
        "restarts": sum(rollout.restarts for rollout in rollouts),
        "flat_groups": batch.flat_groups,
        "cut_off_replies": sum(call.finish_reason == "length" for it in rollouts for call in it.calls),
        "branches": sum(max(trace.branches - 1, 0) for trace in traces),
        "staleness": max((step - 1 - min(trace.versions) for trace in trained if trace.versions), default=0),
        "tokens": sum(len(trace.tokens) for trace in traces),
        "tokens_sampled": sum(len(trace.sampled) for trace in traces),
        **_learning(list(update.gradients), batch, update),
        "lr": update.lr,
        "rollout_seconds": update.rollout_seconds,
        "learn_seconds": update.learn_seconds,
    }
    for role, reward in summary.roles.items():
        own = [rollout.traces[role] for rollout in rollouts if role in rollout.traces]
        figures: Metrics = {"reward": reward, "episodes": len(own)}
        figures["tokens_sampled"] = sum(len(trace.sampled) for trace in own)
        if learner := batch.learners.get(role):
            figures["flat_groups"] = sum(not roles[role] for roles in signals if role in roles)
            figures |= _learning([learner] if learner in update.gradients else [], batch, update)
        metrics |= {f"roles/{role}/{name}": value for name, value in figures.items()}
    return metrics | ({"skipped": batch.skipped} if batch.skipped else {})


def _learning(learners: Sequence[str], batch: Batch, update: Update) -> Metrics:
    """As if these learners were one: losses add up, and a loss's own metrics are means over all tokens."""
    tokens = {name: sum(len(it.trace.sampled) for it in batch.examples[name]) for name in learners}
    means: Counter[str] = Counter()
    for name, count in tokens.items():
        share = count / sum(tokens.values())
        means.update({key: value * share for key, value in update.gradients[name].metrics.items()})
    return {
        "tokens_computed": sum(update.gradients[name].tokens_computed for name in learners),
        "loss": math.fsum(update.gradients[name].loss for name in learners),
        "grad_norm": math.hypot(*(update.norms[name] for name in learners)),
        "logprob_gap": None,
        **means,
    }
