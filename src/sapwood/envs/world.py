"""`world`: tools that change a state under a written policy, graded by the state that they leave."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from sapwood.contracts.episodes import Step, Task
from sapwood.contracts.errors import NotAReward
from sapwood.contracts.keys import NO_KEY, read_key
from sapwood.contracts.messages import Message, text_of
from sapwood.data.shapes import ShapeError, prompt_of
from sapwood.envs.protocol import WrongShape, seed_of
from sapwood.envs.tools import as_text, offered
from sapwood.manifest.environments import USER_ROLE, SimulatedUser

Changes = dict[str, Any]
"""New values by their JSON pointers. None is one that was removed."""
_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)
_STOP = "###STOP###"
_USER_BRIEF = f"""You are a customer, writing to an agent. Your first message says what you want.
Answer the agent briefly, and make nothing up. When it is done, or cannot be done, reply only {_STOP}"""


class World:
    """One instance of the user's class."""

    def __init__(self, kind: Callable[..., Any], task: Task) -> None:
        known, wanted = {"seed": seed_of(task), "task": task}, inspect.signature(kind).parameters
        self._own = kind(**{name: it for name, it in known.items() if name in wanted})
        if lacks := [it for it in ("policy", "state", "tools") if not hasattr(self._own, it)]:
            raise WrongShape(f"a world needs policy, state and tools, and {kind!r:.80} has no {lacks[0]}")
        self.policy = inspect.cleandoc(str(self._own.policy))
        self.tools = {it.tool.name: it for it in map(offered, self._own.tools)}
        if waiting := next(filter(inspect.iscoroutinefunction, self._own.tools), None):
            raise WrongShape(f"a world's tools are plain functions, and {waiting.__name__} is async")
        self._first = dict(_leaves(self.state))

    @property
    def state(self) -> Any:
        try:
            return to_jsonable_python(_ordered(_ANYTHING.dump_python(self._own.state)))
        except ValueError as error:
            raise WrongShape(f"a world's state must be like JSON: {error}") from None

    def call(self, call: Mapping[str, Any]) -> str:
        return as_text(self.tools[call["name"]].bind(call["arguments"])())

    def changes(self) -> Changes:
        now = dict(_leaves(self.state))
        return {it: now.get(it) for it in sorted({*now, *self._first}) if now.get(it) != self._first.get(it)}

    def has_reached(self, goal: Changes) -> bool:
        named = tuple(f"{it}/" for it in goal)
        wanted = {path: it for path, it in self._first.items() if not f"{path}/".startswith(named)}
        wanted.update(leaf for path, it in goal.items() for leaf in _leaves(it, path))
        return dict(_leaves(self.state)) == wanted

    def close(self) -> None:
        getattr(self._own, "close", int)()


def replayed(kind: Callable[..., Any], task: Task, calls: Sequence[Mapping[str, Any]]) -> Changes:
    with closing(World(kind, task)) as world:
        for call in calls:
            world.call(call)
        return world.changes()


def demonstration(kind: Callable[..., Any], task: Task) -> Task:
    """A world's task, with its solution played out, as a row for SFT."""
    with closing(World(kind, task)) as world:
        messages: list[Any] = [{"role": "system", "content": world.policy}, *prompt_of(task).messages]
        for number, call in enumerate(task["solution"]):
            made = {"id": f"call_{number}", "type": "function", "function": call}
            messages.append({"role": "assistant", "tool_calls": [made]})
            messages.append({"role": "tool", "tool_call_id": made["id"], "content": world.call(call)})
        return {
            "messages": [*messages, {"role": "assistant", "content": "Done."}],
            "tools": [it.described() for it in world.tools.values()],
            **{key: task[key] for key in ("model_written_by",) if key in task},
        }


def check_task(task: Task) -> None:
    prompt_of(task)
    seed_of(task)
    calls = task.get("solution")
    has_calls = isinstance(calls, list) and all(
        isinstance(it, dict) and {"name", "arguments"} <= it.keys() for it in calls
    )
    if not (isinstance(task.get("goal"), dict) or has_calls):
        raise ShapeError('it needs a "goal", or a "solution" that lists calls as {name, arguments}.')
    for pointer in task["goal"] if isinstance(task.get("goal"), dict) else ():
        if not pointer.startswith("/"):
            raise ShapeError(
                f'a goal names values by JSON pointers, such as "/orders/7", not {pointer!r:.60}.'
            )


class Visit:
    """A world as a text environment. `llm` is the episode's, where it has one."""

    def __init__(self, kind: Callable[..., Any], user: SimulatedUser | None, llm: Any = None) -> None:
        self._kind, self._user, self._llm = kind, user, llm
        self._world: World | None = None

    def reset(self, task: Task) -> list[Message]:
        self._task, self._world, self._answers = task, World(self._kind, task), 0
        self.tools, messages = [*self._world.tools.values()], prompt_of(task).messages
        brief = f"{_USER_BRIEF}\n\n{task.get('user_knows') or ''}".strip()
        self._heard = [{"role": "system", "content": brief}, {"role": "user", "content": "How can I help?"}]
        self._heard.append({"role": "assistant", "content": text_of(messages[-1]["content"], "(an image)")})
        return [{"role": "system", "content": self._world.policy}, *messages]

    def step(self, action: str) -> Step:
        return Step(said) if (said := self._answer(action)) else Step("", self.grade(), terminated=True)

    def grade(self) -> float:
        assert self._world
        if not isinstance(goal := self._task.get("goal"), dict):
            try:
                goal = replayed(self._kind, self._task, self._task["solution"])
            except Exception as error:
                raise NotAReward(f"the task's solution does not replay: {error!r}") from error
        return float(self._world.has_reached(goal))

    def close(self) -> None:
        if self._world:
            self._world.close()

    def _answer(self, reply: str) -> str | None:
        from openai import BadRequestError

        if not ((user := self._user) and self._answers < user.turns and (user.base_url or self._llm)):
            return None
        client = (
            _client(user.base_url, user.api_key_env) if user.base_url else self._llm.role(USER_ROLE).openai()
        )
        self._answers += 1
        self._heard.append({"role": "user", "content": reply})
        try:
            answer = client.chat.completions.create(
                model=user.model or self._llm.model,
                messages=self._heard,
                max_completion_tokens=user.max_tokens,
            )
        except BadRequestError as error:
            if error.code in ("max_turns_exceeded", "context_length_exceeded"):
                return None
            raise
        said = (answer.choices[0].message.content or "").strip()
        self._heard.append({"role": "assistant", "content": said})
        return None if re.search(r"#+\s*STOP|^\W*STOP\W*$", said) else said


@cache
def _client(base_url: str, variable: str) -> Any:
    from openai import OpenAI

    key = read_key(variable, "env.user.api_key_env", NO_KEY)
    return OpenAI(base_url=base_url, api_key=key, max_retries=5)


def _ordered(value: Any) -> Any:
    """A set's own order differs from one process to the next."""
    if isinstance(value, dict):
        return {key: _ordered(it) for key, it in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_ordered, value), key=repr)
    return [*map(_ordered, value)] if isinstance(value, list | tuple) else value


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, it in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(it, f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}")
    elif value is not None:
        # Sums of floats differ in their last digits with the order of the terms.
        yield path, float(f"{value:.12g}") if isinstance(value, float) else value
