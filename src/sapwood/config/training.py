"""How long a language model trains, how it is evaluated, and on how many devices."""

import os
from functools import cache
from typing import Literal, Self

from pydantic import Field, model_validator

from sapwood.config.callbacks import EarlyStoppingSettings
from sapwood.config.section import Section

CPU_BATCH_TOKENS = 1024
"""The default size of the sampler's and the learner's passes on a CPU. Older runs saved it for any device."""


class TrainSettings(Section):
    """The length of training, its batch size and its checkpoints."""

    steps: int = Field(default=100, ge=1)
    """Steps, each of which learns from one batch."""
    epochs: float | None = Field(default=None, gt=0, le=1e6)
    """Passes over `tasks.train`, in place of `steps`. They are rounded up to whole steps."""
    tasks_per_step: int = Field(default=8, ge=1, le=100_000)
    """Tasks, and so groups, in one step. For an offline algorithm such as `sft`, rows."""
    max_staleness: int = Field(default=0, ge=0, le=64)
    """How many steps ahead of the learner rollouts may run; 0 is synchronous."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in a learner's pass, which never changes the gradient; null suits the device."""
    checkpoint_every: int = Field(default=10, ge=1)
    """Steps between checkpoints. One is also saved at the end and when interrupted."""
    keep_checkpoints: int | None = Field(default=3, ge=1)
    """How many of the latest checkpoints to keep; null keeps all."""
    keep_best: int = Field(default=1, ge=0)
    """How many more to keep for having the best held-out results."""
    early_stopping: EarlyStoppingSettings | None = None
    """Stop once the held-out score no longer improves. It needs `eval.every`."""
    keep_episodes: int | None = Field(default=None, ge=0)
    """How many of the latest steps' episodes to keep; null keeps all."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("steps and epochs both give the length. Keep one.")
        return self


class EvalSettings(Section):
    """How and when the held-out tasks are evaluated."""

    measure: Literal["auto", "reward", "loss"] = "auto"
    """Roll out `tasks.eval` for its reward, or take its rows' loss; auto rolls out if there is a reward."""
    every: int | None = Field(default=None, ge=1)
    """Also evaluate every this many steps."""
    samples: int = Field(default=1, ge=1, le=4096)
    """Episodes for each held-out task."""
    temperature: float | None = Field(default=None, ge=0, le=100)
    """The temperature in evaluation; null is `sampling.temperature`."""
    pass_reward: float = 1.0
    """The least reward that counts as a pass in pass@k."""


class ParallelSettings(Section):
    """Multi-GPU training: data parallelism or FSDP."""

    name: Literal["data", "fsdp"] = "data"
    """data gives each rank the whole model; fsdp shards its layers, with their gradients and moments."""
    ranks: int | None = Field(default=None, ge=1, le=4096)
    """Processes to start here or on the cluster; null is those of torchrun, or one for each GPU here."""


@cache
def torchrun_world_size() -> int:
    """Return the world size that torchrun set, or 0 if this is a single process."""
    size = os.environ.get("WORLD_SIZE", "")
    is_launched = size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    return int(size) if is_launched else 0
