"""The process that runs the self-test's parts, so that a crash or a hang cannot end the whole test.

It reads a part from each line of stdin, and writes JSON lines to stdout as the part goes. After a failure it
exits, since a CUDA error spoils all later work in its process.
"""

import faulthandler
import json
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sapwood.api.selftest.agreement import check_agreement
from sapwood.api.selftest.baseline import measure_baseline
from sapwood.api.selftest.device import measure_device, release_memory
from sapwood.api.selftest.plan import FULL_WORKLOAD, SMALL_WORKLOAD
from sapwood.api.selftest.speed import measure_speed
from sapwood.api.selftest.training import check_training
from sapwood.api.selftest.trial import GB, CheckFailed, Skipped, Trial
from sapwood.core.errors import InputError
from sapwood.engine.attention import checked_flex
from sapwood.engine.memory import OutOfMemory, is_out_of_memory
from sapwood.engine.model.files import choose_device

PARTS: dict[str, Callable[[Trial], None]] = {
    "device": measure_device,
    "check": check_agreement,
    "train": check_training,
    "speed": measure_speed,
    "transformers": measure_baseline,
}
_PACKAGE = str(Path(__file__).parents[2])
_FRAMES, _MESSAGE_LINES = 3, 30
_MAX_LEFTOVER_BYTES = GB // 2
_STACK_SECONDS = 1.0
"""How long before it is killed the process prints where its threads are."""

Send = Callable[[dict[str, Any]], None]


class _LogRelay(logging.Handler):
    """Passes on the engine's log, which says what fast paths it takes, and why it gives one up."""

    def __init__(self, send: Send) -> None:
        super().__init__(logging.INFO)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send({"log": record.getMessage()})


def run_part(order: dict[str, Any], send: Send) -> dict[str, Any]:
    """Run one part, and return its status with any reason."""

    def report(line: str, **figures: float) -> None:
        send({"line": line, "figures": figures})

    checked_flex.verdicts.clear()  # so that each part says for itself whether FlexAttention gives way
    try:
        device = choose_device(order["device"])
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        workload = SMALL_WORKLOAD if order["is_small"] else FULL_WORKLOAD
        folder, earlier = Path(order["folder"]), order["earlier"]
        trial = Trial(
            order["device"], device, order["shape"], workload, folder, order["ends_at"], earlier, report
        )
        PARTS[order["kind"]](trial)
        trial.clock()  # a kernel's error shows only once the host waits for it
    except Skipped as reason:
        return {"status": "skipped", "reason": str(reason)}
    except (CheckFailed, InputError) as reason:
        return {"status": "failed", "reason": str(reason)}
    except Exception as error:
        heading = (
            "It ran out of memory.\n" if isinstance(error, OutOfMemory) or is_out_of_memory(error) else ""
        )
        return {"status": "failed", "reason": heading + _describe(error)}
    return {"status": "passed"}


def _describe(error: Exception) -> str:
    """Format an error with its innermost frames, and Sapwood's own last ones, which may be far above."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[:-_FRAMES] if frame.filename.startswith(_PACKAGE)][-_FRAMES:]
    summary = "".join(traceback.format_exception_only(error)).splitlines(keepends=True)[:_MESSAGE_LINES]
    cause = [f"Caused by {error.__cause__!r}"] if error.__cause__ else []
    return "".join([*traceback.format_list(own + frames[-_FRAMES:]), *summary, *cause])


def main() -> None:
    """Run the parts that the parent sends, for as long as this process is as good as a new one."""
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print, also from C

    def send(message: dict[str, Any]) -> None:
        channel.write(json.dumps(message) + "\n")

    faulthandler.enable()
    engine_log = logging.getLogger("sapwood.engine")
    engine_log.setLevel(logging.INFO)
    engine_log.addHandler(_LogRelay(send))
    for line in sys.stdin:
        order = json.loads(line)
        faulthandler.dump_traceback_later(max(order["killed_at"] - time.monotonic() - _STACK_SECONDS, 0.01))
        result = run_part(order, send)
        is_reusable = result["status"] != "failed"
        if is_reusable:
            torch.compiler.reset()  # or all parts would count towards one limit of recompilations
            release_memory()
            is_reusable = torch.cuda.memory_allocated() < _MAX_LEFTOVER_BYTES
        faulthandler.cancel_dump_traceback_later()
        send(result | {"is_reusable": is_reusable})


if __name__ == "__main__":
    main()
