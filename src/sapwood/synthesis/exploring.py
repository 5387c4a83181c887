"""Finding sequences of tool calls that a world accepts, and that change it."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from sapwood.contracts.episodes import Task
from sapwood.contracts.errors import InputError
from sapwood.envs.world import World, replayed
from sapwood.manifest.functions import user_traceback

Call = dict[str, Any]
Named = Mapping[str, Sequence[Any]]
"""Values by the name of what they are."""
_TRIES, _FOCUS = 30, 0.7
_PREFIX = re.compile(r"^(new|old|from|to|source|target)_")


class NoValue(Exception):
    """Nothing says what a parameter could be. Its argument is the parameter's name."""


def explore(kind: Callable[..., Any], seed: int, most_calls: int, stuck: dict[str, str]) -> Task | None:
    """A task without its prompt. `stuck` gets, for each tool that found no use, the reason."""
    chance, task, calls = random.Random(seed), {"seed": seed}, list[Call]()
    try:
        world = World(kind, task)
    except Exception as error:
        raise InputError(
            f"it cannot be made from seed {seed}:\n{user_traceback(error)}", "env.source"
        ) from None
    with closing(world):
        length, about = chance.randint(1, most_calls), chance.random()
        for name in chance.choices([*world.tools], k=length * 4) if world.tools else ():
            if len(calls) < length and (call := _useful_call(world, name, chance, about, stuck)):
                calls.append(call)
        goal = world.changes()
    while True:  # a call that a later one undoes would be asked for, and never be checked
        shorter = ([it for it in calls if it is not call] for call in calls)
        if (fewer := next((it for it in shorter if _gives(kind, task, it, goal)), None)) is None:
            break
        calls = fewer
    # Doing nothing must fail, and so must a world that is not the same twice.
    return {**task, "solution": calls, "goal": goal} if goal and _gives(kind, task, calls, goal) else None


def _gives(kind: Callable[..., Any], task: Task, calls: Sequence[Call], goal: object) -> bool:
    with suppress(Exception):
        return replayed(kind, task, calls) == goal
    return False


def _useful_call(
    world: World, name: str, chance: random.Random, about: float, stuck: dict[str, str]
) -> Call | None:
    """A request is mostly about one record, which `about` chooses."""
    records, before = [*_records(world.state, "")] or [{}], world.changes()
    everywhere: dict[str, list[Any]] = defaultdict(list)
    for record in records:
        for key, values in record.items():
            everywhere[key] += values
    schema, focus = world.tools[name].tool.parameters, records[int(about * len(records))]
    for _ in range(_TRIES):
        try:
            call = {"name": name, "arguments": _value(schema, "", schema, [focus, everywhere], chance)}
            world.call(call)
        except NoValue as error:
            fix = "Name it as the state does, or give it a Literal or a Field(examples=...)."
            stuck.setdefault(name, f'nothing says what "{error}" could be. {fix}')
            return None
        except Exception as error:
            stuck.setdefault(name, f"every try raised, as in {error!r:.200}")
            continue
        if world.changes() != before:
            return call
        stuck[name] = ""  # it may only read
    return None


def _records(value: Any, name: str, own: Named | None = None) -> Iterator[Named]:
    """A record's key in `orders`, or its own `id`, is also an `order` and an `order_id`."""
    ids = [_singular(name), f"{_singular(name)}_id"]
    if isinstance(value, list):
        for it in value:
            yield from _records(it, name)
    elif isinstance(value, dict):
        record = {key: [*it] for key, it in (own or {}).items()}
        is_table = name and not own and all(isinstance(it, dict) for it in value.values())
        for key, it in value.items():
            if is_table:
                yield from _records(it, name, {each: [key] for each in ids})
                continue
            if isinstance(it, dict | list):
                yield from _records(it, key)
            held = it if isinstance(it, dict | list) else [it]
            plain = [each for each in held if isinstance(each, str | int | float)]
            for alias in {key, _singular(key), *(ids if key == "id" else ())} if plain else ():
                record.setdefault(alias, []).extend(plain)
            if isinstance(it, dict) and plain:
                record.setdefault(f"{_singular(key)}_id", []).extend(plain)
        if record:
            yield dict(sorted(record.items()))


def _singular(name: str) -> str:
    return re.sub(r"ies$", "y", name) if name.endswith("ies") else re.sub(r"(?<=ss)es$|(?<![su])s$", "", name)


def _value(schema: Any, name: str, root: Any, known: Sequence[Named], chance: random.Random) -> Any:
    if "$ref" in schema:
        schema = {**root["$defs"][schema["$ref"].rpartition("/")[2]], **schema}
    constant = [schema["const"]] if "const" in schema else []
    if listed := schema.get("enum") or schema.get("examples") or constant:
        return chance.choice(listed)
    if kinds := [it for it in schema.get("anyOf", ()) if it.get("type") != "null"]:
        return _value(chance.choice(kinds), name, root, known, chance)
    if (kind := schema.get("type")) == "object":
        made, wanted = {}, schema.get("properties", {})
        for it in wanted:
            if (is_needed := it in schema.get("required", ())) or chance.random() < 0.5:
                with suppress(*(() if is_needed else (NoValue,))):
                    made[it] = _value(wanted[it], it, root, known, chance)
        return made
    if kind == "array":
        return [_value(schema.get("items", {}), _singular(name), root, known, chance)]
    if kind == "boolean":
        return chance.random() < 0.5
    is_number = kind in ("integer", "number")
    low, high = (schema.get(it, schema.get(f"exclusive{it.title()}")) for it in ("minimum", "maximum"))
    if is_number and high is not None:  # the tool refuses a bound that is exclusive, and another is tried
        low = min(0, high - 1) if low is None else low
        is_whole = kind == "integer" or high - low > 10
        return chance.randint(int(low), int(high)) if is_whole else round(chance.uniform(low, high), 2)
    for named in known[chance.random() > _FOCUS :]:
        if values := named.get(name) or named.get(_PREFIX.sub("", name)):
            return chance.choice(values)
    if is_number:
        return chance.randint(1, 10) + int(low or 0)
    raise NoValue(name)
