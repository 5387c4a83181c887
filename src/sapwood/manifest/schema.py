"""Every setting of a run, with its default and its meaning."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sapwood.contracts.episodes import ROLE_NAME, Split, Task
from sapwood.manifest.algorithms import AnyAlgorithm, Dpo, Grpo, Ilql, Reinforcement, Rewarded, Supervised
from sapwood.manifest.backends import AnyBackend, Builtin
from sapwood.manifest.cluster import Cluster
from sapwood.manifest.environments import USER_ROLE, AnyEnvironment, ToolAgent, WorldEnv, is_tool_agent
from sapwood.manifest.population import Population, Range, changed
from sapwood.manifest.rewards import AnyReward
from sapwood.manifest.runtimes import AnyRuntime, GatewaySettings, Local, Remote
from sapwood.manifest.samplers import AnySampler, SamplerSettings, Servers
from sapwood.manifest.sandbox import TerminalSettings
from sapwood.manifest.section import NAME_IN_A_FILE, Function, Section, words
from sapwood.manifest.trackers import Trackers

TaskSource = Annotated[str | Iterable[Task], NAME_IN_A_FILE]
GENERATED: Mapping[Split, int] = {"train": 2000, "eval": 100}
MOST_GENERATED = 1_000_000


class Lora(Section):
    rank: int = Field(default=16, ge=1, le=4096)
    """The rank of each layer's update."""
    alpha: float = Field(default=32, gt=0)
    """Updates are scaled by alpha over rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Linear layers and experts' tensors, by the end of their names; null takes all but the output head."""


class Images(Section):
    urls: bool = False
    """Fetch images that messages give by an http or https URL."""
    max_pixels: int = Field(default=1_000_000, ge=1024)
    """Larger images are scaled down to this before the model's own processing."""
    processor: dict[str, Any] = {}
    """Settings of the model's image processor, such as `do_image_splitting: false`."""


class Experts(Section):
    replay: bool = True
    """Train each token through the experts that the sampler sent it to."""
    balance: float = Field(default=0, ge=0)
    """The weight of the load-balancing loss."""


class Model(Section):
    name: str = Field(min_length=1)
    """A Hugging Face model name, or the folder of a model, an earlier run or a PEFT adapter."""
    lora: Lora | None = Lora()
    """The adapter to train; null trains every weight."""
    adapter: str | None = None
    """A folder with a PEFT LoRA adapter to start from. It must have the rank and alpha of `lora`."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:[0-9]+)?)$")
    """auto, cpu, mps, cuda or cuda:N."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of computing, and of frozen weights; auto is bfloat16 on CUDA, and float32 elsewhere."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen linear layers in 4 bits, as QLoRA does."""
    checkpointing: Literal["auto"] | bool = "auto"
    """Compute layers again in the backward pass; auto takes as many as `train.micro_batch_tokens` needs."""
    offload: list[Literal["activations", "optimizer", "parameters"]] = []
    """What waits off the device until it is needed: in the host's memory, or from a CPU, on disk."""
    context: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt and its reply; null is the model's own limit."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's chat template."""
    chat_template_kwargs: dict[str, bool | int | float | str] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    base_url: str | None = Field(default=None, pattern=r"^https?://")
    """For evaluation only: an OpenAI-compatible endpoint that serves `name`, in place of local weights."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the endpoint's key."""
    attention: Literal["auto", "flex", "tree", "plain"] = "auto"
    """tree computes shared tokens once, as does flex, with FlexAttention; plain takes a sequence at once."""
    experts: Experts = Experts()
    """How a mixture of experts is routed."""
    images: Images = Images()
    """How a vision-language model takes images."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.lora is None and (self.quantize or "parameters" in self.offload):
            raise ValueError("only frozen weights can be quantized or offloaded. Set model.lora.")
        if self.quantize and "parameters" in self.offload:
            raise ValueError("quantized weights cannot be offloaded. Keep one of the two.")
        if self.checkpointing is False and {"activations", "parameters"} & {*self.offload}:
            raise ValueError("offloading activations or parameters needs checkpointing, which is false.")
        if self.lora is None and self.adapter:
            raise ValueError("an adapter to start from needs model.lora, which is null.")
        return self


class Dataset(Section):
    dataset: str = Field(min_length=1)
    """In place of a file: a Hugging Face data set's name, or its folder."""
    config: str | None = None
    """Its configuration, if it has several."""
    split: str | None = None
    """Its split; null is `train` for training, and must be set for evaluation."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""


def is_given_in_python(tasks: object) -> bool:
    return not isinstance(tasks, str | int | Dataset | None)


class Tasks(Section):
    train: Dataset | int | TaskSource | None = None
    """A JSONL, JSON, CSV, TSV or Parquet file, a Hugging Face data set, or how many `env` is to generate."""
    eval: Dataset | int | TaskSource | None = None
    """Held-out tasks, played before and after training."""
    fields: dict[str, str | None] = {}
    """The rows' own names for fields, as in `{prompt: question}`; null hides a field."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _check_source(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            if any(hasattr(it, "features") for it in value.values()):
                raise ValueError(f"this data set has the splits {', '.join(map(str, value))}. Pass one.")
            return Dataset.model_validate(value)
        if type(value) is int:
            if not 0 < value <= MOST_GENERATED:
                raise ValueError(f"an environment generates from 1 to {MOST_GENERATED:,} tasks, not {value}.")
        elif isinstance(value, bytes) or not isinstance(value, Iterable | None):
            raise ValueError(f"expected a file name or a list of tasks, got {type(value).__name__}")
        return value


