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
        evidence = self.evidence.replace("\n", "\n    ")  # what it quotes must not pass for a finding
        return f"{self.title} [{self.code}]\n  {evidence}\n  {self.fix}"
