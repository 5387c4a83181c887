"""Every setting of a classic run: small networks that learn in a Gymnasium or PettingZoo environment."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sapwood.manifest.classic_algorithms import CLASSIC, AnyClassicAlgorithm, ClassicPpo
from sapwood.manifest.section import Function, Section

Width = Annotated[int, Field(ge=1, le=65_536)]


def _checked_function(value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise ValueError(f"expected a name or a function, got {value!r:.60}")
    return value


class Wrapper(Section):
    name: Function
    """A class of `gymnasium.wrappers`, or `file.py:name` of a function (env, **options) -> env."""
    options: dict[str, Any] = {}
    """Its keyword arguments."""

    _check_name = field_validator("name")(_checked_function)


class Env(Section):
    name: Function
    """A Gymnasium or PettingZoo id, or `file.py:name` of a function that returns such an environment."""
    options: dict[str, Any] = {}
    """Keyword arguments for making it."""
    wrappers: list[Wrapper] = []
    """Put around it, innermost first."""
    count: int | None = Field(default=None, ge=1, le=65_536)
    """Copies that are played side by side; null is 8 for `ppo` and `ippo`, and otherwise 1."""
    workers: int = Field(default=0, ge=0, le=1024)
    """Subprocesses that share the copies; 0 steps them in this process."""
    share_policies: bool = True
    """Agents whose names differ only in a last number, and whose spaces are equal, share one policy."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, value: Any) -> Any:
        return _checked_function(value)


class Network(Section):
    name: Literal["mlp", "simba", "lstm"] = "mlp"
    """Plain layers; SimBa's normalised residual blocks; or, for `ppo` and `ippo`, layers and an LSTM."""
    hidden: list[Width] | None = Field(default=None, max_length=64)
    """The width of each layer or block; null is [64, 64] for `ppo` and `ippo`, and otherwise [128, 128]."""
    activation: Literal["relu", "tanh", "elu", "gelu", "silu"] = "relu"
    """Between layers."""
    channels: list[Width] = Field(default=[32, 64, 64], min_length=1, max_length=16)
    """The convolutions that each image goes through first."""
    encoder: Function | None = None
    """`file.py:name` of a function (observation space) -> torch module, to go before the layers."""

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        if self.encoder is not None:
            _checked_function(self.encoder)
        if self.name != "mlp" and self.hidden == []:
            raise ValueError(f"{self.name} needs at least one width in hidden.")
        if self.name == "simba" and len(set(self.hidden or ())) > 1:
            raise ValueError("simba's blocks are residual, so the widths in hidden must be equal.")
        return self


class ClassicTrain(Section):
    env_steps: int = Field(default=100_000, ge=1, le=10**12)
    """Steps of the environment, summed over its copies."""
    log_every: int | None = Field(default=None, ge=1)
    """Environment steps in one row of metrics; null is a fiftieth of the run."""
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Environment steps between checkpoints; null is a tenth of the run."""
    keep_checkpoints: int | None = Field(default=3, ge=1)
    """How many of the latest checkpoints to keep; null keeps all."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:[0-9]+)?)$")
    """auto, cpu, mps, cuda or cuda:N; auto is CUDA for images if there is one, and otherwise the CPU."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """torch's threads; null is its own choice for images, and otherwise 1, which small networks like best."""


class ClassicEval(Section):
    episodes: int = Field(default=20, ge=1, le=1_000_000)
    """Episodes in one evaluation."""
    every: int | None = Field(default=None, ge=1)
    """Also evaluate every this many environment steps."""
    deterministic: bool = True
    """Take the policy's best action, and not one drawn from it."""
    max_steps: int = Field(default=100_000, ge=1)
    """An episode of an evaluation is cut off after this many steps."""


class ClassicManifest(Section):
    """A Sapwood run without a language model."""

    version: Literal[1] = 1
    """The version of this format."""
    seed: int = 0
    """Fixes the first weights, the environments and every draw."""
    algorithm: AnyClassicAlgorithm = ClassicPpo()
    """What learns, and how."""
    env: Env
    """The environment."""
    network: Network = Network()
    """The shape of the policy, and of its critics."""
    train: ClassicTrain = ClassicTrain()
    """The length of training, and where it runs."""
    eval: ClassicEval = ClassicEval()
    """How the policy is measured."""

    @property
    def unit(self) -> str:
        """The key of `train` that gives the run's length."""
        return "env_steps"

    @property
    def length(self) -> int:
        return int(getattr(self.train, self.unit))

    @field_validator("version", mode="before")
    @classmethod
    def _accept_quoted(cls, value: Any) -> Any:
        return 1 if value == "1" else value

    @field_validator("env", mode="before")
    @classmethod
    def _refuse_an_instance(cls, value: Any) -> Any:
        if hasattr(value, "reset") and not callable(value):
            raise ValueError("several copies are needed, so give a function that makes the environment.")
        return value

    @model_validator(mode="after")
    def _fill_from_the_algorithm(self) -> Self:
        algorithm = self.algorithm
        if self.network.name == "lstm":
            if not isinstance(algorithm, ClassicPpo):
                raise ValueError(f"network.name: lstm is for ppo and ippo, not {algorithm.name}.")
            if algorithm.rollout_steps % algorithm.sequence_length:
                raise ValueError("algorithm.sequence_length must divide algorithm.rollout_steps.")
        if self.env.count is None:
            object.__setattr__(self, "env", self.env.model_copy(update={"count": algorithm.usual_envs}))
        if self.network.hidden is None:
            hidden = list(algorithm.usual_hidden)
            object.__setattr__(self, "network", self.network.model_copy(update={"hidden": hidden}))
        return self


def is_classic(layers: Sequence[Mapping[str, Any]]) -> bool:
    """Whether unchecked settings are meant as such a run's. One with a `model` is a language model's."""
    if any("model" in layer for layer in layers):
        return False
    sections = [layer.get("algorithm") for layer in layers]
    names = [it.get("name") if isinstance(it, Mapping) else it for it in sections]
    return any("env" in layer for layer in layers) or any(it in list(CLASSIC.kinds) for it in names)