class Command(Section):
    command: list[str] = Field(min_length=1)
    """A program and its arguments. It gets the task as JSON on stdin, and prints the result."""
    folder: str | None = None
    """Where it runs; null is the manifest's folder."""

    _check_words = field_validator("command", mode="before")(words)


class Role(Section):
    adapter: Literal["shared", "own"] = "shared"
    """Train the run's one adapter together with other roles, or one of this role's own."""
    frozen: bool = False
    """Answer with the weights that the run began with, and never train."""


class Sampling(Section):
    max_tokens: int = Field(default=256, ge=1)
    """The most tokens in one reply. An agent may ask for fewer."""
    temperature: float = Field(default=1.0, ge=0, le=100)
    """Overrides the agent's. 0 is greedy, and only for evaluation."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end every reply, besides the agent's own."""


class Parallel(Section):
    name: Literal["data", "fsdp"] = "data"
    """data gives each rank the whole model; fsdp shards its layers, with their gradients and moments."""
    ranks: int | None = Field(default=None, ge=1, le=4096)
    """Processes to start here or on the cluster; null is those of torchrun, or one for each GPU here."""


class RolloutSettings(Section):
    runtime: AnyRuntime = Local()
    """Where the agent runs."""
    gateway: GatewaySettings = GatewaySettings()
    """Where agents reach the model."""
    mode: Literal["process", "inline"] = "process"
    """Run the agent and reward in worker processes, or inline, where a debugger can reach them."""
    workers: int | None = Field(default=None, ge=1, le=256)
    """Worker processes; null is one for every four cores, from 2 to 8, or 2 on a cluster."""
    concurrency: int = Field(default=64, ge=1, le=10_000)
    """The most episodes running at once, over all the steps that `train.max_staleness` lets run."""
    timeout: float | None = Field(default=300, gt=0)
    """Seconds that the agent has for one episode, and the reward after it; null is no limit."""
    reward_timeout: float | None = Field(default=None, gt=0)
    """Seconds that the reward has, if not `timeout`."""
    max_turns: int = Field(default=100, ge=1)
    """The most model calls in one episode."""
    history: Literal["template", "linear"] = "template"
    """Where the chat template rewrites earlier turns, follow it and branch, or keep them as sampled."""
    retries: int = Field(default=2, ge=0, le=100)
    """Fresh attempts at an episode whose plumbing failed."""
    patience: float = Field(default=600, ge=0)
    """Seconds to wait for a server that is full or down while no episode gets through."""
    failure_reward: float | None = None
    """The reward when the agent fails; null is the group's lowest in training, and 0 in reports."""
    max_failure_rate: float = Field(default=0.95, ge=0, le=1)
    """Stop when more than this share of the last 100 episodes failed; 1 never stops."""


