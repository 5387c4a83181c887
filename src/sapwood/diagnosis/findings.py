"""What a diagnosis reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    code: str
    """Stays the same from release to release, as the words may not."""
    title: str
    evidence: str
    fix: str
    """What to change."""

    def __str__(self) -> str:
        return f"{self.title} [{self.code}]\n  {self.evidence}\n  {self.fix}"
