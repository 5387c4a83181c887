"""Train agents with reinforcement learning: keep your agent, add a reward, run one command."""

import importlib
from typing import TYPE_CHECKING, Any

from sapwood.core.episodes import Call, Episode, Reward, Step, Trace, Trajectory
from sapwood.core.errors import InputError, Retry, RunError
from sapwood.core.learning import AdamStep, EncodedRow, Example, LossInput, LossOutput, Scorer
from sapwood.core.sampling import SampleRequest
from sapwood.rollout.llm import LLM

if TYPE_CHECKING:
    from sapwood.api.comparison import compare
    from sapwood.api.engine import open_engine
    from sapwood.api.policy import Policy, load
    from sapwood.api.training import evaluate, train
    from sapwood.cluster.client import Client
    from sapwood.config.algorithms import RLAlgorithm, SupervisedAlgorithm
    from sapwood.envs.builtin.world import demonstration
    from sapwood.envs.rewards.database import Database
    from sapwood.envs.sandbox.factory import open_sandbox
    from sapwood.envs.tools.calculator import calculate
    from sapwood.envs.tools.functions import tool_schema
    from sapwood.runs.callbacks import Callback, TrainingState
    from sapwood.runs.comparison import Comparison
    from sapwood.runs.evaluations import Evaluation
    from sapwood.runs.results import Run
    from sapwood.training.algorithms.grpo import GRPO

__all__ = [
    "GRPO",
    "LLM",
    "AdamStep",
    "Call",
    "Callback",
    "Client",
    "Comparison",
    "Database",
    "EncodedRow",
    "Episode",
    "Evaluation",
    "Example",
    "InputError",
    "LossInput",
    "LossOutput",
    "Policy",
    "RLAlgorithm",
    "Retry",
    "Reward",
    "Run",
    "RunError",
    "SampleRequest",
    "Scorer",
    "Step",
    "SupervisedAlgorithm",
    "Trace",
    "TrainingState",
    "Trajectory",
    "calculate",
    "compare",
    "demonstration",
    "evaluate",
    "load",
    "open_engine",
    "open_sandbox",
    "tool_schema",
    "train",
]

# Every worker process imports this package, and needs none of these.
_ON_FIRST_USE = {
    "train": "sapwood.api.training",
    "evaluate": "sapwood.api.training",
    "compare": "sapwood.api.comparison",
    "Comparison": "sapwood.runs.comparison",
    "load": "sapwood.api.policy",
    "open_engine": "sapwood.api.engine",
    "open_sandbox": "sapwood.envs.sandbox.factory",
    "calculate": "sapwood.envs.tools.calculator",
    "demonstration": "sapwood.envs.builtin.world",
    "Database": "sapwood.envs.rewards.database",
    "tool_schema": "sapwood.envs.tools.functions",
    "RLAlgorithm": "sapwood.config.algorithms",
    "SupervisedAlgorithm": "sapwood.config.algorithms",
    "GRPO": "sapwood.training.algorithms.grpo",
    "Client": "sapwood.cluster.client",
    "Policy": "sapwood.api.policy",
    "Callback": "sapwood.runs.callbacks",
    "TrainingState": "sapwood.runs.callbacks",
    "Run": "sapwood.runs.results",
    "Evaluation": "sapwood.runs.evaluations",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'sapwood' has no attribute {name!r}")
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)

    def __dir__() -> list[str]:
        return __all__
