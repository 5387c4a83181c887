"""The reward of both the tickets and the ordinary questions in chat.jsonl."""

import re


def mentions(task: dict[str, str], reply: str) -> float:
    """Score 1 if a word of the reply begins with the task's answer, which is a regular expression."""
    return float(bool(re.search(rf"\b(?:{task['answer']})", reply, re.IGNORECASE)))
