"""Multi-stage manifests: the checks across stages, and errors that name their stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from sapwood.config.manifest import Manifest
from sapwood.core.errors import InputError, Problem

S = TypeVar("S")
T = TypeVar("T")
MAX_STAGES = 100


@dataclass(frozen=True)
class TrainingPlan:
    """The manifests that a run trains in order."""

    manifests: Sequence[Manifest]
    """A whole one for each stage, or the only one."""
    has_stages: bool

    def map(self, work: Callable[[Manifest], T]) -> list[T]:
        """Apply a function to each manifest, and name the stage in its errors."""
        return for_each_stage(self.manifests, work) if self.has_stages else [work(self.manifests[0])]


def parse_stages(value: Any) -> list[Mapping[str, Any]]:
    """Check the value of `stages`, and return its partial manifests."""
    if value is not None and not (isinstance(value, list | tuple) and 0 < len(value) <= MAX_STAGES):
        raise InputError(
            f"expected a list of 1 to {MAX_STAGES} partial manifests, not {value!r:.60}.", "stages"
        )
    return [validate_stage(stage, number) for number, stage in enumerate(value or ())]


def validate_stage(stage: Any, number: object) -> Mapping[str, Any]:
    """Check that a stage is a partial manifest without stages of its own, and return it."""
    if not isinstance(stage, Mapping):
        problem = f"expected a partial manifest such as {{algorithm: sft}}, not {stage!r:.60}."
        raise InputError(problem, f"stages.{number}")
    if "stages" in stage:
        raise InputError("a stage cannot have stages of its own.", f"stages.{number}.stages")
    return stage


def stage_number(key: object, count: int) -> int:
    """Return the index of the stage that an override such as `stages.1.train.steps` names."""
    if not count:
        raise InputError(
            "there is no list of stages. Write one, with a `-` before each stage.", f"stages.{key}"
        )
    if str(key) not in map(str, range(count)):
        raise InputError(f"there is no such stage. They are numbered from 0 to {count - 1}.", f"stages.{key}")
    return int(str(key))


def inherited_settings(rest: Mapping[str, Any], stage: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what a stage inherits from the rest: all but the settings of an algorithm with another name."""
    sections = (layer.get("algorithm") for layer in (rest, stage))
    outer_name, stage_name = (part.get("name") if isinstance(part, Mapping) else part for part in sections)
    return {**rest, "algorithm": {}} if outer_name and stage_name and outer_name != stage_name else rest


def for_each_stage(stages: Sequence[S], work: Callable[[S], T]) -> list[T]:
    """Apply a function to each stage, and raise the problems of all stages at once.

    A problem that they all have is named once, as the manifest's.
    """
    results = []
    by_stage: list[list[Problem]] = []
    for stage in stages:
        try:
            results.append(work(stage))
            by_stage.append([])
        except InputError as error:
            by_stage.append(list(error.problems))
    shared = [
        problem for problem in by_stage[0] if by_stage[1:] and all(problem in others for others in by_stage)
    ]
    specific = [
        _with_stage_prefix(problem, number)
        for number, problems in enumerate(by_stage)
        for problem in problems
        if problem not in shared
    ]
    if shared or specific:
        raise InputError.of([*shared, *specific])
    return results


@contextmanager
def in_stage(number: int) -> Iterator[None]:
    """Prefix the keys of an InputError from the block with the stage's number."""
    try:
        yield
    except InputError as error:
        raise InputError.of(_with_stage_prefix(problem, number) for problem in error.problems) from None


def check_stage_continuity(manifests: Sequence[Manifest]) -> None:
    """Check that each stage can continue from the weights of the one before."""
    for number, (before, after) in enumerate(pairwise(manifest.model for manifest in manifests), 1):
        with in_stage(number):
            for key in ("name", "adapter"):
                if getattr(after, key) != getattr(before, key):
                    problem = "a stage starts from the weights of the one before. Set this outside `stages`."
                    raise InputError(problem, f"model.{key}")
            if before.lora and after.lora != before.lora:
                raise InputError(
                    "it goes on training the adapter of the stage before, so it cannot differ.", "model.lora"
                )


def with_common_share(manifests: Sequence[Manifest]) -> list[Manifest]:
    """Have a stage that learns from rows roll out the share of the next stage that has tasks.

    Its own rows are demonstrations, which lack the fields that the agent and the reward read.
    """

    def with_source(manifest: Manifest, later: Sequence[Manifest]) -> Manifest:
        tasks = manifest.tasks
        has_only_rows = manifest.has_rollouts("eval") and not manifest.has_rollouts("train")
        if not (tasks.held_out_share and has_only_rows and tasks.eval_from is None):
            return manifest
        for other in (stage.tasks for stage in later if stage.has_rollouts("train")):
            if other.held_out_share and other.fields.items() <= tasks.fields.items():
                source = other.train if other.eval_from is None else other.eval_from
                if isinstance(source, str) and source == tasks.train:
                    break
                return manifest.model_copy(update={"tasks": tasks.model_copy(update={"eval_from": source})})
        return manifest

    return [with_source(manifest, manifests[number + 1 :]) for number, manifest in enumerate(manifests)]


def _with_stage_prefix(problem: Problem, number: int) -> Problem:
    return Problem(f"stages.{number}.{problem.path}".rstrip("."), problem.message)
