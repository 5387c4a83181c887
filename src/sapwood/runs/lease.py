"""Who may write to a run on object storage: whoever keeps its lock object fresh."""

import json
import logging
import math
import secrets
import socket
import threading
import time
from contextlib import suppress

from sapwood.contracts.errors import RunError
from sapwood.runs.bucket import Bucket, Missing, Note, Taken
from sapwood.runs.folder import LOCK, in_use

RENEWAL, EXPIRY = 5.0, 30.0
log = logging.getLogger(__name__)


class Lease:
    def __init__(self, bucket: Bucket, holder: str) -> None:
        """`holder` stands for one local folder, in which only one process can be."""
        self._bucket, self._holder = bucket, holder
        self._renewed, self._renewing = -math.inf, threading.Lock()
        self.is_lost = False

    def is_ours(self) -> bool:
        return _said(self._bucket.read(LOCK), "holder") == self._holder

    def take(self) -> None:
        """Another's lease is watched until it is renewed, which is a refusal, or runs out."""
        first = note = self._bucket.read(LOCK)
        began = time.monotonic()
        while first and note and _said(note, "holder") != self._holder:
            if note.tag != first.tag:
                raise in_use(self._bucket.url, _said(note, "host"))
            if max(note.age, time.monotonic() - began) > EXPIRY:
                break
            if note is first:
                log.warning("%s was just in use. Waiting to see whether it still is.", self._bucket.url)
            time.sleep(RENEWAL / 5)
            note = self._bucket.read(LOCK)
        with suppress(Taken, Missing):
            self._write(note)
        # Some servers ignore the condition, and then the last to write has it.
        if _said(note := self._bucket.read(LOCK), "holder") != self._holder:
            raise in_use(self._bucket.url, _said(note, "host"))

    def renew(self) -> None:
        with self._renewing:
            if _said(note := self._bucket.read(LOCK), "holder") == self._holder:
                self._write(note)
            else:
                self.is_lost = True

    def check(self) -> None:
        """Raises unless it is sure that nobody else can have taken over."""
        if not self.is_lost and time.monotonic() - self._renewed > EXPIRY * 2 / 3:
            self.renew()
        if self.is_lost:
            raise RunError(f"another run has taken over {self._bucket.url}, or its {LOCK} was removed.")

    def release(self) -> None:
        self.check()
        self._bucket.remove(LOCK)

    def _write(self, over: Note | None) -> None:
        began = time.monotonic()
        content = {"holder": self._holder, "host": socket.gethostname(), "beat": secrets.token_hex(8)}
        condition = {"IfMatch": over.tag} if over else {"IfNoneMatch": "*"}
        self._bucket.write(LOCK, json.dumps(content).encode(), **condition)
        self._renewed = began


def _said(note: Note | None, key: str) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(note.content)[key]) if note else None
    return None
