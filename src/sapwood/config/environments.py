"""The `env` section of a language-model run, and the settings of the built-in tool-calling agent."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, Union

from pydantic import Field, PlainValidator, field_validator, model_validator

from sapwood.config.registry import ExtensibleRegistry
from sapwood.config.rewards import (
    CodeRewardSettings,
    ExactRewardSettings,
    MathRewardSettings,
    RewardTerm,
    SqlRewardSettings,
)
from sapwood.config.section import (
    FunctionRef,
    Program,
    Section,
    Url,
    VariableName,
    VariableNames,
    check_command_or_url,
)

PACKAGES = ("gem", "skyrl", "reasoning_gym")
"""The third-party packages whose environments are named as `package/name`."""
USER_ROLE = "user"
_URLS = ("http://", "https://", "ws://", "wss://")


class MultiTurnSettings(Section):
    """Settings for building the model's prompt on each turn of a multi-turn episode."""

    opening: str | list[dict[str, Any]] = []
    """A system prompt, or messages such as few-shot examples, to put before the first observation."""
    history: int | Literal["all", "fresh"] = "all"
    """What the model sees: all turns; the first observation and this many turns; or only the latest one."""

    @field_validator("history", mode="before")
    @classmethod
    def _check_history(cls, value: Any) -> Any:
        if value not in ("all", "fresh") and not (type(value) is int and value > 0):
            raise ValueError(f"expected all, fresh or a number of turns from 1, got {value!r:.60}")
        return value

    @field_validator("opening", mode="before")
    @classmethod
    def _check_opening(cls, value: Any) -> Any:
        are_messages = isinstance(value, list) and all(
            isinstance(item, dict) and "role" in item for item in value
        )
        if not (isinstance(value, str) or are_messages):
            raise ValueError("expected text, or a list of messages such as {role: user, content: Hello}.")
        return value


class TextEnvSettings(MultiTurnSettings, RewardTerm):
    """The base class of text environment settings."""

    name: Any
    """The environment."""
    weight: float = 1.0
    """The multiplier of the environment's rewards. Those of `reward` are added to them."""


class MathEnvSettings(MathRewardSettings, TextEnvSettings):
    """Settings of the built-in math environment."""


class CodeEnvSettings(CodeRewardSettings, TextEnvSettings):
    """Settings of the built-in code generation environment."""


class SqlEnvSettings(SqlRewardSettings, TextEnvSettings):
    """Settings of the built-in multi-turn text-to-SQL environment."""

    turns: int = Field(default=4, ge=1)
    """The most turns in an episode."""
    rows: int = Field(default=10, ge=1, le=10_000)
    """The most rows of a result that the model is shown."""


class SearchEnvSettings(ExactRewardSettings, TextEnvSettings):
    """Settings of the built-in multi-turn search environment."""

    name: Literal["search"] = "search"  # type: ignore[assignment]
    corpus: str | None = None
    """A file of passages; null takes each task's `context`, or else the generated corpus."""
    turns: int = Field(default=4, ge=1)
    """The most turns in an episode."""
    passages: int = Field(default=3, ge=1, le=1000)
    """The number of passages that a search returns."""


class SimulatedUserSettings(Section):
    """Settings of the model that acts as the user in a `world` environment."""

    turns: int = Field(default=8, ge=1)
    """The most times that the simulated user answers the agent."""
    max_tokens: int = Field(default=256, ge=1)
    """The most tokens in one of the user's answers."""
    model: str | None = None
    """The user model's name at `base_url`."""
    base_url: Url | None = None
    """An OpenAI-compatible endpoint; null is the frozen role `user` of the run's own model."""
    api_key_env: VariableName | None = None
    """The environment variable that holds the endpoint's key; null sends `OPENAI_API_KEY` to OpenAI alone."""

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        if bool(self.model) != bool(self.base_url):
            raise ValueError("give both a model and its base_url, or neither.")
        return self


