"""A language model's manifest: its sections, and the checks and defaults that span several of them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sapwood.config.algorithms import AnyAlgorithm, RLAlgorithm, SupervisedAlgorithm
from sapwood.config.backends import AnyBackend, BuiltinBackendSettings
from sapwood.config.callbacks import Callbacks
from sapwood.config.cluster import ClusterSettings
from sapwood.config.drift import DriftSettings
from sapwood.config.environments import (
    USER_ROLE,
    AnyEnvironment,
    ToolAgentSettings,
    WorldEnvSettings,
    is_tool_agent,
)
from sapwood.config.model import ModelSettings
from sapwood.config.population import PopulationSettings, with_hyperparameters
from sapwood.config.rewards import AnyReward
from sapwood.config.rollout import CommandAgentSettings, RoleSettings, RolloutSettings, SamplingSettings
from sapwood.config.runtimes import LocalRuntimeSettings, RemoteRuntimeSettings
from sapwood.config.samplers import AnySampler, BuiltinSamplerSettings, InferenceServerSettings
from sapwood.config.sandbox import TerminalSettings
from sapwood.config.section import FunctionRef, Section
from sapwood.config.tasks import DEFAULT_TASK_COUNTS, TaskSettings, saved_held_out_split
from sapwood.config.trackers import Trackers
from sapwood.config.training import EvalSettings, ParallelSettings, TrainSettings
from sapwood.core.episodes import ROLE_NAME, Split


def _required_unless_staged(schema: dict[str, Any]) -> None:
    schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["stages"]}]


class Manifest(Section, json_schema_extra=_required_unless_staged):
    """The configuration of a language-model run."""

    version: Literal[1] = 1
    """The version of the manifest format."""
    seed: int = 0
    """The random seed of the task order, the adapter's initialization and all sampling."""
    model: ModelSettings
    """The model to train."""
    algorithm: AnyAlgorithm = Field(default="grpo", validate_default=True)
    """The training algorithm, with its hyperparameters and its optimizer's."""
    tasks: TaskSettings = TaskSettings()
    """The training and evaluation datasets."""
    agent: CommandAgentSettings | ToolAgentSettings | FunctionRef | None = None
    """`file.py:name` of a function (task, llm) -> result, a program, or tools; null sends `prompt` once."""
    env: AnyEnvironment = None
    """A multi-turn text environment for the model to act in, in place of an agent."""
    rollout: RolloutSettings = RolloutSettings()
    """How episodes are rolled out."""
    terminal: TerminalSettings | None = None
    """Gives each episode a terminal in a sandbox, and grades it by the task's hidden tests."""
    reward: AnyReward = Field(default=None, validate_default=True)
    """`file.py:name` of a function (task, result[, episode]) -> number, a built-in one, or a list to sum."""
    roles: dict[Annotated[str, Field(pattern=f"^{ROLE_NAME}$")], RoleSettings] = {}
    """Multi-agent roles for `llm.role(name)`. If none is listed, any name works, on the shared adapter."""
    sampling: SamplingSettings = SamplingSettings()
    """The sampling parameters."""
    sampler: AnySampler = BuiltinSamplerSettings()
    """The inference engine that generates rollouts."""
    backend: AnyBackend = BuiltinBackendSettings()
    """The training backend."""
    parallel: ParallelSettings | None = None
    """Multi-GPU training, with data parallelism or FSDP."""
    train: TrainSettings = TrainSettings()
    """The length of training, its batch size and its checkpoints."""
    eval: EvalSettings = EvalSettings()
    """Evaluation on the held-out tasks."""
    drift: DriftSettings | None = DriftSettings()
    """Measuring forgetting on general prompts, and replay against it; null measures nothing."""
    population: PopulationSettings | None = None
    """Population-based training (PBT): train several adapters at once, and tune their hyperparameters."""
    cluster: ClusterSettings | None = None
    """Multi-node training on a Ray cluster."""
    callbacks: Callbacks = []
    """Your own code that runs after each step and evaluation, and may stop the run."""
    trackers: Trackers = []
    """Experiment trackers that also receive the metrics."""
    stages: list[dict[str, Any]] | None = Field(default=None, exclude=True)
    """Stages such as SFT, then RL. Each overrides the other keys, and continues from the previous weights."""

    def has_rollouts(self, split: Split) -> bool:
        """Tell whether a split's tasks are rolled out. Otherwise they are rows for an offline algorithm."""
        if split == "eval" and self.eval.measure != "auto":
            return self.eval.measure == "reward"
        return not isinstance(self.algorithm, SupervisedAlgorithm) or (split == "eval" and self.has_reward)

    @property
    def has_reward(self) -> bool:
        """Whether episodes get a reward, from a function, an environment, a terminal or a remote app."""
        return self.reward is not None or bool(self.env or self.terminal or self.remote)

    @property
    def is_sharded(self) -> bool:
        """Whether the model is sharded with FSDP."""
        return self.parallel is not None and self.parallel.name == "fsdp"

    @property
    def servers(self) -> InferenceServerSettings | None:
        """The settings of vLLM or SGLang, if one of them samples."""
        return self.sampler if isinstance(self.sampler, InferenceServerSettings) else None

    @property
    def builtin_sampler(self) -> BuiltinSamplerSettings:
        """The built-in sampler's settings. It also serves the runs that vLLM or SGLang sampled for."""
        return self.sampler if isinstance(self.sampler, BuiltinSamplerSettings) else BuiltinSamplerSettings()

    @property
    def remote(self) -> RemoteRuntimeSettings | None:
        """The runtime, if the agent is an app that runs elsewhere."""
        return runtime if isinstance(runtime := self.rollout.runtime, RemoteRuntimeSettings) else None

    @property
    def agent_source(self) -> Any:
        """The environment, agent or remote app that runs an episode. None sends each task's prompt once."""
        return self.env or self.agent or self.remote

    @property
    def rl_algorithm(self) -> RLAlgorithm:
        """The algorithm, where it is known to be one that learns from rollouts."""
        assert isinstance(self.algorithm, RLAlgorithm)
        return self.algorithm

    @property
    def supervised(self) -> SupervisedAlgorithm:
        """The algorithm, where it is known to be one that learns from a dataset's rows."""
        assert isinstance(self.algorithm, SupervisedAlgorithm)
        return self.algorithm

    @property
    def tunable(self) -> dict[str, Section]:
        """The section of each hyperparameter that a population may tune."""
        sections: dict[str, Section] = dict.fromkeys(type(self.algorithm).model_fields, self.algorithm)
        return sections | ({"temperature": self.sampling} if self.has_rollouts("train") else {})

    @property
    def needs_reference(self) -> bool:
        """Whether the algorithm needs a reference model, or may come to as a population tunes `kl`."""
        may_get_kl = self.population and (self.population.tune.get("kl") or self.population.replay)
        return self.algorithm.needs_reference or bool(may_get_kl)

    def with_settings(self, settings: Mapping[str, Any]) -> "Manifest":
        """Return a copy with a population member's hyperparameters."""
        sections = {
            key: with_hyperparameters(getattr(self, key), settings) for key in ("algorithm", "sampling")
        }
        return self.model_copy(update=sections)

    @field_validator("version", mode="before")
    @classmethod
    def _accept_quoted(cls, value: Any) -> Any:
        return 1 if value == "1" else value

    @field_validator("agent", mode="before")
    @classmethod
    def _check_agent(cls, value: Any) -> Any:
        if is_tool_agent(value):
            return ToolAgentSettings.model_validate(value)
        if isinstance(value, Mapping | CommandAgentSettings):
            return CommandAgentSettings.model_validate(value)
        if not (isinstance(value, str | None) or callable(value)):
            expected = '"file.py:name", {command: [...]}, {tools: [...]} or a function'
            raise ValueError(f"expected {expected}, got {value!r:.60}")
        return value

    @field_validator("reward")
    @classmethod
    def _require_reward(cls, value: Any, info: ValidationInfo) -> Any:
        """Require a reward where nothing else gives one. A section missing from `data` has its own error."""
        runtime = getattr(info.data.get("rollout"), "runtime", None)
        has_other = any(info.data.get(key, 1) for key in ("env", "terminal"))
        has_none = isinstance(runtime, LocalRuntimeSettings) and not has_other
        if value is None and has_none and getattr(info.data.get("algorithm"), "needs_reward", False):
            raise ValueError(f"required. {cls.field_description('reward')}")
        return value

    @model_validator(mode="after")
    def _check_agent_source(self) -> Self:
        if self.remote and (self.agent or self.env):
            key, name = "agent" if self.agent else "env", self.remote.name
            raise ValueError(
                f"{key}: with the runtime {name}, the agent is the app that runs there. Remove it."
            )
        if self.terminal and (self.env or isinstance(self.agent, ToolAgentSettings) or not self.agent_source):
            raise ValueError("terminal: it needs an agent of your own, or a rollout.runtime that has one.")
        return self

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.is_sharded and (self.model.quantize or "parameters" in self.model.offload):
            raise ValueError(
                "parallel: fsdp cannot shard quantized or offloaded weights. Use data with those."
            )
        return self

    @model_validator(mode="after")
    def _fill_tasks(self) -> Self:
        """Let an environment generate its tasks, unless it is given some."""
        if self.env and self.agent:
            raise ValueError("env: an environment is run by the built-in agent. Remove agent, or env.")
        given = {split: getattr(self.tasks, split) for split in DEFAULT_TASK_COUNTS}
        for split, source in given.items():
            if isinstance(source, int) and not (self.env and self.has_rollouts(split)):
                fix = " For a share of tasks.train, write one such as 0.2." if split == "eval" else ""
                raise ValueError(f"tasks.{split}: only an env's tasks can be generated.{fix}")
        rolled_out = [split for split in DEFAULT_TASK_COUNTS if self.has_rollouts(split)]
        makes_tasks = self.env and not isinstance(self.env, WorldEnvSettings)
        if makes_tasks and all(isinstance(given[split], int | None) for split in rolled_out):
            unset = (split for split in rolled_out if split not in self.tasks.model_fields_set)
            defaults: dict[str, int] = {split: DEFAULT_TASK_COUNTS[split] for split in unset}
            object.__setattr__(self, "tasks", self.tasks.model_copy(update=defaults))
        return self

    @model_validator(mode="after")
    def _fill_held_out(self) -> Self:
        """Evaluate on a saved `DatasetDict`'s own held-out split, unless `tasks.eval` is given."""
        can_evaluate = self.has_reward or not self.has_rollouts("eval")
        is_open = can_evaluate and "eval" not in self.tasks.model_fields_set
        if is_open and (split := saved_held_out_split(self.tasks.train)):
            object.__setattr__(self, "tasks", self.tasks.model_copy(update={"eval": split}))
        return self

    @model_validator(mode="after")
    def _fill_user(self) -> Self:
        user = self.env.user if isinstance(self.env, WorldEnvSettings) else None
        if user and not user.base_url and USER_ROLE not in self.roles:
            object.__setattr__(self, "roles", {**self.roles, USER_ROLE: RoleSettings(frozen=True)})
        return self

    @model_validator(mode="after")
    def _cap_turns(self) -> Self:
        """Lower an environment's turns to `rollout.max_turns`, since it grades only at its own last turn."""
        if self.env and getattr(self.env, "turns", 0) > self.rollout.max_turns:
            object.__setattr__(self, "env", self.env.model_copy(update={"turns": self.rollout.max_turns}))
        return self

    @model_validator(mode="after")
    def _fill_learning_rate(self) -> Self:
        if self.algorithm.lr is None:
            filled = self.algorithm.model_copy(update={"lr": self.model.default_lr})
            object.__setattr__(self, "algorithm", filled)
        return self

    @model_validator(mode="after")
    def _fill_ranges(self) -> Self:
        if not self.population:
            return self
        if not self.model.lora:
            raise ValueError("population: its members are adapters on one model, so it needs model.lora.")
        algorithm = self.algorithm
        filled = self.population.with_default_ranges(
            algorithm.search_ranges(), self.tunable, algorithm.untunable_settings
        )
        if (bounds := filled.tune.get("temperature")) and not bounds[0]:
            raise ValueError(
                "population.tune.temperature: at 0 a group's episodes are all alike. Start above."
            )
        object.__setattr__(self, "population", filled)
        return self
