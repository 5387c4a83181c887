"""Examining a run folder for reasons why it does not learn."""

from sapwood.diagnosis.findings import Finding
from sapwood.runs.results import Run


def examine(run: Run) -> list[Finding]:
    return []
