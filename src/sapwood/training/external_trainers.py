"""Training in verl or slime: checking the run, writing its launch script, and waiting for the trainer."""

import asyncio
import fcntl
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

from sapwood.backends.launch_script import LAUNCH_SCRIPT, task_rows, write_launch_script
from sapwood.config.backends import ExternalTrainerSettings, SlimeSettings
from sapwood.core.errors import InputError, RunError
from sapwood.core.interrupts import uninterrupted
from sapwood.runs.folder import TRAINER, RunFolder
from sapwood.runs.results import is_run
from sapwood.runs.saved_manifest import check_importable, save_manifest
from sapwood.training.inputs import RunInputs
from sapwood.training.jobs import check_replaceable, check_same_run, check_user_code
from sapwood.training.startup import open_files

log = logging.getLogger(__name__)
_PRINT_MISSING_MODULES = (
    "import sys, importlib.util as u; print(*(m for m in sys.argv[1:] if not u.find_spec(m)), sep=', ')"
)


async def train_externally(inputs: RunInputs, folder: RunFolder, resume: bool) -> None:
    """Write the launch script of verl or slime and, unless `backend.launch` is off, run it.

    Each of these trainers resumes from its own last checkpoint, if its folder has one.
    """
    if not resume:
        check_replaceable(inputs, folder)
    lock = os.open(folder.path, os.O_RDONLY)  # the trainer holds it too, and may outlive this process
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"a trainer that was started in {folder.path} still runs. Stop it first."
            ) from None
        except OSError:
            pass  # a file system that cannot lock a folder
        await _launch(inputs, folder, resume, lock)
    finally:
        os.close(lock)


async def _launch(inputs: RunInputs, folder: RunFolder, resume: bool, lock: int) -> None:
    manifest, trainer_folder = inputs.manifest, (folder.path / TRAINER).absolute()
    backend = manifest.backend
    assert isinstance(backend, ExternalTrainerSettings)
    check_importable(manifest, f"{backend.name}'s processes")
    if len(inputs.tasks["train"]) < manifest.train.tasks_per_step:
        raise InputError(f"{backend.name} needs at least as many tasks.", "train.tasks_per_step")
    for split, tasks in inputs.tasks.items():
        all(task_rows(manifest, tasks, split, trainer_folder))  # raises on a task that cannot be written
    if backend.launch:
        await _check_installed(backend)
    await check_user_code(manifest)
    files = await asyncio.to_thread(open_files, inputs, check=True)
    if resume and is_run(folder.path):
        check_same_run(inputs, folder)
        folder.rewind(0)
    else:
        folder.start(inputs.fingerprint())
    save_manifest(manifest, folder.path, folder.root)
    write_launch_script(manifest, inputs.tasks, files.context, trainer_folder)
    if manifest.drift:
        log.info("Drift is not measured: %s has the weights.", backend.name)
    if not backend.launch:
        folder.update(status="prepared")
        return
    log.info("Starting %s: %s", backend.name, trainer_folder / LAUNCH_SCRIPT)
    process = await asyncio.create_subprocess_exec(
        "sh", trainer_folder / LAUNCH_SCRIPT, stdout=2, start_new_session=True, pass_fds=[lock]
    )
    try:
        code = await process.wait()
    except asyncio.CancelledError:
        process.send_signal(signal.SIGINT)
        folder.update(status="interrupted")
        await uninterrupted(process.wait())
        raise
    if code:
        error = f"{backend.name} exited with {code}. Its own output says why."
        folder.update(status="failed", error=error)
        raise RunError(error)
    folder.update(status="completed", steps=manifest.train.steps)


async def _check_installed(backend: ExternalTrainerSettings) -> None:
    python, fix = backend.python or sys.executable, "With backend.launch=false, the launch is only written."
    if not shutil.which(python):
        raise InputError(f"there is no program {python}. {fix}", "backend.python")
    if isinstance(backend, SlimeSettings) and not Path(backend.folder, "train.py").is_file():
        raise InputError(f"{backend.folder} has no train.py. {fix}", "backend.folder")
    needed = ["sapwood"] if isinstance(backend, SlimeSettings) else ["sapwood", "verl"]
    process = await asyncio.create_subprocess_exec(
        python, "-c", _PRINT_MISSING_MODULES, *needed, stdout=asyncio.subprocess.PIPE
    )
    if missing := (await process.communicate())[0].decode().strip():
        raise InputError(
            f"{python} cannot import {missing}. Install it there, or name another. {fix}", "backend.python"
        )
