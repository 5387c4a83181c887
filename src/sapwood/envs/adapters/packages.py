"""The environments that GEM, skyrl-gym and reasoning-gym register by name."""

import importlib
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from sapwood.contracts.episodes import Reward, Step, Task
from sapwood.contracts.errors import InputError, suggest
from sapwood.contracts.messages import Message
from sapwood.data.shapes import prompt_of
from sapwood.data.turns import unpacked
from sapwood.verifiers.replies import marked, reply_text


class Gem:
    def __init__(self, id: str, /, **options: Any) -> None:
        self._env = importlib.import_module("gem").make(id, **options)

    def reset(self, seed: int) -> str:
        return _framed(*self._env.reset(seed % 2**32))

    def step(self, action: str) -> Step:
        step = Step(*self._env.step(action))
        return step._replace(observation=_framed(step.observation, step.info))

    def sample_action(self) -> str | None:
        with suppress(NotImplementedError):
            return str(self._env.sample_random_action())
        return None


def _framed(observation: str, info: Any) -> str:
    return "\n".join(it.strip("\n") for it in (info.get("prefix"), observation, info.get("suffix")) if it)


class Skyrl:
    """Its environments are made for one row, in the layout of SkyRL's data sets."""

    def __init__(self, id: str, /, **options: Any) -> None:
        self._id, self._options, self._env = id, options, None

    def reset(self, task: Task) -> Any:
        config = importlib.import_module("omegaconf").DictConfig(self._options)
        extras = {"extra_info": {}, **{key: unpacked(it) for key, it in task.items() if key != "prompt"}}
        self._env = env = importlib.import_module("skyrl_gym").make(
            self._id, env_config=config, extras=extras
        )
        return env.init(prompt_of(task).messages)

    def step(self, action: str) -> Step:
        assert self._env
        output = self._env.step(action)
        return Step(output["observations"], output["reward"], output["done"], False, output.get("metadata"))

    def close(self) -> None:
        if self._env:
            self._env.close()


class ReasoningGym:
    def __init__(self, id: str, /, **options: Any) -> None:
        self._create = partial(importlib.import_module("reasoning_gym").create_dataset, id, **options)

    def reset(self, seed: int) -> list[Message]:
        self._puzzles = self._create(seed=seed, size=1)
        self._puzzle = self._puzzles[0]
        brief = "Solve the puzzle. Put your final answer, and nothing else, between <answer> and </answer>."
        return [{"role": "system", "content": brief}, {"role": "user", "content": self._puzzle["question"]}]

    def step(self, action: str) -> Step:
        return Step("", partial(self._score, reply_text(action)), terminated=True)

    def _score(self, reply: str) -> Reward:
        """An unmarked reply is scored whole."""
        answer = marked(reply)
        value = self._puzzles.score_answer(reply if answer is None else answer, self._puzzle)
        return Reward(value, {"answered": float(answer is not None)})


@dataclass(frozen=True)
class Package:
    distribution: str
    adapter: Callable[..., Any]
    module: str
    registry: str
    """Where in the module its names are."""

    def names(self) -> Collection[str]:
        place, _, name = self.registry.rpartition(".")
        # GEM calls logging.basicConfig, after which every request would be printed. That needs a bare root.
        logging.root.addHandler(guard := logging.NullHandler())
        try:
            importlib.import_module(self.module)
        except ImportError as error:
            raise InputError(f"it needs: pip install {self.distribution} ({error}).", "env") from None
        finally:
            logging.root.removeHandler(guard)
        names: Collection[str] = getattr(importlib.import_module(place), name)
        return names

    def find(self, id: str) -> Callable[..., Any]:
        if id not in (names := self.names()):
            raise InputError(f'{self.distribution} has no "{id:.80}". {suggest(id, names)}', "env")
        return partial(self.adapter, id)


PACKAGES = {
    "gem": Package("gem-llm", Gem, "gem.envs", "gem.envs.registration.ENV_REGISTRY"),
    "skyrl": Package("skyrl-gym", Skyrl, "skyrl_gym.envs", "skyrl_gym.envs.registration.registry"),
    "reasoning_gym": Package(
        "reasoning-gym", ReasoningGym, "reasoning_gym", "reasoning_gym.factory.DATASETS"
    ),
}
