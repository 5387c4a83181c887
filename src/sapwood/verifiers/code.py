"""The reward for Python that passes a task's hidden tests, in a sandbox."""

import ast
import asyncio
import math
import os
import re
import secrets
import sys
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from sapwood.contracts.episodes import Episode, Task
from sapwood.contracts.sandbox import Sandbox
from sapwood.data.shapes import ShapeError
from sapwood.data.turns import unpacked
from sapwood.manifest.rewards import Code
from sapwood.sandbox.opening import sandbox_of
from sapwood.verifiers.replies import fenced
from sapwood.verifiers.verifier import Verifier, field

# Only a run that comes to the end prints the word. A program that just exits with 0 has not passed.
_HARNESS = """
import os, sys
def main():
    word, _, tests = sys.stdin.read().partition("\\n")
    sys.stdin = open(os.devnull)
    import solution
    exec(tests, vars(solution))
    sys.stdout.flush()
    os.write(1, word.encode())
    os._exit(0)
main()
"""
_CALL = """
import json as _json
_function = {name} if "Solution" not in globals() else Solution().{name}
for _given, _wanted in {cases!r}:
    _found = _json.loads(_json.dumps(_function(*_given)))
    assert _found == _wanted or [_found] == _wanted
"""
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Tests:
    assertions: str = ""
    cases: Sequence[tuple[str, str]] = ()
    """What a program reads, and what it must print."""
    stub: str = ""
    """The start of a file that the reply may only complete."""
    entry_point: str = ""


class CodeVerifier(Verifier[Code]):
    def __init__(self, settings: Code) -> None:
        super().__init__(settings)
        # Beside too many others, a right program would run out of time.
        self._places = asyncio.Semaphore(max((os.cpu_count() or 1) // 2, 1))

    def prepare(self) -> None:
        async def try_it() -> None:
            async with sandbox_of(self.settings.sandbox):
                pass

        with ThreadPoolExecutor(1) as apart:  # this thread has an event loop, which must stay its own
            apart.submit(asyncio.run, try_it()).result()

    def expected(self, task: Task) -> Tests:
        if "test" in task and "entry_point" in task:  # HumanEval
            name, stub = str(task["entry_point"]), task.get("prompt")
            stub = stub if isinstance(stub, str) and _tree(stub) else ""
            tests = Tests(f"{field(task, 'test')}\ncheck({name})", (), stub, name)
        elif "test_list" in task:  # MBPP
            setup = [*_lines(task.get("test_imports")), *_lines(task.get("test_setup_code"))]
            tests = Tests("\n".join([*setup, *_lines(field(task, "test_list"))]))
        elif "input_output" in task:  # APPS and TACO
            tests = _from_pairs(unpacked(field(task, "input_output")))
        else:
            given = unpacked(field(task, "tests", "A task needs tests, test_list, input_output or test."))
            has_cases = isinstance(given, list) and any(isinstance(it, Mapping) for it in given)
            tests = _from_cases(given) if has_cases else Tests("\n".join(_lines(given)))
        if not (tests.cases or ((tree := _tree(tests.assertions)) and tree.body)):
            raise ShapeError(f"the tests are empty, or are not Python: {tests.assertions!r:.80}")
        return tests

    async def grade(self, expected: Tests, reply: str, episode: Episode | None) -> float | None:
        if not (program := _program(reply, expected)):
            return None
        async with self._places, sandbox_of(self.settings.sandbox) as sandbox:
            await sandbox.put("solution.py", program.encode(errors="replace"))
            return await self._passes(sandbox, expected)

    async def _passes(self, sandbox: Sandbox, tests: Tests) -> bool:
        timeout, is_here = self.settings.timeout, self.settings.sandbox.name in ("bubblewrap", "none")
        python = sys.executable if is_here else "python3"
        for given, wanted in tests.cases:
            ran = await sandbox.run([python, "solution.py"], stdin=given, timeout=timeout)
            if ran.code or ran.limit or not _prints(ran.stdout, wanted):
                return False
        if not tests.assertions:
            return True
        given = f"{(word := secrets.token_hex())}\n{tests.assertions}"
        return word in (await sandbox.run([python, "-c", _HARNESS], stdin=given, timeout=timeout)).stdout


def _program(reply: str, tests: Tests) -> str | None:
    """The last block that defines something. One after it mostly shows how to call that."""
    blocks = fenced(reply, ["python", "python3", "py"])
    defining = [
        it for it in blocks if re.search(rf"(?m)^(def|class|async def) {re.escape(tests.entry_point)}", it)
    ]
    code = (blocks if tests.cases else defining or blocks)[-1] if blocks else reply
    if not code.strip():
        return None
    if tests.stub and not re.search(rf"(?m)^def {re.escape(tests.entry_point)}\b", code):
        code = code if code[0].isspace() else f"    {code}"  # a bare body, which has lost its first indent
    program = f"{tests.stub}\n{code}"
    return program if blocks or (_tree(program) and re.search(r"[(=]|\breturn\b", code)) else None


def _tree(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _lines(value: Any) -> list[str]:
    value = unpacked(value)
    return [*map(str, value)] if isinstance(value, list) else [str(value)] if value else []


def _from_cases(cases: Sequence[Any]) -> Tests:
    if not all(isinstance(it, Mapping) and {"input", "output"} <= it.keys() for it in cases):
        raise ShapeError('each of "tests" needs an "input" and an "output", or all must be assertions.')
    return _from_pairs({"inputs": [it["input"] for it in cases], "outputs": [it["output"] for it in cases]})


def _from_pairs(pairs: Any) -> Tests:
    inputs, outputs = (pairs.get(it) if isinstance(pairs, Mapping) else None for it in ("inputs", "outputs"))
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs) > 0):
        raise ShapeError('"input_output" needs "inputs" and "outputs": two lists of one length.')
    cases = [*zip(inputs, outputs, strict=True)]
    if name := pairs.get("fn_name"):
        return Tests(_CALL.format(name=name, cases=cases))
    return Tests(cases=[(_text(given).removesuffix("\n") + "\n", _text(wanted)) for given, wanted in cases])


def _text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _prints(output: str, wanted: str) -> bool:
    """Word by word, as contests' judges compare."""
    found, right = output.split(), wanted.split()
    return len(found) == len(right) and all(map(_is_same, found, right))


def _is_same(word: str, wanted: str) -> bool:
    try:
        return word == wanted or (
            "." in wanted and math.isclose(float(word), float(wanted), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        )
    except ValueError:
        return False
