"""Reading a run's inputs, with every check that is possible before the model's weights are loaded."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from sapwood.config.backends import TinkerSettings
from sapwood.config.environments import ToolAgentSettings
from sapwood.config.loading import import_algorithm
from sapwood.config.manifest import Manifest
from sapwood.config.model import ModelSettings
from sapwood.config.model_files import check_model
from sapwood.config.rewards import CustomRewardSettings, JudgeRewardSettings, reward_terms
from sapwood.config.tasks import UNNAMED, held_out_key
from sapwood.config.training import TrainSettings
from sapwood.core.episodes import Split, Task
from sapwood.core.errors import InputError, Problem
from sapwood.data.formats.rows import check_prompt_is_complete, parse_prompt, parse_task_request
from sapwood.data.tasks import TaskSet
from sapwood.envs.registry import check_env_tasks, check_server, sanity_check_env_reward
from sapwood.envs.rewards.registry import check_reward_tasks, check_rewards
from sapwood.envs.terminals.session import check_terminal_tasks
from sapwood.gateway.apis.openai_chat import parse_request
from sapwood.gateway.sampler_chat import check_fits
from sapwood.gateway.templates.chat_template import ChatTemplate
from sapwood.rollout.placement import LOCAL_PLACEMENT, Placement
from sapwood.rollout.runtimes.apps import check_runtime
from sapwood.runs.callbacks import check_callbacks
from sapwood.runs.saved_manifest import check_nothing_from_python
from sapwood.training.algorithms.user_code import check_functions
from sapwood.training.conflicts import find_conflicts
from sapwood.training.drift.prompts import read_general_prompts
from sapwood.training.rows import check_shapes
from sapwood.training.task_sets import read_held_out_set, read_training_tasks, with_rereadable_sources
from sapwood.training.teacher import check_teacher_endpoint, find_teacher


@dataclass(frozen=True)
class RunInputs:
    """A run's validated manifest, with its tasks and its teacher."""

    manifest: Manifest
    tasks: dict[Split, TaskSet]
    """The training tasks, and the first held-out set."""
    teacher: ModelSettings | None = None
    placement: Placement = LOCAL_PLACEMENT
    other_sets: dict[str, TaskSet] = field(default_factory=dict)
    """The held-out sets after the first, by name."""
    shared_tasks: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each held-out set, how many of its tasks are trained on, and out of how many."""

    @property
    def held_out(self) -> dict[str, TaskSet]:
        """Every held-out set, by name."""
        if "eval" not in self.tasks:
            return {}
        return {next(iter(self.manifest.tasks.held_out), UNNAMED): self.tasks["eval"], **self.other_sets}

    @property
    def all_sets(self) -> list[tuple[Split, TaskSet]]:
        """The training tasks and every held-out set, each with its split."""
        return [*self.tasks.items(), *(("eval", tasks) for tasks in self.other_sets.values())]

    @property
    def has_rollouts(self) -> bool:
        """Whether any of the tasks are rolled out, and not read as rows."""
        return any(map(self.manifest.has_rollouts, self.tasks))

    @property
    def skipped(self) -> dict[str, int]:
        """How many bad rows were left out, under `train`, `eval` or `eval.<a later set>`."""
        others = ((held_out_key(name), tasks) for name, tasks in self.other_sets.items())
        return {key: tasks.skipped for key, tasks in (*self.tasks.items(), *others) if tasks.skipped}

    def fingerprint(self) -> str:
        """Return a short checksum of the tasks."""
        return "-".join(tasks.fingerprint()[:16] for _, tasks in self.all_sets)

    def check_prompt_lengths(self, template: ChatTemplate, context: int) -> None:
        """Check that each task's prompt fits the context.

        This is skipped with an agent, since what it will send cannot be known beforehand.
        """

        def check_task(task: Task) -> None:
            request = parse_request(parse_task_request(task))
            template.check_variables(request.template_options, request.thinking)
            check_fits(template, request.messages, context, request.tools)

        if self.manifest.agent_source is None:
            for tasks in (tasks for split, tasks in self.all_sets if self.manifest.has_rollouts(split)):
                tasks.check(check_task)


def read_inputs(
    manifest: Manifest, purpose: Split, has_checkpoint: bool = False, *, every_task: bool = False
) -> RunInputs:
    """Read and check a manifest's tasks, reward and model, and report every problem at once.

    With `every_task`, rewards are tried on all tasks and not on a sample.
    """
    if purpose == "train" or not manifest.has_rollouts("eval"):
        manifest = import_algorithm(manifest)
    problems, on_tinker = [*find_conflicts(manifest, purpose)], isinstance(manifest.backend, TinkerSettings)
    manifest = manifest.model_copy(update={"tasks": with_rereadable_sources(manifest.tasks, purpose)})
    tasks, other_sets = _read_task_sets(manifest, purpose, every_task, problems)
    with collect_problems(problems):
        if splits := {*filter(manifest.has_rollouts, tasks)}:
            terms = [term for term in reward_terms(manifest.reward) if splits.intersection(term.splits)]
            check_rewards(terms, is_alone=not (manifest.env or manifest.terminal))
    with collect_problems(problems):
        check_nothing_from_python(manifest, ("env.", "agent.tools"))
        check_server(manifest.env)
        if manifest.remote:
            check_runtime(manifest.remote, manifest.rollout.gateway)
    with collect_problems(problems):
        if not manifest.model.base_url:
            check_model(manifest.model, has_checkpoint, on_tinker)
    with collect_problems(problems):
        if purpose == "train":
            check_callbacks(manifest)
    with collect_problems(problems):
        if purpose == "train":
            read_general_prompts(manifest)
    teacher = None
    with collect_problems(problems):
        if purpose == "train":
            check_functions(manifest.algorithm)
            check_teacher_endpoint(manifest)
            if manifest.algorithm.teacher_name:
                teacher = find_teacher(manifest.algorithm.teacher_name, manifest.model, on_tinker)
    if problems:
        raise InputError.of(dict.fromkeys(problems))
    if manifest.tasks.skip_bad_rows and not manifest.model.base_url:
        _skip_rows_that_do_not_encode(RunInputs(manifest, tasks, other_sets=other_sets))
    train = epochs_to_steps(manifest.train, len(tasks["train"])) if "train" in tasks else manifest.train
    return RunInputs(manifest.model_copy(update={"train": train}), tasks, teacher, other_sets=other_sets)


def _read_task_sets(
    manifest: Manifest, purpose: Split, every_task: bool, problems: list[Problem]
) -> tuple[dict[Split, TaskSet], dict[str, TaskSet]]:
    """Return the `tasks` and the `other_sets` of a run's inputs, and append what is wrong to `problems`."""
    tasks: dict[Split, TaskSet] = {}
    other_sets = {}
    if getattr(manifest.tasks, purpose) is None:
        share = ", or a share of tasks.train such as 0.2" if purpose == "eval" else ""
        problems.append(
            Problem(f"tasks.{purpose}", f"required. Name a file of tasks to {purpose} on{share}.")
        )
    elif purpose == "train":
        with collect_problems(problems):
            tasks["train"] = read_training_tasks(
                manifest, partial(_check_tasks, manifest, "train", every_task)
            )
    check = partial(_check_tasks, manifest, "eval", every_task)
    for number, name in enumerate(manifest.tasks.held_out):
        with collect_problems(problems):
            held_out = read_held_out_set(manifest, name, check, is_alone=purpose == "eval")
            if number:
                other_sets[name] = held_out
            else:
                tasks["eval"] = held_out
    return tasks, other_sets


