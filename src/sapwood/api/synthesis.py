"""`sapwood synthesize`: generating synthetic tasks, and filtering them by the policy's pass rate."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import openai

from sapwood.config.environments import WorldEnvSettings
from sapwood.config.manifest import Manifest
from sapwood.config.model_files import check_model
from sapwood.config.tasks import TaskSettings
from sapwood.config.user_code import import_callable
from sapwood.core.episodes import Task
from sapwood.core.errors import InputError, RunError
from sapwood.core.interrupts import run_to_end
from sapwood.core.openai_clients import async_endpoint_client
from sapwood.data.tasks import read_tasks
from sapwood.envs.builtin.world import demonstration
from sapwood.envs.synthesis.generator import TaskGenerator
from sapwood.runs.checkpoint_selection import Overrides, open_manifest_or_run
from sapwood.runs.files import json_lines, write_atomically
from sapwood.runs.progress import ProgressDisplay, open_display
from sapwood.training import jobs
from sapwood.training.inputs import read_inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SynthesisOptions:
    """The options of `sapwood synthesize`."""

    out: Path
    count: int
    writer: str
    writer_url: str | None
    writer_key_env: str | None
    calls: int
    samples: int
    pass_rate: tuple[float, float]
    exclude: Sequence[Path]
    demonstrations: Path | None

    @property
    def rejected(self) -> Path:
        """The file for the tasks whose pass rate is outside the range."""
        return self.out.with_suffix(".rejected.jsonl")


def synthesize(source: str, overrides: Overrides, options: SynthesisOptions, quiet: bool) -> dict[str, Any]:
    """Write a file of synthetic tasks. Return its path, and the numbers of tasks kept and dropped."""
    manifest, checkpoint = open_manifest_or_run(source, overrides)
    generator = _make_generator(manifest, options)
    if options.samples and not manifest.model.base_url:
        check_model(manifest.model, bool(checkpoint), manifest.backend.name == "tinker")
    with open_display(quiet) as display:
        tasks = run_to_end(_generate(generator, options, manifest.seed, display))
        if options.samples:
            rates = run_to_end(_pass_rates(manifest, checkpoint, tasks, options.samples, display))
            kept, rejected = list[Task](), list[Task]()
            for task, rate in zip(tasks, rates, strict=True):
                fits = rate is not None and options.pass_rate[0] <= rate <= options.pass_rate[1]
                (kept if fits else rejected).append({**task, "pass_rate": rate})
            write_atomically(options.rejected, json_lines(rejected))
            write_atomically(options.out, json_lines(tasks := kept))
            generator.dropped["pass rate"] = len(rejected)
            if not kept:
                fix = "Warm the policy up on --demonstrations first, or set --samples 0."
                raise RunError(f"No task's pass rate is in the range. All are in {options.rejected}. {fix}")
    return {"path": str(options.out), "tasks": len(tasks), "dropped": dict(+generator.dropped)}


def _make_generator(manifest: Manifest, options: SynthesisOptions) -> TaskGenerator:
    if not isinstance(manifest.env, WorldEnvSettings):
        raise InputError("tasks are grown from a world: {name: world, source: file.py:name}.", "env")
    if not 0 <= options.pass_rate[0] <= options.pass_rate[1] <= 1:
        raise InputError("--pass-rate takes the least and the most, from 0 to 1.")
    outputs = (options.out, options.demonstrations, options.rejected if options.samples else None)
    for path in filter(None, outputs):
        if path.exists():
            raise InputError(f"{path} exists. Choose another name.")
        try:
            path.absolute().parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from None
    if options.demonstrations and options.demonstrations.resolve() == options.out.resolve():
        raise InputError("--out and --demonstrations need a file each.")
    kind = import_callable(manifest.env.source, "env.source")
    url = options.writer_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    client = async_endpoint_client(url, options.writer_key_env, "--writer-key-env", max_retries=5)
    generator = TaskGenerator(kind, client, options.writer, options.calls)
    for path in options.exclude:
        generator.exclude(read_tasks(str(path), "--exclude"))
    return generator


async def _generate(
    generator: TaskGenerator, options: SynthesisOptions, seed: int, display: ProgressDisplay
) -> list[Task]:
    """Generate tasks, and write each one at once, since the writer model's work may have been paid for."""
    tasks: list[Task] = []
    display.activity("writing", options.count)
    try:
        async with generator.client:
            async for task in generator.generate(options.count, seed):
                tasks.append(task)
                _append(options.out, task)
                if options.demonstrations:
                    _append(options.demonstrations, demonstration(generator.world_class, task))
                display.episode_finished()
    except openai.APIError as error:
        problem = f"The writer at {generator.client.base_url} failed: {error}"
        raise (
            RunError(f"{problem} {options.out} has {len(tasks)} tasks.") if tasks else InputError(problem)
        ) from None
    reasons = ", ".join(f"{count} for {why}" for why, count in (+generator.dropped).items())
    if not tasks:
        raise RunError(f"No task was found. Dropped: {reasons}.")
    if len(tasks) < options.count:
        log.warning("Only %d tasks were found. Dropped: %s.", len(tasks), reasons)
    return tasks


def _append(path: Path, row: Task) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json_lines([row]))


async def _pass_rates(
    manifest: Manifest, checkpoint: Path | None, tasks: list[Task], samples: int, display: ProgressDisplay
) -> list[float | None]:
    """Measure each task's pass rate at the training temperature, where a task must give a learning signal."""
    settings = manifest.eval.model_copy(update={"samples": samples, "measure": "reward", "temperature": None})
    manifest = manifest.model_copy(update={"tasks": TaskSettings(eval=tasks), "eval": settings})
    inputs = read_inputs(manifest, "eval", bool(checkpoint))
    [groups] = (await jobs.rollout_held_out(inputs, checkpoint, display)).values()
    scored = [
        [reward for episode in group if (reward := episode.reward_or(-float("inf"))) is not None]
        for group in groups
    ]
    return [
        fmean(reward >= settings.pass_reward for reward in rewards) if rewards else None for rewards in scored
    ]
