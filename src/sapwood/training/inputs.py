"""Reading a run's inputs, with every check that is possible before the model's weights are loaded."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from sapwood.config.backends import TinkerSettings
from sapwood.config.environments import ToolAgentSettings
from sapwood.config.loading import import_algorithm
from sapwood.config.manifest import Manifest
from sapwood.config.model import ModelSettings
from sapwood.config.model_files import check_model
from sapwood.config.rewards import CustomRewardSettings, JudgeRewardSettings, reward_terms
from sapwood.config.training import TrainSettings
from sapwood.core.episodes import Split, Task
from sapwood.core.errors import InputError, Problem
from sapwood.data.formats.rows import check_prompt_is_complete, parse_prompt, parse_task_request
from sapwood.data.readers.sources import make_rereadable
from sapwood.data.recorded.selection import RowUse
from sapwood.data.tasks import TaskSet
from sapwood.envs.registry import check_env_tasks, check_server, load_split, sanity_check_env_reward
from sapwood.envs.rewards.registry import check_reward_tasks, check_rewards
from sapwood.envs.terminals.session import check_terminal_tasks
from sapwood.gateway.apis.openai_chat import parse_request
from sapwood.gateway.sampler_chat import check_fits
from sapwood.gateway.templates.chat_template import ChatTemplate
from sapwood.rollout.placement import LOCAL_PLACEMENT, Placement
from sapwood.rollout.runtimes.apps import check_runtime
from sapwood.runs.callbacks import check_callbacks
from sapwood.runs.saved_manifest import FROM_PYTHON, check_nothing_from_python
from sapwood.training.algorithms.user_code import check_functions
from sapwood.training.conflicts import find_conflicts
from sapwood.training.rows import check_shapes
from sapwood.training.teacher import check_teacher_endpoint, find_teacher


@dataclass(frozen=True)
class RunInputs:
    """A run's validated manifest, with its tasks and its teacher."""

    manifest: Manifest
    tasks: dict[Split, TaskSet]
    teacher: ModelSettings | None = None
    placement: Placement = LOCAL_PLACEMENT

    @property
    def has_rollouts(self) -> bool:
        """Whether any of the tasks are rolled out, and not read as rows."""
        return any(map(self.manifest.has_rollouts, self.tasks))

    @property
    def skipped(self) -> dict[Split, int]:
        """The number of bad rows that were left out of each split that had any."""
        return {split: tasks.skipped for split, tasks in self.tasks.items() if tasks.skipped}

    def fingerprint(self) -> str:
        """Return a short checksum of the tasks."""
        return "-".join(tasks.fingerprint()[:16] for tasks in self.tasks.values())

    def check_prompt_lengths(self, template: ChatTemplate, context: int) -> None:
        """Check that each task's prompt fits the context.

        This is skipped with an agent, since what it will send cannot be known beforehand.
        """

        def check_task(task: Task) -> None:
            request = parse_request(parse_task_request(task))
            template.check_variables(request.template_options, request.thinking)
            check_fits(template, request.messages, context, request.tools)

        if self.manifest.agent_source is None:
            for tasks in (self.tasks[split] for split in self.tasks if self.manifest.has_rollouts(split)):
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
    sources = {"train": manifest.tasks.train, "eval": manifest.tasks.eval}
    tasks: dict[Split, TaskSet] = {}
    splits: list[Split] = ["train", "eval"] if purpose == "train" else ["eval"]
    for split in splits:
        with collect_problems(problems):
            source = sources[split]
            if source is None and split == purpose:
                raise InputError(f"required. Name a file of tasks to {split} on.", f"tasks.{split}")
            if isinstance(source, str) and source.endswith(FROM_PYTHON):
                raise InputError("this run's tasks were given in Python. Give them again.", f"tasks.{split}")
            if source is not None:
                sources[split] = make_rereadable(source, f"tasks.{split}")  # the run folder gets a copy later
                check, settings = partial(_check_tasks, manifest, split, every_task), manifest.tasks
                use = RowUse(not manifest.has_rollouts(split), settings.min_reward, split == "eval")
                tasks[split] = load_split(
                    manifest.env, split, sources[split], settings.fields, check, settings.skip_bad_rows, use
                )
    with collect_problems(problems):
        if any(map(manifest.has_rollouts, tasks)):
            check_rewards(manifest.reward, is_alone=not (manifest.env or manifest.terminal))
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
        _skip_rows_that_do_not_encode(RunInputs(manifest, tasks))
    train = _epochs_to_steps(manifest.train, len(tasks["train"])) if "train" in tasks else manifest.train
    manifest = manifest.model_copy(
        update={"tasks": manifest.tasks.model_copy(update=sources), "train": train}
    )
    return RunInputs(manifest, tasks, teacher)


@contextmanager
def collect_problems(problems: list[Problem]) -> Iterator[None]:
    """Catch an InputError that ends the block, and append its problems to `problems`."""
    try:
        yield
    except InputError as error:
        problems += error.problems


def _check_tasks(manifest: Manifest, split: Split, every_task: bool, tasks: TaskSet) -> None:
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
    if not isinstance(getattr(manifest.tasks, split), int):  # generated tasks fit their reward
        sanity_check_env_reward(manifest.env, tasks, every_task=every_task)
    check_terminal_tasks(manifest.terminal, tasks)


def _skip_rows_that_do_not_encode(inputs: RunInputs) -> None:
    """Open the tokenizer early, since the number of steps and the fingerprint depend on what is skipped."""
    from sapwood.training.startup import open_files  # it imports this module

    with ExitStack() as stack:
        for tasks in inputs.tasks.values():
            stack.enter_context(tasks.collect_bad_rows(skip_bad_rows=True))
        open_files(inputs, check=True)


def _epochs_to_steps(train: TrainSettings, tasks: int) -> TrainSettings:
    if not train.epochs:
        return train
    steps = math.ceil(round(train.epochs * tasks / train.tasks_per_step, 9))
    return train.model_copy(update={"steps": max(steps, 1), "epochs": None})
