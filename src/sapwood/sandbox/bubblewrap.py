"""What a bubblewrap sandbox may see: the system's programs, this Python, and a folder in memory."""

import os
import shutil
import sys
from pathlib import Path

from sapwood.contracts.errors import InputError
from sapwood.manifest.sandbox import SandboxSettings

TEMPORARY = "/tmp"
FIX = (
    "Install bubblewrap 0.7 or newer (apt install bubblewrap) and allow user namespaces, "
    "or accept the risk with sandbox: none."
)
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_SHARED_MEMORY = 2**24


def command(settings: SandboxSettings) -> list[str]:
    """The words before a program's own."""
    if not (program := shutil.which("bwrap")):
        raise InputError(f"code that a model wrote needs isolation, and there is no bwrap. {FIX}", "sandbox")
    working = settings.folder or TEMPORARY
    words = [program, "--as-pid-1", "--new-session", "--hostname", "sandbox", "--cap-drop", "ALL"]
    words += [f"--unshare-{it}" for it in ("pid", "net", "ipc", "uts", "cgroup-try")]
    # Root's warden becomes another user, for which it needs the machine's own user ids.
    words += ["--unshare-user"] if os.geteuid() else ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    sizes = dict.fromkeys(sorted({TEMPORARY, working, *settings.writable}), settings.disk_mb * 2**20)
    for folder, size in {**sizes, "/dev/shm": _SHARED_MEMORY}.items():
        words += [
            "--dir",
            str(Path(folder).parent),
            "--perms",
            "1777",
            "--size",
            str(size),
            "--tmpfs",
            folder,
        ]
    shared = (*_SYSTEM, *settings.readable)
    # Not a whole prefix, which may be a project's folder or the home folder.
    prefixes = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable).resolve().parents[1]}
    python = (it / part for it in sorted(prefixes) for part in ("bin", "lib", "lib64", "pyvenv.cfg"))
    for path in (*map(Path, shared), *(it for it in python if not it.is_relative_to("/usr"))):
        if path.exists():
            words += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", working, "--"]