@contextmanager
def collect_problems(problems: list[Problem]) -> Iterator[None]:
    """Catch an InputError that ends the block, and append its problems to `problems`."""
    try:
        yield
    except InputError as error:
        problems += error.problems


def _check_tasks(
    manifest: Manifest, split: Split, every_task: bool, is_generated: bool, tasks: TaskSet
) -> None:
    if not manifest.has_rollouts(split):
        check_shapes(tasks, manifest)
        return
    if manifest.agent_source is None:
        tasks.check(lambda task: parse_request(parse_task_request(task)))
    elif isinstance(manifest.agent, ToolAgentSettings):
        tasks.check(lambda task: parse_request(parse_prompt(task).request()))
    if manifest.agent_source is None or isinstance(manifest.agent, ToolAgentSettings):
        reads_fields = any(
            isinstance(term, CustomRewardSettings | JudgeRewardSettings)
            for term in reward_terms(manifest.reward)
        )
        tasks.check(partial(check_prompt_is_complete, reward_reads_fields=reads_fields))
    check_reward_tasks(reward_terms(manifest.reward, split), tasks, every_task=every_task)
    check_env_tasks(manifest.env, tasks)
    if not is_generated:  # generated tasks fit their reward
        sanity_check_env_reward(manifest.env, tasks, every_task=every_task)
    check_terminal_tasks(manifest.terminal, tasks)


def _skip_rows_that_do_not_encode(inputs: RunInputs) -> None:
    """Open the tokenizer early, since the number of steps and the fingerprint depend on what is skipped."""
    from sapwood.training.startup import open_files  # it imports this module

    with ExitStack() as stack:
        for _, tasks in inputs.all_sets:
            stack.enter_context(tasks.collect_bad_rows(skip_bad_rows=True))
        open_files(inputs, check=True)


def epochs_to_steps(train: TrainSettings, tasks: int) -> TrainSettings:
    """Return the settings with `epochs` turned into the steps that they take over that many tasks."""
    if not train.epochs:
        return train
    steps = math.ceil(round(train.epochs * tasks / train.tasks_per_step, 9))
    return train.model_copy(update={"steps": max(steps, 1), "epochs": None})