class WorldEnvSettings(TextEnvSettings):
    """Settings of a `world` environment: tools that act on a state, under a written policy."""

    name: Literal["world"] = "world"
    source: FunctionRef
    """`file.py:name` of a class with `policy`, `state` and `tools`."""
    user: SimulatedUserSettings | None = None
    """A simulated user to answer the agent; null ends an episode at the first reply without a tool call."""


class ExternalEnvSettings(TextEnvSettings):
    """Settings of a custom environment, a third-party package's, or an OpenEnv server."""

    name: FunctionRef = ""
    """`file.py:name` of a class or function, `gem/ID`, `skyrl/ID`, `reasoning_gym/ID` or a server's URL."""
    options: dict[str, Any] = {}
    """Keyword arguments for the environment's constructor."""
    timeout: float | None = Field(default=60, gt=0)
    """Seconds for each call to the environment, after which the episode is retried; null is no limit."""
    action_field: str | None = None
    """OpenEnv: the action's field that takes the reply; null is its only one, or else the reply is JSON."""
    observation_field: str | None = None
    """OpenEnv: the observation's field that the model is shown; null is all of them."""
    api_key_env: VariableName | None = None
    """OpenEnv: the environment variable that holds a server's key."""

    @property
    def is_remote(self) -> bool:
        """Whether the environment is an OpenEnv server, named by its URL."""
        return isinstance(self.name, str) and self.name.startswith(_URLS)


ENVIRONMENTS = ExtensibleRegistry(
    "environment",
    [MathEnvSettings, CodeEnvSettings, SqlEnvSettings, SearchEnvSettings, WorldEnvSettings],
    ExternalEnvSettings,
)


def _read_environment(value: Any) -> Any:
    return None if value is None else ENVIRONMENTS.validate(value)


_YAML_TYPES: Any = Union[*ENVIRONMENTS.classes.values(), ExternalEnvSettings, FunctionRef, None]
AnyEnvironment = Annotated[
    TextEnvSettings | None, PlainValidator(_read_environment, json_schema_input_type=_YAML_TYPES)
]


def is_text_env(name: object) -> bool:
    """Return whether the name alone identifies a text environment, rather than a classic RL one."""
    prefixes = (*_URLS, *(f"{package}/" for package in PACKAGES))
    return isinstance(name, str) and (name in ENVIRONMENTS.classes or name.startswith(prefixes))


class McpSettings(Section):
    """Settings of a Model Context Protocol (MCP) server that provides tools."""

    command: Program | None = None
    """A program that speaks MCP on stdin and stdout, and its arguments."""
    env: VariableNames = []
    """Environment variables, such as API keys, to pass to the program besides a minimal set."""
    url: Url | None = None
    """In place of a program, a server's streamable HTTP endpoint."""
    api_key_env: VariableName | None = None
    """The environment variable that holds that server's key."""
    shared: bool = False
    """Share one session among all of a worker's episodes, which suits stateless tools."""

    _check_place = model_validator(mode="after")(check_command_or_url)


class ToolAgentSettings(MultiTurnSettings):
    """Settings of the built-in tool-calling agent."""

    tools: list[FunctionRef] = []
    """`file.py:name` of each plain function that the model may call."""
    mcp: McpSettings | None = None
    """A Model Context Protocol (MCP) server whose tools the model may also call."""
    folder: str | None = None
    """The agent's working directory; null is the manifest's folder."""
    timeout: float | None = Field(default=60, gt=0)
    """Seconds for each tool call, after which the episode is retried; null is no limit."""

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if not (self.tools or self.mcp):
            raise ValueError("it needs tools, or an mcp server.")
        return self


def is_tool_agent(agent: Any) -> bool:
    """Return whether an `agent` section, validated or not, selects the built-in tool-calling agent."""
    return isinstance(agent, ToolAgentSettings) or (
        isinstance(agent, Mapping) and ("tools" in agent or "mcp" in agent)
    )
