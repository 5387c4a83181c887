"""All that Sapwood needs to know about the agent: how to call it, and its reward."""

from typing import Any

import sapwood
from agent import triage


def solve(task: dict[str, Any], llm: sapwood.LLM) -> dict[str, str]:
    """Run the agent on one ticket."""
    return triage(task["ticket"], llm.openai(), llm.model)


def score(task: dict[str, Any], result: dict[str, str]) -> float:
    """Give 1 if the agent used the right tool on the right order, and then decided rightly."""
    return float(result == {key: str(task[key]) for key in ("tool", "order", "decision")})
