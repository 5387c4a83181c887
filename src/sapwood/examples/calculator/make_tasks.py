"""Writes train.jsonl and eval.jsonl beside this file. No pair of numbers is in both."""

import itertools
import json
import random
from pathlib import Path

PHRASINGS = [
    ("What is {a} plus {b}?", lambda a, b: a + b),
    ("A shop has {a} pens and sells {b}. How many are left?", lambda a, b: a - b),
    ("What is {a} times {b}?", lambda a, b: a * b),
    ("A library has {a} books and buys {b} more. How many does it have now?", lambda a, b: a + b),
    ("I need {a} tiles and have {b}. How many more do I need?", lambda a, b: a - b),
    ("There are {a} boxes with {b} eggs in each. How many eggs are there?", lambda a, b: a * b),
]

if __name__ == "__main__":
    pairs = random.Random(0).sample(list(itertools.product(range(100, 1000), range(10, 100))), 304)
    lines = [
        json.dumps({"question": text.format(a=a, b=b), "answer": str(answer(a, b))}) + "\n"
        for (a, b), (text, answer) in zip(pairs, itertools.cycle(PHRASINGS))
    ]
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[:240]))
    Path(__file__).with_name("eval.jsonl").write_text("".join(lines[240:]))
