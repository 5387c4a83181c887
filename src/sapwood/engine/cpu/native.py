"""Building and calling the C kernels in `csrc`.

They are compiled on first use, by the system's compiler, into the user's cache folder. Without a compiler, or
if a kernel differs from torch, the engine computes with torch's operators.
"""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)
_SOURCES = Path(__file__).with_name("csrc")
_FLAGS = ["-O2", "-std=gnu11", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno"]
# By torch's name for the CPU's instructions. The build is then right on every CPU that has that name.
_X86_FLAGS = {"AVX512": "-march=skylake-avx512", "AVX2": "-march=haswell"}
_BUILD_SECONDS = 300
# For each kernel, how many pointers and then integers it takes. The number of threads comes last.
_SIGNATURES = {
    "attend": (1, 0),
    "attend_backward": (5, 2),
    "head_backward": (3, 3),
    "head_logits": (3, 3),
    "head_logsumexp": (4, 3),
    "project": (5, 2),
    "project_backward": (6, 2),
    "sample_layer": (9, 2),
    "split_heads": (9, 2),
}


@cache
def library() -> ctypes.CDLL | None:
    """Return the kernels for this CPU, or None, with a line in the log, if there are none."""
    try:
        return load(_instruction_flags())
    except (OSError, ValueError, RuntimeError, subprocess.SubprocessError) as error:
        log.info("Sapwood's CPU kernels are not used, so a step may take twice as long: %s", error)
        return None


def _instruction_flags() -> list[str]:
    if platform.system() != "Linux":
        raise RuntimeError("they are for Linux.")
    if platform.machine() == "aarch64":
        return []
    if flag := _X86_FLAGS.get(torch.backends.cpu.get_cpu_capability()):
        return [flag]
    raise RuntimeError("they need AVX2, AVX-512 or 64-bit Arm.")


def load(instruction_flags: Iterable[str]) -> ctypes.CDLL:
    """Load the kernels for some instructions, and first build them if the cache does not have them."""
    flags = [*_FLAGS, *instruction_flags]
    digest = hashlib.sha256(repr([flags, platform.machine(), platform.libc_ver()]).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:24]}.so"
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sapwood")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _open(folder / name, flags)
    except (OSError, RuntimeError):  # no home, one that is read-only or cannot hold programs, or a bad file
        with tempfile.TemporaryDirectory(prefix="sapwood-") as scratch:
            return _open(Path(scratch, name), flags)


def _open(path: Path, flags: list[str]) -> ctypes.CDLL:
    if not path.exists():
        _build(path, flags)
    kernels = ctypes.CDLL(str(path))
    for name, (pointers, integers) in _SIGNATURES.items():
        getattr(kernels, name).argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_long] * (integers + 1)
    return kernels


def _build(path: Path, flags: list[str]) -> None:
    """Compile and link in a folder of its own, so that processes which start together see a whole file."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        compile_ = [*flags, "-c", str(_SOURCES / "kernels.c"), "-o", "kernels.o"]
        # With no OpenMP runtime linked in, the kernels run on torch's threads. A second team would spin
        # against the first.
        link = ["-shared", "kernels.o", "-lm", "-o", path.name]
        for arguments in (compile_, link):
            try:
                done = subprocess.run(
                    [*compiler, *arguments], cwd=scratch, capture_output=True, timeout=_BUILD_SECONDS
                )
            except FileNotFoundError:
                raise ValueError(f'there is no C compiler "{compiler[0]}". Install GCC, or set CC.') from None
            if done.returncode:
                raise ValueError(
                    f"{compiler[0]} failed: {done.stderr.decode(errors='replace')[:300].strip()}"
                )
        Path(scratch, path.name).replace(path)


def takes(tensor: Tensor) -> bool:
    """Return whether there are kernels for this tensor: float32, on a CPU."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and library() is not None


def lanes() -> int:
    """Return how many floats the kernels' vectors have."""
    kernels = library()
    assert kernels
    return int(kernels.lanes())


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    """Return where a tensor's data starts, or 0 for None. The caller keeps the tensor alive."""
    if tensor is None:
        return 0
    if not (tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous()):
        raise TypeError(f"A CPU kernel needs a contiguous {dtype} tensor, and got one of {tensor.dtype}.")
    return tensor.data_ptr()


def call(name: str, *arguments: Tensor | bytes | int | None) -> None:
    """Run a kernel on torch's threads. A tensor is passed as its address, and bytes are a packed struct."""
    values: list[Any] = [address(each) if isinstance(each, Tensor) else each for each in arguments]
    if getattr(library(), name)(*values, torch.get_num_threads()):
        raise MemoryError


def passes_check(what: str, results: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> bool:
    """Return whether pairs of a kernel's and torch's results are equal up to rounding, and warn if not."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        if all((actual - expected).norm() <= 1e-4 * expected.norm() for actual, expected in results()):
            return True
    log.warning("The CPU kernel for %s differs from torch on this machine, so it is not used.", what)
    return False
