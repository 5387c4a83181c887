"""From a sandbox's settings to a running one."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from sapwood.contracts.sandbox import Sandbox
from sapwood.manifest.sandbox import SandboxSettings
from sapwood.sandbox.agentcore import on_agentcore
from sapwood.sandbox.container import in_container
from sapwood.sandbox.local import on_this_machine

_OPENERS = {"container": in_container, "agentcore": on_agentcore}


def open_sandbox(name: str = "bubblewrap", **settings: Any) -> AbstractAsyncContextManager[Sandbox]:
    """Takes the keys of a manifest's `sandbox`. Raises InputError where there is no isolation."""
    return sandbox_of(SandboxSettings.model_validate({"name": name, **settings}))


def sandbox_of(settings: SandboxSettings) -> AbstractAsyncContextManager[Sandbox]:
    return _OPENERS.get(settings.name, on_this_machine)(settings)
