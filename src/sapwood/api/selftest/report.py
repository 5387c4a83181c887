"""The self-test's report, which holds nothing that a user could not paste into a public bug."""

import math
import platform
import re
import sys
import tempfile
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import sapwood
from sapwood.core.redaction import redact

_PACKAGES = ["sapwood", "torch", "transformers", "triton", "peft", "liger-kernel"]
_PACKAGES += ["flash-linear-attention", "causal-conv1d", "mamba-ssm"]
_MAX_LINE_LENGTH = 400


@dataclass
class PartResult:
    """How one part ended, with what it had reported by then."""

    name: str
    status: Literal["passed", "failed", "skipped"] = "failed"
    seconds: float = 0.0
    reason: str = ""
    """Why it failed or was skipped."""
    lines: list[str] = field(default_factory=list)
    figures: dict[str, float | None] = field(default_factory=dict)
    """The lines' numbers by name. One that is not finite is None."""
    log: list[str] = field(default_factory=list)
    """What the engine said of the paths that it takes."""

    def add(self, message: dict[str, Any]) -> None:
        """Record a message from the part's process."""
        if "line" in message:
            self.lines.append(message["line"])
            self.figures |= {name: x if math.isfinite(x) else None for name, x in message["figures"].items()}
        elif "log" in message and message["log"] not in self.log:
            self.log.append(message["log"])

    def __str__(self) -> str:
        details = [*(f"| {line}" for line in self.log), *self.lines, self.reason]
        status = "FAILED" if self.status == "failed" else self.status
        body = textwrap.indent("\n".join(filter(None, details)), "    ")
        return f"{self.name}: {status} in {self.seconds:.0f} s\n{body}"


@dataclass(frozen=True)
class Report:
    """The result of the whole self-test."""

    ok: bool
    seconds: float
    environment: dict[str, str]
    parts: list[PartResult]

    def __str__(self) -> str:
        failed = ", ".join(part.name for part in self.parts if part.status == "failed")
        counts = [sum(part.status == status for part in self.parts) for status in ("passed", "skipped")]
        summary = "{} passed and {} skipped in {:.0f} s. ".format(*counts, self.seconds)
        versions = ", ".join(f"{name} {version}" for name, version in self.environment.items())
        ending = summary + (f"FAILED: {failed}." if failed else "None failed.")
        return "\n\n".join([versions, *map(str, self.parts), ending])


def describe_environment() -> dict[str, str]:
    """Return the system, and the versions of those packages that the engine uses and that are installed."""
    versions = {platform.system(): platform.release(), "Python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def scrub(text: str, model_folder: str) -> str:
    """Remove secrets and this machine's folders from a message, and shorten its long lines."""
    roots = {*sys.path, str(Path(sapwood.__file__).parents[1])}
    names = {f"{root}/": "" for root in roots if len(Path(root).parts) > 1 and Path(root).is_absolute()}
    names |= {model_folder: "the model", tempfile.gettempdir(): "$TMPDIR", sys.prefix: "$PREFIX"}
    with suppress(RuntimeError):
        names[str(Path.home())] = "~"
    text = redact(text)
    for path in sorted(filter(lambda path: len(path) > 1, names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w.-]){re.escape(path)}", names[path], text)
    return "\n".join(line[:_MAX_LINE_LENGTH] for line in text.splitlines())