class Train(Section):
    steps: int = Field(default=100, ge=1)
    """Steps, each of which learns from one batch."""
    epochs: float | None = Field(default=None, gt=0, le=1e6)
    """Passes over `tasks.train`, in place of `steps`. They are rounded up to whole steps."""
    tasks_per_step: int = Field(default=8, ge=1, le=100_000)
    """Tasks, and so groups, in one step. For `sft`, `dpo` and `ilql`, rows."""
    max_staleness: int = Field(default=0, ge=0, le=64)
    """How many steps ahead of the learner rollouts may run; 0 is synchronous."""
    micro_batch_tokens: int = Field(default=1024, ge=1)
    """The most distinct tokens in one backward pass. It changes memory and speed, not the gradient."""
    checkpoint_every: int = Field(default=10, ge=1)
    """Steps between checkpoints. One is also saved at the end and when interrupted."""
    keep_checkpoints: int | None = Field(default=3, ge=1)
    """How many of the latest checkpoints to keep; null keeps all."""
    keep_best: int = Field(default=1, ge=0)
    """How many more to keep for having the best held-out results."""
    keep_episodes: int | None = Field(default=None, ge=0)
    """How many of the latest steps' episodes to keep; null keeps all."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("steps and epochs both give the length. Keep one.")
        return self


class Eval(Section):
    measure: Literal["auto", "reward", "loss"] = "auto"
    """Play `tasks.eval` for its reward, or take the loss of its rows; auto plays if there is a reward."""
    every: int | None = Field(default=None, ge=1)
    """Also evaluate every this many steps."""
    samples: int = Field(default=1, ge=1, le=4096)
    """Episodes for each held-out task."""
    temperature: float | None = Field(default=None, ge=0, le=100)
    """The temperature in evaluation; null is `sampling.temperature`."""
    pass_reward: float = 1.0
    """The least reward that counts as a pass in pass@k."""


def _required_unless_staged(schema: dict[str, Any]) -> None:
    schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["stages"]}]


class Manifest(Section, json_schema_extra=_required_unless_staged):
    """A Sapwood run."""

    version: Literal[1] = 1
    """The version of this format."""
    seed: int = 0
    """Fixes the order of tasks, the adapter's first weights and every sample."""
    model: Model
    """The model to train."""
    algorithm: AnyAlgorithm = Grpo()
    """The objective and its optimizer."""
    tasks: Tasks = Tasks()
    """What the agent works on."""
    agent: Command | ToolAgent | Function | None = None
    """`file.py:name` of a function (task, llm) -> result, a program, or tools; null sends `prompt` once."""
    env: AnyEnvironment = None
    """In place of an agent, an environment that the model plays."""
    rollout: RolloutSettings = RolloutSettings()
    """How episodes are run."""
    terminal: TerminalSettings | None = None
    """Gives each episode a terminal in a sandbox, and grades it by the task's hidden tests."""
    reward: AnyReward = Field(default=None, validate_default=True)
    """`file.py:name` of a function (task, result[, episode]) -> number, a built-in one, or a list to sum."""
    roles: dict[Annotated[str, Field(pattern=f"^{ROLE_NAME}$")], Role] = {}
    """The roles that `llm.role(name)` may name. With none listed, any name will do, on the shared adapter."""
    sampling: Sampling = Sampling()
    """How replies are sampled."""
    sampler: AnySampler = SamplerSettings()
    """The sampling engine."""
    backend: AnyBackend = Builtin()
    """Whose engine trains."""
    parallel: Parallel | None = None
    """Sample and train on several devices."""
    train: Train = Train()
    """The length and size of training."""
    eval: Eval = Eval()
    """How held-out tasks are played."""
    population: Population | None = None
    """Train several adapters at once, and evolve their settings."""
    cluster: Cluster | None = None
    """Run on a Ray cluster."""
    trackers: Trackers = []
    """Where else the metrics go."""
    stages: list[dict[str, Any]] | None = Field(default=None, exclude=True)
    """Partial manifests, each laid over the rest and trained from the weights of the one before."""

    def plays(self, split: Split) -> bool:
        """Whether these tasks are for the agent. Otherwise they are demonstrations or preferences."""
        if split == "eval" and self.eval.measure != "auto":
            return self.eval.measure == "reward"
        return not isinstance(self.algorithm, Supervised) or (split == "eval" and self.is_rewarded)

    @property
    def is_rewarded(self) -> bool:
        return self.reward is not None or bool(self.env or self.terminal or self.remote)

    @property
    def is_sharded(self) -> bool:
        return self.parallel is not None and self.parallel.name == "fsdp"

    @property
    def servers(self) -> Servers | None:
        return self.sampler if isinstance(self.sampler, Servers) else None

    @property
    def builtin_sampler(self) -> SamplerSettings:
        """Also what answers where a run of vLLM's or SGLang's is served."""
        return self.sampler if isinstance(self.sampler, SamplerSettings) else SamplerSettings()

    @property
    def remote(self) -> Remote | None:
        return runtime if isinstance(runtime := self.rollout.runtime, Remote) else None

    @property
    def player(self) -> Any:
        """What says how an episode is played. None sends each task's prompt once."""
        return self.env or self.agent or self.remote

    @property
    def rl(self) -> Reinforcement:
        """The algorithm, where it is known to be one that plays episodes."""
        assert isinstance(self.algorithm, Reinforcement)
        return self.algorithm

    @property
    def tunable(self) -> dict[str, Section]:
        """The section of each setting that a population may differ in."""
        homes: dict[str, Section] = dict.fromkeys(type(self.algorithm).model_fields, self.algorithm)
        return homes | ({"temperature": self.sampling} if self.plays("train") else {})

    @property
    def needs_reference(self) -> bool:
        may_get_kl = self.population and (self.population.tune.get("kl") or self.population.replay)
        return self.algorithm.needs_reference or bool(may_get_kl)

    def with_settings(self, settings: Mapping[str, Any]) -> "Manifest":
        own = {key: changed(getattr(self, key), settings) for key in ("algorithm", "sampling")}
        return self.model_copy(update=own)

    @field_validator("version", mode="before")
    @classmethod
    def _accept_quoted(cls, value: Any) -> Any:
        return 1 if value == "1" else value

    @field_validator("agent", mode="before")
    @classmethod
    def _check_agent(cls, value: Any) -> Any:
        if is_tool_agent(value):
            return ToolAgent.model_validate(value)
        if isinstance(value, Mapping | Command):
            return Command.model_validate(value)
        if not (isinstance(value, str | None) or callable(value)):
            wanted = '"file.py:name", {command: [...]}, {tools: [...]} or a function'
            raise ValueError(f"expected {wanted}, got {value!r:.60}")
        return value

    @field_validator("reward")
    @classmethod
    def _require_reward(cls, value: Any, info: ValidationInfo) -> Any:
        """A section that is not in `data` has a mistake of its own."""
        runtime = getattr(info.data.get("rollout"), "runtime", None)
        has_none = isinstance(runtime, Local) and not any(info.data.get(it, 1) for it in ("env", "terminal"))
        if value is None and has_none and isinstance(info.data.get("algorithm"), Rewarded):
            raise ValueError(f"required. {cls.meaning('reward')}")
        return value

    @model_validator(mode="after")
    def _check_player(self) -> Self:
        if self.remote and (self.agent or self.env):
            key, name = "agent" if self.agent else "env", self.remote.name
            raise ValueError(
                f"{key}: with the runtime {name}, the agent is the app that runs there. Remove it."
            )
        if self.terminal and (self.env or isinstance(self.agent, ToolAgent) or not self.player):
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
        """An environment generates its tasks, unless it is given some to play."""
        if self.env and self.agent:
            raise ValueError("env: an environment is played by the built-in agent. Remove agent, or env.")
        given = {split: getattr(self.tasks, split) for split in GENERATED}
        for split, source in given.items():
            if isinstance(source, int) and not (self.env and self.plays(split)):
                raise ValueError(f"tasks.{split}: only tasks that are played in an env can be generated.")
        played = [split for split in GENERATED if self.plays(split)]
        makes_tasks = self.env and not isinstance(self.env, WorldEnv)
        if makes_tasks and all(isinstance(given[split], int | None) for split in played):
            usual: dict[str, int] = {
                it: GENERATED[it] for it in played if it not in self.tasks.model_fields_set
            }
            object.__setattr__(self, "tasks", self.tasks.model_copy(update=usual))
        return self

    @model_validator(mode="after")
    def _fill_user(self) -> Self:
        user = self.env.user if isinstance(self.env, WorldEnv) else None
        if user and not user.base_url and USER_ROLE not in self.roles:
            object.__setattr__(self, "roles", {**self.roles, USER_ROLE: Role(frozen=True)})
        return self

    @model_validator(mode="after")
    def _cap_turns(self) -> Self:
        """These environments grade at their own last turn, and so must reach it."""
        if self.env and getattr(self.env, "turns", 0) > self.rollout.max_turns:
            object.__setattr__(self, "env", self.env.model_copy(update={"turns": self.rollout.max_turns}))
        return self

    @model_validator(mode="after")
    def _fill_learning_rate(self) -> Self:
        if self.algorithm.lr is None:
            lr = 1e-4 if self.model.lora else 1e-5
            object.__setattr__(self, "algorithm", self.algorithm.model_copy(update={"lr": lr}))
        return self

    @model_validator(mode="after")
    def _fill_ranges(self) -> Self:
        if not self.population:
            return self
        if not self.model.lora:
            raise ValueError("population: its members are adapters on one model, so it needs model.lora.")
        it = self.algorithm
        usual: dict[str, Range] = {"lr": (1e-5, 1e-3), "temperature": (0.7, 1.3)}
        if isinstance(it, Dpo):
            usual["beta"] = (0.03, 0.5)
        if isinstance(it, Reinforcement) and it.kl:
            usual["kl"] = (it.kl / 10, it.kl * 10)
        if (
            isinstance(it, Reinforcement)
            and it.epochs * it.minibatches > 1
            and (clip := getattr(it, "clip_high", 0))
        ):
            usual["clip_high"] = (clip / 2, clip * 2)
        shared = ("polyak", "beta") if isinstance(it, Ilql) else ()
        filled = self.population.filled(usual, self.tunable, shared)
        if (heat := filled.tune.get("temperature")) and not heat[0]:
            raise ValueError(
                "population.tune.temperature: at 0 a group's episodes are all alike. Start above."
            )
        object.__setattr__(self, "population", filled)
        return self
