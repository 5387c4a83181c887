"""An episode as a row of JSON, in which each message and each token is stored once."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sapwood.contracts.episodes import Call, Message, Rollout, Trace


def transcript(rollout: Rollout) -> dict[str, Any]:
    return {
        "task_index": rollout.task_index,
        "member": rollout.member,
        "result": rollout.result,
        "reward": rollout.reward,
        "parts": dict(rollout.parts),
        "failure": asdict(rollout.failure) if rollout.failure else None,
        "retried": [asdict(failure) for failure in rollout.retried],
        "restarts": rollout.restarts,
        "seconds": round(rollout.seconds, 3),
        "calls": _calls(rollout.calls),
        "tree": _tree(rollout.trace),
    }


def _calls(calls: Sequence[Call]) -> list[dict[str, Any]]:
    """`kept` counts the messages that a call shares with the conversation of the call before it."""
    rows = []
    before: list[Message] = []
    for call in calls:
        pairs = list(zip(before, call.messages, strict=False))
        kept = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        rows.append({"kept": kept, **vars(call), "messages": call.messages[kept:]})
        before = [*call.messages, {"role": "assistant", "content": call.reply}]
    return rows


def _tree(trace: Trace) -> dict[str, Any]:
    """A node's parent is the node before it, unless `forks` has the pair [node, parent]."""
    return {
        "tokens": trace.tokens,
        "forks": [[node, parent] for node, parent in enumerate(trace.parents) if parent != node - 1],
        "sampled": trace.sampled,
        "logprobs": [round(logprob, 6) for logprob in trace.logprobs],
        "versions": trace.versions,
    }
