"""Programs as models write them, on tasks in the layouts of the public data sets."""

import json
import shutil

import pytest

from sapwood.data.shapes import ShapeError
from sapwood.manifest.rewards import read_term
from sapwood.verifiers.catalog import verifier_of

ADD = "def add(a, b):\n    return a + b\n"
OWN = {"tests": ["assert add(1, 2) == 3", "assert add(-1, 1) == 0"]}
HUMAN_EVAL = {
    "prompt": 'import math\n\n\ndef root(x):\n    """The square root."""\n',
    "test": "def check(candidate):\n    assert candidate(9) == 3\n",
    "entry_point": "root",
}
MBPP = {"test_imports": ["import math"], "test_list": ["assert math.isclose(add(0.1, 0.2), 0.3)"]}
APPS = {"input_output": json.dumps({"inputs": ["1 2\n", "1 3"], "outputs": ["0.5\n", "0.3333333"]})}
CALLED = {"input_output": {"fn_name": "swap", "inputs": [[1, 2]], "outputs": [[2, 1]]}}
READ = "a, b = map(int, input().split())\n"
PROGRAMS = [
    (OWN, ADD, 1),
    (OWN, f"Here you go:\n```python\n{ADD}```\nIt adds them.", 1),
    (OWN, f"```\n{ADD}```", 1),
    (OWN, f"```Python\r\n{ADD}", 1),
    (OWN, "1. Write:\n   ```py\n   def add(a, b):\n       return a + b\n   ```", 1),
    (OWN, f"```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```\n```\n3\n```", 1),
    (OWN, f"```python\ndef add(a, b): return 0\n```\nNo, rather:\n```python\n{ADD}```", 1),
    (OWN, f"{ADD}if __name__ == '__main__':\n    print(add(int(input()), 1))", 1),
    (OWN, "def add(a, b):\n    return 3", 0),
    (OWN, "```python\ndef add(a, b)\n    return a + b\n```", 0),
    (OWN, "import sys\nsys.exit(0)", 0),
    (OWN, "import os\ndef add(a, b):\n    os._exit(0)", 0),
    (OWN, "import sys\nprint(sys.stdin.read(), open(0).read())\nsys.exit()", 0),
    (OWN, "def add(a, b):\n    while True: pass", 0),
    (OWN, "I would add the two numbers.", None),
    (OWN, "Sorry", None),
    (OWN, "```python\n```", None),
    (HUMAN_EVAL, "    y = math.sqrt(x)\n    return y", 1),
    (HUMAN_EVAL, "```python\n    return math.sqrt(x)\n```", 1),
    (HUMAN_EVAL, "```python\ndef root(x):\n    return math.sqrt(x)\n```", 1),
    (HUMAN_EVAL, "return x / 2", 0),
    (MBPP, ADD, 1),
    (APPS, f"```python\n{READ}print(a / b, ' ')\n```", 1),
    (APPS, f"{READ}print(round(a / b, 2))", 0),
    (APPS, f"{READ}print('Result:', a / b)", 0),
    ({"tests": [{"input": "1 2", "output": 3}]}, f"{READ}print(a + b)", 1),
    ({"tests": [{"input": "", "output": 10**9}]}, "print(10**9 + 1)", 0),
    (CALLED, "class Solution:\n    def swap(self, a, b):\n        return b, a", 1),
    (CALLED, "def swap(a, b):\n    return [a, b]", 0),
]


def verifier(**settings):
    sandbox = "bubblewrap" if shutil.which("bwrap") else "none"
    return verifier_of(read_term({"name": "code", "no_answer": -1, "sandbox": sandbox, **settings}))


@pytest.mark.parametrize(("task", "reply", "wanted"), PROGRAMS)
async def test_programs(task, reply, wanted):
    reward = await verifier(timeout=1 if "while" in reply else 30).reward(task, reply)
    assert reward.value == (-1 if wanted is None else wanted)


@pytest.mark.parametrize(
    ("task", "problem"),
    [
        ({"answer": 1}, 'no "tests" field'),
        ({"tests": "[]"}, "empty"),
        ({"tests": "assert add(1"}, "not Python"),
        ({"tests": [{"input": "1"}]}, '"output"'),
        ({"input_output": {"inputs": ["1"], "outputs": []}}, "one length"),
    ],
)
def test_tests_that_could_not_fail_or_run_are_refused(task, problem):
    with pytest.raises(ShapeError, match=problem):
        verifier().expected(task)
