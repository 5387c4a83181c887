"""Where code that a model wrote runs."""

from typing import Literal

from pydantic import Field

from sapwood.manifest.section import Section


class SandboxSettings(Section):
    name: Literal["bubblewrap", "none"] = "bubblewrap"
    """With none, code can do all that you can. Only its time, its output and a file's size are limited."""
    memory_mb: int = Field(default=1024, ge=32, le=2**24)
    """For all its processes together."""
    processes: int = Field(default=64, ge=1, le=65_536)
    """The most processes and threads at once."""
    disk_mb: int = Field(default=64, ge=1, le=65_536)
    """The size of its folder, which is kept in memory."""
    output_kb: int = Field(default=1024, ge=1, le=2**18)
    """A command that prints more than this to stdout, or to stderr, is killed."""
