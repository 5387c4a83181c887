"""The reward for JSON that fits a schema."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from sapwood.contracts.episodes import Episode, Task
from sapwood.contracts.errors import InputError
from sapwood.data.shapes import ShapeError
from sapwood.data.turns import unpacked
from sapwood.manifest.rewards import JsonSchema
from sapwood.verifiers.replies import fenced
from sapwood.verifiers.verifier import Verifier, field


class JsonVerifier(Verifier[JsonSchema]):
    def expected(self, task: Task) -> Any:
        if self.settings.shape is None:
            return _validator(json.dumps(unpacked(field(task, "schema", "Or set reward.shape."))))
        try:
            return _validator(json.dumps(self.settings.shape))
        except ShapeError as error:
            raise InputError(str(error), "reward.shape") from None

    async def grade(self, expected: Any, reply: str, episode: Episode | None) -> float | None:
        for text in (reply, *fenced(reply, ["json"])[-1:]):
            with suppress(ValueError, RecursionError):
                return bool(expected.is_valid(_DECODER.decode(text)))
        if not (start := re.search(r'\{\s*["}]|\[\s*[{\["\d\]-]', reply)):
            return None
        try:
            return bool(expected.is_valid(_DECODER.raw_decode(reply, start.start())[0]))
        except (ValueError, RecursionError):
            return None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


@lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    if not isinstance(schema := json.loads(text), dict):
        raise ShapeError(f"a JSON Schema is an object, not {text:.80}.")
    kind = validators.validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise ShapeError(f"this is no JSON Schema. At {error.json_path}, {error.message:.200}.") from None
    return kind(schema, registry=Registry())  # with none, it would fetch the addresses that a schema names
