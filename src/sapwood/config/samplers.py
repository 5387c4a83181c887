"""The `sampler` section, which chooses the inference engine: built-in, vLLM or SGLang."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from sapwood.config.registry import NamedSection, Registry
from sapwood.config.section import Flags, Url

_LAUNCH_KEYS = ("replicas", "command", "args", "gpus")


class BaseSamplerSettings(NamedSection):
    """The base class of inference engine settings."""

    name: str
    """The inference engine."""


class BuiltinSamplerSettings(BaseSamplerSettings):
    """Settings of the built-in inference engine."""

    name: Literal["builtin"] = "builtin"
    cache_gb: float | None = Field(default=None, gt=0)
    """The size of the KV cache, in GB; null is what fits on a GPU, or a quarter of a CPU's free memory."""
    batch_tokens: int | None = Field(default=None, ge=1)
    """The most new tokens in one forward pass; null suits the device."""
    keep_gb: float | None = Field(default=None, ge=0)
    """On a CPU, GB of sampling's activations to cache for the learner; null is an eighth of free memory."""


class InferenceServerSettings(BaseSamplerSettings):
    """Settings of inference servers, which are either running already or launched by the run."""

    urls: list[Url] = Field(default=[], max_length=4096)
    """The URLs of servers that are already running. If there are none, Sapwood launches its own."""
    api_key_env: str | None = None
    """The environment variable that holds the servers' API key."""
    replicas: int = Field(default=1, ge=1, le=4096)
    """The number of servers to launch."""
    gpus: int = Field(default=1, ge=0, le=64)
    """The GPUs of each launched server, which is its tensor parallel size; 0 is for a CPU build."""
    command: Flags | None = Field(default=None, min_length=1)
    """The command that launches a server, before its flags; null uses the one installed in this Python."""
    args: Flags = []
    """Extra flags for the server. They come after Sapwood's, and so override them."""
    colocate: bool = False
    """Colocate the servers on the learner's GPUs. Each frees its memory while the other works."""
    folder: str | None = None
    """The folder for weight sync, which the servers must see at the same path; null is a temporary one."""
    tolerance: float | None = Field(default=None, gt=0)
    """The largest mean log-prob mismatch with the learner; null is 0.002 in float32, and otherwise 0.1."""
    start_timeout: float = Field(default=1200, gt=0)
    """Seconds for a launched server to start, and for any server to load new weights."""

    @field_validator("urls", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key in _LAUNCH_KEYS if self.urls else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is for servers that Sapwood launches, not those of urls.")
        return self


class VllmSettings(InferenceServerSettings):
    """Settings for generating with vLLM servers."""

    name: Literal["vllm"] = "vllm"


class SglangSettings(InferenceServerSettings):
    """Settings for generating with SGLang servers."""

    name: Literal["sglang"] = "sglang"


SAMPLERS = Registry([BuiltinSamplerSettings, VllmSettings, SglangSettings], "sampler", shares_settings=False)
AnySampler = Annotated[SerializeAsAny[BaseSamplerSettings], SAMPLERS.validator()]
