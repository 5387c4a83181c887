"""The task that the self-test trains on. Rollout workers import it, so it imports nothing."""

REPLY_TOKENS = 6


def digit_share(task: object, result: str | None) -> float:
    """Reward a reply for the share of its allowed tokens that are digits."""
    return sum(map(str.isdigit, result or "")) / REPLY_TOKENS
