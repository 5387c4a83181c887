"""Telling each finding once, while the run goes on."""

import logging

from sapwood.diagnosis.examining import findings_in
from sapwood.manifest.classic import ClassicManifest
from sapwood.manifest.schema import Manifest
from sapwood.runs.folder import RunFolder

# A look reads the whole log, so looks grow rarer as that grows longer.
_GROWTH, _LONGEST_GAP = 20, 200
log = logging.getLogger(__name__)


class Watch:
    """It holds nothing of the run, and so sees just what `sapwood doctor` would."""

    def __init__(self, manifest: Manifest | ClassicManifest, folder: RunFolder) -> None:
        self._manifest, self._folder = manifest, folder
        self._told: set[str] = set()
        self._next, self._is_on = 0, not folder.is_trial

    def is_due(self, step: int, is_last: bool = False) -> bool:
        return self._is_on and (is_last or step >= self._next)

    def look(self, step: int, is_last: bool = False) -> None:
        if not self.is_due(step, is_last):
            return
        self._next = step + 1 + min(step // _GROWTH, _LONGEST_GAP)
        try:
            findings = findings_in(self._manifest, self._folder.path)
        except Exception as error:  # no reason to lose a run
            log.warning("The run cannot be examined, and goes on without: %r", error)
            findings, self._is_on = [], False
        for finding in findings:
            if finding.code not in self._told:
                self._told.add(finding.code)
                log.warning("%s", finding)
